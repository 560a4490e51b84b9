"""How a layer's matrices divide into heads, and whether its config agrees."""

import contextlib
from typing import NamedTuple

from jax_extract.checkpoints.files.tree import CheckpointError, Leaf
from jax_extract.checkpoints.layouts.axes import Match
from jax_extract.checkpoints.layouts.families import Family


class Shape(NamedTuple):
    """The sizes of a layer. Groups of its `heads` share each of the `key_heads` and its value."""

    width: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    outputs: int


def shape_of(match: Match, family: Family, assumed: int | None, table: Leaf | None) -> Shape:
    """Returns the layer's shape.

    Args:
        assumed: The number of heads, if the user states it.
        table: The layer's position biases, [buckets, heads], if it has any.
    """
    config = family.config
    if match.head_size:
        heads = match.inner[0] // match.head_size
    else:
        heads = _stated_heads(family) or (table.shape[1] if table else 0) or assumed or 0
    if not heads:
        exists = config.options or config.path.is_file()
        lack = "does not give one value for" if exists else "is missing, so nothing gives"
        wanted = f"the number of heads ({family.heads_options.split()[-1]})"
        raise CheckpointError(f"{config.path} {lack} {wanted}; give --assume heads=N")
    size = match.head_size or _head_size(match, family, heads)
    shape = _divided(match, size)
    if shape is None:
        raise CheckpointError(f"its matrices do not fit together as {heads} heads of size {size}")
    if assumed not in (None, heads, shape.heads):
        raise CheckpointError(f"it records {heads} heads, and not the {assumed} assumed")
    # The library could not load arrays of other sizes into the model that the config declares.
    sizes = {family.width_options: shape.width, family.key_heads_options: shape.key_heads}
    for names, found in sizes.items():
        name = config.given(names)
        if (stated := config.whole(name, found)) != found:
            raise CheckpointError(f"{config.path} gives {name} as {stated}, and its arrays {found}")
    key_heads = 1 if family.one_key_head else shape.heads
    if family.is_declared and not family.key_heads_options and shape.key_heads != key_heads:
        option = " (multi_query)" if "multi_query" in family.known else ""
        raise CheckpointError(
            f"its arrays have {shape.key_heads} heads of keys, and its config {key_heads}{option}"
        )
    return shape


def likeliest_shape(match: Match, family: Family) -> Shape | None:
    """Returns a shape with which to list a layer that is refused anyway."""
    heads = 1
    with contextlib.suppress(CheckpointError):
        heads = _stated_heads(Family(family.config)) or 1
    return _divided(match, match.head_size or max(match.inner[0] // heads, 1)) or _divided(match, 1)


def _divided(match: Match, key_size: int) -> Shape | None:
    """Returns the shape with heads of this size, if they fit."""
    query, key, _, out = match.inner
    heads = query // key_size
    if key % key_size or out % heads:
        return None
    return Shape(match.width, heads, key // key_size, key_size, out // heads, match.outputs)


def _stated_heads(family: Family) -> int | None:
    """Returns the config's number of heads. With none at the top, the nested ones must agree."""
    stated = family.stated(family.heads_options)
    if family.is_declared:
        return next((part.whole(name) for name, part in stated), None)
    stated = [(name, part) for name, part in stated if part.given(name)]
    at_top = [(name, part) for name, part in stated if part == family.config]
    counts = {part.whole(name) for name, part in at_top or stated}
    return counts.pop() if len(counts) == 1 else None


def _head_size(match: Match, family: Family, heads: int) -> int:
    """Returns the size of a head in flat matrices. Pruning removes heads and keeps their size."""
    config = family.config
    inner = match.inner[0]
    options = ", ".join(family.heads_options.split()[-1:] + family.head_size_options.split()[-1:])
    stated = config.whole(config.given(family.head_size_options))
    is_pruned = family.is_declared and config.options.get("pruned_heads")
    total = match.width if is_pruned or not family.head_size_options else inner
    if not stated and total % heads:
        raise CheckpointError(f"{heads} heads ({options}) do not divide its width of {total}")
    size = stated or total // heads
    if family.is_declared and not stated and size != match.width // heads:
        unusual = "which is not their width divided by their number"
        raise CheckpointError(f"{config.path} lacks the size of its heads ({options}), {unusual}")
    if inner > heads * size or (inner < heads * size and not is_pruned):
        misfit = f"its matrices do not fit together as {heads} heads of size {size}"
        raise CheckpointError(f"{misfit} ({options})")
    return size
