"""`jax-extract extract`"""

import dataclasses
import enum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import jax_extract as jx
from jax_extract import files
from jax_extract.checkpoints.target import Target, open_target
from jax_extract.cli import options, terminal
from jax_extract.recovery.method import Method
from jax_extract.results import storage, summary

_SCOPE = "The black box is the attention sub-layer alone. LayerNorm around it is not included."
_TRANSFORMER_SCOPE = "The activation is assumed to be ReLU, with no LayerNorm or residual."
_NOISE = "Approximate answers"


class MethodName(enum.StrEnum):
    AUTO = "auto"
    INTERPOLATION = "interpolation"
    ISOLATION = "isolation"


class NoiseKind(enum.StrEnum):
    GAUSSIAN = "gaussian"
    BOUNDED = "bounded"


def _approximate(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=_NOISE)


def extract(
    path: options.CheckpointPath,
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for the result.")],
    layer: Annotated[
        str | None, typer.Option(help="A name or an index, as inspect lists them.")
    ] = None,
    step: options.Step = None,
    readout: Annotated[
        str | None, typer.Option(help="FILE.npy, an output's index, or all.")
    ] = None,
    seed: options.Seed = 0,
    method: Annotated[
        MethodName, typer.Option(help="auto picks by the precision.")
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
    noise: Annotated[float | None, _approximate(help="Add noise of this size.")] = None,
    noise_kind: Annotated[NoiseKind, _approximate(help="Its distribution.")] = NoiseKind.GAUSSIAN,
    relative_noise: Annotated[
        bool, _approximate("--relative-noise", help="Scale it by each answer.")
    ] = False,
    round_digits: Annotated[int | None, _approximate(help="Round to significant digits.")] = None,
    round_bits: Annotated[int | None, _approximate(help="Round to significant bits.")] = None,
    max_token_norm: Annotated[float | None, _approximate(help="Refuse larger tokens.")] = None,
    device: options.OnDevice = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Run one attention layer of a checkpoint as a black box, and recover it from queries."""
    if precision and digits is not None:
        raise ValueError("give --precision or --digits, not both")
    if noise is None and (relative_noise or noise_kind is not NoiseKind.GAUSSIAN):
        raise ValueError("--relative-noise and --noise-kind need --noise SIZE")
    folder = files.absolute(out)
    files.require_free(folder, force, storage.RECORD)
    with options.on_device(device):
        target = open_target(
            path,
            layer=layer,
            step=step,
            readout=_parse_readout(readout),
            seed=seed,
            transformer=transformer,
        )
        _require_apart(folder, target.checkpoint.location)
        chosen = _choose_method(method, heads, max_heads, digits, target)
        oracle = target.oracle(str(precision or "float64"), digits)
        oracle = dataclasses.replace(oracle, max_token_norm=max_token_norm)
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
        run = jx.extract_transformer if transformer else jx.extract
        result = run(
            oracle,
            chosen,
            seed=seed,
            throw=False,
            max_queries=max_queries,
            tolerance=tolerance,
            progress=True,
        )
    conclude(result, target, path, folder, force, as_json, distortions)


def conclude(
    result: jx.Result,
    target: Target,
    path: str,
    folder: Path | None,
    force: bool = False,
    as_json: bool = False,
    distortions: dict[str, Any] | None = None,
) -> None:
    """Compare a result with the true weights, save it, report it and set the exit status."""
    truth = result.model and target.truth(result.model.digits)
    error = None if truth is None else jx.compare(result.model, truth)
    scope = _SCOPE if target.network is None else _TRANSFORMER_SCOPE
    source = {
        "path": path,
        "step": target.checkpoint.step,
        "layer": target.layer.name,
        "transformer": target.network is not None,
        "distortions": distortions or {},
        "error": None if error == np.inf else error,
        "notes": [note for note in (scope, target.layer.assumption) if note],
    }
    arrays = result._arrays | ({} if target.readout is None else {"readout": target.readout})
    result = dataclasses.replace(result, source=source, _arrays=arrays)
    rows = summary.facts(result, error)
    if folder is not None:
        result.save(folder, force=force, truth=truth)
        rows.append(("Saved", f"{folder}; open {storage.REPORT} there"))
    terminal.show_facts(summary.headline(result), result.ok, rows, stderr=as_json)
    if as_json:
        terminal.show_json(storage.record(result) | {"error": error})
    raise typer.Exit(0 if result.ok else 1)


def _choose_method(
    name: MethodName, heads: int | None, max_heads: int | None, digits: int | None, target: Target
) -> Method:
    counted = heads is not None or max_heads is not None
    if name is MethodName.ISOLATION and (counted or digits is not None):
        raise ValueError("--heads, --max-heads and --digits are for --method interpolation")
    if name is MethodName.INTERPOLATION or counted or digits is not None:
        return jx.Interpolation(heads=heads, max_heads=max_heads, affine=target.has_biases)
    return jx.Isolation()


def _parse_readout(text: str | None) -> Any:
    if text is None or text == "all":
        return text
    if text.removeprefix("-").isdecimal():
        return int(text)
    file = files.absolute(text)
    if not file.is_file():
        raise ValueError(f"--readout takes a .npy file, an index or all; {file} does not exist")
    try:
        with file.open("rb") as handle:
            return np.lib.format.read_array(handle, allow_pickle=False)
    except (ValueError, EOFError):
        raise ValueError(f"{file} is not a .npy file of numbers") from None


def _require_apart(folder: Path, checkpoint: Path) -> None:
    if folder.resolve().is_relative_to(checkpoint.resolve()):
        raise ValueError(f"--out {folder} is inside the checkpoint; choose a folder outside it")
