"""An Optax student that is told an MLP's shape, and given a replica's queries and time."""

import time
from typing import Any

import jax
import numpy as np
import optax

import jax_extract as jx
from benchmarks.measure import FIRST_SEED, Row
from benchmarks.replica_boxes import function_error, random_mlp
from jax_extract.model.mlp import Linear
from jax_extract.model.norm import Norm

BATCH = 256
RATE = 1e-2  # It falls along a cosine, to zero when the time is up.


def train(oracle: jx.Oracle, units: int, queries: int, seconds: float) -> jx.MLP:
    rng = np.random.default_rng(FIRST_SEED)
    X = rng.normal(size=(queries, 1, oracle.width))
    answers = oracle(X)

    def dense(inputs: int, outputs: int) -> Linear:
        return Linear(rng.normal(size=(inputs, outputs)) / inputs**0.5, np.zeros(outputs))

    up, down = dense(oracle.width, units), dense(units, oracle.outputs)
    student = jx.MLP(up, down, "gelu", normalisation=Norm("layer", 1e-5))
    optimiser = optax.scale_by_adam()

    @jax.jit
    def step(student: Any, moments: Any, X: Any, answers: Any, rate: Any) -> Any:
        gradient = jax.grad(lambda model: ((model(X) - answers) ** 2).mean())(student)
        updates, moments = optimiser.update(gradient, moments)
        return jax.tree.map(lambda leaf, move: leaf - rate * move, student, updates), moments

    moments, started = optimiser.init(student), time.process_time()
    while (share := (time.process_time() - started) / seconds) < 1:
        rows = rng.integers(queries, size=BATCH)
        rate = RATE * (1 + np.cos(np.pi * share)) / 2
        student, moments = step(student, moments, X[rows], answers[rows], rate)
    return student.on_host()


def compare(full: bool) -> list[Row]:
    rows = []
    for width, units in [(40, 130), (128, 512)][: 1 + full]:
        oracle = random_mlp(width, units, FIRST_SEED)
        started = time.process_time()
        result = jx.extract_replica(oracle)
        seconds, queries = time.process_time() - started, result.queries + result.check_queries
        errors = {
            "replica's error": function_error(result.model, oracle),
            "student's error": function_error(train(oracle, units, queries, seconds), oracle),
        }
        rows.append({"width": width, "units": units, "queries": queries, "CPU s": seconds} | errors)
    return rows
