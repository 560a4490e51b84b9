"""Small layers that the tests of the check share, and ways to reach the check with no recovery."""

import numpy as np

import jax_extract as jx
from benchmarks.boxes import layer
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey

_RNG = np.random.default_rng(0)
NUMBER = jx.Attention(_RNG.normal(size=(2, 8, 8)) / 8, _RNG.normal(size=(2, 8)))
VECTOR = jx.Attention(NUMBER.W, _RNG.normal(size=(2, 8, 8)))


def oracle(fn, like=NUMBER, **options):
    return jx.Oracle.from_batched(fn, width=like.width, outputs=like.outputs, **options)


def hooked(model, **hooks):
    """Returns the model's function in the tokens' own dtype, with some of its stages changed."""
    return lambda X: layer(model, X, **hooks)


def extracted(fn, like=NUMBER, method=None, seed=0, **options):
    return jx.extract(oracle(fn, like, **options), method, seed=seed, throw=False)


def posed(box, seed=0, tolerance=1e-2, budget=None, surveyor=survey):
    """Returns a surveyed problem, with the whole budget still to spend."""
    rng = np.random.default_rng(seed)
    measured = surveyor(View.of(Meter(box, seed=seed)), rng)
    view = View.of(Meter(box, budget, seed=seed + 1))
    return Problem(view, measured, rng, tolerance, tolerance)


def claiming(model, error=0.0, **diagnostics):
    """Returns an estimate that claims this relative error in every part."""
    scores, values, largest = Estimate(model, Errors.even(model.width)).reference_sizes
    norms = scores, 0 * scores, values, largest, largest
    errors = Errors.even(model.width, *(error * each for each in norms))
    return Estimate(model, errors, diagnostics)
