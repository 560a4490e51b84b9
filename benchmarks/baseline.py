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
from jax_extract.numerics.devices import full_precision

LENGTH, BATCH = 4, 256


def student(params: dict[str, jax.Array], X: jax.Array) -> jax.Array:
    queries = jnp.einsum("bd,hdk->bhk", X[:, -1], params["Q"]) + params["bias"]
    scores = jnp.einsum("bnd,bhd->bnh", X, jnp.einsum("bhk,hdk->bhd", queries, params["K"]))
    weights, values = jax.nn.softmax(scores, axis=1), jnp.einsum("bnd,hdk->bnhk", X, params["V"])
    mixed = jnp.sum(weights[..., None] * values, axis=1)
    return params["offset"] + jnp.einsum("bhk,hkm->bm", mixed, params["O"])


@functools.partial(jax.jit, static_argnames=("heads", "size", "steps", "finish"))
def train(
    key: jax.Array, X: jax.Array, y: jax.Array, heads: int, size: int, steps: int, finish: int
) -> Any:
    """Adam on minibatches with a cosine schedule, then `finish` steps of L-BFGS on all the data."""
    width, keys = X.shape[2], jax.random.split(key, steps + 2)
    Q, K = jax.random.normal(keys[0], (2, heads, width, size)) / (width * size) ** 0.5
    rank, (first, second) = min(size, y.shape[1]), jax.random.split(keys[1])
    V = 0.1 * y.std() * jax.random.normal(first, (heads, width, rank)) / width**0.5
    out = jax.random.normal(second, (heads, rank, y.shape[1])) / rank**0.5
    params = {"Q": Q, "K": K, "bias": jnp.zeros((heads, size)), "V": V, "O": out}
    params = jax.tree.map(lambda each: each.astype(X.dtype), params | {"offset": y.mean(axis=0)})
    rate = 1e-2 * min(1, 32 / width) ** 2  # At 1e-2, a wider student's scores blow up.
    adam, lbfgs = optax.adam(optax.cosine_decay_schedule(rate, steps)), optax.lbfgs()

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
    return (
        jax.lax.fori_loop(0, finish, lbfgs_step, (params, lbfgs.init(params)))[0]
        if finish
        else params
    )


def distil(
    oracle: jx.Oracle,
    heads: int,
    size: int,
    queries: int,
    steps: int,
    seed: int,
    exact: bool = True,
) -> jx.Attention:
    """If `exact`, in float64 and finished by L-BFGS. Otherwise by Adam alone, in float32."""
    X = np.random.default_rng(seed).normal(size=(queries, LENGTH, oracle.width))
    if cap := oracle.max_token_norm:
        X *= np.minimum(1, 0.99 * cap / np.linalg.norm(X, axis=2, keepdims=True))
    X, y = (a.astype(float if exact else np.float32) for a in (X, oracle(X).reshape(queries, -1)))
    with full_precision():
        p = train(jax.random.key(seed), X, y, heads, size, steps, exact * steps // 20)
        p = {name: np.asarray(array, float) for name, array in p.items()}
    v, offset = (a if oracle.outputs else a[..., 0] for a in (p["V"] @ p["O"], p["offset"]))
    w = np.einsum("hdk,hk->hd", p["K"], p["bias"])
    return jx.Attention(p["K"] @ p["Q"].swapaxes(1, 2), v, w=w, offset=offset)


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
