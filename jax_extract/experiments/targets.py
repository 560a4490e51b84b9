"""What a sweep extracts: random layers, a checkpoint's, or a user's function."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, Literal, Protocol

import jax
import numpy as np

from jax_extract.checkpoints.running.stacks import StackTarget
from jax_extract.checkpoints.running.target import Target
from jax_extract.common import limits, memory
from jax_extract.engine.blackbox import (
    BlackBox,
    Interface,
    float_type,
    from_batched,
    from_jax,
    from_mpmath,
)
from jax_extract.experiments import checksums
from jax_extract.model.attention import Attention
from jax_extract_models import PaperAttention

CHECKSUM_LENGTH = 8
"""The hex digits in a label. Two targets share them by chance once in four billion times."""

_COPIES = 3
"""A target's weights are held as drawn, in their dtype, and on the device."""


class Shape(Protocol):
    """What a target needs to know of a trial."""

    @property
    def width(self) -> int: ...
    @property
    def heads(self) -> int | None: ...
    @property
    def precision(self) -> str: ...
    @property
    def digits(self) -> int | None: ...
    @property
    def seed(self) -> int: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """Attributes:
    label: Tells its rows in a log from those of any other target.
    build: The black box of a trial, and the truth if that is known.
    exact: Whether it can run in mpmath.
    whole: Whether it is a block or a model, of which only the heads are wanted.
    affine: Whether it has biases, or None if only queries may tell.
    kind: How a resumed sweep knows it: by its label, its content or its answers.
    name: The start of its label, which says where it came from and not what it computes.
    earlier_label: Gives the label that a checkpoint has in the logs of earlier releases.
    """

    label: str
    build: Callable[[Shape], tuple[BlackBox, Any]]
    outputs: int | None = None
    exact: bool = False
    whole: bool = False
    affine: bool | None = None
    kind: Literal["random", "checkpoint", "function"] = "random"
    name: str = ""
    earlier_label: Callable[[], str] = str


def random_layers(outputs: int | None = None) -> Subject:
    """With N(0, 1) weights, drawn afresh for each seed."""
    if outputs is not None:
        limits.whole_number("outputs", outputs, most=limits.MAX_WIDTH)

    def build(trial: Shape) -> tuple[BlackBox, Attention]:
        width, heads, dtype = trial.width, trial.heads or 1, trial.precision
        if shortage := memory.shortage(_COPIES * 8 * heads * width * (width + (outputs or 1))):
            raise ValueError(f"a target of width {width} with {heads} heads {shortage}")
        rng = np.random.default_rng([trial.seed, width, heads])
        shapes = {"W": (width, width), "v": (width, outputs) if outputs else (width,)}
        kind = float_type("float64" if trial.digits else dtype)
        params = {n: rng.standard_normal((heads, *s)).astype(kind) for n, s in shapes.items()}
        truth = Attention(*(array.astype(np.float64) for array in params.values()))
        if trial.digits:
            twin = PaperAttention(heads).twin({"params": params})
            return from_mpmath(twin, width, trial.digits, None), truth
        return from_jax(_forward, params, width, dtype, outputs), truth

    label = f"random {outputs} outputs" if outputs else "random"
    return Subject(label, build, outputs, exact=outputs is None, affine=False)


def of_checkpoint(name: str, target: Target | StackTarget) -> Subject:
    """Its label ends with a checksum, so that other content of the same name gets its own rows."""
    whole = isinstance(target, StackTarget)
    outputs: int | None
    if isinstance(target, StackTarget):
        scope, outputs = target.scope, target.layers[0].width
    else:
        scope = "normed" if target.norm else "attention"
        outputs = target.layer.outputs if target.readout is None else None
    name = _plain(f"{name}:{target.name}")

    def label(checksum: str) -> str:
        return f"{name} {scope} {'vector' if outputs else 'scalar'} {checksum[:CHECKSUM_LENGTH]}"

    @functools.lru_cache(maxsize=1)
    def at(precision: str, digits: Any) -> tuple[BlackBox, Any]:
        return target.black_box(precision, digits), target.truth(digits)

    return Subject(
        label(checksums.of_content(target)),
        lambda trial: at(trial.precision, trial.digits),
        outputs,
        exact=not whole,
        whole=whole,
        kind="checkpoint",
        name=name,
        earlier_label=lambda: label(checksums.of_weights(target)),
    )


def of_function(
    name: str, function: Callable[[np.ndarray], Any], outputs: int | None, whole: bool
) -> Subject:
    def build(trial: Shape) -> tuple[BlackBox, None]:
        return from_batched(function, trial.width, trial.precision, outputs), None

    label = _plain(f"{name}{' whole' * whole}")
    return Subject(label, build, outputs, whole=whole, kind="function", name=label)


def limited(subject: Subject, **given: int | None) -> Subject:
    """With `max_length` and the like. Only that one changes what can be recovered."""
    accepts: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    Interface(1, "float64", **accepts)  # Refuses a bad one now, and not at the first trial.

    def build(trial: Shape) -> tuple[BlackBox, Any]:
        box, truth = subject.build(trial)
        return dataclasses.replace(box, **accepts), truth

    longest = f" up to {accepts['max_length']} tokens" if "max_length" in accepts else ""
    return dataclasses.replace(
        subject,
        label=subject.label + longest,
        build=build,
        earlier_label=lambda: subject.earlier_label() + longest,
    )


def _plain(label: str) -> str:
    """With nothing that a spreadsheet would quote, evaluate or fail to encode."""
    return re.sub(r"[^\w./: ]", lambda c: f"%{ord(c[0]):x}", label, flags=re.ASCII).strip()


def _forward(params: dict[str, Any], X: Any) -> Any:
    def one(v: Any) -> Any:
        return PaperAttention(len(v)).apply({"params": params | {"v": v}}, X)

    return one(params["v"]) if params["v"].ndim == 2 else jax.vmap(one, 2)(params["v"])


RANDOM = random_layers()
