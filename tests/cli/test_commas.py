"""Options as people type them: in any case, with spaces, and with commas of every meaning."""

import csv

import pytest

import jax_extract as jx
from jax_extract.checkpoints.files.assumptions import Assumptions, from_flags
from support import cli, cli_json

SMALL = {"--width": 2, "--heads": 1, "--method": "auto", "--max-queries": 0, "--seeds": 1}


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Runs a sweep that asks no query, and gives its outcome and the rows of its log."""
    monkeypatch.setattr("jax_extract.experiments.folder.write", lambda *arguments: [])

    def run(*options):
        others = [word for pair in SMALL.items() if pair[0] not in options for word in pair]
        outcome = cli("sweep", "--out", tmp_path / "S", *others, *options)
        if not (tmp_path / "S").exists():
            return outcome, []
        return outcome, list(csv.DictReader((tmp_path / "S/trials.csv").read_text().splitlines()))

    return run


@pytest.mark.parametrize(
    ("options", "column", "values"),
    [
        (("--width", "3,8"), "width", "3 8"),
        (("--width", "64,128"), "width", "64 128"),
        (("--width", "3,", "8"), "width", "3 8"),
        (("--width=3,", "8,", "9"), "width", "3 8 9"),
        (("--noise", "0,1e-6"), "absolute_noise", "0.0 1e-06"),
        (("--noise", "None,1E-6,1e-3"), "absolute_noise", "0.0 1e-06 0.001"),
        (("--noise", "0,0.5"), "absolute_noise", "0.0 0.5"),
        (("--noise", "0, 5"), "absolute_noise", "0.0 5.0"),
        (("--precision", "60,100"), "precision", "60 100"),
        (("--precision", "Float32, FLOAT64"), "precision", "float32 float64"),
        (("--round-decimals", "0,1"), "round_decimals", "0 1"),
        (("--max-queries", "1, 100"), "max_queries", "1 100"),
        (("--max-token-norm", "2,4,8"), "max_token_norm", "2.0 4.0 8.0"),
        (("--method", "Isolation, FIT"), "method", "isolation fit"),
    ],
)
def test_honest_lists(options, column, values, sweep):
    outcome, rows = sweep(*options)
    assert outcome.exit_code == 0, outcome.output
    assert list(dict.fromkeys(row[column] for row in rows)) == values.split()


@pytest.mark.parametrize(
    ("option", "text", "spellings"),
    [
        ("--noise", "0,001", ["0.001"]),
        ("--noise", "0,5", ["0.5", '"0, 5"']),
        ("--noise", "0,1,0,5", ["0.1,0.5"]),
        ("--noise", "0,01, 0,1", ["0.01, 0.1"]),
        ("--absolute-noise", "2,5e-3", ["2.5e-3", '"2, 5e-3"']),
        ("--tolerance", "none,0,05", ["none,0.05"]),
        ("--max-queries", "10,000", ["10000"]),
        ("--max-queries", "1,500", ["1500", '"1, 500"']),
        ("--max-queries", "none,2,500,000", ["none,2500000"]),
        ("--max-queries", "10, 000", ["no leading zero"]),
        ("--max-token-norm", "1,500", ["1500", "1.500", '"1, 500"']),
        ("--max-token-norm", "none,2,5", ["none,2.5", '"none, 2, 5"']),
        ("--max-token-norm", "1,5,2,5", ["1.5,2.5"]),
        ("--width", "1,024", ["1024"]),
        ("--width", "1,280", ["1280", '"1, 280"']),
        ("--precision", "1,000", ["1000"]),
        ("--seeds", "1,000", ["write 1000"]),
    ],
)
def test_a_comma_with_another_meaning_stops_a_sweep(option, text, spellings, sweep):
    outcome, rows = sweep(option, text)
    (line,) = outcome.stderr.splitlines()
    assert (outcome.exit_code, rows) == (2, [])
    assert [words for words in (option, text, *spellings) if words not in line] == []


@pytest.mark.parametrize(
    ("option", "text", "advice"),
    [
        ("--max-queries", "10,000", "write 10000"),
        ("--noise", "0,001", "write 0.001"),
        ("--max-token-norm", "1,500", "write 1500 or 1.500"),
        ("--seed", "1,2", "give one value"),
        ("--readout", "0,5", "a weight for each output"),
        ("--readout", "0,5,1,5,0,5,1,5,0,5,1,5", "a point for decimals"),
        ("--assume", "rotary=10,000", "no comma"),
    ],
)
def test_a_comma_in_one_value_stops_an_extraction(option, text, advice, checkpoint, tmp_path):
    outcome = cli("extract", checkpoint, "--out", tmp_path / "R", option, text)
    (line,) = outcome.stderr.splitlines()
    assert (outcome.exit_code, (tmp_path / "R").exists()) == (2, False)
    assert text.rpartition("=")[2] in line
    assert advice in line


def test_other_commands_name_the_fix_too(checkpoint):
    assert "write 1000" in cli("inspect", checkpoint, "--step", "1,000").stderr
    assert "write 1000" in cli("verify", "R", checkpoint, "--digits=1,000").stderr


def test_any_letter_case(checkpoint, tmp_path):
    options = (
        "--precision Float32 --device CPU --method Fit --readout All --scope Attention "
        "--noise 1E-9 --noise-kind Bounded --assume SCALE=1 --Max-Queries 0"
    )
    found = cli_json("Extract", checkpoint, "--out", tmp_path / "R", *options.split(), status=1)
    oracle = found["settings"]["oracle"]
    assert (found["method"], oracle["dtype"], oracle["outputs"]) == ("fit", "float32", 6)
    assert found["source"]["assume"] == {"scale": 1}
    assert found["saved"] == str(tmp_path / "R")


def test_a_readout_with_spaces(checkpoint, tmp_path):
    options = ("--readout", "0,", "0.5,", "1, 0, 0, -2", "--max-queries", 0)
    cli_json("extract", checkpoint, *options, "--out", tmp_path / "R", status=1)
    assert jx.load(tmp_path / "R").readout.tolist() == [0, 0.5, 1, 0, 0, -2]


def test_assumptions_with_spaces_and_capitals():
    flags = ["Ignore=a, B", "ignore = c ,d, heads=3", "NORM-KIND=RMS", "layout=Flax", "norm=Ln_1"]
    assume = Assumptions.of(from_flags([*flags, "out=Wo:Hk, o"]))
    assert all(map(assume.ignores, "aBcd"))
    assert (assume.heads, assume.norm_kind, assume.layout) == (3, "rms", "flax")
    assert (assume.norm, assume.out) == ("Ln_1", "Wo:Hk, o")
