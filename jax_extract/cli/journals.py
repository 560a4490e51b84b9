"""The journals that `extract --python` keeps in its output folder, unless told otherwise.

Each run has a folder of its own under `journal/`, named by a checksum of its settings and a
number. None is ever removed. A run goes on from an unfinished journal that recognises its function,
and otherwise starts a new one.
"""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax_extract as jx
from jax_extract.cli import terminal
from jax_extract.disk import files
from jax_extract.engine.journal import NAME as ANSWERS

FOLDER = "journal"

_FINISHED = "finished"
"""An empty file in a journal's folder, made once the result of a finished run has been saved."""

_STOPPED_EARLY = (
    jx.Status.BUDGET_SPENT,
    jx.Status.LIMIT_EXCEEDED,
    jx.Status.NON_FINITE_ANSWER,
    jx.Status.WRONG_SHAPE,
)
"""These end a run before any verdict, as an interruption does, so its journal stays unfinished."""


@dataclasses.dataclass(frozen=True)
class Journals:
    """The journals of one function under one set of distortions, in the output folder `out`."""

    out: Path
    checksum: str

    @classmethod
    def of(cls, out: str, settings: dict[str, Any]) -> Self:
        """`settings` holds all that shapes an answer. Clean answers would pass for noisy ones."""
        checksum = hashlib.sha256(files.to_json(settings).encode()).hexdigest()[:8]
        return cls(files.absolute(out), checksum)

    def behind_stopped_result(self) -> Path | None:
        """Finds the unfinished journal that the result in the folder came from, if there is one."""
        try:
            name = jx.load(self.out).source.get("journal")
        except (OSError, ValueError):
            return None
        return next((each for each in self._unfinished() if self.name_of(each) == name), None)

    def run(
        self, extract: Callable[[Path], jx.Result], before_another: Callable[[], object]
    ) -> tuple[jx.Result, Path]:
        """Calls `extract` with the journal that suits, and returns its result and that journal.

        `before_another` is called before any journal but the one behind the folder's result is
        used. It raises if that result must not be replaced.
        """
        own = self.behind_stopped_result()
        for journal in sorted(self._unfinished(), key=lambda each: each != own):
            if journal != own:
                before_another()
            try:
                return extract(journal), journal
            except ValueError as error:
                # Only a journal's own refusals, of another function or of damage, start so.
                if not str(error).startswith(str(journal / ANSWERS)):
                    raise
            terminal.tell(f"{journal} is kept, but not used: it does not match the function.")
        before_another()
        journal = self._folder(max(self._numbers(), default=0) + 1)
        return extract(journal), journal

    def name_of(self, journal: Path) -> str:
        return journal.relative_to(self.out).as_posix()

    def _folder(self, number: int) -> Path:
        return self.out / FOLDER / f"{self.checksum}-{number}"

    def _numbers(self) -> list[int]:
        folders = (self.out / FOLDER).glob(f"{self.checksum}-*")
        endings = (folder.name.partition("-")[2] for folder in folders)
        return [int(ending) for ending in endings if ending.isdecimal()]

    def _unfinished(self) -> list[Path]:
        """The newest comes first."""
        folders = map(self._folder, sorted(self._numbers(), reverse=True))
        return [folder for folder in folders if not (folder / _FINISHED).exists()]


def close(journal: Path, result: jx.Result) -> None:
    """Marks the journal of a run that reached a verdict, so that `--force` asks afresh.

    Under a budget any failure may be for want of queries, and a larger one should go on from there.
    """
    stopped_early = result.status in _STOPPED_EARLY or result.settings["max_queries"] is not None
    if result.ok or not stopped_early:
        (journal / _FINISHED).touch()
