"""A black box from a Flax module that is in memory."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from jax_extract.checkpoints.readout import choose_readout
from jax_extract.engine import devices
from jax_extract.engine.blackbox import BlackBox, from_jax

_PROBE_LENGTHS = (2, 3)


def live_black_box(
    module: Any, variables: Any, width: int, readout: Any, dtype: np.dtype, seed: int
) -> BlackBox:
    apply, state = _as_function(module, variables)

    def cast(leaf: Any) -> Any:
        floating = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return np.asarray(leaf).astype(dtype) if floating else leaf

    state = jax.tree.map(cast, state)
    try:
        with devices.full_precision():
            sequences = [jax.ShapeDtypeStruct((n, width), dtype) for n in _PROBE_LENGTHS]
            shapes = [jax.eval_shape(apply, state, X).shape for X in sequences]
    except Exception as error:  # Whatever the module raises, the arguments did not suit it.
        raise ValueError(
            f"the module does not run on one sequence [length, {width}]: {error}"
        ) from error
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


def _as_function(module: Any, variables: Any) -> tuple[Callable[[Any, jax.Array], Any], Any]:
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
