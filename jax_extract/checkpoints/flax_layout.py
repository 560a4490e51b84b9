"""Attention layers as linen and NNX save them: kernels [d, H, k] and an output [H, k, d_out]."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jax_extract import limits
from jax_extract.checkpoints.layer import PARTS, Layer, Weights
from jax_extract.checkpoints.norms import flax_norm
from jax_extract.checkpoints.tree import Key, Tree, children

_ASSUMPTION = (
    "A Flax tree does not record rotary positions, a mask or a custom scale. "
    "None is assumed: scores are divided by the square root of the head size."
)
_REFUSALS = {
    "query_ln": "it normalises queries and keys (normalize_qk), so its scores are not bilinear",
    "key_ln": "it normalises queries and keys (normalize_qk), so its scores are not bilinear",
}
_HARMLESS = ("rngs", "cache", "cached_key", "cached_value", "cache_index")


def flax_layers(tree: Tree, prefix: Key) -> Iterator[Layer]:
    """The layer at `prefix`, or one for each slice if it was scanned."""
    own = children(tree, prefix)
    if not all((part, "kernel") in own and len(own[part, "kernel"].shape) >= 3 for part in PARTS):
        return
    arrays: Tree = {
        key: own[key] for key in itertools.product(PARTS, ("kernel", "bias")) if key in own
    }
    extras = sorted(key for key in own if key not in arrays and key[0] not in _HARMLESS)
    refusal = None
    if extras:
        unknown = f"it has a part, {'/'.join(extras[0])}, that plain attention lacks"
        refusal = _REFUSALS.get(extras[0][0], unknown)

    shapes = [own[part, "kernel"].shape for part in PARTS]
    extra = len(shapes[0]) - 3
    # pmap and scan put their axis first; some scans put theirs second.
    starts = [
        s for s in (0, 1) if _consistent([shape[:s] + shape[s + extra :] for shape in shapes])
    ]
    if not starts:
        refusal = refusal or f"its kernels {shapes} do not fit together as self-attention"
    start = starts[0] if starts else 0
    width, heads, size = shapes[0][:start] + shapes[0][start + extra :]

    stack = shapes[0][start : start + extra]
    readable = bool(starts) and all(
        leaf.shape[start : start + extra] == stack for leaf in arrays.values()
    )
    if not readable:
        refusal = refusal or f"its arrays are not all stacked as its query kernel is, {stack}"
    elif any(0 in leaf.shape for leaf in arrays.values()):
        readable, refusal = False, refusal or "its weights are empty"
    elif math.prod(stack) > limits.MAX_LAYERS:
        readable, refusal = False, f"it stacks more layers than the limit of {limits.MAX_LAYERS:,}"

    @functools.cache
    def stacked(key: Key) -> np.ndarray:
        return np.moveaxis(arrays[key].read(), range(start, start + extra), range(extra))

    def read(index: tuple[int, ...]) -> Weights:
        return {
            part: {key[1]: stacked(key)[index] for key in arrays if key[0] == part}
            for part in PARTS
        }

    def replicated(axis: int) -> bool:
        copies = (np.moveaxis(stacked(key), axis, 0) for key in arrays)
        return all(each.tobytes() == copy[0].tobytes() for copy in copies for each in copy)

    counts = [size if readable and not replicated(a) else 1 for a, size in enumerate(stack)]
    for index in np.ndindex(*counts):
        slices = "".join(f"[{i}]" for i, count in zip(index, counts, strict=True) if count > 1)
        yield Layer(
            name=("/".join(prefix) or "attention") + slices,
            prefix=prefix,
            width=width,
            heads=heads,
            head_size=size,
            outputs=shapes[3][-1],
            dtype=own["query", "kernel"].dtype,
            biases=len(arrays) > len(PARTS),
            read=functools.partial(read, index),
            read_norm=functools.partial(flax_norm, tree, prefix, width),
            key_heads=shapes[1][-2],
            refusal=refusal,
            assumption=_ASSUMPTION,
        )


def _consistent(shapes: list[tuple[int, ...]]) -> bool:
    """Keys and values may have fewer heads than queries, shared in groups."""
    query, key, value, out = shapes
    return (
        all(len(shape) == 3 for shape in shapes)
        and key == value
        and (key[0], key[2]) == (query[0], query[2])
        and key[1] > 0
        and query[1] % key[1] == 0
        and out[:2] == query[1:]
    )
