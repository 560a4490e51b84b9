"""The list of commands, and how each ends when something goes wrong: in one line."""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperGroup

from jax_extract.cli import demo, export, extract, inspect, parsing, sweep, terminal, verify

_DEBUG = "JAX_EXTRACT_TRACEBACK"


@contextlib.contextmanager
def _errors_in_one_line(as_json: bool) -> Iterator[None]:
    try:
        yield
    except (typer.Exit, BrokenPipeError):
        raise
    except KeyboardInterrupt as stop:
        terminal.tell("Interrupted.")
        number = signal.SIGTERM if signal.SIGTERM in stop.args else signal.SIGINT
        raise typer.Exit(128 + number) from None
    except Exception as error:
        if os.environ.get(_DEBUG):
            raise
        message = _describe(error)
        terminal.tell(f"error: {message}")
        if as_json:
            terminal.show_json({"ok": False, "status": "bad_input", "message": message})
        raise typer.Exit(2) from None


def _describe(error: Exception) -> str:
    if hasattr(error, "format_message"):  # The parser's errors; their class depends on its version.
        return f"{' '.join(error.format_message().split())} See --help."
    if isinstance(error, ValueError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return "out of memory; use a larger machine or a smaller problem"
    first_line = str(error).partition("\n")[0][:200]
    return f"unexpected {type(error).__name__}: {first_line} (set {_DEBUG}=1 to see where)"


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["as_json"] = "--json" in map(str.lower, args)
        # With no arguments, the parser's "error" is the help page.
        with _errors_in_one_line(ctx.meta["as_json"]) if args else contextlib.nullcontext():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _errors_in_one_line(ctx.meta["as_json"]):
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    context_settings={"token_normalize_func": str.lower},
    help="Recover the parameters of a multi-head attention layer from black-box queries.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for run in (demo.demo, inspect.inspect, extract.extract, verify.verify, export.export, sweep.sweep):
    parsing.add_command(app, run)
