"""The options that name a black box, which `extract` and `sweep` share."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jax_extract.checkpoints.files.assumptions import from_flags
from jax_extract.checkpoints.files.formats import open_npy
from jax_extract.checkpoints.files.locate import Checkpoint, open_checkpoint
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.running.readout import choose_readout
from jax_extract.checkpoints.running.stacks import WHOLE_SCOPES, StackTarget, stack_of
from jax_extract.checkpoints.running.target import Target, target_of
from jax_extract.cli import options, parsing
from jax_extract.disk import files

_Scope = Literal["attention", "normed", "sublayer", "block", "model"]


@dataclasses.dataclass(frozen=True)
class Source:
    """Part of a checkpoint, or a user's function. With neither, a sweep draws random layers."""

    HEADING = "The black box"

    path: Annotated[str | None, typer.Argument(metavar="[PATH]", help=options.PATH_HELP)] = None
    layer: Annotated[str | None, "A name, its end or an index; for extract, also all."] = None
    step: options.Step = None
    assume: options.Assume = None
    scope: Annotated[
        _Scope,
        "normed and sublayer add norms; block and model give all heads.",
    ] = "attention"
    readout: Annotated[str | None, "all (the default), random, an index, or a file."] = None
    python: Annotated[str | None, "Your function, in place of PATH.", "MODULE:FUNCTION"] = None
    width: Any = None  # Each command declares it: one number for extract, and a list for sweep.
    outputs: Annotated[int | None, "The length of an answer, if that is a vector."] = None
    max_length: Annotated[int | None, "The longest sequence."] = None
    max_batch: Annotated[int | None, "The most sequences in one call."] = None
    retries: Annotated[int, "How often to repeat a call that raises."] = 0

    def __post_init__(self) -> None:
        if self.path is not None:
            self.refuse(["python", "width", "outputs"], "a checkpoint")
        elif self.python is None:
            self.refuse(["layer", "step", "assume", "readout", "scope"], "random layers")
        else:
            # A function may be a whole block or model, but the other scopes would say nothing.
            scope = [] if self.is_whole else ["scope"]
            self.refuse(["layer", "step", "assume", "readout", *scope], "--python")
            if self.width is None:
                raise ValueError("--python needs --width, the length of a token")

    def refuse(self, names: list[str], beside: str) -> None:
        """Raises if any of these options differs from its default, since it would mean nothing."""
        for name in names:
            if getattr(self, name) != getattr(type(self), name):
                raise ValueError(f"{parsing.flag(name)} does not go with {beside}")

    @property
    def is_whole(self) -> bool:
        """Whether the black box is a block or a model, and not one attention layer."""
        return self.scope in WHOLE_SCOPES

    @property
    def is_every_layer(self) -> bool:
        """Whether --layer asks for each layer in turn."""
        return (self.layer or "").lower() == "all"

    @property
    def limits(self) -> dict[str, Any]:
        """The limits that were given, as attributes of an `Oracle`."""
        given = {name: getattr(self, name) for name in ("max_length", "max_batch", "retries")}
        return {name: value for name, value in given.items() if value is not None}

    def open_checkpoint(self, *written: str | None) -> Checkpoint:
        """Opens PATH, and refuses if any folder that will be `written` lies inside it."""
        checkpoint = open_checkpoint(str(self.path), self.step, from_flags(self.assume))
        for folder in filter(None, written):
            if files.is_inside(files.absolute(folder), checkpoint.location):
                raise ValueError(f"{folder} is inside the checkpoint; choose a folder outside it")
        return checkpoint

    def open_target(
        self, checkpoint: Checkpoint, layer: str | None, seed: int = 0, transformer: bool = False
    ) -> Target | StackTarget:
        """Opens the part of a checkpoint that `layer`, --scope and --readout describe.

        A layer with several outputs gives them all by default: that takes far fewer queries than
        one number does, and only such a result can be exported back.
        """
        readout = None if self.readout is None else _parse_readout(self.readout)
        if self.is_whole:
            return stack_of(checkpoint, layer, self.scope, readout)
        chosen = catalogue(checkpoint).choose(layer)
        if readout is None and chosen.outputs > 1 and not transformer:
            readout = "all"
        elif isinstance(readout, str) and readout == "random":
            readout = choose_readout(None, chosen.outputs, seed)
        elif isinstance(readout, list) and len(readout) != chosen.outputs:
            raise ValueError(
                f"--readout {self.readout} holds {len(readout)} numbers, and the layer needs "
                f"length {chosen.outputs}; give a weight for each output, with a point for "
                "decimals, or one output's index, or all"
            )
        return target_of(checkpoint, chosen, readout, seed, transformer, self.scope)


def _parse_readout(text: str) -> Any:
    """Returns "all", "random", an index, or a vector that was typed or is in a file."""
    if text == "all" or (text.lower() in ("all", "random") and not Path(text).is_file()):
        return text.lower()
    if text.removeprefix("-").isdecimal():
        return int(text)
    if "," in text and _numbers(text):
        return _numbers(text)
    file = files.absolute(text)
    if not file.is_file():
        raise ValueError(f"--readout takes all, random, an index or a file; {file} does not exist")
    if file.suffix.lower() not in (".txt", ".csv", ".json"):
        return open_npy(file).read()
    data = files.read_bytes(file)
    numbers = _numbers(data.decode(json.detect_encoding(data), "replace"))
    if not numbers:
        raise ValueError(f"{file} must hold numbers, between commas, spaces or lines")
    return numbers


def _numbers(text: str) -> list[float]:
    """Returns the numbers in a text, or none if it holds anything else."""
    try:
        return [float(word) for word in re.findall(r"[^\s,;\[\]]+", text)]
    except ValueError:
        return []
