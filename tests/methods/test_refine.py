"""The polish."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, gaussian
from jax_extract.methods.refine import polish as polishing
from jax_extract.methods.refine.polish import polish
from jax_extract.model.canonical import replace
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics.gauss_newton import Options
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey
from support import batched, view_of


def pose(truth, tolerance=1e-2):
    view = view_of(batched(truth))
    rng = np.random.default_rng(0)
    return Problem(view, survey(view, rng), rng, tolerance, 1e-9)


def roughened(truth, sizes, seed):
    """The truth with errors of these sizes in the entries of each W."""
    errors = sizes[:, None, None] * np.random.default_rng(seed).normal(size=truth.W.shape)
    claimed = Errors.even(truth.width, truth.width * sizes, sizes, 1e-6 * sizes)
    return Estimate(replace(truth, W=truth.W + errors), claimed)


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2, 3))])
def test_a_rough_strong_head_is_polished_beside_far_weaker_ones(seed):
    truth = HARD["one W × 100"](gaussian(12, 4, seed))
    rough = roughened(truth, np.array([5, 1e-4, 1e-4, 1e-4]), seed)
    assert jx.compare(polish(pose(truth), rough).model, truth) < 1e-9


def test_a_large_rough_model_is_polished_by_conjugate_gradients(monkeypatch):
    monkeypatch.setattr(polishing, "MOST_DENSE", 0)
    monkeypatch.setattr(polishing, "_COSTLY_DESCENT", Options(steps=5, most_dense=0))
    truth = gaussian(6, 2, 0)
    polished = polish(pose(truth, tolerance=1e-6), roughened(truth, np.full(2, 1e-4), 0))
    assert jx.compare(polished.model, truth) < 10 * polished.error < 1e-6


@pytest.mark.parametrize("size", [1e-14, 1.0], ids=["good enough", "lost"])
def test_no_query_is_spent_where_a_polish_cannot_help(size):
    truth = gaussian(6, 2, 0)
    problem = pose(truth)
    spent = problem.view.meter.spent
    start = roughened(truth, np.full(2, size), 0)
    assert polish(problem, start) is start
    assert problem.view.meter.spent == spent
