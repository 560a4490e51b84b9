import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import transformer
from benchmarks.transformer import function_error
from jax_extract.checking import wide
from jax_extract.methods.transformer.kinks import find_pieces
from support import Counted


def random_network(width, heads, units, seed=0):
    rng = np.random.default_rng(seed)
    b = rng.normal(size=(units, width)) @ rng.normal(size=(width, heads * width)) / width
    return (
        rng.normal(size=(heads, width, width)) / width,
        rng.normal(size=units),
        b.reshape(units, heads, width),
    )


def oracle_of(W, a, b, activation=jax.nn.relu, bias=0.0, offset=0.0, query_bias=0.0):
    def forward(X):
        means = jax.nn.softmax((W @ X[-1] + query_bias) @ X.T, axis=1) @ X
        return a @ activation(jnp.einsum("khd,hd->k", b, means) + bias) + offset

    return jx.Oracle.from_jax(forward, width=W.shape[1])


def test_the_odd_part_takes_twice_the_papers_count_and_the_function_is_exact():
    module, variables = transformer(4, 2, 6, 0)
    box = Counted(module.twin(variables))
    oracle = jx.Oracle.from_mpmath(box, width=4, digits=100)
    result = jx.extract_transformer(oracle, jx.Interpolation(heads=2))
    assert result.queries_by_stage["odd part"] == 2 * (4 * 2 * 4**2 - 2 * 2 + 1)
    assert result.queries + result.check_queries == len(box.lengths)
    assert result.check_queries < 1000 + wide.FULL_COUNT
    assert function_error(result.model, oracle) < 1e-40


@pytest.mark.parametrize(
    ("shape", "units", "budget"),
    [((16, 1, 32), 34, 5000), ((16, 4, 12), 12, None), ((3, 3, 5), 7, None)],
)
def test_float64_transformers(shape, units, budget):
    module, variables = transformer(*shape, 0)
    oracle = jx.Oracle.from_jax(module.apply, params=variables, width=shape[0])
    result = jx.extract_transformer(oracle, max_queries=budget)
    assert function_error(result.model, oracle) < 1e-8
    assert result.model.attention.heads == shape[1]
    assert result.model.units in (shape[2], units)


def test_proportional_heads_and_units_on_one_hyperplane():
    W, a, b = random_network(4, 2, 3)
    W[1], b[1] = 2 * W[0], -3 * b[0]
    oracle = oracle_of(W, a, b)
    assert function_error(jx.extract_transformer(oracle).model, oracle) < 1e-8


@pytest.mark.parametrize(
    ("change", "status", "attention"),
    [
        ({"activation": jax.nn.gelu}, jx.Status.NOT_RELU, True),
        ({"offset": 0.3}, jx.Status.UNEXPECTED_BIASES, True),
        ({"bias": np.array([0.3, -0.2, 0.1, 0.4])}, jx.Status.UNEXPECTED_BIASES, False),
        ({"bias": -0.1}, jx.Status.UNEXPECTED_BIASES, False),
        ({"query_bias": 0.3}, jx.Status.UNEXPECTED_BIASES, False),
    ],
)
def test_broken_conditions_are_named(change, status, attention):
    network = random_network(4, 2, 4)
    result = jx.extract_transformer(oracle_of(*network, **change), throw=False)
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


@pytest.mark.parametrize("second", [1.0, -0.5])
def test_two_close_kinks_are_never_taken_for_one(second):
    pieces = find_pieces(
        lambda t: abs(t - 0.3) + second * abs(t - 0.30001) + abs(t - 0.7), 1e-14, 1e-7
    )
    assert [
        round(piece.end, 4) for piece in pieces if piece.joined and piece.end - piece.start > 1e-3
    ] == [0.7]
