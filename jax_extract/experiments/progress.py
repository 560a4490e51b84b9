"""What a sweep says on stderr while it runs: notices, and how far it has got."""

import datetime
import sys
import time
from collections.abc import Iterator
from typing import Any

import rich.progress
from rich.console import Console

from jax_extract.results.summary import printable

_SECONDS_BETWEEN_LINES = 10  # A day's output then has under 9,000 lines.


def tell(message: str) -> None:
    """Prints one line on stderr, as plain text."""
    print(printable(message), file=sys.stderr)


def track(trials: list[Any]) -> Iterator[Any]:
    """Yields each trial, and shows how many are done and how long the rest may take."""
    console = Console(stderr=True)
    if console.is_terminal:
        yield from rich.progress.track(trials, "trials", console=console, transient=True)
        return
    started = last_line = time.monotonic()
    for done, trial in enumerate(trials):
        now = time.monotonic()
        if done == 0:
            tell(f"Trials to run: {len(trials):,}.")
        elif now - last_line >= _SECONDS_BETWEEN_LINES:
            left = datetime.timedelta(seconds=round((now - started) / done * (len(trials) - done)))
            tell(f"{done:,} of {len(trials):,} trials done; about {left} left.")
            last_line = now
        yield trial
