"""One attention layer of a checkpoint, in the shape that Flax gives it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jax_extract import limits, memory
from jax_extract.checkpoints.norms import NormWeights
from jax_extract.checkpoints.tree import CheckpointError, Key, Leaf, finite

Weights: TypeAlias = dict[str, dict[str, np.ndarray]]
"""query, key, value and out, each with a kernel and perhaps a bias."""

PARTS = ("query", "key", "value", "out")


class RelativeBias(NamedTuple):
    """T5's table [buckets, heads]. A `two_sided` one has buckets for later tokens too."""

    table: Leaf
    max_distance: int
    two_sided: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """Attributes:
    read_norm: Gives the norm in front, or raises with the reason why there is none.
    key_heads: How many heads of keys and values the queries share.
    angles: Of its rotary pairs, each of which is two coordinates half their span apart.
    refusal: Why it cannot be extracted, or None if it can.
    assumption: What the checkpoint does not record, and we take for granted.
    """

    name: str
    prefix: Key
    width: int
    heads: int
    head_size: int
    outputs: int
    dtype: str
    biases: bool
    read: Callable[[], Weights]
    read_norm: Callable[[], NormWeights]
    key_heads: int
    angles: tuple[float, ...] = ()
    relative_bias: RelativeBias | None = None
    refusal: str | None = None
    assumption: str | None = None

    @property
    def positions(self) -> str | None:
        return "rotary" if self.angles else "relative bias" if self.relative_bias else None

    @property
    def obstacle(self) -> str | None:
        """The refusal, or a limit that the layer is over."""
        if self.refusal:
            return self.refusal
        if "float" not in self.dtype:
            return f"its weights are {self.dtype}; dequantise them first"
        if min(self.width, self.heads, self.head_size, self.outputs) < 1:
            return "its weights are empty"
        if self.width > limits.MAX_WIDTH:
            return f"its width is over the limit of {limits.MAX_WIDTH:,}"
        if self.heads > limits.MAX_HEADS:
            return f"it has more heads than the limit of {limits.MAX_HEADS}"
        if self.relative_bias and self.relative_bias.max_distance > limits.LONGEST_AXIS:
            return f"its bias reaches beyond the limit of {limits.LONGEST_AXIS:,} tokens"
        if max(self.head_size, self.outputs) > limits.LONGEST_AXIS:
            return f"its head size or outputs are over the limit of {limits.LONGEST_AXIS:,}"
        return None

    def weights(self) -> Weights:
        """float64 weights, with every bias present and a key and value for every head."""
        if self.obstacle:
            raise CheckpointError(f"layer {self.name} cannot be extracted: {self.obstacle}")
        # Four kernels, and the truth: a matrix of scores and one of values for each head.
        numbers = self.heads * (self.width + self.outputs) * (4 * self.head_size + self.width)
        if shortage := memory.shortage(8 * numbers):
            raise CheckpointError(f"layer {self.name} {shortage}")
        weights: Weights = {}
        for part, arrays in self.read().items():
            kernel = finite(arrays["kernel"], f"{self.name}/{part}")
            shape = kernel.shape[2:] if part == "out" else kernel.shape[1:]
            bias = finite(arrays.get("bias", np.zeros(shape)), f"{self.name}/{part}")
            if bias.shape != shape:
                raise CheckpointError(f"the bias of {self.name}/{part} does not fit its kernel")
            repeats = self.heads // len(bias) if part in ("key", "value") else 1
            weights[part] = {
                "kernel": kernel.repeat(repeats, axis=1),
                "bias": bias.repeat(repeats, axis=0),
            }
        return weights
