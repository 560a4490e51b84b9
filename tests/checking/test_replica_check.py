"""The check of a replica, against black boxes that differ from it in one known way."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.stacks import in_numpy, random_stack
from jax_extract.checkpoints.running.folding import replica_of

WIDTH = 8
STACK, PARAMS = random_stack(WIDTH, 2, 1, 0)
REPLICA = replica_of(STACK, PARAMS).but(readout=None)


def oracle(spoil=lambda X, answers: answers, max_length=16):
    def answer(X):
        return spoil(X, in_numpy(STACK, PARAMS, X))

    return jx.Oracle.from_batched(answer, width=WIDTH, outputs=WIDTH, max_length=max_length)


def where(condition, change=1.0):
    return lambda X, answers: answers + change * np.reshape(condition(X), (-1, 1))


def size_of(X):
    return abs(X).max(axis=(1, 2))


def test_the_true_model_holds_on_the_whole_domain():
    result = jx.check(REPLICA, oracle(max_length=None), tolerance=1e-9)
    assert (result.ok, result.checked_length) == (True, 1024)
    assert "1e-03 to 1e+03" in result.domain


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda X, answers: answers + 0.03 * (answers - X[:, -1]), "ordinary tokens"),
        (where(lambda X: X.shape[1] == 16), "16 tokens"),
        (where(lambda X: size_of(X) < 0.05), "of many sizes"),
        (where(lambda X: ~X.any(axis=2).all(axis=1)), "of many sizes"),
    ],
    ids=["3% too strong", "one length", "small tokens", "zero tokens"],
)
def test_a_difference_is_found_and_placed(spoil, words):
    result = jx.check(REPLICA, oracle(spoil))
    assert result.status == jx.Status.WRONG_MODEL
    assert words in result.message


def test_a_difference_on_the_users_inputs_alone_is_found():
    marked = oracle(where(lambda X: X[:, 0, 0] == 0.25))
    inputs = np.random.default_rng(0).normal(size=(9, 2, WIDTH))
    assert jx.check(REPLICA, marked, inputs).ok
    inputs[4, 0, 0] = 0.25
    assert "on your inputs" in jx.check(REPLICA, marked, inputs).message


@pytest.mark.parametrize("change", [1e3, np.nan])
def test_a_limit_on_large_tokens_narrows_the_domain(change):
    result = jx.check(REPLICA, oracle(lambda X, y: np.where(size_of(X)[:, None] > 100, change, y)))
    assert result.ok
    assert 10 < result.diagnostics["token_cap"] <= 100


def test_a_limit_on_long_sequences_narrows_the_domain():
    result = jx.check(REPLICA, oracle(where(lambda X: X.shape[1] > 300), max_length=None))
    assert (result.ok, result.checked_length) == (True, 256)


def test_a_replica_behind_noise_is_unconfirmed_and_a_wrong_one_is_wrong():
    noisy = oracle().with_noise(0.05)
    assert jx.check(REPLICA, noisy).status == jx.Status.UNCONFIRMED
    other = replica_of(*random_stack(WIDTH, 2, 1, 1))
    assert jx.check(other, noisy).status == jx.Status.WRONG_MODEL
