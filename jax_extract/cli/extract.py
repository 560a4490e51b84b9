"""`jax-extract extract`"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import jax_extract as jx
from jax_extract.checkpoints.files.assumptions import from_flags
from jax_extract.checkpoints.files.locate import open_checkpoint
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.running.stacks import WHOLE_SCOPES
from jax_extract.cli import conclusion, every_layer, journals, options
from jax_extract.cli.function import load_function
from jax_extract.disk import files
from jax_extract.disk.destination import Destination
from jax_extract.engine.blackbox import BlackBox
from jax_extract.experiments import checksums
from jax_extract.methods.base import Method
from jax_extract.methods.interpolation.method import too_many_for
from jax_extract.recovery.choice import IN_FLOATS

_NOISE = "Approximate answers"


class MethodName(enum.StrEnum):
    AUTO = "auto"
    BY_VALUE = "by-value"
    FIT = "fit"
    INTERPOLATION = "interpolation"
    ISOLATION = "isolation"
    UNMIXING = "unmixing"


class NoiseKind(enum.StrEnum):
    GAUSSIAN = "gaussian"
    BOUNDED = "bounded"


def _approximate(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=_NOISE)


def _own(**details: Any) -> Any:
    return typer.Option(**details, rich_help_panel="Your own function, in place of PATH")


def extract(
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for the result.")],
    path: Annotated[
        str | None,
        typer.Argument(metavar="[PATH]", help="A checkpoint, a run's folder, or hf:ORG/NAME."),
    ] = None,
    layer: Annotated[
        str | None, typer.Option(help="A name, its end or an index, as inspect lists them; or all.")
    ] = None,
    step: options.Step = None,
    assume: options.Assume = None,
    scope: Annotated[
        options.Scope | None,
        typer.Option(help="normed adds the norm in front; block and model give all their heads."),
    ] = None,
    readout: Annotated[str | None, typer.Option(help=options.READOUT_HELP)] = None,
    seed: options.Seed = 0,
    method: Annotated[
        MethodName, typer.Option(help="auto picks by the outputs, the precision and the defences.")
    ] = MethodName.AUTO,
    heads: Annotated[int | None, typer.Option(help="Interpolation: the number of heads.")] = None,
    max_heads: Annotated[int | None, typer.Option(help="Interpolation: a bound on it.")] = None,
    precision: Annotated[
        options.Precision | None,
        typer.Option(help="How the black box computes; float64 by default."),
    ] = None,
    digits: Annotated[int | None, typer.Option(help="Compute it in mpmath instead.")] = None,
    tolerance: Annotated[float | None, typer.Option(help="The error to reach and accept.")] = None,
    max_queries: Annotated[int | None, typer.Option(help="A budget, checks included.")] = None,
    transformer: Annotated[
        bool, typer.Option("--transformer", help="Include the ReLU network after the layer.")
    ] = False,
    journal: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep every answer here, and resume from it.")
    ] = None,
    no_journal: Annotated[
        bool, typer.Option("--no-journal", help="With --python, keep no journal inside --out.")
    ] = False,
    python: Annotated[
        str | None,
        _own(metavar="MODULE:FUNCTION", help="From NumPy [batch, length, width] to [batch]."),
    ] = None,
    width: Annotated[int | None, _own(help="The length of its tokens.")] = None,
    outputs: Annotated[
        int | None, _own(help="The length of its answer, if that is a vector.")
    ] = None,
    max_batch: Annotated[int | None, _own(help="The most sequences in one call.")] = None,
    max_length: Annotated[int | None, _own(help="The longest sequence.")] = None,
    retries: Annotated[int, _own(help="How often to repeat a call that raises.")] = 0,
    noise: Annotated[float | None, _approximate(help="Add noise of this absolute size.")] = None,
    noise_kind: Annotated[NoiseKind, _approximate(help="Its distribution.")] = NoiseKind.GAUSSIAN,
    relative_noise: Annotated[
        bool, _approximate("--relative-noise", help="Scale it by each answer.")
    ] = False,
    round_digits: Annotated[int | None, _approximate(help="Round to significant digits.")] = None,
    round_bits: Annotated[int | None, _approximate(help="Round to significant bits.")] = None,
    round_decimals: Annotated[int | None, _approximate(help="Round to decimal places.")] = None,
    max_token_norm: Annotated[float | None, _approximate(help="Refuse larger tokens.")] = None,
    device: options.OnDevice = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Recover an attention layer from queries: one of a checkpoint, or your own function."""
    if precision and digits is not None:
        raise ValueError("give --precision or --digits, not both")
    if noise is None and (relative_noise or noise_kind is not NoiseKind.GAUSSIAN):
        raise ValueError("--relative-noise and --noise-kind need --noise SIZE")
    if (path is None) == (python is None):
        raise ValueError("give either a checkpoint's PATH or --python MODULE:FUNCTION")
    if no_journal and journal is not None:
        raise ValueError("give --journal or --no-journal, not both")
    every = layer is not None and layer.lower() == "all"
    chosen = _choose_method(method, heads, max_heads, digits)
    for_checkpoints = {"--layer": layer, "--step": step, "--readout": readout, "--digits": digits}
    for_checkpoints["--assume"] = assume[0] if assume else None
    # One's own function may be a whole block or model, but the other scopes would say nothing.
    for_checkpoints["--scope"] = None if (whole := scope in WHOLE_SCOPES) else scope
    if whole and (transformer or (chosen and not isinstance(chosen, jx.Unmixing))):
        raise ValueError(
            f"--scope {scope} is read by unmixing, and takes no other method's options"
        )
    if every and scope is options.Scope.MODEL:
        raise ValueError("--scope model is all the layers at once; leave --layer out")
    for_functions = {"--width": width, "--outputs": outputs}
    if path is None:
        options.refuse(for_checkpoints, "--python")
    else:
        options.refuse(for_functions, "a checkpoint")
    computes_in = None if digits is not None else str(precision or "float64")
    if refusal := too_many_for(heads, computes_in):
        raise ValueError(refusal)
    rounding = {"round_digits": round_digits, "round_bits": round_bits}
    job = _Job(
        jx.extract_transformer if transformer else jx.extract_heads if whole else jx.extract,
        chosen,
        {"seed": seed, "max_queries": max_queries, "tolerance": tolerance},
        {"max_token_norm": max_token_norm, "max_length": max_length, "max_batch": max_batch},
        retries,
        (
            {}
            if noise is None
            else {"noise": noise, "noise_kind": noise_kind, "relative_noise": relative_noise}
        )
        | ({} if round_digits is None and round_bits is None else rounding)
        | ({} if round_decimals is None else {"round_decimals": round_decimals}),
    )
    if path is None:
        if python is None or width is None:
            raise ValueError("--python needs --width, the length of a token")
        function = _Function(python, width, outputs, computes_in)
        with options.on_device(device):
            if journal is None and not no_journal:
                return _with_default_journal(job, function, out, force, as_json)
            return _with_given_journal(job, function, out, force, as_json, journal)

    place = None if every else conclusion.claim(out, force, journal)
    with options.on_device(device):
        if readout is None and method is MethodName.UNMIXING:
            readout = "all"
        checkpoint = open_checkpoint(path, step, from_flags(assume))
        for folder in filter(None, (out, journal)):
            options.require_outside(folder, checkpoint.location)

        def one_of_all(name: str) -> every_layer.Extraction:
            target = options.open_scope(checkpoint, scope, name, readout, seed, transformer)
            origin = conclusion.of_checkpoint(target, path)
            source = origin.source | {"checksum": checksums.of_content(target)}
            origin = dataclasses.replace(origin, source=source)
            box = target.black_box(computes_in, digits)
            run = functools.partial(job.quietly, origin, box, journal)
            return every_layer.Extraction(origin, run)

        if place is None:
            settings = job.settings | {
                "scope": str(scope or options.Scope.ATTENTION),
                "precision": computes_in or digits,
            }
            layers = catalogue(checkpoint).layers
            return every_layer.extract_all(
                layers, one_of_all, out, journal, settings, force, as_json
            )
        target = options.open_scope(checkpoint, scope, layer, readout, seed, transformer)
        origin = conclusion.of_checkpoint(target, path)
        box = target.black_box(computes_in, digits)
        place.rehearse()
        result = job.run(box, progress=True, journal=journal)
    conclusion.conclude(result, origin, place, as_json, job.distortions)


