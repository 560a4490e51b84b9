"""The check must see every kind of error in W, even where a head is nearly always saturated."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.shipped_boxes import sublayer
from benchmarks.sublayers import random_layer
from jax_extract.checking import closer
from jax_extract.checkpoints.running.folding import folded
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.model.formula import Factored
from jax_extract.survey.natural import natural_survey
from jax_extract.survey.problem import Problem
from support import view_of


@pytest.mark.parametrize("noise", [0, 2e-3])
@pytest.mark.parametrize("sharpness", [1, 5, 30])
@pytest.mark.parametrize(
    ("norm", "positions"), [("layer", "none"), ("rms", "rotary"), (None, "ALiBi")]
)
def test_scores_that_are_too_large_by_one_factor_are_refused(norm, positions, sharpness, noise):
    layer, params = random_layer(32, 2, 0, norm, positions)
    for array in params["query"].values():
        array *= sharpness
    oracle = jx.Oracle.from_batched(
        lambda X: sublayer(layer, params, X), width=32, outputs=32, max_length=16
    )
    truth = folded(layer, params)
    keys, queries = truth.score_factors
    wrong = truth.but(score_factors=Factored(keys, queries * [[[1.015]], [[1]]]))
    assert jx.check(truth, oracle).ok
    assert not jx.check(wrong, oracle.with_noise(noise) if noise else oracle).ok


@pytest.mark.parametrize("along", range(3), ids=["its own W", "the other head's", "a random one"])
@pytest.mark.parametrize("sharpness", [0.3, 3, 30])
def test_a_closer_look_finds_the_size_of_an_error_in_any_direction(along, sharpness):
    rng = np.random.default_rng(0)
    W, v = sharpness * rng.normal(size=(3, 12, 12)) / 12, rng.normal(size=(2, 12, 12))
    truth, model = jx.Attention(W[:2], v), jx.Attention([W[0] + 1e-3 * W[along], W[1]], v)
    view = view_of(jx.Oracle.from_batched(truth, width=12, outputs=12))
    survey = natural_survey(view.but(readout=np.eye(12)[0]), rng)
    problem = Problem(view, survey, rng, 1e-2, 1e-2)
    bounds = closer.head_bounds(problem, Estimate(model, Errors.even(12)), repeats=2)
    assert 1 < bounds[0] / jx.compare(model, truth) < 2.5
