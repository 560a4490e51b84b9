"""One head's weights from one number, with tokens of natural size.

A head's *dual* is the direction that is orthogonal to every other head's v. If the values of x and
q differ only by a step along it, the difference is that head's weight on x times a known number.
"""

import dataclasses
from typing import Self

import numpy as np
from scipy.special import expit

from jax_extract.methods.by_value.subsphere import PAIR, Subsphere
from jax_extract.methods.stages.algebra import tilted, unit
from jax_extract.methods.stages.design import Design, score_rounding
from jax_extract.methods.stages.effort import Measured
from jax_extract.methods.stages.weights import Reader, places_at
from jax_extract.numerics.arithmetic import joined, rms
from jax_extract.numerics.significance import TINY, Z_USUAL

TRIAL_STEP = 0.02  # It keeps scores of ±100 soft.
_LONGEST_STEP = 0.4  # Along a dual. It leaves a token nine tenths of its length.
_SOFT = 0.7  # The RMS change that a step may make in a score. A logit's noise doubles at ±1.8.
_WIDEST = 0.75  # The sine between x and q. It leaves room for the step along the dual.
_TRIAL_PAIRS = 32  # They give the change in a score to about 15%.


@dataclasses.dataclass(frozen=True, eq=False)
class HeadReader(Reader):
    """Reads one head. The sphere's hidden rows must span the values."""

    sphere: Subsphere
    dual: np.ndarray
    gain: float  # The head's value of its unit dual, in units of the noise.
    noise: float = 1.0  # Of a difference, with what the errors of the values let through.
    step: float = TRIAL_STEP  # How far tokens are turned towards the dual.

    @classmethod
    def of(cls, sphere: Subsphere, values: np.ndarray, heads: list[int]) -> Self:
        """Makes a reader of one head, or of the mean weight of several."""
        dual = unit(np.linalg.pinv(values)[:, heads].sum(axis=1))
        return cls(sphere, np.ones(1, int), np.zeros(1), dual, np.sum(values @ dual))

    def with_best_step(self) -> Self:
        """Returns the reader with the longest step along the dual that keeps the gate soft."""
        q = self.sphere.draw(_TRIAL_PAIRS)
        slope = _slope(*(self.but(step=s).pair_logits(q, q) for s in (TRIAL_STEP, -TRIAL_STEP)))
        return self.but(step=float(np.clip(_SOFT / (slope + TINY), TRIAL_STEP, _LONGEST_STEP)))

    def design(self) -> Design:
        """Returns a design in which x goes as far from q as the gate stays soft."""
        q, towards = self.sphere.draw(2, _TRIAL_PAIRS)
        trials = (self.pair_logits(tilted(q, towards, s), q) for s in (TRIAL_STEP, -TRIAL_STEP))
        sharpness = _slope(*trials)
        sine = min(_SOFT / (sharpness + TINY), _WIDEST)
        rounding = score_rounding(self.sphere, np.array([sharpness]))
        # A logit errs by at least four times its weight. A uniform head is measured against 1.
        noise = np.hypot(4 * self._error, rounding[0]) / (sine * (sharpness or 1))
        return Design(self.but(rounding=rounding), np.array([1]), 1, sine, sine, noise)

    def isolating(self, x: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns x with the values of q and a step along the dual, and the factor on its rest."""
        own = x @ self.sphere.hidden.T
        wanted = (q + self.step * self.dual) @ self.sphere.hidden.T
        factor = np.sqrt((1 - np.vecdot(wanted, wanted)) / (1 - np.vecdot(own, own)))[:, None]
        return factor * x + (wanted - factor * own) @ self.sphere.hidden, factor

    def pair_logits(self, x: np.ndarray, q: np.ndarray) -> Measured:
        """Returns the logit of the gate of [x, q], once x has been made isolating."""
        weights = self._weights(self.isolating(x, q)[0][:, None], q, PAIR)
        return self.logits(weights).at(np.s_[:, 0, 0])

    def scores(self, x: np.ndarray, q: np.ndarray, distances: np.ndarray) -> Measured:
        """Reads the scores at one query each. The dual's own score is part of their constant."""
        found = []
        for i in range(len(distances)):
            tokens, factor = self.isolating(x[:, i], q)
            weights = self._weights(tokens[:, None], q, places_at(distances[None, [i]]))
            value, variance = self.logits(weights)
            found.append(Measured(value / factor[..., None], variance / factor[..., None] ** 2))
        return joined(found, axis=2)

    def weights(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> Measured:
        """Reads each weight at three steps along the dual, and interpolates to a step of 0.

        As a token turns by θ towards the dual, its logit is a·cos θ + b·sin θ + c.
        """
        angles = np.arcsin(self.step) * np.array([-0.5, 0.5, 1.0])
        to_zero = np.linalg.solve([np.cos(angles), np.sin(angles), np.ones(3)], [1, 0, 1])
        found = np.empty((len(x), 1, x.shape[1], 3))
        for i, k in np.ndindex(found.shape[2:]):
            reader = self.but(step=np.sin(angles[k]))
            tokens = x.copy()
            tokens[:, i] = reader.isolating(x[:, i], q)[0]
            found[..., i, k] = reader._weights(tokens, q, places).value[..., 0]
        error = np.linalg.norm(to_zero * self._error * self.step / np.sin(angles))
        is_soft = (abs(found - 0.5) < 0.5 - error).all(axis=3)
        logits = np.log(found / (1 - found), out=np.zeros_like(found), where=is_soft[..., None])
        weights = np.where(is_soft, expit(logits @ to_zero), found @ to_zero)
        return Measured(weights, np.full(weights.shape, error**2))

    @property
    def _error(self) -> float:
        """The standard error of one weight."""
        return float(np.hypot(self.noise / (self.step * self.gain), self.sphere.view.box.epsilon))

    def _weights(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> Measured:
        """Returns the weight on the one token that is isolating, as [batch, 1, 1]."""
        weights = self.sphere.differences(x, q, places)[..., None] / (self.step * self.gain)
        return Measured(weights, np.full(weights.shape, self._error**2))


def _slope(up: Measured, down: Measured) -> float:
    """Returns the RMS slope between logits a trial step either way, or 0 if noise hides it."""
    every = up.less(down)
    changes, variances = every.at(np.isfinite(every.variance))
    is_clear = np.sum(changes**2 / variances) > Z_USUAL * len(changes)
    return rms(changes) / (2 * TRIAL_STEP) if is_clear else 0.0
