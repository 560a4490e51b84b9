"""Tests the identities that every bare attention layer obeys, whatever its weights.

A repeated token is answered as a single one, the answer to one token is affine in it, and the
order of the earlier tokens does not matter.
"""

import bisect
from typing import NamedTuple

import numpy as np

from jax_extract.numerics.arithmetic import like, norms, rms, to_float
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.survey import Survey

_SAMPLES = 6  # Sequences on which each identity is tried.
_BROKEN = 3 * NOISE_BOUND  # Times the noise. An identity takes up to three answers.
_FAR = 1e3  # Times the natural size. A norm's ε has faded to a millionth there.
_SAME = 0.01  # Far out, what a norm leaves of an answer changes by less than this share.


class Traits(NamedTuple):
    """Which of the identities hold.

    Attributes:
        averages: Whether a repeated token gets the answer of a single one, as softmax gives it.
        linear: Whether the answer to one token is affine in it.
        ordered: Whether the order of the earlier tokens matters.
        norm: "rms" or "layer", if a norm that the survey did not find breaks the linearity.
    """

    averages: bool
    linear: bool
    ordered: bool
    norm: str | None


def measure_traits(measured: Survey, rng: np.random.Generator) -> Traits:
    """Tries each identity on a few random sequences."""
    a, b, X = (_sequences(measured, length, rng) for length in (1, 1, 3))
    at_a, at_b, between, twice, whole, swapped = measured.view.ask_each(
        a, b, (a + b) / 2, a[:, [0, 0]], X, X[:, [1, 0, 2]]
    )
    linear = not _differ(measured, (at_a + at_b) / 2, between)
    norm = None if linear or measured.norm else _norm_far_out(measured, rng)
    averages = not _differ(measured, at_a, twice)
    return Traits(averages, linear, _differ(measured, whole, swapped), norm)


def has_biases(measured: Survey, rng: np.random.Generator) -> bool:
    """Returns whether there is an offset, a skip or a query bias. If not, f([u]) = 2 f([u, 0])."""
    u = _sequences(measured, 1, rng)
    whole, halved = measured.view.ask_each(u, np.concatenate([u, 0 * u], axis=1))
    return _differ(measured, whole / 2, halved)


def find_window(measured: Survey, length: int, rng: np.random.Generator) -> int | None:
    """Returns how many of the last tokens the black box attends to, if that is under `length`."""
    view = measured.view

    def ignores_the_first(length: int) -> bool:
        X = view.domain.draw(rng, measured.scale, _SAMPLES, length)
        # So large a token shows in the mean of any number of others.
        size = min(measured.scale * length, measured.cap / view.width**0.5)
        changed = np.concatenate([view.domain.draw(rng, size, _SAMPLES, 1), X[:, 1:]], axis=1)
        return not _differ(measured, *view.ask_each(X, changed))

    if not ignores_the_first(length):
        return None
    window = 1 + bisect.bisect_left(range(2, length), True, key=ignores_the_first)
    # Chunks, or padding, also cut a first token off. A window does the same at every length.
    lengths = [window + 1, window + 2, min(2 * window, length), length]
    for longer in np.unique(np.minimum(lengths, view.domain.max_length)).astype(int):
        X = view.domain.draw(rng, measured.scale, _SAMPLES, longer)
        whole = view.ask_unless_refused(X, expected=False)  # It may be longer than any so far.
        if whole is not None and _differ(measured, whole, view.ask(X[:, -window:])):
            return None
    return window


def _norm_far_out(measured: Survey, rng: np.random.Generator) -> str | None:
    """Behind a norm, 2 f(x) − f(2x) is free of any residual, and depends only on x's direction.

    Unlike `find_norm`, this holds whatever follows the norm.
    """
    view = measured.view.but(may_overflow=True)
    x = _FAR * max(measured.scale, 1) * rng.standard_normal((_SAMPLES, 1, view.width))
    x = view.domain.shrink(x, headroom=8)
    variants = x, 2 * x, x * rng.uniform(0.5, 1, x.shape), x + np.std(x, axis=2, keepdims=True)
    pairs = (view.ask_each(each, 2 * each) for each in variants)
    plain, doubled, turned, uncentred = (2 * one - two for one, two in pairs)
    # Clipping hides the size too, but then most small turns change nothing either.
    change = np.quantile(to_float(norms(plain - turned)), 0.25) / plain[0].size ** 0.5
    if not (rms(plain - doubled) < _SAME * change and change > _BROKEN * measured.noise):
        return None
    return "layer" if rms(plain - uncentred) < _SAME * change else "rms"


def _differ(measured: Survey, first: np.ndarray, second: np.ndarray) -> bool:
    return bool(rms(first - second) > _BROKEN * measured.noise)


def _sequences(measured: Survey, length: int, rng: np.random.Generator) -> np.ndarray:
    return like(measured.view.domain.draw(rng, measured.scale, _SAMPLES, length), measured.answers)
