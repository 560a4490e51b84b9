"""The polish, and the solver against linear algebra."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, gaussian
from jax_extract.methods.isolation.residual import Residual, read_linear_part
from jax_extract.methods.refine.polish import polish
from jax_extract.model.canonical import replace
from jax_extract.model.estimate import Estimate
from jax_extract.numerics import gauss_newton as solver
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey
from support import batched, view_of


def pose(truth, dtype="float64", tolerance=1e-2):
    view, rng = view_of(batched(truth, dtype=dtype)), np.random.default_rng(0)
    problem = Problem(view, survey(view, rng), rng, tolerance, 1e-9)
    return problem, Residual(view, read_linear_part(problem).model)


@pytest.mark.parametrize("seed", range(4))
def test_a_rough_strong_head_is_polished_beside_far_weaker_ones(seed):
    truth, rng = HARD["one W × 100"](gaussian(12, 4, seed)), np.random.default_rng(seed)
    problem, _ = pose(truth)
    sizes = np.array([5, 1e-4, 1e-4, 1e-4])
    rough = replace(truth, W=truth.W + sizes[:, None, None] * rng.normal(size=truth.W.shape))
    errors = read_linear_part(problem).errors.even(12, 12 * sizes, sizes, 1e-6 * sizes)
    assert jx.compare(polish(problem, Estimate(rough, errors)).model, truth) < 1e-9


def test_a_large_rough_model_is_polished_matrix_free(monkeypatch):
    monkeypatch.setattr(solver, "MOST_DENSE", 300)
    truth, rng = gaussian(13, 2, 0), np.random.default_rng(0)
    problem, _ = pose(truth, tolerance=1e-6)
    rough = jx.Attention(truth.W + 1e-4 * rng.normal(size=truth.W.shape), truth.v)
    errors = read_linear_part(problem).errors.even(13, *np.full((3, 2), 13e-4))
    polished = polish(problem, Estimate(rough, errors))
    assert jx.compare(polished.model, truth) < 10 * polished.error < 1e-6
