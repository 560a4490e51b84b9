"""The `jax-extract` command. Exit status: 0 recovered, 1 not recovered, 2 bad input."""

import typer

from jax_extract.cli import demo, export, extract, inspect, sweep, verify
from jax_extract.cli.terminal import guarded

app = typer.Typer(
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
    app.command()(guarded(command))


def main() -> None:
    app(prog_name="jax-extract")
