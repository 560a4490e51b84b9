import csv

import pytest

from support import cli


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("jax_extract.experiments.plots.draw", lambda *arguments: {})


@pytest.fixture
def swept(tmp_path):
    """Runs a sweep into the folder S, and gives the rows of one of its tables."""

    def run(*arguments, table="trials.csv"):
        outcome = cli("sweep", "--out", tmp_path / "S", *arguments)
        assert outcome.exit_code == 0, outcome.output
        return list(csv.DictReader((tmp_path / "S" / table).read_text().splitlines()))

    return run


@pytest.fixture
def serve(monkeypatch):
    """Makes `--python` load a given function, whatever name it is given."""

    def use(function):
        monkeypatch.setattr("jax_extract.cli.function.load", lambda name: function)

    return use
