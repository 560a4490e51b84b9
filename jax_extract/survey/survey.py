"""The first measurements of a black box: the token size that suits it, and its noise."""

import dataclasses
import math

import numpy as np

from jax_extract.engine.view import View
from jax_extract.model.norm import Norm
from jax_extract.numerics.arithmetic import Real, rms
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.noise import HEADROOM, measure_noise
from jax_extract.survey.scale import find_scale

_SAMPLES = 24
"""Enough to give the spread of the answers to 15%."""


@dataclasses.dataclass(frozen=True)
class Survey:
    """Attributes:
    view: The black box as it was measured: all its outputs, within its declared limits.
    scale: The RMS of a token's entries at which the strongest heads' scores are about ±1.
    sample, answers: Random sequences of that size, and their answers.
    spread: The RMS of those answers about their mean.
    noise: The RMS error of one such answer.
    rounded: Whether answers come in coarse steps.
    silent: Whether the answers are constant up to rounding.
    cap: The norm of a token beyond which the black box was found to clip or overflow.
    norm, residual: The norm in front, if one was sought and found, and whether tokens bypass it.
    """

    view: View
    scale: float
    sample: np.ndarray
    answers: np.ndarray
    spread: float
    noise: Real
    rounded: bool
    silent: bool
    cap: float = math.inf
    norm: Norm | None = None
    residual: bool = False

    @property
    def relative_noise(self) -> Real:
        return 0.0 if self.silent else self.noise / (self.spread or self.noise)

    @property
    def own_cap(self) -> float:
        """The cap in the black box's own units."""
        return self.cap * (1 if self.view.units is None else np.median(self.view.units))

    def noise_at(self, size: np.ndarray | float) -> Real:
        """The noise to allow for tokens with entries of this RMS. Rounding grows with them."""
        return np.maximum(1.0, size / self.scale) * self.noise


def survey_odd_part(view: View, rng: np.random.Generator) -> Survey:
    """Of a ReLU network, whose kinks would pass for noise. Its odd part has none."""
    return survey(view.but(odd=True), rng, find_scale(view.ask, view.domain, view.box.epsilon, rng))


def survey(view: View, rng: np.random.Generator, scale: float | None = None) -> Survey:
    """Measure a black box, in about 300 queries."""
    epsilon = view.box.epsilon
    scale = scale or find_scale(view.ask, view.domain, epsilon, rng)
    X = view.domain.shrink(scale * rng.standard_normal((_SAMPLES, 3, view.width)), HEADROOM)
    answers = view.ask(X)
    spread = float(rms(answers - answers.mean(axis=0)))
    measured = measure_noise(view, X, answers, rng)
    noise = max(measured.size, epsilon * rms(answers))
    # Heads that cancel leave the rounding of their parts, which may be many times a token's.
    rounding = NOISE_BOUND**2 * epsilon * (rms(answers) + scale * view.width**0.5)
    silent = bool(spread <= min(NOISE_BOUND * noise, rounding))
    return Survey(
        view, scale, X, answers, spread, noise or epsilon * scale, measured.rounded, silent
    )
