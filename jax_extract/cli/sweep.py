"""`jax-extract sweep`"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from jax_extract.checkpoints.files.assumptions import from_flags
from jax_extract.checkpoints.files.locate import Checkpoint, open_checkpoint
from jax_extract.checkpoints.running.stacks import WHOLE_SCOPES, StackTarget
from jax_extract.cli import options, terminal, typed
from jax_extract.cli.function import load_function
from jax_extract.common import limits
from jax_extract.disk import files
from jax_extract.experiments import cells, targets
from jax_extract.experiments.settings import DTYPES, METHODS, Trial
from jax_extract.experiments.sweep import obstacle, run_sweep

_TARGET, _DEFENCES = "The target", "Defences and limits; `none` turns one off"
_AXES = (*cells.AXES, "relative_noise")


def _several(meaning: str, panel: str | None = _DEFENCES) -> Any:
    return typer.Option(metavar=options.LIST, help=meaning, rich_help_panel=panel)


def _target(meaning: str, metavar: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=meaning, rich_help_panel=_TARGET)


def sweep(
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder for trials.csv, tables and plots.")
    ],
    path: Annotated[
        str | None,
        typer.Argument(metavar="[PATH]", help="A checkpoint. Without one, layers are random."),
    ] = None,
    layer: Annotated[str | None, _target("A checkpoint's layer, as inspect lists them.")] = None,
    step: Annotated[int | None, _target("The step of a run. By default, the last.")] = None,
    scope: Annotated[options.Scope | None, _target("As for extract.")] = None,
    assume: Annotated[list[str] | None, _target("As for extract.", "KEY=VALUE")] = None,
    readout: Annotated[str | None, _target(options.READOUT_HELP)] = None,
    python: Annotated[str | None, _target("Your own function.", "MODULE:FUNCTION")] = None,
    width: Annotated[str | None, _several("Token widths; 3,8 by default.", _TARGET)] = None,
    heads: Annotated[
        str | None, _several("Random layers' heads; 1,2,4 by default.", _TARGET)
    ] = None,
    outputs: Annotated[int | None, _target("The length of an answer, if that is a vector.")] = None,
    max_length: Annotated[int | None, _target("The longest sequence.")] = None,
    max_batch: Annotated[int | None, _target("The most sequences in one call.")] = None,
    retries: Annotated[int | None, _target("How often to repeat a call that raises.")] = None,
    method: Annotated[str | None, _several(f"{', '.join(METHODS)}.", None)] = None,
    precision: Annotated[str, _several("Floating-point types, or mpmath's digits.")] = "float64",
    noise: Annotated[str | None, _several("Gaussian noise of these absolute sizes.")] = None,
    relative_noise: Annotated[
        bool,
        typer.Option(
            "--relative-noise", help="Scale --noise by each answer.", rich_help_panel=_DEFENCES
        ),
    ] = False,
    absolute_noise: Annotated[
        str | None, _several("Absolute noise to add to the relative noise.")
    ] = None,
    round_digits: Annotated[str, _several("Significant digits of an answer.")] = "none",
    round_decimals: Annotated[str, _several("Decimal places of an answer.")] = "none",
    max_token_norm: Annotated[str, _several("Caps on the norm of a token.")] = "none",
    max_queries: Annotated[str, _several("Budgets, checks included.")] = "none",
    tolerance: Annotated[str, _several("Errors to reach and accept.")] = "none",
    seeds: Annotated[int, typer.Option(min=1, help="Trials for each setting.")] = 10,
    across: Annotated[
        str | None, typer.Option(metavar="SETTING", help="The horizontal axis of the plots.")
    ] = None,
    device: options.OnDevice = None,
) -> None:
    """Extract over a grid of methods, defences and budgets. Run it again to resume or extend it."""
    from jax_extract.experiments import folder  # Matplotlib is slow to import.

    across = across and across.lower().replace("-", "_")
    if across not in (None, *_AXES):
        raise ValueError(f"--across takes one of {', '.join(_AXES)}, not {across!r}")
    own = path is not None or python is not None
    precisions = typed.numbers(
        "--precision", precision, int, named={name: name for name in DTYPES}, most=limits.MAX_DIGITS
    )
    grid: dict[str, Sequence[Any]] = {
        "method": typed.words(method or ("auto" if own else "interpolation,isolation")),
        "precision": list(map(str, precisions)),
        **_noises(noise, relative_noise, absolute_noise),
        "round_digits": _limits("--round-digits", round_digits, int, limits.MAX_DIGITS),
        "round_decimals": _limits("--round-decimals", round_decimals, int, limits.MAX_DIGITS),
        "max_token_norm": _limits("--max-token-norm", max_token_norm, float),
        "max_queries": _limits("--max-queries", max_queries, int),
        "tolerance": _limits("--tolerance", tolerance, float),
    }
    of_checkpoints = {"--layer": layer, "--step": step, "--readout": readout}
    of_checkpoints |= {"--assume": assume[0] if assume else None}
    if path is not None:
        shape = {"--python": python, "--width": width, "--heads": heads, "--outputs": outputs}
        options.refuse(shape, "a checkpoint")
        checkpoint = open_checkpoint(path, step, from_flags(assume))
        options.require_outside(out, checkpoint.location)
        target, widths, counts = _checkpoint(checkpoint, path, scope, layer, readout)
    elif python is not None:
        whole = scope in WHOLE_SCOPES
        options.refuse(
            of_checkpoints | {"--heads": heads, "--scope": None if whole else scope}, "--python"
        )
        if width is None:
            raise ValueError("--python needs --width, the length of a token")
        target = targets.of_function(python, load_function(python), outputs, whole)
        widths = typed.numbers("--width", width, int, most=limits.MAX_WIDTH)
        counts = [None]
    else:
        options.refuse(of_checkpoints | {"--scope": scope}, "random layers; give a checkpoint")
        target = targets.random_layers(outputs)
        width = "3,8" if width is None else width
        heads = "1,2,4" if heads is None else heads
        widths = typed.numbers("--width", width, int, most=limits.MAX_WIDTH)
        counts = typed.numbers("--heads", heads, int, most=limits.MAX_HEADS)
    target = targets.limited(target, max_length=max_length, max_batch=max_batch, retries=retries)
    trials = _trials(target, {"width": widths, "heads": counts, **grid, "seed": range(seeds)})

    log, console = files.absolute(out) / "trials.csv", Console(stderr=True)
    place = folder.destination(log)
    place.rehearse()
    bar = Progress(console=console)
    # A disabled bar still prints an empty line, so it is not started at all.
    with options.on_device(device), bar if console.is_terminal else contextlib.nullcontext():
        task = bar.add_task("trials", total=len(trials))
        found = cells.gather(run_sweep(trials, log, lambda: bar.advance(task), terminal.tell))
    for name in folder.write(found, _column(across, relative_noise, found), place):
        terminal.tell(f"{name} was not written: the file of that name is not ours, or has changed.")
    saved = ("Saved", f"{log}, with summary.md, summary.csv and the plots")
    terminal.show_facts("Sweep finished", True, [*_facts(found), saved])


def _limits(option: str, text: str, kind: type, most: float = math.inf) -> list[Any]:
    return typed.numbers(option, text, kind, named={"none": None}, most=most)


def _noises(noise: str | None, relative: bool, absolute: str | None) -> dict[str, list[float]]:
    """Gives the sizes for the log's two columns, of which `noise` is the relative one."""
    if relative and noise is None:
        raise ValueError("--relative-noise needs --noise SIZE")

    def sizes(option: str, text: str | None) -> list[float]:
        return [0.0] if text is None else typed.numbers(option, text, float, named={"none": 0.0})

    given = sizes("--noise", noise)
    added = sizes("--absolute-noise", absolute)
    if relative or not any(given):
        return {"noise": given, "absolute_noise": added}
    if any(added):
        raise ValueError(
            "--noise and --absolute-noise are both absolute; add --relative-noise to make the "
            "first relative, or give only one of them"
        )
    return {"noise": [0.0], "absolute_noise": given}


