"""A black box from a Flax module that is in memory."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from jax_extract.checkpoints.running.readout import choose_readout
from jax_extract.engine import devices
from jax_extract.engine.blackbox import BlackBox, from_jax

_PROBE_LENGTHS = (2, 3)
_Apply = Callable[[Any, jax.Array], Any]


def live_black_box(
    module: Any,
    variables: Any,
    width: int,
    readout: Any,
    dtype: np.dtype,
    seed: int,
    batched: bool | None = None,
) -> BlackBox:
    apply, state = _as_function(module, variables)

    def cast(leaf: Any) -> Any:
        floating = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return np.asarray(leaf).astype(dtype) if floating else leaf

    state = jax.tree.map(cast, state)
    apply, shapes = _on_one_sequence(apply, state, width, dtype, batched)
    every_position = shapes[0] != shapes[1]
    last = shapes[0][1:] if every_position else shapes[0]
    if sum(size > 1 for size in last) > 1:
        raise ValueError(
            f"the module must give a number or a vector at the last token, not shape {last}"
        )
    outputs = int(np.prod(last))
    vector = choose_readout(readout, outputs, seed)

    def forward(params: Any, X: jax.Array) -> jax.Array:
        answer = apply(params[0], X)
        answer = (answer[-1] if every_position else answer).ravel()
        return answer if vector is None else answer @ params[1]

    params = state, None if vector is None else vector.astype(dtype)
    return from_jax(forward, params, width, dtype, outputs if vector is None else None)


def _on_one_sequence(
    apply: _Apply, state: Any, width: int, dtype: np.dtype, batched: bool | None
) -> tuple[_Apply, list[tuple[int, ...]]]:
    """With or without a batch axis, and the shapes of its answers at two lengths."""

    def in_a_batch(state: Any, X: jax.Array) -> Any:
        answer = apply(state, X[None])
        return answer[0] if answer.shape[:1] == (1,) else answer

    ways = {False: apply, True: in_a_batch}
    ways = ways if batched is None else {batched: ways[batched]}
    working, errors = [], []
    for way in ways.values():
        try:
            with devices.full_precision():
                sequences = [jax.ShapeDtypeStruct((n, width), dtype) for n in _PROBE_LENGTHS]
                working.append((way, [jax.eval_shape(way, state, X).shape for X in sequences]))
        except Exception as error:  # Whatever the module raises, the arguments did not suit it.
            errors.append(error)
    if not working:
        tried = " or ".join(f"[{'1, ' * each}length, {width}]" for each in ways)
        raise ValueError(
            f"the module does not run on one sequence {tried}: {errors[0]}"
        ) from errors[0]
    # A module that takes [:, -1] of one sequence runs, and gives a column in place of a token.
    return working[-1 if len(working) > 1 and _disagree(working, state, width, dtype) else 0]


def _disagree(working: list[tuple[_Apply, Any]], state: Any, width: int, dtype: np.dtype) -> bool:
    """Whether the batch axis matters, and the module attends only when it has one."""
    (plain, shapes), (batched, others) = working
    if shapes != others:
        return bool(shapes[0] == (_PROBE_LENGTHS[0],) or others[0] == others[1] != shapes[0])
    X = np.random.default_rng(0).standard_normal((2, _PROBE_LENGTHS[1], width)).astype(dtype)
    X[1, -1] = X[0, -1]

    def attends(way: _Apply) -> bool:
        with devices.full_precision():
            first, second = (np.atleast_1d(way(state, each)) for each in X)
        at = -1 if shapes[0] != shapes[1] else ...
        return not np.array_equal(first[at], second[at])

    return not attends(plain) and attends(batched)


def _as_function(module: Any, variables: Any) -> tuple[_Apply, Any]:
    """The module as a pure function of its state and a sequence, with no dropout or decoding."""
    if isinstance(module, nnx.Module):
        if variables is not None:
            raise ValueError("an NNX module holds its own variables; pass none")
        copy = nnx.clone(module)
        copy.set_attributes(deterministic=True, decode=False, raise_if_not_found=False)
        graph, state = nnx.split(copy)
        return lambda state, X: nnx.merge(graph, state, copy=True)(X), state
    if not isinstance(module, linen.Module):
        raise TypeError(f"expected a linen or NNX module, not {type(module).__name__}")
    if variables is None:
        raise ValueError("a linen module needs its variables")
    accepted = inspect.signature(module.__call__).parameters
    options = {"deterministic": True} if "deterministic" in accepted else {}
    if getattr(module, "deterministic", None) is not None:
        module, options = module.clone(deterministic=True), {}
    variables = variables if "params" in variables else {"params": variables}
    return lambda state, X: module.apply(state, X, **options), variables
