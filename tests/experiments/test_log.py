"""A sweep's log: the database, its copy trials.csv, and the import of a log that has no database.

Release 0.2.0 wrote the folder in fixtures/, with the three commands in `RELEASED`.
"""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from jax_extract.experiments import sweep
from support import cli, contents

pytestmark = pytest.mark.usefixtures("no_plots")

FIXTURES = Path(__file__).with_name("fixtures")
SHAPE = ("--width", 2, "--heads", 1, "--method", "isolation", "--max-length", 8)
NOISES = (*SHAPE, "--noise", "0,3.162e-6", "--relative-noise", "--seeds", 2)
NO_QUERIES = ("--max-queries", 0, "--seeds", 1)
RELEASED = (
    NOISES,
    ("demo:attention", "--round-digits", 6, *NO_QUERIES),
    ("--python", "box:ask", "--width", 1, "--max-length", 8, *NO_QUERIES),
)
LOG = (FIXTURES / "release_0.2.0" / "trials.csv").read_text()


def ask(X):
    weights = np.exp(0.7 * (X - X[:, -1:])[..., 0] * X[:, -1])
    return 2 * np.sum(weights * X[..., 0], axis=1) / weights.sum(axis=1)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "S").mkdir()
    return tmp_path / "S"


@pytest.fixture
def no_trials(monkeypatch):
    monkeypatch.setattr(sweep, "run_trial", lambda target, trial: pytest.fail(f"{trial} ran"))


def refusal(folder, *arguments):
    outcome = cli("sweep", "--out", folder, *arguments)
    (line,) = outcome.stderr.splitlines()
    assert outcome.exit_code == 2
    return line


def test_a_released_log_is_imported_whole_and_only_its_function_runs_again(folder, swept, serve):
    shutil.copytree(FIXTURES / "release_0.2.0", folder, dirs_exist_ok=True)
    serve(ask)
    assert [len(swept(*command)) for command in RELEASED] == [6, 6, 7]
    assert not list(folder.glob("trials-kept-*"))
    (folder / "trials.csv").unlink()
    swept(*NOISES)
    assert (folder / "trials.csv").read_text().startswith(LOG)


def test_a_released_folder_is_extended_and_its_tables_and_plots_are_replaced(folder, swept):
    shutil.copytree(FIXTURES / "release_0.2.0", folder, dirs_exist_ok=True)
    Figure((0.1, 0.1)).savefig(folder / "error.png", metadata={"Software": "jax-extract sweep"})
    assert len(swept(*SHAPE, *NO_QUERIES, table="summary.csv")) == 4 + 1
    assert (folder / "trials.csv").read_text().startswith(LOG)
    assert not (folder / "error.png").exists()  # It was taken as ours, and no plot is drawn here.


def test_a_log_of_the_first_release_takes_later_settings(folder, swept):
    header = "width,heads,method,precision,noise,seed,error,ok,status,error_estimate,residual,"
    row = "2,1,isolation,float64,0.0,0,1e-15,True,recovered,1e-14,1e-15,9,6,0.25"
    (folder / "trials.csv").write_text(f"{header}queries,check_queries,seconds\n{row}\n")
    rows = swept(*SHAPE[:-2], "--seeds", 1, "--max-queries", "none,0")
    assert [(row["max_queries"], row["queries"]) for row in rows] == [("", "9"), ("0", "0")]


EXCEL = LOG.replace("0.0,", "0,").replace("3.162e-06", "3.16E-06").replace("True", "TRUE")
SAVED = {
    "Excel": EXCEL.replace("\n", "\r\n").encode("utf-8-sig"),
    "German Excel": EXCEL.replace(",", ";").replace(".", ",").replace("TRUE", "WAHR").encode(),
    "Unicode text": EXCEL.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "classic Mac": LOG.replace("\n", "\r").encode(),
    "no last line ending": LOG.rstrip().encode(),
    "quoted": "".join(f'"{row}"\n'.replace(",", '","') for row in LOG.splitlines()).encode(),
    "a title and empty rows": f"Résumé\n{LOG}{',' * 20}\n\n# to do\n".encode("cp1252"),
    "a column of notes": "".join(f"note,{row}\n" for row in LOG.splitlines()).encode(),
    "a row cut short": f"{LOG}2,1,isolation,flo".encode(),
    "cut inside a character": f"{LOG}2,1,iso".encode("utf-16")[:-1],
}


