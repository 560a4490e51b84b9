"""Identities that every bare attention layer obeys, whatever its weights, and which are broken."""

import dataclasses

import numpy as np

from jax_extract.numerics.arithmetic import norms, rms, to_exact, to_float
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.survey import Survey

_SAMPLES = 6
_IDENTITY = 3 * NOISE_BOUND
"""In units of the noise. An identity takes up to three answers, at larger tokens than
the noise's."""

_FAR = 1e3
"""Times the natural size. A norm's ε has faded to a millionth there."""

_SAME = 0.01
"""Far out, what a norm leaves of an answer changes by less than this share."""


@dataclasses.dataclass(frozen=True)
class Traits:
    """Attributes:
    averages: Whether a repeated token gets the answer of a single one, as softmax gives it.
    linear: Whether the answer to one token is affine in it.
    ordered: Whether the order of the earlier tokens matters.
    norm: "rms" or "layer", if a norm is what breaks the linearity.
    """

    averages: bool
    linear: bool
    ordered: bool
    norm: str | None


def measure_traits(measured: Survey, rng: np.random.Generator) -> Traits:
    a, b, X = (_sequences(measured, length, rng) for length in (1, 1, 3))
    at_a, at_b, between, twice, whole, swapped = measured.view.ask_each(
        a, b, (a + b) / 2, a[:, [0, 0]], X, X[:, [1, 0, 2]]
    )
    linear = not _differ(measured, (at_a + at_b) / 2, between)
    return Traits(
        averages=not _differ(measured, at_a, twice),
        linear=linear,
        ordered=_differ(measured, whole, swapped),
        norm=None if linear or measured.norm else _norm(measured, rng),
    )


def has_biases(measured: Survey, rng: np.random.Generator) -> bool:
    """Whether there is an offset, a skip or a query bias. Without them f([u]) = 2 f([u, 0])."""
    u = _sequences(measured, 1, rng)
    whole, halved = measured.view.ask_each(u, np.concatenate([u, 0 * u], axis=1))
    return _differ(measured, whole / 2, halved)


def find_window(measured: Survey, length: int, rng: np.random.Generator) -> int | None:
    """How many of the last tokens the black box attends to, if that is under `length`."""

    def ignores_the_first(length: int) -> bool:
        X = measured.view.domain.draw(rng, measured.scale, _SAMPLES, length)
        changed = X.copy()
        # So large a token shows in the mean of any number of others.
        size = min(measured.scale * length, measured.cap / measured.view.width**0.5)
        changed[:, :1] = measured.view.domain.draw(rng, size, _SAMPLES, 1)
        return not _differ(measured, *measured.view.ask_each(X, changed))

    if not ignores_the_first(length):
        return None
    seen, longest = 1, length
    while length - seen > 1:
        middle = (seen + length) // 2
        seen, length = (seen, middle) if ignores_the_first(middle) else (middle, length)
    # Chunks, or padding, also cut a first token off. A window does the same at every length.
    for length in {min(each, longest) for each in (seen + 1, seen + 2, 2 * seen, longest)}:
        X = measured.view.domain.draw(rng, measured.scale, _SAMPLES, length)
        if _differ(measured, *measured.view.ask_each(X, X[:, -seen:])):
            return None
    return seen


def _norm(measured: Survey, rng: np.random.Generator) -> str | None:
    """Behind a norm, 2 f(x) − f(2x) is free of any residual, and depends only on x's direction."""
    view = measured.view.but(may_overflow=True)
    x = view.domain.shrink(
        _FAR * max(measured.scale, 1) * rng.standard_normal((_SAMPLES, 1, view.width)), 8
    )
    nudged = x * rng.uniform(0.5, 1, x.shape)
    shifted = x + np.std(x, axis=2, keepdims=True)
    pairs = (view.ask_each(each, 2 * each) for each in (x, 2 * x, nudged, shifted))
    near, far, turned, moved = (2 * one - two for one, two in pairs)
    # Clipping hides the size too, but then most small turns change nothing either.
    change = np.quantile(to_float(norms(near - turned)), 0.25) / near[0].size ** 0.5
    if not (rms(near - far) < _SAME * change and change > _IDENTITY * measured.noise):
        return None
    return "layer" if rms(near - moved) < _SAME * change else "rms"


def _differ(measured: Survey, first: np.ndarray, second: np.ndarray) -> bool:
    return bool(rms(first - second) > _IDENTITY * measured.noise)


def _sequences(measured: Survey, length: int, rng: np.random.Generator) -> np.ndarray:
    X = measured.view.domain.draw(rng, measured.scale, _SAMPLES, length)
    return X if measured.view.box.digits is None else to_exact(X)
