"""`jax-extract extract`"""

import enum
from typing import Annotated, Any

import typer

import jax_extract as jx
from jax_extract.checkpoints.scopes import open_scope
from jax_extract.checkpoints.stacks import WHOLE_SCOPES
from jax_extract.cli import conclusion, options
from jax_extract.cli.function import load_function
from jax_extract.recovery.choice import IN_FLOATS
from jax_extract.recovery.interpolation.method import too_many_for
from jax_extract.recovery.method import Method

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
        str | None, typer.Option(help="A name or an index, as inspect lists them.")
    ] = None,
    step: options.Step = None,
    scope: Annotated[
        options.Scope | None,
        typer.Option(help="normed adds the norm in front; block and model give all their heads."),
    ] = None,
    readout: Annotated[
        str | None, typer.Option(help="FILE.npy, an output's index, or all.")
    ] = None,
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
    noise: Annotated[float | None, _approximate(help="Add noise of this size.")] = None,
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
    chosen = _choose_method(method, heads, max_heads, digits)
    for_checkpoints = {"--layer": layer, "--step": step, "--readout": readout, "--digits": digits}
    # One's own function may be a whole block or model, but the other scopes would say nothing.
    for_checkpoints["--scope"] = None if (whole := scope in WHOLE_SCOPES) else scope
    if whole and (transformer or (chosen and not chosen.reads_positions)):
        raise ValueError(
            f"--scope {scope} is read by unmixing, and takes no other method's options"
        )
    for_functions = {"--width": width, "--outputs": outputs}
    if path is None:
        options.refuse(for_checkpoints, "--python")
    else:
        options.refuse(for_functions, "a checkpoint")
    computes_in = None if digits is not None else str(precision or "float64")
    if refusal := too_many_for(heads, computes_in):
        raise ValueError(refusal)
    place = conclusion.claim(out, force, journal)
    with options.on_device(device):
        if path is not None:
            readout = "all" if readout is None and method is MethodName.UNMIXING else readout
            choice = {"layer": layer, "step": step, "readout": options.parse_readout(readout)}
            extent = str(scope or options.Scope.ATTENTION)
            target = open_scope(path, extent, **choice, seed=seed, transformer=transformer)
            for folder in filter(None, (out, journal)):
                options.require_outside(folder, target.checkpoint.location)
            origin, box = (
                conclusion.of_checkpoint(target, path),
                target.black_box(computes_in, digits),
            )
        elif python is not None and width is not None:
            origin = conclusion.Origin({"python": python})
            box = jx.Oracle.from_batched(
                load_function(python), width=width, dtype=computes_in, outputs=outputs
            )
        else:
            raise ValueError("--python needs --width, the length of a token")
        place.rehearse()
        accepts = {
            "max_token_norm": max_token_norm,
            "max_length": box.max_length if max_length is None else max_length,
            "max_batch": max_batch,
        }
        oracle = jx.Oracle.of(box, **accepts, retries=retries)
        distortions: dict[str, Any] = {}
        if noise is not None:
            oracle = oracle.with_noise(
                noise, kind=noise_kind.value, relative=relative_noise, seed=seed
            )
            distortions |= {
                "noise": noise,
                "noise_kind": noise_kind,
                "relative_noise": relative_noise,
            }
        if round_digits is not None or round_bits is not None:
            oracle = oracle.rounded(digits=round_digits, bits=round_bits)
            distortions |= {"round_digits": round_digits, "round_bits": round_bits}
        if round_decimals is not None:
            oracle = oracle.rounded(decimals=round_decimals)
            distortions |= {"round_decimals": round_decimals}
        run = jx.extract_transformer if transformer else jx.extract_heads if whole else jx.extract
        result = run(
            oracle,
            chosen,
            seed=seed,
            throw=False,
            max_queries=max_queries,
            tolerance=tolerance,
            progress=True,
            journal=journal,
        )
    conclusion.conclude(result, origin, place, as_json, distortions)


def _choose_method(
    name: MethodName, heads: int | None, max_heads: int | None, digits: int | None
) -> Method | None:
    counted = heads is not None or max_heads is not None
    if name in IN_FLOATS and (counted or digits is not None):
        raise ValueError("--heads, --max-heads and --digits are for --method interpolation")
    if name is MethodName.INTERPOLATION or counted or digits is not None:
        return jx.Interpolation(heads=heads, max_heads=max_heads, affine=None)
    return IN_FLOATS[name]() if name in IN_FLOATS else None
