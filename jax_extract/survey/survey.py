"""The first measurements of a black box: the token size that suits it, and its noise.

Every method starts from `survey`. `natural.py` chooses its token size for layers that may have a
norm, `units.py` repeats it in better units, and `cap.py` adds any size at which tokens are clipped.
"""

import dataclasses
import math

import numpy as np

from jax_extract.common.immutable import Immutable
from jax_extract.engine.view import View
from jax_extract.model.norm import Norm
from jax_extract.numerics.arithmetic import Real, rms
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.noise import HEADROOM, WIDE_MARGIN, measure_noise
from jax_extract.survey.scale import find_scale

_SAMPLES = 24  # Enough to give the spread of the answers to 15%.


@dataclasses.dataclass(frozen=True)
class Survey(Immutable):
    """What the first queries showed of a black box.

    Attributes:
        view: The black box as it was measured: all its outputs, within its declared limits.
        scale: The RMS of a token's entries at which the strongest heads' scores are about ±1.
        sample: Random sequences of three tokens of that size.
        answers: Their answers.
        spread: The RMS of those answers about their mean.
        noise: The RMS error of one such answer.
        rounded: Whether answers come in coarse steps.
        silent: Whether the answers are constant up to rounding.
        cap: The norm of a token beyond which the black box was found to clip or overflow.
        norm: The norm in front of the heads, if one was sought and found.
        residual: Whether a residual connection goes round that norm.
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
        """The noise as a share of the spread."""
        return 0.0 if self.silent else self.noise / (self.spread or self.noise)

    @property
    def own_cap(self) -> float:
        """The cap in the black box's own units."""
        return self.cap * (1 if self.view.units is None else np.median(self.view.units))

    def noise_at(self, size: np.ndarray | float) -> Real:
        """Returns the noise to allow at this token size, as rounding grows with the tokens."""
        return np.maximum(1.0, size / self.scale) * self.noise


def survey(view: View, rng: np.random.Generator, scale: float | None = None) -> Survey:
    """Measures a black box in about 300 queries, or in 120 if the token size is given."""
    epsilon = view.box.epsilon
    scale = scale or find_scale(view.ask, view.domain, epsilon, rng)
    X = view.domain.shrink(scale * rng.standard_normal((_SAMPLES, 3, view.width)), HEADROOM)
    answers = view.ask(X)
    spread = float(rms(answers - answers.mean(axis=0)))
    noise, rounded = measure_noise(view, X, answers, rng)
    # Heads that cancel leave the rounding of their parts, which may be many times a token's.
    rounding = WIDE_MARGIN * epsilon * (rms(answers) + scale * view.width**0.5)
    silent = bool(spread <= min(NOISE_BOUND * noise, rounding))
    return Survey(view, scale, X, answers, spread, noise or epsilon * scale, rounded, silent)


def survey_odd_part(view: View, rng: np.random.Generator) -> Survey:
    """Surveys f(X) − f(−X). The kinks of a ReLU network would pass for noise, and this has none."""
    return survey(view.but(odd=True), rng, find_scale(view.ask, view.domain, view.box.epsilon, rng))
