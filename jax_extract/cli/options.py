"""Options that several commands share. `parsing.py` says how options are declared."""

import contextlib
import dataclasses
from typing import Annotated, Literal

import jax
import typer

PATH_HELP = "A checkpoint, a run's folder, or hf:ORG/NAME."
ResultFolder = Annotated[str, typer.Argument(metavar="DIR", help="A result folder.")]
CheckpointPath = Annotated[str, typer.Argument(metavar="PATH", help=PATH_HELP)]
Step = Annotated[int | None, "The step of a run. By default, the last."]
Assume = Annotated[list[str] | None, "What the file does not record. May be repeated.", "KEY=VALUE"]
Force = Annotated[bool, "Replace an earlier output."]
Json = Annotated[bool, "Print one JSON object on stdout."]


@dataclasses.dataclass(frozen=True)
class Running:
    """The options of every command that recovers a model."""

    device: Annotated[Literal["cpu", "gpu"] | None, "By default, JAX's choice."] = None
    quiet: Annotated[bool, "Show no progress."] = False

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which JAX computes on the chosen device."""
        if self.device is None:
            return contextlib.nullcontext()
        try:
            return jax.default_device(jax.local_devices(backend=self.device)[0])
        except RuntimeError:
            raise ValueError(
                f"JAX finds no {self.device.upper()} here; install the `cuda` extra and check the "
                "driver, or leave --device out"
            ) from None
