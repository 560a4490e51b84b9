"""A closer look must clear a right model through the noise, and no model over the tolerance."""

import numpy as np
import pytest
import scipy.optimize

import jax_extract as jx
from checking.boxes import NUMBER, VECTOR, claiming, hooked, oracle, posed
from jax_extract.checking.closer_look import part_bounds
from jax_extract.model.canonical import replace
from jax_extract.survey.natural import natural_survey

SEEDS = range(3)


def bounds_of(model, box, repeats=4, **options):
    return part_bounds(posed(box, surveyor=natural_survey, **options), claiming(model), repeats)


@pytest.mark.parametrize("error", [0, 1.2e-2])
def test_more_probes_clear_a_weak_head_only_if_it_is_right(error):
    truth = replace(NUMBER, v=NUMBER.v * [[1], [0.2]])
    model = replace(truth, v=truth.v * [[1], [1 + error]])
    box = oracle(truth).with_noise(1.6e-2)
    first, settled = (bounds_of(model, box, tolerance=each)[3] for each in (1, 1e-2))
    assert first > 1e-2
    assert (settled > 1e-2) == bool(error)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rank", [0, 1, 8], ids=["right", "rank one", "full rank"])
def test_one_number_with_relative_noise_is_judged_on_a_budget(rank, seed):
    rng = np.random.default_rng(seed)
    error = rng.normal(size=(8, rank)) @ rng.normal(size=(rank, 8))
    error *= 1.25e-2 * np.linalg.norm(NUMBER.W[0]) / (np.linalg.norm(error) or 1)
    model = replace(NUMBER, W=NUMBER.W + np.array([error, 0 * error]))
    box = oracle(NUMBER).with_noise(1e-2, relative=True)
    bounds = bounds_of(model, box, seed=seed, budget=16_000)
    assert (bounds.max() > 1e-2) == bool(rank)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cap_on_scores_that_noise_hides_is_not_absorbed_into_the_weights(seed):
    truth = replace(NUMBER, W=2 * NUMBER.W, v=NUMBER.v / 8**0.5)
    capped = hooked(truth, scores=lambda scores: 14 * np.tanh(scores / 14))
    X = np.random.default_rng(0).normal(size=(2000, 3, 8))
    X *= 3 / np.linalg.norm(X, axis=2, keepdims=True)

    def shrunk(factors):
        return replace(truth, W=truth.W * factors[:, None, None])

    best = scipy.optimize.least_squares(lambda f: shrunk(f)(X) - capped(X), np.ones(2)).x
    assert 1e-2 < jx.compare(shrunk(best), truth) < 2e-2
    box = oracle(capped, max_token_norm=3.0).with_noise(4e-3)
    assert bounds_of(shrunk(best), box, seed=seed, budget=16_000).max() > 1e-2


@pytest.mark.parametrize("sharpness", [0.3, 3, 30])
@pytest.mark.parametrize("along", range(3), ids=["its own W", "the other head's", "a random one"])
def test_the_size_of_an_error_is_found_in_any_direction(along, sharpness):
    W = sharpness * np.random.default_rng(0).normal(size=(3, 8, 8)) / 8
    truth = replace(VECTOR, W=W[:2])
    model = replace(VECTOR, W=np.array([W[0] + 1e-3 * W[along], W[1]]))
    bound = bounds_of(model, oracle(truth, truth), repeats=2)[0]
    assert 1 < bound / jx.compare(model, truth) < 2.5


def test_a_second_look_at_the_scores_clears_no_model_that_is_just_over_the_tolerance():
    W = 3 * np.random.default_rng(0).normal(size=(3, 8, 8)) / 8
    truth = replace(VECTOR, W=W[:2])
    model = replace(VECTOR, W=np.array([W[0] + 1e-3 * W[2], W[1]]))
    tolerance = 0.95 * jx.compare(model, truth)
    for seed in range(10):
        bounds = bounds_of(model, oracle(truth, truth), 2, seed=seed, tolerance=tolerance)
        assert bounds[0] > tolerance
