"""The `jax-extract` command.

Exit status: 0 recovered, 1 not recovered, 2 bad input, 3 a model fits but is unconfirmed.
This module imports nothing slow, so that Ctrl-C is handled from the first moment.
"""

import contextlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable


def main() -> None:
    """Runs the command in `sys.argv`, and exits with its status."""
    _on_signals(_exit_at_once)
    from jax_extract.cli.commands import app

    _on_signals(_unwind)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A Windows code page lacks some of our symbols.
            stream.reconfigure(errors="backslashreplace")
    # These libraries log, at great length, the errors that they also raise.
    for library in ("absl", "asyncio", "huggingface_hub"):
        logging.getLogger(library).disabled = True
    app(prog_name="jax-extract")


def _on_signals(handler: Callable[[int, object], None]) -> None:
    """Handles Ctrl-C and SIGTERM, unless the parent process has turned them off."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)


def _exit_at_once(number: int, frame: object) -> None:
    """Exits with no exception, which could crash a compiled library that is being imported."""
    with contextlib.suppress(OSError):
        os.write(2, b"Interrupted.\n")
    os._exit(128 + number)


def _unwind(number: int, frame: object) -> None:
    """Makes SIGTERM raise as Ctrl-C does, so that half-written output is removed."""
    raise KeyboardInterrupt(number)
