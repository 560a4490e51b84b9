"""Nothing of a user's is replaced or removed, and no finished run is lost."""

import dataclasses
import errno
import io
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from matplotlib.figure import Figure

import jax_extract as jx
from benchmarks.targets import gaussian
from jax_extract.common import memory
from jax_extract.disk import staging
from support import batched, cli, cli_json, contents, finish, start_python

FIXTURES = Path(__file__).parents[1] / "fixtures"
SWEEP = ("sweep", "--width", 1, "--heads", 1, "--method", "isolation", "--seeds", 1)
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture(scope="module")
def result():
    return jx.extract(batched(gaussian(2, 1, 0, biases=True)))


@pytest.fixture
def no_queries(monkeypatch):
    monkeypatch.setattr(jx, "extract", lambda *a, **k: pytest.fail("a query was asked"))


def look_alikes():
    """Files of the same formats as ours, from other programs."""
    png, npy = io.BytesIO(), io.BytesIO()
    Figure().savefig(png)
    np.save(npy, np.ones(3))
    return {
        ".json": json.dumps({"format_version": 1, "name": "mine", "num_heads": 2}).encode(),
        ".safetensors": safetensors.numpy.save({"W": np.ones(2)}),
        ".html": b"<!doctype html><title>jax-extract: my notes</title>",
        ".csv": b"width,heads\n1,2\n",
        ".png": png.getvalue(),
        ".npy": npy.getvalue(),
    }


@pytest.mark.parametrize("command", ["extract", "export", "sweep"])
def test_foreign_files_survive_every_command(command, result, checkpoint, tmp_path):
    result.save(tmp_path / "R")
    arguments = {
        "extract": ("extract", checkpoint, "--max-queries", 0),
        "export": ("export", tmp_path / "R"),
        "sweep": SWEEP,
    }[command]
    cli(*arguments, "--out", tmp_path / "first")
    ours, alike, outcomes = list(contents(tmp_path / "first")), look_alikes(), set()
    others = ["notes.txt", "d/mine", "sub/result.json", ".jax-extract-mine/note", ".hidden"]
    for seed in range(14):
        rng, folder = np.random.default_rng(seed), tmp_path / f"case{seed}"
        shutil.copytree(tmp_path / "first", folder) if seed % 4 else folder.mkdir()
        names = [*rng.choice(others, 2, False), *rng.choice(ours, rng.integers(3), False)]
        foreign = {}
        for name in names:
            data = alike.get(Path(name).suffix) if rng.random() < 0.7 else None
            foreign[name] = data or rng.bytes(40)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(foreign[name])
        force = ["--force"] if command != "sweep" and seed % 5 else []
        outcome = cli(*arguments, "--out", folder, *force)
        assert foreign.items() <= contents(folder).items()
        assert "unexpected" not in outcome.stderr
        outcomes.add(outcome.exit_code == 2)
    assert outcomes == {True, False}


@posix
def test_a_link_under_one_of_our_names_is_left_alone(result, tmp_path):
    result.save(tmp_path / "R")
    (tmp_path / "R" / "report.html").rename(tmp_path / "kept.html")
    (tmp_path / "R" / "report.html").symlink_to(tmp_path / "kept.html")
    with pytest.raises(FileExistsError, match=r"report\.html was not written"):
        result.save(tmp_path / "R", force=True)


def test_an_export_does_not_go_over_its_own_source(result, tmp_path):
    jx.export(result, tmp_path / "ex")
    result.save(tmp_path / "ex" / "result")
    before = contents(tmp_path)
    outcome = cli("export", tmp_path / "ex" / "result", "--out", tmp_path / "ex", "--force")
    assert (outcome.exit_code, contents(tmp_path)) == (2, before)


def test_force_replaces_a_result_of_the_first_release(result, tmp_path):
    shutil.copytree(FIXTURES / "format1_mpmath", tmp_path / "R")
    result.save(tmp_path / "R", force=True)
    assert jx.compare(jx.load(tmp_path / "R").model, result.model) == 0


def test_an_export_without_a_manifest_is_left_alone_and_still_opens(result, tmp_path):
    old = contents(shutil.copytree(FIXTURES / "export_without_manifest", tmp_path / "E"))
    with pytest.raises(FileExistsError, match="move it away"):
        jx.export(result, tmp_path / "E", force=True)
    assert contents(tmp_path / "E") == old
    assert cli_json("inspect", tmp_path / "E")["layers"]


