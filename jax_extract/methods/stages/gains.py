"""Layers whose norm has a few huge gains.

A gain of 100 makes the scores of ordinary tokens 10,000 times larger, and every head is saturated.
Tokens must then be small in those coordinates, which takes them off the sphere that a norm leaves
unchanged. So the norm is undone, and the layer is read as a bare one in balanced units.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from jaxtyping import Bool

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

_ROUGHEST = 1e-2  # Relative noise, most of which comes from the huge scores themselves.


def read_in_balance(
    problem: Problem, kind: type[_Sphere], read: Callable[[_Sphere], Estimate]
) -> Estimate:
    """What `read` makes of the black box's sphere of tokens, or of a balanced one if needed."""
    problem = problem.through(problem.view.but(readout=None))
    sphere = kind.measure(problem.during("one token"))
    norm, skip = problem.survey.norm, sphere.one_token.skip
    if not (norm and _can_be_undone(norm, problem) and (huge := _huge_gains(sphere)).any()):
        return read(sphere)
    view = Unnormed.through(norm, skip, ~huge / np.sum(~huge), problem.view)
    measured = survey(view.checks(SURVEY), problem.rng)
    if not has_outliers(measured, huge, problem.rng):  # Only the values are lopsided.
        return read(sphere)
    # A huge gain saturates the very queries that measure it, so those known are shrunk first.
    shrunk = measured.view.in_units(np.where(huge, 1 / OUTLIER, 1))
    measured = in_natural_units(survey(shrunk, problem.rng), problem.rng)
    units = measured.view.units
    assert units is not None
    # As behind the norm, the tokens are as large as they can be.
    measured = survey(
        measured.view, problem.rng, max(measured.scale, measured.view.domain.room / 2)
    )
    balanced = dataclasses.replace(problem, view=measured.view, survey=measured)
    bare = read(kind.measure(balanced.during("one token"))).rescaled(1 / units)
    scoring = in_pairs(bare.model.score_factors)
    model = bare.model.but(score_factors=scoring, skip_weights=skip, normalisation=norm)
    model = centred(model) if norm.kind == "layer" else model
    # Behind a norm the one-token answers err as the sum of the values does.
    linear = np.hypot(bare.errors.linear, np.linalg.norm(bare.errors.v, axis=0))
    return bare.but(model=model, errors=bare.errors._replace(linear=linear))


def _can_be_undone(norm: Norm, problem: Problem) -> bool:
    """Tokens must have room for entries of a few times √ε."""
    fits = 0 < Z_USUAL * norm.epsilon**0.5 <= problem.view.domain.room
    return fits and problem.survey.relative_noise < _ROUGHEST


def _huge_gains(sphere: Sphere) -> Bool[np.ndarray, " width"]:
    """The coordinates that the one-token answers feel far more than most."""
    _, slope, skip = sphere.one_token
    values = slope - sphere.radius * skip
    # LayerNorm spreads a share of each huge row over all the others, and the median finds that.
    gains = norms(values - np.median(values, axis=0))
    # Where most coordinates are unused, the rest are no outliers.
    used = np.median(gains) > NOISE_BOUND * np.linalg.norm(sphere.noise)
    return used & (gains > OUTLIER / 2 * np.median(gains))
