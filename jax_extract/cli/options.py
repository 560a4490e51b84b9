"""Options that several commands share."""

import contextlib
import enum
from typing import Annotated

import jax
import typer


class Device(enum.StrEnum):
    CPU = "cpu"
    GPU = "gpu"


class Precision(enum.StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"


CheckpointPath = Annotated[
    str, typer.Argument(metavar="PATH", help="A checkpoint, a run's folder, or hf:ORG/NAME.")
]
ResultFolder = Annotated[str, typer.Argument(metavar="DIR", help="A result folder.")]
Step = Annotated[int | None, typer.Option(help="The step of a run. By default, the last.")]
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
