"""What is said on stderr during a run or a sweep: notices, and how far it has come.

Progress is a live line on a terminal, and a plain line now and then anywhere else. The time left
assumes that the work still expected will go as fast as the work so far did.
"""

import contextlib
import datetime
import sys
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

_SECONDS_BETWEEN_LINES = 10.0  # Off a terminal. A run of an hour then logs a few hundred.
_WORTH_ANNOUNCING = 10_000  # Fewer queries than this are over in seconds.
_LEAST_SHARE = 0.02  # Before this share of the queries, the time is mostly compilation.


def printable(text: object) -> str:
    """Spells out control characters, so that a checkpoint's names cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def tell(message: str) -> None:
    """Prints one line on stderr, as plain text."""
    print(printable(message), file=sys.stderr)


class Progress:
    """A count of queries, or of another `unit` of work. It is silent unless it is `shown`."""

    def __init__(self, unit: str = "queries") -> None:
        self._unit = unit
        self._console: Console | None = None
        self._started = time.monotonic()
        self._stage = "starting"
        self._done = 0
        self._expected = 0

    def advance(self, stage: str, count: int) -> None:
        """Counts more finished work."""
        self._stage = stage
        self._done += count

    def expect(self, method: str, count: int) -> None:
        """Tells the user what a method that is about to start should cost."""
        self._expected = self._done + count
        if self._console and count >= _WORTH_ANNOUNCING:
            two_digits = round(count, 2 - len(str(count)))
            self._console.print(f"{method}: expecting roughly {two_digits:,} {self._unit}")

    def describe(self) -> str:
        """Returns the stage, the work and time so far, and the time left if that is known."""
        seconds = time.monotonic() - self._started
        line = f"{self._stage}: {self._done:,} {self._unit} in {_clock(seconds)}"
        if _LEAST_SHARE * self._expected < self._done < self._expected:
            line += f", roughly {_clock(seconds * (self._expected / self._done - 1))} to go"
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


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
