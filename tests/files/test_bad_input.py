"""A user's mistake, or a damaged file, gets one line and exit status 2."""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from flax import serialization

import jax_extract as jx
from files import fuzzer
from jax_extract.checkpoints.running.target import open_target
from jax_extract.experiments import sweep
from support import cli

FIXTURES = Path(__file__).parents[1] / "fixtures"


def refusal(*arguments):
    outcome = cli(*arguments)
    (line,) = outcome.stderr.splitlines()
    assert outcome.exit_code == 2
    assert not line.startswith("error: unexpected")
    return line


def assert_read_or_refused(read, path, damage):
    """The whole file is read. Damaged, it is read or refused in one line, and nothing else."""
    read()
    refusals = []
    for seed in range(15):
        with fuzzer.damaged(path, damage, seed):
            try:
                read()
            except (ValueError, OSError) as error:
                refusals.append(str(error))
    assert refusals
    assert [each for each in refusals if "\n" in each] == []


def test_damaged_checkpoints(tmp_path):
    for name, damage in fuzzer.write_checkpoints(tmp_path).items():
        path = tmp_path / Path(name).parts[0]
        assert_read_or_refused(
            lambda path=path: open_target(path, layer=0).truth(), tmp_path / name, damage
        )


@pytest.mark.parametrize("fixture", ["format1_float", "format1_mpmath"])
def test_damaged_results(fixture, tmp_path):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "R")
    files = {"result.json": fuzzer.damaged_json, "arrays.safetensors": fuzzer.damaged_safetensors}
    for name, damage in files.items():
        assert_read_or_refused(lambda: jx.load(folder), folder / name, damage)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"settings": {}}, "missing required field `tolerance`"),
        ({"source": None}, "got `null` - at `$.source`"),
        ({"model": None}, "model is null"),
        ({"error_estimate": None}, "error_estimate"),
        ({"error_estimate": 0.5}, "error_estimate"),
        ({"heads": 3}, "heads"),
        ({"ok": False}, "ok does not agree"),
    ],
)
def test_an_edited_result(change, words, checkpoint, tmp_path):
    record = shutil.copytree(FIXTURES / "format1_float", tmp_path / "R") / "result.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    assert words in refusal("export", tmp_path / "R", "--out", tmp_path / "E")
    assert words in refusal("verify", tmp_path / "R", checkpoint)


def test_deeply_nested_json(tmp_path):
    (tmp_path / "result.json").write_text("[" * 100_000)
    assert "nested too deeply" in refusal("export", tmp_path, "--out", tmp_path / "E")


def npy_header(shape):
    header = io.BytesIO()
    claims = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, claims)
    return header.getvalue()


@pytest.mark.parametrize(
    ("kernel", "out", "words"),
    [
        ((0, 4, 2, 2), (0, 2, 2, 4), "empty"),
        ((10**10, 4, 2, 0), (10**10, 2, 0, 4), "empty"),
        ((10**10, 4, 2, 2), (10**10, 2, 2, 4), "claims the shape"),
    ],
)
def test_kernels_with_absurd_shapes(kernel, out, words, tmp_path):
    with zipfile.ZipFile(tmp_path / "model.npz", "w") as archive:
        for part in ("query", "key", "value", "out"):
            archive.writestr(f"{part}/kernel.npy", npy_header(out if part == "out" else kernel))
    assert words in refusal("extract", tmp_path / "model.npz", "--out", tmp_path / "R")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("extract", "model.msgpack", "--out", "R", "--readout", "huge.npy"), "claims the shape"),
        (("extract", "model.msgpack", "--out", "R", "--readout", "short.txt"), "holds 5 numbers"),
        (("extract", "model.msgpack", "--out", "R", "--readout", "model.msgpack"), "not a .npy"),
        (("extract", "model.msgpack", "--out", "R", "--heads", 128), "--digits"),
        (("extract", "model.msgpack", "--out", "R", "--seed", "x"), "--seed"),
        (("extract", "model.msgpack", "--output", "R"), "--output"),
        (("extract", "model.msgpack"), "--out"),
        (("extarct",), "extarct"),
        (("--version",), "--version"),
        (("sweep", "--out", "S", "--seeds", 10**9), "limit"),
        (("inspect", os.devnull), "not a regular file"),
    ],
)
def test_mistakes_on_the_command_line(arguments, words, checkpoint, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)
    Path("huge.npy").write_bytes(npy_header((10**12,)))
    np.savetxt("short.txt", np.ones(5))
    assert words in refusal(*arguments)


@pytest.mark.parametrize("command", ["", "demo", "inspect", "extract", "verify", "export", "sweep"])
def test_help(command):
    outcome = cli(*command.split(), "--help")
    assert outcome.exit_code == 0
    assert "Usage" in outcome.stdout


def test_floats_refuse_far_too_many_heads_before_any_query():
    oracle = jx.Oracle.from_batched(pytest.fail, width=3)
    result = jx.extract(oracle, jx.Interpolation(heads=128), throw=False)
    assert result.status is jx.Status.INSUFFICIENT_PRECISION


