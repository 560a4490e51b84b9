"""A named part of a Flax model that is in memory, with its own variables."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen, nnx

from jax_extract.checkpoints.files.tree import Key, split
from jax_extract.checkpoints.live.comparison import LENGTH
from jax_extract.checkpoints.live.flax_modes import evaluating


def part_of(model: Any, variables: Any, name: str, width: int, example: Any) -> tuple[Any, Any]:
    """Returns a part of a model, and its variables.

    Args:
        name: The part's path, with dots or slashes; or the end of it, if no other part has that.
        example: An input for a linen model. Without one, embeddings and token ids are tried.
    """
    if isinstance(model, nnx.Module):
        parts = {tuple(map(str, path)): each for path, each in nnx.iter_modules(model)}
        return parts[_chosen(parts, name)], variables
    apply, variables = evaluating(model, variables)
    parts = _linen_parts(functools.partial(apply, variables), width, example)
    path = _chosen(parts, name)
    for step in path:  # Each collection, such as `params`, is nested as the modules are.
        variables = {kind: tree[step] for kind, tree in variables.items() if step in tree}
    return parts[path], {"params": {}, **variables}


def _chosen(parts: Mapping[Key, Any], name: str) -> Key:
    wanted = split(name)[1:] if split(name)[:1] == ("params",) else split(name)
    ending = [path for path in parts if path[-len(wanted) :] == wanted]
    if wanted in parts or len(ending) == 1:
        return min(ending, key=len)
    listing = ", ".join("/".join(path) for path in (ending or parts) if path)
    raise ValueError(f"no one submodule is named {name!r}; choose from {listing[:2000]}")


def _linen_parts(call: Any, width: int, example: Any) -> dict[Key, Any]:
    """Traces the model, since a compact module makes its parts only as it runs."""

    def parts_on(X: Any) -> dict[Key, Any]:
        parts = {}

        def note(call: Any, arguments: Any, options: Any, context: Any) -> Any:
            if context.method_name == "__call__":
                parts[context.module.path] = context.module.clone(parent=None, name=None)
            return call(*arguments, **options)

        with linen.intercept_methods(note):
            jax.eval_shape(call, X)
        return parts

    if example is not None:
        return parts_on(example)
    for tokens in ((1, LENGTH), (LENGTH,)):
        for shape, dtype in (((*tokens, width), "float32"), (tokens, "int32")):
            with contextlib.suppress(Exception):  # Whatever it raises, this input did not suit it.
                return parts_on(jax.ShapeDtypeStruct(shape, dtype))
    raise ValueError(
        "the model runs on neither embeddings nor token ids; give an input as example="
    )
