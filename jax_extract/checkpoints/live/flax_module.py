"""A black box from a Flax module that is in memory, or from a named part of one.

The module becomes a JAX function of one sequence. What is left to find is whether it wants a batch
axis. Most modules run either way, and the wrong way may compute something else without failing.
"""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from jax_extract.checkpoints.files.tree import Key, split
from jax_extract.checkpoints.live import comparison, flax_modes
from jax_extract.checkpoints.live.axes import BATCH_FIRST, UNBATCHED, Axes, Call, each_that_runs
from jax_extract.checkpoints.live.jax_function import jax_black_box
from jax_extract.checkpoints.running.readout import choose_readout
from jax_extract.engine.blackbox import BlackBox, Interface
from jax_extract.numerics.devices import Settings


def flax_black_box(
    module: Any, variables: Any, declared: Interface, readout: Any, seed: int, batched: bool | None
) -> BlackBox:
    """Wraps a module in the declared precision, if it then answers as the module itself does."""
    apply, own_state = flax_modes.evaluating(module, variables)
    dtype = np.dtype(declared.dtype)
    stored = (comparison.stored_types(_parameters(own_state)) or [dtype.name])[0]
    state = own_state if stored == dtype.name else _cast(own_state, dtype)
    try:
        axes = _find_axes(functools.partial(apply, state), declared, batched)
    except ValueError:  # If only the new precision is at fault, the comparison will say so.
        as_it_is = dataclasses.replace(declared, dtype=jax.dtypes.canonicalize_dtype(stored).name)
        axes = _find_axes(functools.partial(apply, own_state), as_it_is, batched)
    vector = choose_readout(readout, axes.outputs(), seed)
    vector = None if vector is None else vector.astype(dtype)

    def forward(params: Any, X: jax.Array) -> jax.Array:
        state, vector = params
        (answer,) = axes.answers(functools.partial(apply, state), X[None])
        return answer if vector is None else answer @ vector

    declared = dataclasses.replace(declared, outputs=axes.outputs() if vector is None else None)
    return jax_black_box(forward, (state, vector), declared, (own_state, vector), stored)


def _parameters(state: Any) -> list[Any]:
    """Returns the trained arrays among a module's variables."""
    is_nnx = isinstance(state, nnx.State)
    return jax.tree.leaves(nnx.filter_state(state, nnx.Param) if is_nnx else state["params"])


def _cast(state: Any, dtype: np.dtype) -> Any:
    """Casts the parameters. Other variables, such as rotary frequencies, never lose digits."""
    parameters = set(map(id, _parameters(state)))

    def cast(leaf: Any) -> Any:
        is_float = comparison.float_name(leaf)
        is_cast = is_float and (id(leaf) in parameters or leaf.dtype.itemsize < dtype.itemsize)
        return np.asarray(leaf).astype(dtype) if is_cast else leaf

    return jax.tree.map(cast, state)


def _find_axes(call: Call, declared: Interface, batched: bool | None) -> Axes:
    """Finds how the module takes a sequence, trying both ways unless `batched` names one."""
    X = np.zeros((1, comparison.LENGTH, declared.width), declared.dtype)
    named = BATCH_FIRST if batched else UNBATCHED
    orders = [UNBATCHED, BATCH_FIRST] if batched is None else [named]
    find = functools.partial(Axes.find, functools.partial(jax.eval_shape, call), X)
    attempts = {f"[{order}, {declared.width}]": functools.partial(find, order) for order in orders}
    with Settings.current().allowing(X.dtype).applied():
        working = list(each_that_runs(attempts))
        return working[0] if len(working) == 1 else _choose(call, declared, *working)


def _choose(call: Call, declared: Interface, plain: Axes, batched: Axes) -> Axes:
    """Chooses for a module that runs both without a batch axis and with one."""
    if (plain.length is None, plain.answer_shape) != (batched.length is None, batched.answer_shape):
        # Given no batch axis, a module that ends in [:, -1] gives a column in place of a token.
        is_misled = plain.length is not None and (batched.length is None or not plain.answer_shape)
        return batched if is_misled else plain
    probes = comparison.Probes.draw(declared)
    X = jax.device_put(probes.tokens.astype(declared.dtype))

    def one_by_one(axes: Axes) -> np.ndarray:
        answers = jax.lax.map(functools.partial(axes.answers, call), X[:, None])
        return np.asarray(answers, np.float64)

    without, with_axis = map(one_by_one, (plain, batched))
    if not comparison.sees_earlier_tokens(with_axis) or not probes.mismatch(without, with_axis):
        return plain
    if not comparison.sees_earlier_tokens(without):
        return batched
    # A module that fails on a larger batch, or mixes its sequences, was not written for batches.
    try:
        if probes.mismatch(with_axis, np.asarray(batched.answers(call, X), np.float64)):
            return plain
    except Exception:
        return plain
    raise ValueError(
        f"the module computes one function on [length, {declared.width}] and another on "
        f"[1, length, {declared.width}]. Pass batched=False or batched=True, as you call it"
    )


def part_of(model: Any, variables: Any, name: str, width: int, example: Any) -> tuple[Any, Any]:
    """Returns a part of a model, and its variables.

    Args:
        name: The part's path, with dots or slashes; or the end of it, if no other part has that.
        example: An input for a linen model. Without one, embeddings and token ids are tried.
    """
    if isinstance(model, nnx.Module):
        parts = {tuple(map(str, path)): each for path, each in nnx.iter_modules(model)}
        return parts[_named_path(parts, name)], variables
    apply, variables = flax_modes.evaluating(model, variables)
    parts = _linen_parts(functools.partial(apply, variables), width, example)
    path = _named_path(parts, name)
    for step in path:  # Each collection, such as `params`, is nested as the modules are.
        variables = {kind: tree[step] for kind, tree in variables.items() if step in tree}
    return parts[path], {"params": {}, **variables}


def _named_path(parts: dict[Key, Any], name: str) -> Key:
    """Returns the path that is `name`, or else the only one that ends in it."""
    wanted = split(name)[1:] if split(name)[:1] == ("params",) else split(name)
    ending = [path for path in parts if path[-len(wanted) :] == wanted]
    if wanted in parts or len(ending) == 1:
        return min(ending, key=len)
    listing = ", ".join("/".join(path) for path in (ending or parts) if path)
    raise ValueError(f"no one submodule is named {name!r}; choose from {listing[:2000]}")


def _linen_parts(call: Any, width: int, example: Any) -> dict[Key, Any]:
    """Returns a model's parts by path. It is traced, since it may make them only as it runs."""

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
    for tokens in ((1, comparison.LENGTH), (comparison.LENGTH,)):
        for shape, dtype in (((*tokens, width), "float32"), (tokens, "int32")):
            with contextlib.suppress(Exception):  # Whatever it raises, this input did not suit it.
                return parts_on(jax.ShapeDtypeStruct(shape, dtype))
    raise ValueError(
        "the model runs on neither embeddings nor token ids; give an input as example="
    )
