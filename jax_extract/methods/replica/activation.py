"""Any of the activations, picked by a traced index, so that all share one compilation."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jax_extract.model.mlp import ACTIVATIONS


def index_of(name: str) -> np.int32:
    return np.int32(list(ACTIVATIONS).index(name))


@jax.custom_jvp
def activation(index: Array, z: Array) -> Array:
    """Returns σ(z) for the activation at this index of `ACTIVATIONS`."""
    return jax.lax.switch(index, list(ACTIVATIONS.values()), z)


def slope(index: Array, z: Array) -> Array:
    """Returns σ′(z)."""
    return jax.lax.switch(index, [functools.partial(_slope, f) for f in ACTIVATIONS.values()], z)


def _slope(function: Callable[[Array], Array], z: Array) -> Array:
    return jax.jvp(function, [z], [jnp.ones_like(z)])[1]


# A derivative then keeps only σ′, and not what every branch would need.
activation.defjvps(None, lambda change, _, index, z: slope(index, z) * change)
