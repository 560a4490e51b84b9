"""`jax-extract sweep`"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.progress import Progress

from jax_extract import files, limits
from jax_extract.cli import options, terminal
from jax_extract.experiments.sweep import Trial, run_sweep
from jax_extract.status import Status

_T = TypeVar("_T")


def _several(meaning: str) -> Any:
    return typer.Option(metavar="A,B,…", help=meaning)


def sweep(
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder for trials.csv and the plots.")
    ],
    width: Annotated[str, _several("Token widths.")] = "3,8",
    heads: Annotated[str, _several("Numbers of heads.")] = "1,2,4",
    method: Annotated[str, _several("interpolation, isolation.")] = "interpolation,isolation",
    precision: Annotated[str, _several("float32, float64, or mpmath's digits.")] = "float64",
    noise: Annotated[str, _several("Gaussian noise, relative to each answer.")] = "0",
    seeds: Annotated[int, typer.Option(min=1, help="Trials for each setting.")] = 10,
    device: options.OnDevice = None,
) -> None:
    """Extract random targets over a grid of settings. Run it again to resume or to extend it."""
    from jax_extract.experiments import plots  # Matplotlib is slow to import.

    axes: list[Sequence[Any]] = [
        _parse("--width", width, int),
        _parse("--heads", heads, int),
        _parse("--method", method, str),
        _parse("--precision", precision, str),
        _parse("--noise", noise, float),
        range(seeds),
    ]
    count = seeds * math.prod(map(len, axes[:-1]))
    limits.whole_number("the number of trials", count, most=limits.MAX_TRIALS)
    every = [Trial(*settings) for settings in itertools.product(*axes)]
    trials = [trial for trial in every if not (trial.digits and trial.method == "isolation")]
    if not trials:
        raise ValueError("isolation is for float32 and float64; digits are for interpolation")
    if len(trials) < len(every):
        terminal.tell("Isolation is left out at mpmath precisions.")
    log, console = files.absolute(out) / "trials.csv", Console(stderr=True)
    place = plots.destination(log)
    place.rehearse()
    bar = Progress(console=console)
    # A disabled bar still prints an empty line, so it is not started at all.
    with options.on_device(device), bar if console.is_terminal else contextlib.nullcontext():
        task = bar.add_task("trials", total=len(trials))
        rows = run_sweep(trials, log, lambda: bar.advance(task))
    plots.draw(rows, place)
    recovered = sum(row["status"] is Status.RECOVERED for row in rows)
    facts = [
        ("Recovered", f"{recovered} of {len(rows)}"),
        ("Saved", f"{log}, success.png and error.png"),
    ]
    terminal.show_facts("Sweep finished", True, facts)


def _parse(option: str, text: str, kind: Callable[[str], _T]) -> list[_T]:
    try:
        return list(dict.fromkeys(kind(part.strip()) for part in text.split(",")))
    except ValueError:
        raise ValueError(f"{option} takes numbers with commas between them, not {text!r}") from None
