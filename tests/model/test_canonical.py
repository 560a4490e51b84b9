import math

import mpmath
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, gaussian
from jax_extract.model.canonical import canonicalise, replace
from jax_extract.model.formula import Factored
from jax_extract.numerics import arithmetic
from support import mpmath_box, numpy_box


@pytest.mark.parametrize("seed", range(5))
def test_evaluation_follows_the_formula(seed):
    model = gaussian(1 + seed, 3, seed, biases=True)
    X = np.random.default_rng(seed).normal(size=(4, 1 + seed, model.width))
    np.testing.assert_allclose(model(X), numpy_box(model)(X), atol=1e-13)
    found = replace(model, digits=60)(X)
    with mpmath.workdps(80):
        wanted = [mpmath_box(model)(arithmetic.to_exact(x).tolist()) for x in X]
        assert max(abs(found - wanted)) < 1e-60


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("duplicate W", 3),
        ("cancelling heads", 2),
        ("the same v twice", 4),
        ("proportional W", 4),
        ("W = 0", 4),
    ],
)
def test_canonical_form_keeps_the_function(name, heads):
    model = HARD[name](gaussian(3, 4, 0, biases=True))
    X = np.random.default_rng(0).normal(size=(8, 3, 3))
    assert canonicalise(model).heads == heads
    np.testing.assert_allclose(canonicalise(model)(X), model(X), atol=1e-13)


def test_error_ignores_order_and_judges_each_head_by_its_own_size():
    truth = HARD["one v ÷ 100"](gaussian(3, 3, 0))
    assert jx.compare(truth.of_heads([2, 0, 1]), truth) == 0
    assert jx.compare(replace(truth, v=truth.v * [[1.5], [1], [1]]), truth) == pytest.approx(0.5)
    assert jx.compare(truth.of_heads([1, 2]), truth) == math.inf
    assert jx.compare(replace(truth, W=truth.W * np.nan), truth) == math.inf


def test_zero_heads_and_linear_terms_are_measured_against_the_largest():
    truth = jx.Attention([[[0.0]], [[4.0]]], [[1.0], [8.0]])
    assert jx.compare(replace(truth, W=[[[1.0]], [[4.0]]]), truth) == 0.25
    assert jx.compare(replace(truth, offset=2.0), truth) == 0.25
    assert jx.compare(replace(truth, skip=[4.0]), truth) == 0.5


def test_exact_numbers_keep_their_digits_at_the_default_precision():
    with mpmath.workdps(150):
        near = jx.Attention([[[1 + mpmath.mpf(10) ** -120]]], [[mpmath.mpf(1)]])
    assert jx.compare(near, jx.Attention([[[1.0]]], [[1.0]])) == pytest.approx(1e-120, abs=0)


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match="v must have shape"):
        jx.Attention(np.ones((2, 3, 3)), np.ones((3, 3)))
    with pytest.raises(ValueError, match="sequences must have shape"):
        gaussian(3, 1, 0)(np.ones((2, 3)))


def factored(seed=0):
    rng = np.random.default_rng(seed)
    scoring = Factored(rng.normal(size=(3, 6, 2)), rng.normal(size=(3, 2, 7)))
    values = Factored(rng.normal(size=(3, 6, 2)), rng.normal(size=(3, 2, 1)))
    return jx.Attention.of(scoring, values, np.ones((6, 1)), np.ones(1), scalar=True)


def test_factors_give_the_function_of_their_products():
    model, X = factored(), np.random.default_rng(0).normal(size=(4, 5, 6))
    assert (model.W.shape, model.w.shape, model.v.shape) == ((3, 6, 6), (3, 6), (3, 6))
    np.testing.assert_allclose(model(X), numpy_box(model)(X), atol=1e-12)
    units = np.geomspace(1e-2, 1e2, 6)
    np.testing.assert_allclose(model.rescaled(units)(X / units), model(X), atol=1e-11)


def test_a_model_cannot_be_changed_even_through_the_arrays_it_was_made_from():
    W, v = np.ones((1, 2, 2)), np.ones((1, 2))
    model = jx.Attention(W, v)
    W[:], v[:] = 0, 0
    assert model.W.all()
    assert model.v.all()
    with pytest.raises(ValueError, match="read-only"):
        model.W[0] = 0
    with pytest.raises(AttributeError, match="cannot assign"):
        model.v = v