def test_an_old_residual_term_does_not_outlive_its_export(result, tmp_path):
    assert jx.export(result, tmp_path / "E").skip
    jx.export(jx.extract(batched(gaussian(2, 1, 0))), tmp_path / "E", force=True)
    assert not (tmp_path / "E" / "skip.npy").exists()


@pytest.mark.parametrize("out", ["/", "model.msgpack/R", "loop", "loop/R", "x" * 300, "/proc/R"])
@posix
def test_a_bad_destination_is_refused_before_any_query(out, checkpoint, monkeypatch, no_queries):
    monkeypatch.chdir(checkpoint.parent)
    Path("loop").symlink_to("loop")
    outcome = cli("extract", checkpoint, "--out", out)
    assert (outcome.exit_code, len(outcome.stderr.splitlines())) == (2, 1)
    assert "unexpected" not in outcome.stderr


def test_the_working_directory_and_a_mount_point_are_filled_in_place(
    checkpoint, tmp_path, monkeypatch
):
    folder, rename = tmp_path / "volume", Path.rename
    (folder / "lost+found").mkdir(parents=True)

    def within_the_volume(source, target):
        assert all(folder in Path(path).parents for path in (source, target))
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", within_the_volume)
    monkeypatch.chdir(folder)
    for force in ([], ["--force"]):
        assert cli("extract", checkpoint, "--out", ".", *force).exit_code == 0
    shown = {name for name in os.listdir() if not name.startswith(".")}
    assert shown == {"lost+found", "result.json", "arrays.safetensors", "report.html"}


def test_a_finished_run_is_saved_elsewhere_if_its_folder_fails(checkpoint, tmp_path, monkeypatch):
    extract = jx.extract

    def then_spoil(*arguments, **options):
        (tmp_path / "R").write_text("in the way")
        return extract(*arguments, **options)

    monkeypatch.setattr(jx, "extract", then_spoil)
    monkeypatch.chdir(tmp_path)
    found = cli_json("extract", checkpoint, "--out", "R", status=2)
    assert found["ok"]
    assert jx.load(found["saved"]).ok
    assert (tmp_path / "R").read_text() == "in the way"


