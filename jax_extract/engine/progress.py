"""Progress on stderr: a live line on a terminal, and a plain line now and then anywhere else.

The time left assumes that the queries still expected will cost what those so far did.
"""

import contextlib
import datetime
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

_SECONDS_BETWEEN_LINES = 10.0  # Off a terminal. A run of an hour then logs a few hundred.
_WORTH_ANNOUNCING = 10_000  # Fewer queries than this are over in seconds.
_LEAST_SHARE = 0.02  # Before this share of the queries, the time is mostly compilation.


class Progress:
    """How far a run has come. It is silent unless it is `shown`."""

    def __init__(self) -> None:
        self._console: Console | None = None
        self._started = time.monotonic()
        self._stage = "starting"
        self._queries = 0
        self._expected = 0

    def advance(self, stage: str, queries: int) -> None:
        """Counts more answered queries."""
        self._stage = stage
        self._queries += queries

    def expect(self, method: str, queries: int) -> None:
        """Tells the user what a method that is about to start should cost."""
        self._expected = self._queries + queries
        if self._console and queries >= _WORTH_ANNOUNCING:
            self._console.print(f"{method}: expecting roughly {_rounded(queries):,} queries")

    def describe(self) -> str:
        """Returns the stage, the queries and time so far, and the time left if that is known."""
        seconds = time.monotonic() - self._started
        line = f"{self._stage}: {self._queries:,} queries in {_clock(seconds)}"
        if _LEAST_SHARE * self._expected < self._queries < self._expected:
            line += f", roughly {_clock(seconds * (self._expected / self._queries - 1))} to go"
        return line

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Shows the progress for as long as the context lasts."""
        self._console = console = Console(stderr=True, markup=False, highlight=False)
        if console.is_terminal:
            with Live(console=console, transient=True, get_renderable=self.describe):
                yield
            return
        finished = threading.Event()

        def log() -> None:
            while not finished.wait(_SECONDS_BETWEEN_LINES):
                console.print(self.describe(), soft_wrap=True)

        logger = threading.Thread(target=log, daemon=True)
        logger.start()
        try:
            yield
        finally:
            finished.set()
            logger.join()


def _rounded(count: int) -> int:
    """Returns a count to two significant digits."""
    return round(count, 2 - len(str(count)))


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