@pytest.mark.parametrize("form", SAVED)
def test_a_resaved_log_gives_the_same_rows_and_is_kept(form, folder, no_trials):
    (folder / "trials.csv").write_bytes(SAVED[form])
    outcome = cli("sweep", "--out", folder, *NOISES)
    assert (folder / "trials.csv").read_text() == LOG
    assert (folder / "trials-kept-1.csv").read_bytes() == SAVED[form]
    assert "trials-kept-1.csv" in outcome.stderr
    assert ("rounded" in outcome.stderr) == ("Excel" in form or "Unicode" in form)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (",9.442953086443434e-14,", ",,", "row 2: heads and error are blank only"),
        (",9.442953086443434e-14,", ",-1,", "cannot be negative"),
        (",561,", ",1.561,", "row 3: queries is 1.561"),
        (",561,", ",5,61,", "row 3: it has more or fewer cells"),
        (",1115,", ",many,", "queries"),
        ("budget_spent", "spent", "row 6"),
        ("isolation", "guess", "row 2: a method is one of"),
        (",tolerance,", ",my notes,", "one column each for tolerance"),
        ("width,heads", "my,own", "not a sweep's log"),
    ],
)
def test_a_log_that_cannot_be_read_is_named_with_the_cause_and_stays(old, new, words, folder):
    (folder / "trials.csv").write_text(LOG.replace(old, new))
    assert words in refusal(folder, *NOISES)
    assert (folder / "trials.csv").read_text() == LOG.replace(old, new)
    (folder / "trials.csv").write_text(LOG)
    assert "4 of 6" in cli("sweep", "--out", folder, *NOISES).stdout


def test_labels_stay_text_in_a_spreadsheet(folder, swept, serve):
    (folder / "trials.csv").write_text(LOG.replace("box:ask", "=1+1"))
    serve(ask)
    rows = swept("--python", '@a,"b".py:ask', "--width", 1, "--max-length", 2, *NO_QUERIES)
    assert [row["target"].split()[0] for row in rows[-2:]] == ["%3d1+1", "%40a%2c%22b%22.py:ask"]


def test_later_edits_are_kept_aside_and_count_once_the_database_is_deleted(folder, swept):
    command = *SHAPE, "--max-queries", 0, "--seeds", 2
    rows = swept(*command)
    header, first, _ = (folder / "trials.csv").read_text().splitlines()
    edits = [f"{header},notes\n{first},{note}\n" for note in ("good", "bad")]
    for edit in edits:
        (folder / "trials.csv").write_text(edit)
        assert swept(*command) == rows
    assert [path.read_text() for path in sorted(folder.glob("trials-kept-*"))] == edits

    (folder / "trials.csv").write_text(edits[0])
    (folder / "trials.sqlite").unlink()
    assert "Trials to run: 1." in cli("sweep", "--out", folder, *command).stderr


def test_a_file_of_another_kind_is_never_moved(folder, swept):
    swept(*SHAPE, *NO_QUERIES)
    (folder / "trials.csv").write_text("my,own\n1,2")
    assert "not a sweep's log" in refusal(folder, *SHAPE, *NO_QUERIES)
    assert (folder / "trials.csv").read_text() == "my,own\n1,2"


def test_someone_elses_database_stays_as_it_is(folder):
    with contextlib.closing(sqlite3.connect(folder / "trials.sqlite")) as database:
        database.execute("CREATE TABLE mine (notes)")
    before = contents(folder)
    assert "cannot use" in refusal(folder, *SHAPE)
    assert contents(folder) == before


def test_a_second_sweep_is_kept_out_and_each_row_is_written_as_it_ends(folder, swept, monkeypatch):
    run_trial = sweep.run_trial

    def beside_another(target, trial):
        assert "another sweep" in refusal(folder, *SHAPE)
        assert len((folder / "trials.csv").read_text().splitlines()) == 1 + trial.seed
        return run_trial(target, trial)

    monkeypatch.setattr(sweep, "run_trial", beside_another)
    assert len(swept(*SHAPE, "--max-queries", 0, "--seeds", 2)) == 2


def test_an_interrupted_sweep_resumes_with_no_row_lost_or_doubled(folder, swept, monkeypatch):
    command = *SHAPE, "--max-queries", 0, "--seeds", 4
    run_trial = sweep.run_trial
    seeds = []

    def interrupted(target, trial):
        seeds.append(trial.seed)
        if len(seeds) == 3:
            raise KeyboardInterrupt
        return run_trial(target, trial)

    monkeypatch.setattr(sweep, "run_trial", interrupted)
    assert cli("sweep", "--out", folder, *command).exit_code == 130
    assert [row["seed"] for row in swept(*command)] == ["0", "1", "2", "3"]
    assert seeds == [0, 1, 2, 2, 3]
