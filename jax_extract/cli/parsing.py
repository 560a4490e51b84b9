"""Turns a function's signature into a Typer command.

Each parameter is one of these:

    name: Annotated[type, "help"]               the option --name
    name: Annotated[type, "help", "DIR"]        the same, whose value --help shows as DIR
    name: Annotated[type, typer.Argument(…)]    a positional argument
    name: SomeDataclass                         a group, whose fields are declared in these ways

So commands share a group by naming its class. Its `HEADING`, if any, stands over its options in
--help. A command returns its exit status.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from jax_extract.cli import commas

LIST = "A,B,…"  # How --help shows a list.


def flag(name: str) -> str:
    """Returns the option that sets a parameter: `--max-length` for `max_length`."""
    return "--" + name.replace("_", "-")


def add_command(app: typer.Typer, command: Callable[..., int]) -> None:
    """Adds a command to `app`, with an option for each field of its groups."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        if empty := [name for name, value in values.items() if value == ""]:
            raise ValueError(f"the value given for {empty[0]} is empty")
        raise typer.Exit(_call(command, values))

    parameters = list(_flat_parameters(command))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    app.command(cls=_Command)(run)


def _call(function: Any, values: dict[str, Any]) -> Any:
    """Calls a command, or makes a group, with its share of the parsed values."""
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        is_group = dataclasses.is_dataclass(parameter.annotation)
        arguments[name] = _call(parameter.annotation, values) if is_group else values[name]
    return function(**arguments)


def _flat_parameters(function: Any) -> Iterator[inspect.Parameter]:
    """Yields the parameters of a command or a group, and of its groups, as Typer declares them."""
    for name, parameter in inspect.signature(function).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            yield from _flat_parameters(parameter.annotation)
            continue
        kind, details, *metavar = typing.get_args(parameter.annotation)
        if isinstance(details, str):
            heading = getattr(function, "HEADING", None)
            details = typer.Option(flag(name), help=details, rich_help_panel=heading)
            details.metavar = metavar[0] if metavar else None
        for number in (int, float):
            if kind in (number, number | None):
                # Click reads a parser's `__name__`, which `functools.partial` would not have.
                details.parser = lambda text, kind=number: commas.one_number(text, kind)
                details.metavar = "N" if number is int else "X"
        yield parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=Annotated[kind, details])


class _Command(TyperCommand):
    """Lets a space follow each comma of a list."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {each.opts[0] for each in self.params if each.metavar == LIST}
        return super().parse_args(ctx, commas.rejoined(args, {"--assume", "--readout", *lists}))
