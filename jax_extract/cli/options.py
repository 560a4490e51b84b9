"""Options that several commands share."""

import contextlib
import enum
import re
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from jax_extract.checkpoints.files.formats import open_npy
from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.running.readout import choose_readout
from jax_extract.checkpoints.running.stacks import WHOLE_SCOPES, StackTarget, stack_of
from jax_extract.checkpoints.running.target import Target, target_of
from jax_extract.disk import files

LIST = "A,B,…"
"""How the help shows an option that takes a list."""

READOUT_HELP = "all (the default), random, an output's index, or a .npy or text file."


class Device(enum.StrEnum):
    CPU = "cpu"
    GPU = "gpu"


class Precision(enum.StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"


class Scope(enum.StrEnum):
    ATTENTION = "attention"
    NORMED = "normed"
    BLOCK = "block"
    MODEL = "model"


CheckpointPath = Annotated[
    str, typer.Argument(metavar="PATH", help="A checkpoint, a run's folder, or hf:ORG/NAME.")
]
ResultFolder = Annotated[str, typer.Argument(metavar="DIR", help="A result folder.")]
Step = Annotated[int | None, typer.Option(help="The step of a run. By default, the last.")]
Assume = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="What the file does not record: heads, scale, rotary, …. May be repeated.",
    ),
]
Seed = Annotated[int, typer.Option(min=0, help="Fixes every random choice.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an earlier output.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
OnDevice = Annotated[Device | None, typer.Option(help="Where to run. By default, JAX's choice.")]


def on_device(device: Device | None) -> contextlib.AbstractContextManager[object]:
    if device is None:
        return contextlib.nullcontext()
    try:
        return jax.default_device(jax.local_devices(backend=device.value)[0])
    except RuntimeError:
        raise ValueError(
            f"JAX finds no {device.upper()} here; install the `cuda` extra and check the driver, "
            "or leave --device out"
        ) from None


def refuse(given: dict[str, Any], beside: str) -> None:
    """Options, by their flags, that would mean nothing here."""
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name} does not go with {beside}")


def require_outside(folder: str, checkpoint: Path) -> None:
    if files.is_inside(files.absolute(folder), checkpoint):
        raise ValueError(f"{folder} is inside the checkpoint; choose a folder outside it")


def open_scope(
    checkpoint: Checkpoint,
    scope: Scope | None,
    layer: str | None,
    readout: str | None,
    seed: int,
    transformer: bool = False,
) -> Target | StackTarget:
    """Opens the black box that `--scope`, `--layer` and `--readout` describe.

    A layer with several outputs gives them all by default: that takes far fewer queries than one
    number does, and only such a result can be exported back.
    """
    extent = str(scope or Scope.ATTENTION)
    wanted = _parse_readout(readout)
    if extent in WHOLE_SCOPES:
        return stack_of(checkpoint, layer, extent, wanted)
    chosen = catalogue(checkpoint).choose(layer)
    if wanted is None and chosen.outputs > 1 and not transformer:
        wanted = "all"
    elif isinstance(wanted, str) and wanted == "random":
        wanted = choose_readout(None, chosen.outputs, seed)
    elif isinstance(wanted, list) and len(wanted) != chosen.outputs:
        raise ValueError(
            f"--readout {readout} holds {len(wanted)} numbers, and the layer needs length "
            f"{chosen.outputs}; give a weight for each output, with a point for decimals, or one "
            "output's index, or all"
        )
    return target_of(checkpoint, chosen, wanted, seed, transformer, extent)


def _parse_readout(text: str | None) -> Any:
    if text is None or text == "all":
        return text
    if text.lower() in ("all", "random") and not Path(text).is_file():
        return text.lower()
    if text.removeprefix("-").isdecimal():
        return int(text)
    if "," in text and (numbers := _numbers(text)):
        return numbers
    file = files.absolute(text)
    if not file.is_file():
        raise ValueError(f"--readout takes all, random, an index or a file; {file} does not exist")
    if file.suffix.lower() not in (".txt", ".csv", ".json"):
        return open_npy(file).read()
    data = files.read_bytes(file)
    if numbers := _numbers(data.decode(files.encoding_of(data), "replace")):
        return numbers
    raise ValueError(f"{file} must hold numbers, between commas, spaces or lines")


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in re.findall(r"[^\s,;\[\]\ufeff]+", text)]
    except ValueError:
        return []
