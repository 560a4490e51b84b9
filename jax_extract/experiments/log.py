"""A sweep's log. Its state is in trials.sqlite, and trials.csv is a copy for people to read.

The database has a row for each trial, and a record of what each target's label stands for. A
trials.csv is read only once, in a folder that has no database. One that differs from our copy has
been edited or saved by someone else, so it is kept under another name.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_extract.disk import files
from jax_extract.engine import progress
from jax_extract.experiments import trials_csv
from jax_extract.experiments.settings import COLUMNS, Row, Trial

DATABASE = "trials.sqlite"
_ADD_ROW = f"INSERT INTO trials VALUES ({', '.join(f':{name}' for name in COLUMNS)})"
_RECORD_TARGET = "INSERT OR REPLACE INTO targets VALUES (?, ?)"


class Log:
    """An open log.

    Attributes:
        rows: The trials so far, in the order in which they ran.
        labels: The targets that had rows when the log was opened.
        targets: By label, a function's fingerprint or a checkpoint's checksum, where recorded.
    """

    def __init__(self, database: sqlite3.Connection, copy: Path) -> None:
        self._database = database
        self._copy = copy
        stored = database.execute(f"SELECT {', '.join(COLUMNS)} FROM trials ORDER BY rowid")
        self.rows = [Row(**dict(zip(COLUMNS, values, strict=True))) for values in stored]
        self.labels = list(dict.fromkeys(row.target for row in self.rows))
        records = database.execute("SELECT label, record FROM targets ORDER BY rowid")
        self.targets = {label: json.loads(record) for label, record in records}

    def add(self, row: Row) -> None:
        """Keeps a trial's row."""
        self._database.execute(_ADD_ROW, dataclasses.asdict(row))
        self.rows.append(row)
        with self._copy.open("ab") as file:
            file.write(trials_csv.lines([row]))

    def record_target(self, label: str, record: Any) -> None:
        """Keeps what a label stands for."""
        self._database.execute(_RECORD_TARGET, (label, json.dumps(record)))

    def write_copy(self) -> None:
        """Brings trials.csv up to date. A log of that name with other content is kept aside."""
        wanted = trials_csv.HEADER + trials_csv.lines(self.rows)
        present = files.read_bytes(self._copy) if os.path.lexists(self._copy) else b""
        if present == wanted:
            return
        if present:
            trials_csv.find_header(self._copy)  # Any other file is refused, and stays as it is.
            names = (self._copy.with_stem(f"trials-kept-{number}") for number in itertools.count(1))
            kept = self._copy.rename(next(name for name in names if not os.path.lexists(name)))
            progress.tell(
                f"{self._copy} was edited, saved again or cut short, so it is kept as {kept.name} "
                f"and written afresh. Edits count only in a folder that has no {DATABASE}."
            )
        self._copy.write_bytes(wanted)


@contextlib.contextmanager
def open_log(folder: Path, trials: list[Trial]) -> Iterator[Log]:
    """Opens or starts the log in a folder, and keeps other sweeps from it meanwhile.

    `trials` are those that the command asks for, which help to read a trials.csv.
    """
    path = folder / DATABASE
    copy = folder / "trials.csv"
    folder.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(path):
        files.require_regular(path)
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")  # Holds the next lock until closed.
            database.execute("BEGIN EXCLUSIVE")
            if not database.execute("SELECT * FROM sqlite_master").fetchall():
                _create(database, copy, trials)
            database.execute("COMMIT")  # From here on, each statement is committed as it runs.
            log = Log(database, copy)
            log.write_copy()
            yield log
            log.write_copy()  # Someone may have saved over it while the trials ran.
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise ValueError(f"another sweep, or another program, is using {path}") from None
        remedy = "if it is damaged, move it away to resume from trials.csv"
        raise OSError(f"cannot use {path}: {error}; {remedy}") from error


def _create(database: sqlite3.Connection, copy: Path, trials: list[Trial]) -> None:
    """Makes the tables, and fills them from any log that the folder already has."""
    database.execute(f"CREATE TABLE trials ({', '.join(COLUMNS)})")
    database.execute("CREATE TABLE targets (label PRIMARY KEY, record)")
    if os.path.lexists(copy) and files.require_regular(copy):
        database.executemany(_ADD_ROW, map(dataclasses.asdict, trials_csv.read(copy, trials)))
