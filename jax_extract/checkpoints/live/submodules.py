"""A named part of a Flax model that is in memory, with its own variables."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen, nnx

from jax_extract.checkpoints.files.tree import Key, key_of
from jax_extract.checkpoints.live.flax_modes import evaluating

_LENGTH = 3


def part_of(model: Any, variables: Any, name: str, width: int, example: Any) -> tuple[Any, Any]:
    """`name` is a path, with dots or slashes, or the end of only one."""
    if isinstance(model, nnx.Module):
        parts = {tuple(map(str, path)): each for path, each in nnx.iter_modules(model)}
        return parts[_chosen(parts, name)], variables
    if not isinstance(model, linen.Module) or variables is None:
        return model, variables  # Refused by the caller.
    variables = variables if "params" in variables else {"params": variables}
    parts = _traced(model, variables, width, example)
    path, own = _chosen(parts, name), dict[str, Any]()
    for collection, tree in variables.items():
        for step in path:
            tree = tree.get(step) if isinstance(tree, Mapping) else None
        own |= {} if tree is None else {collection: tree}
    return parts[path], {"params": {}} | own


def _chosen(parts: Mapping[Key, Any], name: str) -> Key:
    wanted = key_of(name, "end")[:-1]
    wanted = wanted[1:] if wanted[:1] == ("params",) else wanted
    ending = [path for path in parts if path[-len(wanted) :] == wanted]
    if wanted in parts or len(ending) == 1:
        return wanted if wanted in parts else ending[0]
    listing = ", ".join("/".join(path) for path in (ending or parts) if path)
    raise ValueError(f"no one submodule is named {name!r}; choose from {listing[:2000]}")


def _traced(model: linen.Module, variables: Any, width: int, example: Any) -> dict[Key, Any]:
    """A compact module makes its parts only as it runs."""
    parts: dict[Key, Any] = {}

    def note(call: Any, arguments: Any, options: Any, context: Any) -> Any:
        if context.method_name == "__call__":
            parts[context.module.path] = context.module.clone(parent=None, name=None)
        return call(*arguments, **options)

    apply, variables = evaluating(model, variables)
    forms = [((1, _LENGTH, width), "float32"), ((1, _LENGTH), "int32")]
    forms += [(shape[1:], dtype) for shape, dtype in forms]
    for X in [jax.ShapeDtypeStruct(*form) for form in forms] if example is None else [example]:
        parts.clear()
        failing = contextlib.suppress(Exception) if example is None else contextlib.nullcontext()
        with failing, linen.intercept_methods(note):
            jax.eval_shape(lambda X: apply(variables, X), X)
            return parts
    raise ValueError(
        "the model runs on neither embeddings nor token ids; give an input as example="
    )