@pytest.mark.parametrize("accident", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize(
    ("step", "call"), [("write_text", 1), *(("rename", k) for k in range(1, 7))]
)
def test_an_accident_harms_no_earlier_result_and_leaves_no_half(
    accident, step, call, result, tmp_path, monkeypatch
):
    shutil.copytree(FIXTURES / "format1_float", tmp_path / "R")
    monkeypatch.setattr("jax_extract.results.report.render", lambda *arguments: "page")
    before, original, calls = contents(tmp_path), getattr(Path, step), []

    def failing(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            raise accident
        return original(*arguments, **options)

    monkeypatch.setattr(Path, step, failing)
    with pytest.raises(type(accident)):
        dataclasses.replace(result, seed=7).save(tmp_path / "R", force=True)
    assert contents(tmp_path) == before
    assert len(os.listdir(tmp_path / "R")) == 2


KILLED = """
import os, signal, sys
from pathlib import Path
from jax_extract.disk.destination import Destination
rename, calls = Path.rename, []
def dying(*arguments):
    calls.append(None)
    if len(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(*arguments)
Path.rename = dying
with Destination(Path(sys.argv[1]), ("a", "b"), lambda folder: ["a", "b"], True).writing() as new:
    new.mkdir()
    for name in "ab":
        (new / name).write_text("new")
"""


@posix
@pytest.mark.parametrize("call", range(1, 6))
def test_the_next_run_undoes_and_clears_a_killed_save(call, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("old")
    process = start_python(KILLED, tmp_path, call)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    staging.clear_abandoned(tmp_path)
    assert contents(tmp_path) == {"a": b"old", "b": b"old"}


def test_a_removal_that_is_cut_short_is_taken_up_again(tmp_path, monkeypatch):
    unlink = os.unlink

    def interrupted(path, **options):
        if Path(path).name == "large":
            raise KeyboardInterrupt
        unlink(path, **options)

    def write():
        with staging.scratch_in(tmp_path) as scratch:
            (scratch / "new").mkdir()
            (scratch / "new" / "large").write_text("weights")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(os, "unlink", interrupted)
        write()
    staging.clear_abandoned(tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_live_writers_scratch_is_not_cleared(tmp_path):
    with staging.scratch_in(tmp_path) as scratch:
        staging.clear_abandoned(tmp_path)
        assert scratch.exists()


def test_only_handles_that_can_write_are_synced(result, tmp_path, monkeypatch):
    """Windows refuses the others."""
    synced = []
    monkeypatch.setattr(os, "fsync", lambda handle: synced.append(os.write(handle, b"")))
    result.save(tmp_path / "R")
    assert len(synced) >= 3


@posix
@pytest.mark.parametrize("command", ["export", "sweep"])
def test_a_file_size_limit_gives_one_line_and_keeps_the_old_files(command, tmp_path):
    jx.extract(batched(gaussian(40, 1, 0))).save(tmp_path / "R")
    arguments = ("export", tmp_path / "R", "--force") if command == "export" else SWEEP
    assert cli(*arguments, "--out", tmp_path / "out").exit_code == 0
    before = contents(tmp_path / "out")
    code = """
import resource, jax_extract.cli, jax_extract.disk.destination
jax_extract.disk.destination._PROBE_BYTES = 1
resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
jax_extract.cli.main()
"""
    process = start_python(code, *arguments, "--out", tmp_path / "out")
    (line,) = process.communicate()[1].splitlines()
    assert (process.returncode, contents(tmp_path / "out")) == (2, before)
    assert "too large" in line


@posix
@pytest.mark.parametrize(
    ("number", "moment"),
    [
        (signal.SIGINT, "event == 'import' and details[0] == 'jaxlib'"),
        (signal.SIGTERM, "event == 'open' and str(details[0]).endswith('new/result.json')"),
    ],
)
def test_a_signal_gives_one_line_and_leaves_nothing(number, moment, checkpoint, tmp_path):
    code = f"""
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, details: {moment} and os.kill(os.getpid(), {int(number)}))
from jax_extract.cli import main
main()
"""
    process = start_python(code, "extract", checkpoint, "--max-queries", 0, "--out", tmp_path / "R")
    assert process.communicate()[1] == "Interrupted.\n"
    assert (process.returncode, os.listdir(tmp_path)) == (128 + number, [checkpoint.name])


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/a/b\n", "a/memory.max"), ("4:cpu,memory:/docker/x\n", "memory/memory.limit_in_bytes")],
)
def test_a_containers_memory_limit_is_honoured(groups, file, tmp_path, monkeypatch):
    limits = {"proc/self/cgroup": groups, "sys/fs/cgroup/a/b/memory.max": "max\n"}
    for name, text in (limits | {f"sys/fs/cgroup/{file}": f"{2**28}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_SYSTEM", tmp_path)
    result = jx.extract(jx.Oracle.from_batched(np.sum, width=4096), throw=False)
    assert result.status is jx.Status.LIMIT_EXCEEDED
    assert "has 0.2 GiB" in result.message


HOST = """
import sys, jax
address, rank, source, out = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
import jax_extract as jx
from jax.experimental.multihost_utils import sync_global_devices
result = jx.load(source)
for exporter in (0, 1):
    if jax.process_index() == exporter:
        jx.export(result, f"{out}/from{exporter}")
sync_global_devices("ready")
jx.export(result, f"{out}/both")
"""


def test_export_from_either_host_or_from_both(result, tmp_path, free_address):
    result.save(tmp_path / "R")
    hosts = [
        start_python(HOST, free_address, rank, tmp_path / "R", tmp_path, JAX_PLATFORMS="cpu")
        for rank in range(2)
    ]
    try:
        list(map(finish, hosts))
    finally:
        list(map(subprocess.Popen.kill, hosts))
    X = np.random.default_rng(0).normal(size=(4, 3, 2))
    for name in ("from0", "from1", "both"):
        answers = jx.Oracle.from_checkpoint(tmp_path / name)(X) + X[:, -1] @ result.model.skip
        np.testing.assert_allclose(answers, result.model(X), atol=1e-9)
        assert not list((tmp_path / name).glob(".*"))
