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