def test_a_bias_that_is_not_stacked_like_its_kernel(weights, tmp_path):
    for arrays in weights.values():
        arrays["kernel"] = np.stack([arrays["kernel"]] * 5)
    (tmp_path / "model").write_bytes(serialization.to_bytes(weights))
    assert "stacked" in refusal("extract", tmp_path / "model", "--out", tmp_path / "R")


NOISE = ("--noise", "0,3.162e-6", "--relative-noise")
SWEEP = ("sweep", "--width", 1, "--heads", 1, "--method", "isolation", *NOISE)
HEADER = "width,heads,method,precision,noise,seed,error,ok,status,error_estimate,residual,queries,"
LOG = f"""{HEADER}check_queries,seconds
1,1,isolation,float64,0.0,0,1e-15,True,recovered,1e-14,1e-15,900,600,0.25
1,1,isolation,float64,3.162e-06,0,inf,False,budget_spent,inf,inf,900,600,0.5
"""
EXCEL = LOG.replace("0.0,", "0,").replace("3.162e-06", "3.16E-06").replace("True", "TRUE")
SAVED = {
    "as the first release wrote it": LOG.encode(),
    "Excel": EXCEL.replace("\n", "\r\n").encode("utf-8-sig"),
    "German Excel": EXCEL.replace(",", ";").replace(".", ",").replace("TRUE", "WAHR").encode(),
    "Unicode text": EXCEL.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "classic Mac": LOG.replace("\n", "\r").encode(),
    "no last line ending": LOG.rstrip().encode(),
    "quoted": "".join(f'"{row}"\n'.replace(",", '","') for row in LOG.split()).encode(),
    "title and empty rows": f"Résumé\n{LOG},,,,,,,,,,,,,\n\n".encode("cp1252"),
    "a column of notes": "".join(f"note,{row}\n" for row in LOG.split()).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_resumes_however_it_was_saved(form, tmp_path, monkeypatch):
    (tmp_path / "trials.csv").write_bytes(SAVED[form])
    ran, run_trial = [], sweep.run_trial
    monkeypatch.setattr(sweep, "run_trial", lambda trial: ran.append(trial) or run_trial(trial))
    monkeypatch.setattr("jax_extract.experiments.folder.write", lambda *arguments: [])
    for _ in range(2):
        assert "3 of 4" in cli(*SWEEP, "--seeds", 2, "--out", tmp_path).stdout
    assert [trial.seed for trial in ran] == [1, 1]
    assert (tmp_path / "trials.csv").read_bytes().startswith(SAVED[form])


def test_a_row_cut_short_anywhere_is_kept_and_counts_only_with_all_its_cells(tmp_path):
    path, trials = tmp_path / "trials.csv", [sweep.Trial(1, 1, "isolation", "float64", 0.0, 0)]
    sweep.run_sweep(trials, path, lambda: None)
    whole = path.read_text()
    for cut in range(whole.index("\n") + 2, len(whole)):
        path.write_text(whole[:cut])
        for _ in range(2):
            assert len(sweep.run_sweep([], path, lambda: None)) == (cut > whole.rindex(","))
        assert path.read_text().startswith(whole[:cut])
    path.write_text(whole[:-30])
    assert len(sweep.run_sweep(trials, path, lambda: None)) == 1


WITH_NOTES = SAVED["a column of notes"].decode()
OURS = LOG.replace(",0.25", ",2.500000e-01").replace(",0.5", ",5.000000e-01")
WHOLE_ROW = "1,1,isolation,float64,0.0,7,1e-15,True,recovered,1e-14,1e-15,900,600,"


@pytest.mark.parametrize(
    ("text", "trials"),
    [
        (OURS + WHOLE_ROW + "3", 3),
        (OURS + WHOLE_ROW + "0.25", 3),
        (OURS + WHOLE_ROW, 3),
        (OURS + "42", 2),
        (OURS + "8,4,fit", 2),
        (WITH_NOTES + "try more seeds next", 2),
        (WITH_NOTES + "# a comment", 2),
    ],
    ids=lambda value: str(value)[-12:],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_last_line_with_no_ending_is_never_deleted(text, trials, encoding, tmp_path):
    path = tmp_path / "trials.csv"
    path.write_bytes(text.encode(encoding))
    for _ in range(2):
        assert len(sweep.run_sweep([], path, lambda: None)) == trials
    assert path.read_bytes().startswith(text.encode(encoding))


def test_a_log_cut_in_the_middle_of_a_character_resumes(tmp_path):
    path = tmp_path / "trials.csv"
    path.write_bytes(f"{LOG}1,1,iso".encode("utf-16")[:-1])
    assert len(sweep.run_sweep([], path, lambda: None)) == 2
    assert path.read_text("utf-16") == f"{LOG}1,1,iso # cut short\n"


def test_a_blank_cell_is_named_with_its_file_and_row(tmp_path):
    (tmp_path / "trials.csv").write_text(LOG.replace("0,inf,F", "0,,F"))
    assert "trials.csv, row 3: error cannot be blank" in refusal(*SWEEP, "--out", tmp_path)
