"""The one-layer Transformer: its odd part, its units, and the conditions that they need."""

import itertools

import numpy as np
import pytest
from scipy.special import ndtr, softmax

import jax_extract as jx
from benchmarks.targets import transformer
from benchmarks.transformer import function_error
from jax_extract.checking import wide
from jax_extract.methods.transformer import method
from jax_extract.methods.transformer.kinks import find_pieces
from support import Counted, cli


def random_network(width, heads, units):
    rng = np.random.default_rng(0)
    W = rng.normal(size=(heads, width, width)) / width
    return W, rng.normal(size=units), rng.normal(size=(units, heads, width))


def oracle_of(W, a, b, activation=lambda t: t.clip(0), bias=0.0, offset=0.0, query_bias=0.0):
    def forward(X):
        means = softmax(((X[:, -1] @ W.mT).swapaxes(0, 1) + query_bias) @ X.mT, axis=2) @ X
        return activation(np.tensordot(means, b, [(1, 2), (1, 2)]) + bias) @ a + offset

    return jx.Oracle.from_batched(forward, width=W.shape[1], max_length=6)


def assert_same_function(model, oracle):
    X = np.random.default_rng(1).normal(size=(200, 6, model.width))
    assert np.linalg.norm(model(X) - oracle(X)) < 1e-8 * np.linalg.norm(oracle(X))


def test_the_odd_part_takes_twice_the_papers_count_and_the_function_is_exact():
    module, variables = transformer(2, 2, 3, 0)
    box = Counted(module.twin(variables))
    oracle = jx.Oracle.from_mpmath(box, width=2, digits=100, max_length=6)
    result = jx.extract_transformer(oracle, jx.Interpolation(heads=2))
    assert result.queries_by_stage["odd part"] == 2 * (4 * 2 * 2**2 - 2 * 2 + 1)
    assert result.queries + result.check_queries == len(box.lengths)
    assert result.check_queries < 1000 + wide.FULL_COUNT
    unlimited = jx.Oracle.from_mpmath(module.twin(variables), width=2, digits=100)
    assert function_error(result.model, unlimited) < 1e-40


@pytest.mark.parametrize(
    ("shape", "units", "budget"), [((16, 1, 32), (32, 34), 5000), ((6, 3, 5), (5,), None)]
)
def test_float64_transformers(shape, units, budget):
    oracle = oracle_of(*random_network(*shape))
    model = jx.extract_transformer(oracle, max_queries=budget).model
    assert_same_function(model, oracle)
    assert model.heads == shape[1]
    assert model.units in units


def test_units_are_read_from_the_shortest_sequences_that_determine_the_heads():
    network = jx.Transformer(*random_network(6, 3, 5))
    model = jx.extract_transformer(jx.Oracle.from_batched(network, width=6, max_length=3)).model
    assert_same_function(model, network)


def test_proportional_heads_and_units_on_one_hyperplane():
    W, a, b = random_network(6, 2, 3)
    W[1], b[1] = 2 * W[0], -3 * b[0]
    oracle = oracle_of(W, a, b)
    assert_same_function(jx.extract_transformer(oracle).model, oracle)


@pytest.mark.parametrize(
    ("change", "status", "attention"),
    [
        ({"activation": lambda t: t * ndtr(t)}, jx.Status.NOT_RELU, True),
        ({"offset": 0.3}, jx.Status.UNEXPECTED_BIASES, True),
        ({"bias": np.array([0.3, -0.2, 0.1, 0.4])}, jx.Status.UNEXPECTED_BIASES, False),
        ({"bias": -0.1}, jx.Status.UNEXPECTED_BIASES, False),
        ({"query_bias": 0.3}, jx.Status.UNEXPECTED_BIASES, False),
    ],
)
def test_broken_conditions_are_named(change, status, attention):
    network = random_network(6, 2, 4)
    # Where the odd part is not attention, a budget cuts the search for its heads short.
    budget = None if attention else 1500
    result = jx.extract_transformer(oracle_of(*network, **change), max_queries=budget, throw=False)
    assert result.status is status
    if attention:
        assert jx.compare(result.model, jx.Transformer(*network).attention) < 1e-8


@pytest.mark.parametrize("heads", [1, 2])
def test_a_head_absent_from_the_odd_part_is_named(heads):
    W, a, b = random_network(4, heads, 4)
    b[:, 0] -= np.outer(a, a @ b[:, 0]) / (a @ a)
    result = jx.extract_transformer(oracle_of(W, a, b), throw=False)
    assert result.status is jx.Status.HIDDEN_HEAD
    assert heads == 1 or result.model.heads == 1


def test_a_missed_unit_is_not_called_recovered(monkeypatch):
    def forgetful(*arguments, read=method.read_units):
        whole = read(*arguments)
        return whole.but(model=whole.model.but(a=whole.model.a[1:], b=whole.model.b[1:]))

    monkeypatch.setattr(method, "read_units", forgetful)
    result = jx.extract_transformer(oracle_of(*random_network(4, 1, 3)), throw=False)
    assert result.status is jx.Status.UNEXPLAINED_RESIDUAL
    assert "A unit was missed" in result.message


def test_vector_answers_are_refused():
    with pytest.raises(ValueError, match="one output"):
        jx.extract_transformer(jx.Oracle.from_batched(lambda X: X[:, -1], width=2, outputs=2))


@pytest.mark.parametrize("second", [1.0, -0.5])
def test_two_close_kinks_are_never_taken_for_one(second):
    def function(t):
        return abs(t - 0.3) + second * abs(t - 0.30001) + abs(t - 0.7)

    pairs = itertools.pairwise(find_pieces(function, 1e-14, 1e-7))
    single = [a.end for a, b in pairs if a.joins(b, 1e-7) and a.end - a.start > 1e-3]
    assert single == [pytest.approx(0.7, abs=1e-6)]


def test_a_checkpoint_that_is_said_to_have_another_activation_is_refused(tmp_path):
    options = ["--transformer", "--assume", "activation=gelu", "--out", tmp_path]
    refused = cli("extract", "demo:transformer", *options)
    assert (refused.exit_code, 'activation is "gelu"' in refused.stderr) == (2, True)
