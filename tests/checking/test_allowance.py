"""The derivatives are the model's own, and both allowances match what errors really do."""

import numpy as np
import pytest

import jax_extract as jx
from checking.boxes import NUMBER, VECTOR, claiming
from jax_extract.checking import frames, judge
from jax_extract.checking.sensitivity import random_readouts, readout_slopes, sensitivity
from jax_extract.model.canonical import replace
from jax_extract.model.formula import Factored
from jax_extract.model.norm import Norm
from jax_extract.model.positions import Positions

RNG = np.random.default_rng(1)
NETWORK = jx.Transformer(NUMBER.W, RNG.normal(size=5), RNG.normal(size=(5, 2, 8)))
FACTORED = jx.Attention.of(
    Factored(RNG.normal(size=(2, 8, 4)), RNG.normal(size=(2, 4, 9)) / 8),
    Factored(RNG.normal(size=(2, 8, 4)), RNG.normal(size=(2, 4, 8))),
    np.eye(8),
    np.ones(8),
    Norm("layer", 1e-5),
    Positions(RNG.random((2, 2)), np.zeros((2, 4)), slope=np.array([-0.1, -0.01]), window=200),
)
UNCLIPPED = -np.inf, np.inf


def with_first_scores_times(model, factor):
    factors = np.array([factor, 1])[:, None, None]
    if isinstance(model, jx.Transformer):
        return model.but(W=model.W * factors)
    keys, queries = model.score_factors
    return model.but(score_factors=Factored(keys, queries * factors))


def perturbed(estimate, rng):
    """Returns a model whose errors are drawn as the estimate claims."""
    model, errors = estimate.model, estimate.errors
    W = model.W + errors.W * rng.normal(size=model.W.shape)
    v = model.v + errors.v * rng.normal(size=model.v.shape)
    skip = model.skip + (model.v - v).sum(axis=0) + errors.linear * rng.normal(size=model.width)
    return replace(model, W=W, v=v, skip=skip, offset=errors.offset * rng.normal())


def limit_of(estimate, tolerance):
    model = estimate.model
    return judge.Limit(
        model=model,
        variances=estimate.errors.variances(1),
        error=estimate.error,
        value_squares=frames.value_squares(model),
        readouts=random_readouts(model.outputs, 8, np.random.default_rng(0)),
        centre=np.zeros(model.outputs or 1),
        relative_noise=1e-15,
        tolerance=tolerance,
    )


@pytest.mark.parametrize(("model", "length"), [(VECTOR, 2), (NETWORK, 3), (FACTORED, 230)])
def test_derivatives_in_a_common_factor_are_those_of_the_models_answers(model, length):
    rng, heads, step = np.random.default_rng(0), model.attention, 1e-4
    X = rng.normal(size=(40, length, 8))
    readout = random_readouts(heads.outputs, 1, rng)
    found = sensitivity(heads, readout_slopes(model, X, readout)[..., 0], heads.normalised(X))
    low, middle, high = (
        with_first_scores_times(model, 1 + k * step)(X).reshape(40, -1) @ readout[:, 0]
        for k in (-1, 0, 1)
    )
    np.testing.assert_allclose(found.factor[:, 0], (high - low) / (2 * step), atol=1e-5)
    curvature = (high - 2 * middle + low) / step**2
    np.testing.assert_allclose(found.curvature[:, 0, 0], curvature, atol=1e-4)


def test_the_expected_error_is_the_scatter_of_models_with_the_claimed_errors():
    rng, estimate = np.random.default_rng(0), claiming(NUMBER, 1e-4)
    X = rng.normal(size=(20, 3, 8))
    found = sensitivity(NUMBER, readout_slopes(NUMBER, X, np.ones((1, 1)))[..., 0], X)
    expected, _ = found.deviations(NUMBER, estimate.errors.variances(1), X)
    scatter = np.std([perturbed(estimate, rng)(X) for _ in range(400)], axis=0)
    np.testing.assert_allclose(scatter, expected, rtol=0.2)  # That is over five deviations.


@pytest.mark.parametrize("size", [1e-3, 1, 30, 1e3])
def test_the_limit_holds_the_claimed_errors_at_any_size_and_not_far_larger_ones(size):
    rng, estimate = np.random.default_rng(0), claiming(NUMBER, 1e-3)
    X = size * rng.normal(size=(2000, 5, 8))
    limit = limit_of(estimate, tolerance=0.0)
    within, beyond = (
        limit.ratios(X, perturbed(each, rng)(X)[:, None], np.zeros(len(X)), UNCLIPPED)
        for each in (estimate, claiming(NUMBER, 1.0))
    )
    assert within.max() < 1 < np.median(beyond)


def test_the_compiled_limit_on_padded_sequences_equals_the_plain_one(monkeypatch):
    X = np.random.default_rng(0).normal(size=(2, 230, 8))
    limit = limit_of(claiming(FACTORED, 1e-4), tolerance=1e-2)
    arguments = X, 1.01 * FACTORED(X), np.full(2, 1e-6), UNCLIPPED
    plain = limit.ratios(*arguments)
    monkeypatch.setattr(judge, "_ENTRIES_AT_ONCE", 0)
    np.testing.assert_allclose(limit.ratios(*arguments), plain, rtol=1e-9)
    monkeypatch.setattr(judge, "_COMPILED_WIDTH", 0)
    np.testing.assert_allclose(limit.ratios(*arguments), plain, rtol=1e-9)


def test_the_squares_of_values_come_from_their_factors():
    np.testing.assert_allclose(frames.value_squares(FACTORED), np.mean(FACTORED.v**2, axis=2))
