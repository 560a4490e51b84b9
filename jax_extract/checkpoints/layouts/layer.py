"""One attention layer of a checkpoint, in the shape that Flax gives it."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError, Key, Tree, finite
from jax_extract.checkpoints.layouts.biases import is_applied
from jax_extract.checkpoints.layouts.config_values import Config
from jax_extract.checkpoints.layouts.families import Biases, Family
from jax_extract.checkpoints.layouts.modules import Modules
from jax_extract.checkpoints.layouts.storage import Storage, Weights
from jax_extract.checkpoints.layouts.tables import RelativeBias
from jax_extract.common import limits, memory


class Unread(NamedTuple):
    """A layer of which not even the shape is clear. It keeps its place in the numbering."""

    name: str
    prefix: Key
    obstacle: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """Attributes:
    modules: The whole checkpoint, with its adapters merged.
    adapted: The arrays of the checkpoint that an adapter has changed or added.
    angles, neighbours, alibi: Its positions, as in `Scoring`.
    refusal: Why it cannot be extracted, or None if it can.
    assumption: What the checkpoint does not record, and we take for granted.
    """

    name: str
    prefix: Key
    storage: Storage
    modules: Modules = dataclasses.field(repr=False)
    adapted: frozenset[Key] = dataclasses.field(repr=False)
    family: Family
    config: Config
    assume: Assumptions
    angles: tuple[float, ...] = ()
    neighbours: bool = False
    alibi: float = 0.0
    window: int | None = None
    relative_bias: RelativeBias | None = None
    refusal: str | None = None
    assumption: str | None = None

    @property
    def width(self) -> int:
        return self.storage.shape.width

    @property
    def heads(self) -> int:
        return self.storage.shape.heads

    @property
    def key_heads(self) -> int:
        """How many heads of keys and values the queries share."""
        return self.storage.shape.key_heads

    @property
    def head_size(self) -> int:
        """The larger of the keys' and the values'."""
        return max(self.storage.shape.key_size, self.storage.shape.value_size)

    @property
    def outputs(self) -> int:
        return self.storage.shape.outputs

    @property
    def dtype(self) -> str:
        """That of its first kernel, or of any array that is not in floating point."""
        kinds = [self.storage.arrays[array.kernel].dtype for array in self.storage.layout.arrays]
        kinds += [leaf.dtype for leaf in self.storage.arrays.values()]
        odd = (kind for kind in kinds if "float" not in kind or "float8" in kind)
        return next(odd, kinds[0])

    @property
    def layout(self) -> str:
        return self.storage.layout.name

    @property
    def biases(self) -> bool:
        return len(self.storage.arrays) > len(self.storage.layout.arrays)

    @property
    def positions(self) -> str | None:
        kinds: dict[str, object] = {"rotary": self.angles, "relative bias": self.relative_bias}
        kinds["ALiBi"] = self.alibi
        kinds[f"a window of {self.window}"] = self.window
        return ", ".join(kind for kind, used in kinds.items() if used) or None

    @property
    def declared_layers(self) -> int | None:
        """How many layers its stack runs, if the config of a declared model says."""
        names = self.family.sizes.layers if self.family.is_declared else ()
        return self.config.whole(self.config.spelling(*names), 0) or None

    def applies_bias(self, key: Key, part: str, biases: Biases) -> bool:
        """Return whether its model applies a bias. An adapter may bring one that it lacks."""
        name = ".".join(key)
        return key in self.adapted or is_applied(name, part, biases, self.config, self.assume)

    def beside(self, name: Key) -> Tree:
        """The arrays of a module in the same block."""
        found = self.modules.arrays(self.prefix[:-1] + name)
        return {key: self.storage.sliced(leaf) for key, leaf in found.items()}

    @property
    def obstacle(self) -> str | None:
        """The refusal, or a limit that the layer is over."""
        if self.refusal:
            return self.refusal
        if "float" not in self.dtype or "float8" in self.dtype:
            return f"its weights are {self.dtype}; dequantise them first"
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
        # Zeros bring keys and values to one size, by whose root the scores are then divided.
        factor = (self.head_size / self.storage.shape.key_size) ** 0.5
        for part, arrays in self.storage.read().items():
            kernel = finite(arrays["kernel"], f"{self.name}/{part}")
            zeros = np.zeros(kernel.shape[2 if part == "out" else 1 :])
            bias = finite(arrays.get("bias", zeros), f"{self.name}/{part}")
            gap = (0, self.head_size - self.storage.shape.of(part)[1])
            if part == "out":
                weights[part] = {"kernel": np.pad(kernel, ((0, 0), gap, (0, 0))), "bias": bias}
                continue
            both = np.pad(np.append(kernel, bias[None], axis=0), ((0, 0), (0, 0), gap))
            both = both.repeat(self.heads // len(bias), axis=1) * (factor if part == "query" else 1)
            weights[part] = {"kernel": both[:-1], "bias": both[-1]}
        return weights
