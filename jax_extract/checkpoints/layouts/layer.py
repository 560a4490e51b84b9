"""One attention layer of a checkpoint, and its weights in the shape that Flax gives them."""

import itertools
from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files import tree as trees
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError, Key, Leaf, Tree, finite, key_of
from jax_extract.checkpoints.layouts.families import Biases, Family
from jax_extract.checkpoints.layouts.finding import table_of
from jax_extract.checkpoints.layouts.storage import Storage, Weights, is_quantised
from jax_extract.common import limits
from jax_extract_models import Buckets


class Unread(NamedTuple):
    """A layer of which not even the shape is clear. It keeps its place in the numbering."""

    name: str
    prefix: Key
    obstacle: str


class Layer(NamedTuple):
    """A layer whose shape is known. Its arrays are read only when `weights` is called.

    Attributes:
        modules: The whole checkpoint with its adapters merged, as `tree.modules_of` indexes it.
        adapted: The keys there that an adapter has changed or added.
        refusal: Why it cannot be read exactly, or None if it can.
        angles: The angle by which each rotary pair rotates for one token of distance.
        neighbours: Whether neighbouring dimensions make a pair, and not the two halves.
        alibi: What ALiBi's usual slopes are multiplied by, or 0 for none.
        buckets: How distances map to the rows of its `table` of biases.
        notes: What the checkpoint does not record, and is taken for granted.
    """

    name: str
    prefix: Key
    storage: Storage
    family: Family
    assume: Assumptions
    modules: dict[Key, Tree]
    adapted: frozenset[Key]
    refusal: str | None = None
    angles: tuple[float, ...] = ()
    neighbours: bool = False
    alibi: float = 0.0
    window: int | None = None
    buckets: Buckets | None = None
    notes: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        """The length of a token."""
        return self.storage.shape.width

    @property
    def heads(self) -> int:
        """The number of heads of queries."""
        return self.storage.shape.heads

    @property
    def head_size(self) -> int:
        """The larger of the keys' size and the values'."""
        return max(self.storage.shape.key_size, self.storage.shape.value_size)

    @property
    def outputs(self) -> int:
        """The length of the layer's output."""
        return self.storage.shape.outputs

    @property
    def dtype(self) -> str:
        """That of its first kernel, or of any array that is quantised."""
        dtypes = [leaf.dtype for leaf in self.storage.arrays.values()]
        return next(filter(is_quantised, dtypes), dtypes[0])

    @property
    def layout(self) -> str:
        """The name of its layout."""
        return self.storage.layout.name

    @property
    def biases(self) -> bool:
        """Whether it has any biases."""
        return len(self.storage.arrays) > len(self.storage.layout.projections)

    @property
    def positions(self) -> str | None:
        """Its kinds of positions, in words."""
        names = ("rotary", "relative bias", "ALiBi", f"a window of {self.window}")
        used = (self.angles, self.buckets, self.alibi, self.window)
        return ", ".join(itertools.compress(names, used)) or None

    @property
    def is_plain(self) -> bool:
        """Whether its scores are bilinear, and it has no sinks."""
        return not (self.family.qk_norm or self.family.score_cap or self.family.sinks)

    @property
    def table(self) -> Leaf | None:
        """Its biases by distance, [buckets, heads]."""
        return table_of(self.modules[()], self.prefix, self.family.table, self.storage.stacking)

    @property
    def assumption(self) -> str | None:
        """Its notes, as one paragraph."""
        return " ".join(self.notes) or None

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be extracted: the refusal, or a limit that it is over."""
        if self.refusal:
            return self.refusal
        if is_quantised(self.dtype):
            return f"its weights are {self.dtype}; dequantise them first"
        if self.width > limits.MAX_WIDTH:
            return f"its width is over the limit of {limits.MAX_WIDTH:,}"
        if self.heads > limits.MAX_HEADS:
            return f"it has more heads than the limit of {limits.MAX_HEADS}"
        if self.buckets and self.buckets.max_distance > limits.LONGEST_AXIS:
            return f"its bias reaches beyond the limit of {limits.LONGEST_AXIS:,} tokens"
        if max(self.head_size, self.outputs) > limits.LONGEST_AXIS:
            return f"its head size or outputs are over the limit of {limits.LONGEST_AXIS:,}"
        return None

    def beside(self, name: str = "") -> Tree:
        """Returns the arrays of a module in the same block, or with no name all the block's."""
        found = self.modules.get(self.prefix[:-1] + key_of(name), {})
        return {key: self.storage.stacking.sliced(leaf) for key, leaf in found.items()}

    def applies_bias(self, key: Key, part: str, biases: Biases) -> bool:
        """Whether its model applies the bias that the file holds at `key`.

        The library leaves out a bias that the config switches off, unless an adapter brings it. If
        the config is silent, as one written by hand may be, the user is asked which is wrong.
        """
        config = self.family.config
        is_switched = part in biases.parts
        if key in self.adapted:
            return True
        if config.switch(biases.option, biases.default) if is_switched else biases.others:
            return True
        if (is_switched and biases.option in config.options) or self.assume.ignores("bias"):
            return False
        remedy = f"set {biases.option} in its config, or " if is_switched else ""
        raise CheckpointError(
            f"it holds {'.'.join(key)}, which its own library would not load; {remedy}give "
            "--assume ignore=bias to leave out such biases"
        )

    def weights(self) -> Weights:
        """Returns float64 weights, with every bias present and a key and value for every head."""
        usable(self)
        # Memory must hold four kernels, and for each head a matrix of scores and one of values.
        numbers = self.heads * (self.width + self.outputs) * (4 * self.head_size + self.width)
        trees.require_memory(f"layer {self.name}", 8 * numbers)
        # Keys and values are padded with zeros to one size. Flax divides scores by the root of that
        # size, so the queries make up for it.
        factor = (self.head_size / self.storage.shape.key_size) ** 0.5
        weights: Weights = {}
        for part, arrays in self.storage.read().items():
            kernel = finite(arrays["kernel"], f"{self.name}/{part}")
            zeros = np.zeros(kernel.shape[2 if part == "out" else 1 :])
            bias = finite(arrays.get("bias", zeros), f"{self.name}/{part}")
            gap = (0, self.head_size - kernel.shape[1 if part == "out" else 2])
            if part == "out":
                weights[part] = {"kernel": np.pad(kernel, ((0, 0), gap, (0, 0))), "bias": bias}
                continue
            # The bias goes along as one more row of the kernel.
            both = np.pad(np.append(kernel, bias[None], axis=0), ((0, 0), (0, 0), gap))
            both = both.repeat(self.heads // len(bias), axis=1) * (factor if part == "query" else 1)
            weights[part] = {"kernel": both[:-1], "bias": both[-1]}
        return weights


def usable(layer: Layer | Unread) -> Layer:
    """Returns the layer, unless there is a reason why it cannot be extracted."""
    if isinstance(layer, Unread) or layer.obstacle:
        raise CheckpointError(f"layer {layer.name} cannot be extracted: {layer.obstacle}")
    return layer


def layer_number(prefix: Key) -> int | None:
    """Returns a layer's place in its stack, if its name gives that."""
    numbered = [pair for pair in itertools.pairwise(("", *prefix)) if pair[1].isdecimal()]
    last = dict(numbered)
    # T5 has a `layer` within each `block`, so the order matters.
    usual = [last[name] for name in ("block", "layers", "layer", "h", "blocks") if name in last]
    return int(usual[0] if usual else numbered[-1][1]) if numbered else None
