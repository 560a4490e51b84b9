"""The survey of a black box that is to be asked only tokens of natural size.

Behind a norm, and in most trained layers, that means entries of about 1. A layer that is nearly
linear there must be meant for larger tokens.
"""

import math

import numpy as np

from jax_extract.engine.view import View
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import NOISE_MARGIN
from jax_extract.survey.norm import find_norm
from jax_extract.survey.scale import guessed_scale
from jax_extract.survey.survey import Survey, survey

NARROWEST = 4  # Under LayerNorm, narrower tokens lie on a circle, and leave a query no freedom.
_LARGEST = 1.998  # No token is more than twice the natural size, even once it is rounded.
_SOFT = 0.02  # If attention changes by less when tokens are halved, scores are under 0.05.
_PAIRS = 8  # Enough to give that change to a factor of 2.
_STRAIGHT = 1e-4  # Well over float32's rounding. A norm bends by 1, less what a residual adds.
_OVER_SCALE = 2.5  # Times the survey's scale: the sharpest heads are still of use at that size.
_QUIET = 1e-3  # Relative noise that costs a fit no more queries than its first.
_CLEAR_GAIN = 1.3  # Relative noise that falls by this factor has fallen beyond its scatter.
_SMALL_GROWTH = 1.69  # Of the tokens. Less cannot show so clear a gain, and is taken on trust.


def natural_survey(view: View, rng: np.random.Generator) -> Survey:
    """Surveys a black box with any norm that it has, and caps its view near the natural size."""
    modest = _capped(view, 1.0)
    if front := find_norm(modest, rng):
        return survey(view, rng, front.size).but(norm=front.norm, residual=front.residual)
    measured = survey(modest, rng)
    if max(_bend(measured, size, rng) for size in (1.0, measured.scale)) > _SOFT:
        return measured
    measured = survey(view, rng)
    if measured.scale != guessed_scale(view.domain):
        return measured.but(view=_capped(view, max(measured.scale, 1)))
    # A layer for large tokens may bend through the noise only at the largest that it takes.
    if view.box.max_token_norm is not None and view.domain.room > _LARGEST:
        at_cap = survey(view, rng, view.domain.room)
        if _bend(at_cap, at_cap.scale, rng) > _SOFT:
            return at_cap
    return measured  # No size is known to be natural, so the check stays free to try any.


def clear_of_noise(measured: Survey, rng: np.random.Generator) -> Survey:
    """Repeats a natural survey with larger tokens, if those outgrow noise of a fixed size."""
    if measured.norm:
        return measured
    view = measured.view
    natural = min(1.0, view.domain.room)
    is_guess = measured.scale == guessed_scale(view.domain)
    size = natural if is_guess else min(_OVER_SCALE * measured.scale, natural)
    if size > measured.scale:
        measured = survey(view, rng, size)
    if size == natural or not (measured.silent or measured.relative_noise > _QUIET):
        return measured
    # Rounding steps can pass for the bend of attention, at sizes where nothing else shows.
    larger = survey(view, rng, natural)
    is_quieter = larger.relative_noise * _CLEAR_GAIN < measured.relative_noise
    return larger if is_quieter or measured.silent or size * _SMALL_GROWTH > natural else measured


def shows_a_norm(view: View, rng: np.random.Generator) -> bool:
    """Returns whether there is a norm. A dozen queries rule one out for most bare layers."""
    modest = _capped(view, 1.0)
    x = modest.domain.draw(rng, 1.0, 3, 1)
    whole, half = modest.but(odd=True).ask_each(x, x / 2)
    return bool(rms(whole - 2 * half) > _STRAIGHT * rms(whole) and find_norm(modest, rng))


def _capped(view: View, natural_size: float) -> View:
    return view.capped(_LARGEST * view.width**0.5 * natural_size)


def _bend(measured: Survey, size: float, rng: np.random.Generator) -> float:
    """Returns how far f([x, q]) − f([q]) is, beyond the noise, from proportion to the tokens."""
    X = measured.view.domain.draw(rng, size, _PAIRS, 2)
    pair, last, half_pair, half_last = measured.view.ask_each(X, X[:, 1:], X / 2, X[:, 1:] / 2)
    bend = rms(pair - last - 2 * (half_pair - half_last))
    return (bend - NOISE_MARGIN * math.hypot(1, 1, 2, 2) * measured.noise) / (rms(pair - last) or 1)
