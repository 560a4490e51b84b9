"""A bound on a part's error seldom falls short of it, and takes noise out."""

import numpy as np
import pytest

import jax_extract as jx
from checking.boxes import NUMBER, claiming, oracle, posed
from jax_extract import checking
from jax_extract.checking.bounds import PartResiduals
from jax_extract.checking.closer_look import MARGIN
from jax_extract.model.canonical import replace


@pytest.mark.parametrize(("probes", "noise"), [(16, 0), (16, 5), (400, 1), (400, 5)])
def test_a_bound_seldom_falls_short_of_the_error(probes, noise):
    rng = np.random.default_rng(0)
    residuals = rng.normal(size=(400, 1, probes, 1)) + noise * rng.normal(size=(400, 4, probes, 1))
    bounds = np.array([PartResiduals.of(each, 1.0).bound(3, MARGIN) for each in residuals])
    assert np.mean(bounds < 1) < 0.03


def test_noise_that_is_larger_than_the_error_is_taken_out():
    rng = np.random.default_rng(0)
    found = PartResiduals.of(rng.normal(size=(8000, 1)) + 3 * rng.normal(size=(4, 8000, 1)), 1.0)
    assert found.bound(3, MARGIN) == pytest.approx(MARGIN, rel=0.1)
    assert found.noise_as_error() == pytest.approx(3, rel=0.1)


def test_a_common_factor_is_found_where_it_shows_far_less_than_a_random_error():
    factor = 0.01 * np.random.default_rng(0).normal(size=200)
    found = PartResiduals.of(0.07 * factor[None, :, None], 1.0, factor)
    assert found.error() < 0.001
    assert found.bound(2) > 0.07


def test_many_probes_do_not_clear_a_factor_that_other_errors_may_cancel():
    rng = np.random.default_rng(0)
    factor = 0.15 * rng.normal(size=2000)
    found = PartResiduals.of(0.03 * rng.normal(size=(1, 2000, 1)), 1.0, factor)
    assert found.bound(3, MARGIN) < 0.07 < found.bound(3, MARGIN, counted=16)


def test_a_factor_that_makes_up_for_a_cap_is_judged_at_small_scores():
    scores = np.linspace(-1, 1, 200)
    residuals = (0.06 * scores - 0.1 * scores**3)[None, :, None]  # Orthogonal to the scores.
    assert PartResiduals.of(residuals, 1.0, scores).bound(3) < 0.03
    assert PartResiduals.of(residuals, 1.0, scores, scores**3).bound(3) > 0.0599


def test_the_check_seldom_understates_an_error_that_is_all_in_one_matrix():
    truth, rng = NUMBER.of_heads([0]), np.random.default_rng(0)
    problem = posed(oracle(truth, max_length=3))
    models = [replace(truth, W=truth.W + 1e-4 * rng.normal(size=(1, 8, 8))) for _ in range(40)]
    bounds = [checking.examine(problem, claiming(each, 1e-7)).error for each in models]
    errors = [jx.compare(each, truth) for each in models]
    assert np.less(bounds, errors).sum() < 10  # With no margin it would be 20, give or take 3.
