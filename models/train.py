"""Train the demo's models on in-context linear regression, and save them as Orbax checkpoints.

    python models/train.py attention OUT
    python models/train.py transformer OUT

A sequence holds examples (x, x·β, 1) for one random β, then a question (x, 0, 0). The model must
predict the question's x·β.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint
from flax import linen as nn

from jax_extract_models import FlaxAttention, OneLayerTransformer

FEATURES, EXAMPLES, BATCH = 4, 24, 256
MODELS: dict[str, nn.Module] = {
    "attention": FlaxAttention(heads=2, head_size=4, out_features=1, scalar=False),
    "transformer": OneLayerTransformer(heads=2, head_size=4, units=8),
}


def tasks(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    inputs_key, weights_key = jax.random.split(key)
    x = jax.random.normal(inputs_key, (BATCH, EXAMPLES + 1, FEATURES))
    y = x @ jax.random.normal(weights_key, (BATCH, FEATURES, 1)) / FEATURES**0.5
    labels = jnp.concatenate([y, jnp.ones_like(y)], axis=-1).at[:, -1].set(0)
    return jnp.concatenate([x, labels], axis=-1), y[:, -1, 0]


def train(model: nn.Module, steps: int, seed: int = 0) -> tuple[Any, float]:
    """The trained variables, and their mean squared error on new tasks. Guessing 0 scores 1."""
    start, held_out, *_ = keys = jax.random.split(jax.random.key(seed), steps + 2)
    optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    def loss(variables: Any, key: jax.Array) -> jax.Array:
        X, y = tasks(key)
        return jnp.mean((jnp.ravel(model.apply(variables, X)) - y) ** 2)  # type: ignore[arg-type]

    def step(carry: tuple[Any, Any], key: jax.Array) -> tuple[tuple[Any, Any], None]:
        variables, state = carry
        updates, state = optimiser.update(jax.grad(loss)(variables, key), state)
        return (optax.apply_updates(variables, updates), state), None

    variables = model.init(start, tasks(start)[0])
    (variables, _), _ = jax.lax.scan(step, (variables, optimiser.init(variables)), keys[2:])
    return variables, float(loss(variables, held_out))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a demo model.")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    variables, error = train(MODELS[arguments.model], arguments.steps)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(arguments.out.resolve(), jax.device_get(variables))
    print(f"Mean squared error on new tasks: {error:.3f} (guessing 0 gives about 1)")


if __name__ == "__main__":
    main()
