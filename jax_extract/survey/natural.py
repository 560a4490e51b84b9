"""The survey of a black box that is only to be asked tokens of natural size."""

import dataclasses
import math

import numpy as np

from jax_extract.engine.view import View
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import NOISE_MARGIN
from jax_extract.survey.norm import find_norm
from jax_extract.survey.scale import guessed_scale
from jax_extract.survey.survey import Survey, survey

NARROWEST = 4
"""Under LayerNorm, narrower tokens lie on a circle, where a step leaves q no freedom."""

_LARGEST = 1.998
"""No token is more than twice the natural size, even once it is rounded."""

_SOFT = 0.02
"""If attention weights change by less than this share between tokens of size 1/2 and of size 1,
scores are under 0.05 there, and the layer must be meant for larger tokens."""

_STRAIGHT = 1e-4
"""Well over float32's rounding. A norm bends by 1, less whatever a residual connection adds."""

_PAIRS = 8
"""Enough to give that share to a factor of 2."""


def natural_survey(view: View, rng: np.random.Generator) -> Survey:
    """Entries of size 1 are taken to be natural, unless the layer is nearly linear there."""
    root = view.width**0.5
    modest = view.capped(_LARGEST * root)
    if front := find_norm(modest, rng):
        measured = survey(view, rng, front.size)
        return dataclasses.replace(measured, norm=front.norm, residual=front.residual)
    measured = survey(modest, rng)
    if max(_bend(modest, size, measured.noise, rng) for size in (1.0, measured.scale)) > _SOFT:
        return measured
    measured = survey(view, rng)
    if measured.scale == guessed_scale(view.domain):
        # No size is known to be natural, so the check must be free to try any.
        return _at_the_cap(view, rng) or measured
    return dataclasses.replace(measured, view=view.capped(_LARGEST * root * max(measured.scale, 1)))


def shows_a_norm(view: View, rng: np.random.Generator) -> bool:
    """A dozen queries settle it for most bare layers, whose answer to one token is linear."""
    modest = view.capped(_LARGEST * view.width**0.5)
    x = modest.domain.draw(rng, 1.0, 3, 1)
    whole, less, half, less_half = modest.ask_each(x, -x, x / 2, -x / 2)
    bent = rms(whole - less - 2 * (half - less_half)) > _STRAIGHT * rms(whole - less)
    return bool(bent and find_norm(modest, rng))


def _at_the_cap(view: View, rng: np.random.Generator) -> Survey | None:
    """A layer that takes large tokens may bend through the noise only at the largest."""
    if view.box.max_token_norm is None or (size := view.domain.room) <= _LARGEST:
        return None
    measured = survey(view, rng, size)
    return measured if _bend(view, size, measured.noise, rng) > _SOFT else None


def _bend(view: View, size: float, noise: float, rng: np.random.Generator) -> float:
    """How far f([x, q]) − f([q]) is, beyond the noise, from proportion to the tokens' size."""
    X = view.domain.draw(rng, size, _PAIRS, 2)
    pair, last, half_pair, half_last = view.ask_each(X, X[:, 1:], X / 2, X[:, 1:] / 2)
    defect = rms(pair - last - 2 * (half_pair - half_last))
    return (defect - NOISE_MARGIN * math.hypot(1, 1, 2, 2) * noise) / (rms(pair - last) or 1)
