"""What jitted trials share: their targets, their spread over the devices, and their errors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jax_extract.common import limits
from jax_extract.methods.interpolation.matching import IMPOSSIBLE, assign
from jax_extract.numerics import devices

_Outcome = TypeVar("_Outcome")

_ENTRIES_ON_A_CPU = 2**16  # Of the largest array, in a group of trials that fits the cache.
_ENTRIES_ON_AN_ACCELERATOR = 2**26  # The same, for a group that fits its memory.


class Targets(NamedTuple):
    """Known heads, with a seed for each trial."""

    W: Float[Array, "*trials heads width width"]
    v: Float[Array, "*trials heads width"]
    seeds: Array

    @classmethod
    def checked(cls, W: Any, v: Any, seeds: Any) -> "Targets":
        """Returns the user's arrays as targets, or says what is wrong with them."""
        W, v, seeds = map(jnp.asarray, (W, v, seeds))
        square = W.ndim >= 3 and W.shape[-1] == W.shape[-2]
        if not (square and W.size and v.shape == W.shape[:-1] and seeds.shape == W.shape[:-3]):
            raise ValueError(
                "W, v and seeds must have shapes [trials, heads, width, width], [trials, heads, "
                f"width] and [trials], not {W.shape}, {v.shape} and {seeds.shape}"
            )
        if not jnp.issubdtype(W.dtype, jnp.floating):
            raise TypeError(f"W must hold floating-point numbers, not {W.dtype}")
        limits.whole_number("heads", v.shape[-2], most=limits.MAX_HEADS)
        limits.whole_number("width", v.shape[-1], most=limits.MAX_WIDTH)
        return cls(W, v, seeds)

    @property
    def key(self) -> Array:
        """The key of one trial."""
        is_key = jnp.issubdtype(self.seeds.dtype, jax.dtypes.prng_key)
        return self.seeds if is_key else jax.random.key(self.seeds)

    def matched(self, W: Array, v: Array) -> tuple[Int[Array, " heads"], Float[Array, ""]]:
        """Returns the order that matches a trial's heads to the true ones, and the worst error."""
        # The error of each recovered head against each true one. A zero W is held to the largest.
        sizes = jnp.linalg.norm(self.W.astype(float), axis=(1, 2))
        sizes = jnp.where(sizes > 0, sizes, jnp.where(sizes.max() > 0, sizes.max(), 1))
        of_W = jnp.linalg.norm(W - self.W[:, None], axis=(2, 3)) / sizes[:, None]
        of_v = jnp.linalg.norm(v - self.v[:, None], axis=2)
        errors = jnp.maximum(of_W, of_v / jnp.linalg.norm(self.v, axis=1, keepdims=True))
        errors = jnp.where(jnp.isnan(errors), jnp.inf, errors)
        order = assign(jnp.minimum(errors, IMPOSSIBLE))[0]
        return order, jnp.take_along_axis(errors, order[:, None], axis=1).max()


def with_noise(exact: Array, noise: Any, key: Array) -> Array:
    """Returns answers with Gaussian noise, of this deviation relative to each."""

    def noisy() -> Array:
        return exact * (1 + noise * jax.random.normal(key, exact.shape))

    return jax.lax.cond(noise > 0, noisy, lambda: exact.astype(float))


def in_groups(
    trial: Callable[[Targets], _Outcome], targets: Targets, entries: int, in_use: tuple
) -> _Outcome:
    """Runs trials in equal groups, one after another, each spread over the devices `in_use`.

    The largest array of one trial has so many `entries`.
    """
    seeds = targets.seeds
    room = _ENTRIES_ON_A_CPU if in_use[0].platform == "cpu" else _ENTRIES_ON_AN_ACCELERATOR
    groups = math.ceil(seeds.size / (len(in_use) * max(1, room // entries)))
    group_size = len(in_use) * math.ceil(seeds.size / (groups * len(in_use)))
    order = np.resize(np.arange(seeds.size), (groups, group_size))  # Repeats fill the last group.

    def grouped(array: Array) -> Array:
        return array.reshape(seeds.size, *array.shape[seeds.ndim :])[order]

    def run_group(group: Targets) -> _Outcome:
        if len(in_use) > 1:
            group = jax.lax.with_sharding_constraint(group, devices.sharding(in_use, split=True))
        return jax.vmap(trial)(group)

    def ungrouped(array: Array) -> Array:
        each = array.shape[2:]
        return array.reshape(-1, *each)[: seeds.size].reshape(seeds.shape + each)

    return jax.tree.map(ungrouped, jax.lax.map(run_group, jax.tree.map(grouped, targets)))
