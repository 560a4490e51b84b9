"""The list of commands, and how each ends when something goes wrong: in one line."""

import contextlib
import os
import signal
import typing
from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from jax_extract.cli import demo, export, extract, inspect, options, sweep, terminal, typed, verify

_DEBUG = "JAX_EXTRACT_TRACEBACK"


def interrupt(number: int, frame: object) -> None:
    """Make SIGTERM unwind as Ctrl-C does, so that half-written output is removed."""
    raise KeyboardInterrupt(number)


@contextlib.contextmanager
def _guarded(as_json: bool) -> Iterator[None]:
    try:
        yield
    except (typer.Exit, BrokenPipeError):
        raise
    except KeyboardInterrupt as stop:
        terminal.tell("Interrupted.")
        raise typer.Exit(
            128 + (signal.SIGTERM if signal.SIGTERM in stop.args else signal.SIGINT)
        ) from None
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
    first_line = (str(error).splitlines() or [""])[0][:200]
    return f"unexpected {type(error).__name__}: {first_line} (set {_DEBUG}=1 to see where)"


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["as_json"] = "--json" in map(str.lower, args)
        with _guarded(ctx.meta["as_json"]) if args else contextlib.nullcontext():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _guarded(ctx.meta["as_json"]):
            return super().invoke(ctx)


class _Command(TyperCommand):
    """Looks at the commas in a command's options before the parser converts their values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {
            parameter.opts[0]
            for parameter in self.params
            if parameter.metavar == options.LIST or parameter.name in ("assume", "readout")
        }
        args = typed.rejoined(args, lists)
        given, _, _ = self.make_parser(ctx).parse_args(list(args))
        for name, hint in typing.get_type_hints(self.callback).items():
            for kind in (int, float):
                if hint in (kind, kind | None) and isinstance(given.get(name), str):
                    typed.require_no_comma(f"--{name.replace('_', '-')}", given[name], kind)
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_Commands,
    context_settings={"token_normalize_func": str.lower},
    help="Recover the parameters of a multi-head attention layer from black-box queries.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    inspect.inspect,
    extract.extract,
    verify.verify,
    export.export,
    sweep.sweep,
):
    app.command(cls=_Command)(command)
