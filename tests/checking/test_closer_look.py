"""A closer look must clear a right model through the noise, and no model over the tolerance."""

import numpy as np
import pytest
from scipy.special import softmax

import jax_extract as jx
from jax_extract.checking import closer
from jax_extract.checking.tally import MARGIN, Tally
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.survey.problem import Problem
from support import view_of


def bounds_of(model, oracle, rng, tolerance=1e-2, budget=None):
    survey, view = jx.Fit().survey(view_of(oracle), rng), View.of(Meter(oracle, budget))
    estimate = Estimate(model, Errors.even(model.width))
    return closer.head_bounds(Problem(view, survey, rng, tolerance, tolerance), estimate, repeats=4)


@pytest.mark.parametrize("probes", [16, 400])
@pytest.mark.parametrize("noise", [0, 1, 5])
def test_a_tally_seldom_falls_short_of_the_error(probes, noise):
    rng = np.random.default_rng(probes)
    tallies = [
        Tally.of(rng.normal(size=(probes, 1)) + noise * rng.normal(size=(4, probes, 1)), 1.0)
        for _ in range(400)
    ]
    assert np.mean([each.most(16) < 1 for each in tallies]) < 0.03


def test_a_tally_takes_out_noise_that_is_larger_than_the_error():
    rng = np.random.default_rng(0)
    tally = Tally.of(rng.normal(size=(8000, 1)) + 3 * rng.normal(size=(4, 8000, 1)), 1.0)
    assert tally.most(16) == pytest.approx(MARGIN, rel=0.1)


def test_many_probes_do_not_clear_a_factor_that_other_errors_may_cancel():
    rng = np.random.default_rng(0)
    stretch, others = 0.15 * rng.normal(size=2000), 0.03 * rng.normal(size=2000)
    factor = 0.07 * stretch
    others -= factor
    residuals = np.tile(factor + others, (2, 1))[..., None]
    assert Tally.of(residuals, 1.0, stretch).most(16) > 0.07


@pytest.mark.parametrize("error", [0, 1.2e-2])
def test_more_probes_clear_a_weak_head_only_if_it_is_right(error):
    rng = np.random.default_rng(0)
    W, v = rng.normal(size=(2, 12, 12)) / 12, rng.normal(size=(2, 12)) * [[1], [0.2]]
    truth, model = jx.Attention(W, v), jx.Attention(W, v * [[1], [1 + error]])
    oracle = jx.Oracle.from_batched(truth, width=12).with_noise(1.6e-2)
    first, second = (bounds_of(model, oracle, rng, most)[3] for most in (1, 1e-2))
    assert first > 1e-2
    assert (second > 1e-2) == bool(error)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rank", [0, 1, 12], ids=["right", "rank one", "full rank"])
def test_one_number_with_relative_noise_is_judged_on_a_budget(rank, seed):
    rng = np.random.default_rng(seed)
    W, v = rng.normal(size=(2, 12, 12)) / 12, rng.normal(size=(2, 12))
    oracle = jx.Oracle.from_batched(jx.Attention(W, v), width=12).with_noise(1e-2, relative=True)
    error = rng.normal(size=(12, rank)) @ rng.normal(size=(rank, 12))
    error *= 1.25e-2 * np.linalg.norm(W[0]) / (np.linalg.norm(error) or 1)
    bounds = bounds_of(jx.Attention([W[0] + error, W[1]], v), oracle, rng, budget=16_000)
    assert (bounds.max() > 1e-2) == bool(rank)


@pytest.mark.parametrize("seed", [12, 13, 16, 21])
def test_a_cap_on_scores_that_noise_hides_is_not_absorbed_into_the_weights(seed):
    rng = np.random.default_rng([seed, 7])
    W, v = rng.normal(size=(2, 8, 8)) / 4, rng.normal(size=(2, 8)) / 8**0.5
    cap, noise = rng.uniform(9, 14), float(rng.choice([4e-3, 1e-2]))

    def capped(X):
        scores = cap * np.tanh(np.einsum("bnd,hde,be->bhn", X, W, X[:, -1]) / cap)
        return np.einsum("bhn,bnd,hd->b", softmax(scores, axis=2), X, v)

    oracle = jx.Oracle.from_batched(capped, width=8, max_token_norm=3.0).with_noise(noise)
    result = jx.extract(oracle, jx.Fit(), throw=False, seed=seed, max_queries=30_000)
    assert 1e-2 < jx.compare(result.model, jx.Attention(W, v)) < 2e-2
    assert not result.ok