@dataclasses.dataclass(frozen=True)
class _Function:
    """A user's function, as `--python` and the options beside it describe it."""

    name: str
    width: int
    outputs: int | None
    dtype: str | None

    def black_box(self) -> BlackBox:
        return jx.Oracle.from_batched(
            load_function(self.name), width=self.width, dtype=self.dtype, outputs=self.outputs
        )


@dataclasses.dataclass(frozen=True)
class _Job:
    """What is done to each black box: its limits, its distortions, and the extraction."""

    extract: Callable[..., jx.Result]
    method: Method | None
    arguments: dict[str, Any]
    limits: dict[str, Any]
    retries: int
    distortions: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        way = {"function": self.extract.__name__, "method": repr(self.method)}
        return way | self.arguments | self.limits | self.distortions

    def run(self, box: BlackBox, progress: bool, journal: str | Path | None) -> jx.Result:
        limits = {name: value for name, value in self.limits.items() if value is not None}
        oracle, given = jx.Oracle.of(box, **limits, retries=self.retries), self.distortions
        if "noise" in given:
            kind = {"kind": given["noise_kind"].value, "relative": given["relative_noise"]}
            oracle = oracle.with_noise(given["noise"], **kind, seed=self.arguments["seed"])
        if "round_digits" in given:
            oracle = oracle.rounded(digits=given["round_digits"], bits=given["round_bits"])
        if "round_decimals" in given:
            oracle = oracle.rounded(decimals=given["round_decimals"])
        return self.extract(
            oracle, self.method, **self.arguments, throw=False, progress=progress, journal=journal
        )

    def quietly(
        self, origin: conclusion.Origin, box: BlackBox, folder: str | None, place: Destination
    ) -> jx.Result:
        """One of many runs, each with a journal of its own inside `folder`."""
        place.rehearse()
        result = self.run(box, progress=False, journal=folder and f"{folder}/{place.folder.name}")
        return conclusion.saved_quietly(result, origin, place, self.distortions)


