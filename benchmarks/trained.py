"""Small Flax layers that are trained to denoise, so that their heads match like with like.

A sequence holds noisy copies of a few random centres. The layer must give the last one's centre.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jax_extract_models import SubLayer

CENTRES, LENGTH, BATCH, STEPS = 3, 16, 64, 1000
NOISE_SHARE = 0.4


@functools.cache
def trained_layer(
    width: int, heads: int, seed: int, norm: str | None = None
) -> tuple[SubLayer, dict[str, Any]]:
    layer = SubLayer(heads, width // heads, last_only=True, norm=norm)
    return layer, jax.device_get(_train(layer, width, jax.random.key(seed)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train(layer: SubLayer, width: int, key: jax.Array) -> dict[str, Any]:
    optimiser = optax.adam(optax.cosine_decay_schedule(3e-3, STEPS))

    def loss(params: Any, key: jax.Array) -> jax.Array:
        first, second = jax.random.split(key)
        centres = jax.random.normal(first, (BATCH, CENTRES, width))[:, jnp.arange(LENGTH) % CENTRES]
        noise = jax.random.normal(second, centres.shape)
        X = (1 - NOISE_SHARE) ** 0.5 * centres + NOISE_SHARE**0.5 * noise
        return jnp.mean((layer.apply({"params": params}, X) - centres[:, -1]) ** 2)

    def step(carry: Any, key: jax.Array) -> Any:
        params, state = carry
        updates, state = optimiser.update(jax.grad(loss)(params, key), state)
        return (optax.apply_updates(params, updates), state), None

    keys = jax.random.split(key, STEPS + 1)
    params = layer.init(keys[0], jnp.ones((LENGTH, width)))["params"]
    return jax.lax.scan(step, (params, optimiser.init(params)), keys[1:])[0][0]
