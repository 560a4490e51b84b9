"""What a user would try first: train a student of the same shape on as many queries."""

import functools
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_extract as jx
from benchmarks.measure import WRONG, Tables, attempt, seeds
from benchmarks.targets import flax_truth, flax_weights, oracle_of
from jax_extract.engine.devices import full_precision

LENGTH, BATCH = 4, 256


def student(params: dict[str, jax.Array], X: jax.Array) -> jax.Array:
    queries = jnp.einsum("bd,hdk->bhk", X[:, -1], params["Q"]) + params["bias"]
    scores = jnp.einsum("bnd,bhd->bnh", X, jnp.einsum("bhk,hdk->bhd", queries, params["K"]))
    return params["offset"] + jnp.sum(
        jax.nn.softmax(scores, axis=1) * (X @ params["v"].T), axis=(1, 2)
    )


@functools.partial(jax.jit, static_argnames=("heads", "size", "steps"))
def train(key: jax.Array, X: jax.Array, y: jax.Array, heads: int, size: int, steps: int) -> Any:
    """Adam on minibatches with a cosine schedule, then L-BFGS on all the data."""
    width, keys = X.shape[2], jax.random.split(key, steps + 2)
    Q, K = jax.random.normal(keys[0], (2, heads, width, size)) / (width * size) ** 0.5
    v = 0.1 * y.std() * jax.random.normal(keys[1], (heads, width)) / width**0.5
    params = {"Q": Q, "K": K, "bias": jnp.zeros((heads, size)), "v": v, "offset": y.mean()}
    adam, lbfgs = optax.adam(optax.cosine_decay_schedule(1e-2, steps)), optax.lbfgs()

    def loss(params: Any, rows: Any = ...) -> jax.Array:
        return jnp.mean((student(params, X[rows]) - y[rows]) ** 2)

    def adam_step(carry: Any, key: jax.Array) -> Any:
        params, state = carry
        updates, state = adam.update(
            jax.grad(loss)(params, jax.random.randint(key, (BATCH,), 0, len(X))), state
        )
        return (optax.apply_updates(params, updates), state), None

    def lbfgs_step(_: int, carry: Any) -> Any:
        params, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = lbfgs.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    (params, _), _ = jax.lax.scan(adam_step, (params, adam.init(params)), keys[2:])
    return jax.lax.fori_loop(0, steps // 20, lbfgs_step, (params, lbfgs.init(params)))[0]


def distil(
    oracle: jx.Oracle, heads: int, size: int, queries: int, steps: int, seed: int
) -> jx.Attention:
    X = np.random.default_rng(seed).normal(size=(queries, LENGTH, oracle.width))
    with full_precision():
        p = jax.device_get(train(jax.random.key(seed), X, oracle(X), heads, size, steps))
    w = np.einsum("hdk,hk->hd", p["K"], p["bias"])
    return jx.Attention(p["K"] @ p["Q"].swapaxes(1, 2), p["v"], w=w, offset=p["offset"])


def run(full: bool, out: Path) -> Tables:
    rows = []
    for width, heads, size in [(8, 2, 4), (16, 4, 4), (32, 4, 8)][: None if full else 1]:
        truths = {
            s: flax_truth(flax_weights(width, heads, size, s), np.eye(width)[0])
            for s in seeds(3 if full else 1)
        }
        ours = [attempt(oracle_of(truth), truth, seed=seed) for seed, truth in truths.items()]
        queries, started = max(outcome.queries for outcome in ours), time.perf_counter()
        errors = [
            jx.compare(
                distil(oracle_of(truth), heads, size, queries, 10_000 if full else 2_000, seed),
                truth,
            )
            for seed, truth in truths.items()
        ]
        rows.append(
            {
                "(d, H, k)": str((width, heads, size)),
                "queries": queries,
                "student under 1e-2": f"{sum(error < WRONG for error in errors)}/{len(errors)}",
                "student's median error": float(np.median(errors)),
                "student, s": (time.perf_counter() - started) / len(errors),
                "isolation's worst error": max(outcome.error for outcome in ours),
                "isolation, s": float(np.mean([outcome.seconds for outcome in ours])),
            }
        )
    return {"A trained student, told H and k, beside isolation": rows}
