"""The GPU benchmark, at its small sizes and on whatever device there is."""

import json

from benchmarks import gpu


def test_every_job_is_measured_with_its_compilation_apart(tmp_path):
    rows = gpu.measure(is_small=True, out=tmp_path)
    on_cpu = [row for row in rows if row["device"] == "cpu"]
    assert len(on_cpu) == 7
    assert all(row["s"] > 0 and row["compiling, s"] >= 0 for row in rows)
    assert on_cpu[4]["compiling, s"] > 0
    assert all(row["share of matmul"] > 0 for row in on_cpu[:2])
    assert [row["recovered"] for row in on_cpu[3:]] == ["2/2", "2/2", "1/1", "1/1"]
    assert json.loads((tmp_path / "gpu.json").read_text())["rows"][0]["job"] == rows[0]["job"]
    assert "fit_trials" in (tmp_path / "gpu.md").read_text(encoding="utf-8")
