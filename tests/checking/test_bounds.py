"""The check's bound on an error."""

import numpy as np

import jax_extract as jx
from benchmarks.targets import gaussian
from jax_extract.checking.evidence import examine
from jax_extract.methods.isolation.residual import Residual, read_linear_part
from jax_extract.model.canonical import replace
from jax_extract.model.estimate import Estimate
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey
from support import batched, view_of


def pose(truth, dtype="float64", tolerance=1e-2):
    view, rng = view_of(batched(truth, dtype=dtype)), np.random.default_rng(0)
    problem = Problem(view, survey(view, rng), rng, tolerance, 1e-9)
    return problem, Residual(view, read_linear_part(problem).model)


def test_the_check_seldom_understates_an_error_that_is_all_in_one_matrix():
    truth, rng, short = gaussian(8, 1, 0), np.random.default_rng(0), 0
    problem, _ = pose(truth)
    modest = read_linear_part(problem).errors.even(8, *np.full((3, 1), 1e-6))
    for _ in range(40):
        model = replace(truth, W=truth.W + 1e-4 * rng.normal(size=truth.W.shape))
        short += examine(problem, Estimate(model, modest)).error < jx.compare(model, truth)
    assert short < 10  # A bound with no margin falls short 20 times, give or take 3.