def _with_given_journal(
    job: _Job, function: _Function, out: str, force: bool, as_json: bool, journal: str | None
) -> None:
    """Extracts a function with the journal that the user named, or with none."""
    inside = journal is not None and files.is_inside(files.absolute(journal), files.absolute(out))
    default = str(files.absolute(out) / journals.FOLDER)  # An earlier run may have left it there.
    place = conclusion.claim(out, force, journal if inside else default)
    box = function.black_box()
    place.rehearse()
    result = job.run(box, progress=True, journal=journal)
    origin = conclusion.Origin({"python": function.name})
    conclusion.conclude(result, origin, place, as_json, job.distortions)


def _with_default_journal(
    job: _Job, function: _Function, out: str, force: bool, as_json: bool
) -> None:
    """Extracts a function with a journal inside `out`.

    A result that stopped early needs no `--force` to be replaced by the run that continues it.
    """
    noise_seed = job.arguments["seed"] if "noise" in job.distortions else None
    kept = journals.Journals.of(out, vars(function) | job.distortions | {"seed": noise_seed})
    folder = str(kept.out / journals.FOLDER)
    place = conclusion.claim(out, force or kept.behind_stopped_result() is not None, folder)
    box = function.black_box()
    place.rehearse()
    result, journal = kept.run(
        lambda journal: job.run(box, progress=True, journal=journal),
        before_another=lambda: conclusion.claim(out, force, folder),
    )
    name = kept.name_of(journal)
    note = f"The answers are kept beside the result, in {name}. --journal can use them again."
    origin = conclusion.Origin({"python": function.name, "journal": name, "notes": [note]})
    try:
        conclusion.conclude(result, origin, place, as_json, job.distortions)
    except typer.Exit as end:
        if end.exit_code == conclusion.exit_status(result.status):  # The result has been saved.
            journals.close(journal, result)
        raise


def _choose_method(
    name: MethodName, heads: int | None, max_heads: int | None, digits: int | None
) -> Method | None:
    counted = heads is not None or max_heads is not None
    if name in IN_FLOATS and (counted or digits is not None):
        raise ValueError("--heads, --max-heads and --digits are for --method interpolation")
    if name is MethodName.INTERPOLATION or counted or digits is not None:
        return jx.Interpolation(heads=heads, max_heads=max_heads, affine=None)
    return IN_FLOATS[name]() if name in IN_FLOATS else None