def _column(across: str | None, relative: bool, found: list[cells.Cell]) -> str | None:
    """Gives the log's column for `--across`.

    `noise` means what `--noise` means in this command, unless only the other kind varies.
    """
    if across == "relative_noise":
        return "noise"
    if across != "noise":
        return across
    meant, other = ("noise", "absolute_noise") if relative else ("absolute_noise", "noise")
    varied = cells.varied(found)
    return other if other in varied and meant not in varied else meant


def _checkpoint(
    checkpoint: Checkpoint,
    path: str,
    scope: options.Scope | None,
    layer: str | None,
    readout: str | None,
) -> tuple[targets.Subject, list[Any], list[Any]]:
    """All trials share one readout, so that seeds differ only in their queries and noise."""
    opened = options.open_scope(checkpoint, scope, layer, readout, seed=0)
    layers = opened.layers if isinstance(opened, StackTarget) else [opened.layer]
    subject = targets.of_checkpoint(files.absolute(path).name, opened)
    return subject, [layers[0].width], [sum(each.heads for each in layers)]


def _trials(target: targets.Subject, grid: dict[str, Sequence[Any]]) -> list[Trial]:
    """Those that can be run. The user is told why any others cannot."""
    count = math.prod(map(len, grid.values()))
    limits.whole_number("the number of trials", count, most=limits.MAX_TRIALS)
    mixes = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    obstacles = {trial: obstacle(trial) for trial in (Trial(target=target, **m) for m in mixes)}
    reasons = dict.fromkeys(filter(None, obstacles.values()))
    if all(obstacles.values()):
        raise ValueError(f"no trial can be run: {'; '.join(reasons)}")
    for reason in reasons:
        terminal.tell(f"Some trials are left out: {reason}.")
    return [trial for trial, reason in obstacles.items() if reason is None]


def _facts(found: list[cells.Cell]) -> list[tuple[str, str]]:
    counts = ((cell.trials, cell.recovered, cell.unconfirmed, cell.wrong) for cell in found)
    trials, recovered, unconfirmed, wrong = map(sum, zip(*counts, strict=True))
    facts = [("Recovered", f"{recovered} of {trials}")]
    if unconfirmed:
        facts.append(("Fit, but unconfirmed", f"{unconfirmed}, which may well have been recovered"))
    if wrong:
        facts.append(("Fit, but wrong", f"{wrong}, whose true error is over the tolerance"))
    if recovered + unconfirmed < trials:
        facts.append(("Note", "A failure is no proof that a model is safe."))
    return facts
