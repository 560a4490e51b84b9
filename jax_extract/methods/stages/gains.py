"""Layers whose norm has a few huge gains.

A gain of 100 makes the scores of ordinary tokens 10,000 times larger, and every head is saturated.
Tokens must then be small in those coordinates, which takes them off the sphere that a norm leaves
unchanged. So the norm is undone, and the layer is read as a bare one in balanced units.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jax_extract.engine.meter import SURVEY
from jax_extract.engine.unnormed import Unnormed
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.model.canonical import centred
from jax_extract.model.estimate import Estimate
from jax_extract.model.formula import in_pairs
from jax_extract.model.norm import Norm
from jax_extract.numerics.arithmetic import norms
from jax_extract.numerics.significance import NOISE_BOUND, OUTLIER, Z_USUAL
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey
from jax_extract.survey.units import has_outliers, in_natural_units

_Sphere = TypeVar("_Sphere", bound=Sphere)

_ROUGHEST = 1e-2  # The most relative noise at which to try. The huge scores cause most of it.


def read_in_balance(
    problem: Problem, kind: type[_Sphere], read: Callable[[_Sphere], Estimate]
) -> Estimate:
    """Returns what `read` makes of the black box's sphere, or of a balanced one if needed."""
    problem = problem.through(problem.view.but(readout=None))
    sphere = kind.measure(problem.during("one token"))
    norm = problem.survey.norm
    balanced = _balanced(sphere, norm) if norm else None
    if not (norm and balanced):
        return read(sphere)
    units = np.asarray(balanced.view.units)
    bare = read(kind.measure(balanced.during("one token"))).rescaled(1 / units)
    scoring = in_pairs(bare.model.score_factors)
    model = bare.model.but(score_factors=scoring, skip_weights=sphere.skip, normalisation=norm)
    model = centred(model) if norm.kind == "layer" else model
    # Behind a norm the one-token answers err as the sum of the values does.
    linear = np.hypot(bare.errors.linear, np.linalg.norm(bare.errors.v, axis=0))
    return bare.but(model=model, errors=bare.errors._replace(linear=linear))


def _balanced(sphere: Sphere, norm: Norm) -> Problem | None:
    """Returns the problem with the norm undone, if it has huge gains and can be undone."""
    problem = sphere.problem
    has_room = 0 < Z_USUAL * norm.epsilon**0.5 <= problem.view.domain.room
    huge = _huge_gains(sphere)
    if not (has_room and problem.survey.relative_noise < _ROUGHEST and huge.any()):
        return None
    view = Unnormed.through(norm, sphere.skip, ~huge / np.sum(~huge), problem.view)
    measured = survey(view.checks(SURVEY), problem.rng)
    if not has_outliers(measured, huge, problem.rng):  # Only the values are lopsided.
        return None
    # A huge gain saturates the very queries that measure it, so those known are shrunk first.
    shrunk = measured.view.in_units(np.where(huge, 1 / OUTLIER, 1))
    measured = in_natural_units(survey(shrunk, problem.rng), problem.rng)
    # As behind the norm, the tokens are as large as they can be.
    size = max(measured.scale, measured.view.domain.room / 2)
    measured = survey(measured.view, problem.rng, size)
    return dataclasses.replace(problem, view=measured.view, survey=measured)


def _huge_gains(sphere: Sphere) -> np.ndarray:
    """Returns a mask of the coordinates that move the one-token answers far more than most."""
    # LayerNorm spreads a share of each huge row over all the others, and the median finds that.
    gains = norms(sphere.total_values - np.median(sphere.total_values, axis=0))
    # Where most coordinates are unused, the rest are no outliers.
    most_are_used = np.median(gains) > NOISE_BOUND * np.linalg.norm(sphere.noise)
    return most_are_used & (gains > OUTLIER / 2 * np.median(gains))
