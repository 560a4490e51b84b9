"""The `jax-extract` command.

Exit status: 0 recovered, 1 not recovered, 2 bad input, 3 a model fits but is unconfirmed.
"""

import contextlib
import io
import logging
import os
import signal
import sys

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main() -> None:
    # An exception inside a compiled library's import can crash it, and nothing is written yet.
    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _leave)
    from jax_extract.cli.commands import app, interrupt

    for number in _SIGNALS:
        if signal.getsignal(number) is _leave:
            signal.signal(number, interrupt)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A Windows code page lacks some of our symbols.
            stream.reconfigure(errors="backslashreplace")
    # These libraries log, at great length, the errors that they also raise.
    for library in ("absl", "asyncio", "huggingface_hub"):
        logging.getLogger(library).disabled = True
    app(prog_name="jax-extract")


def _leave(number: int, frame: object) -> None:
    with contextlib.suppress(OSError):
        os.write(2, b"Interrupted.\n")
    os._exit(128 + number)
