"""One head alone, at natural size.

A head's *marker* is the direction that is orthogonal to every other head's v. If x and q differ in
their values only by a step along it, the shift is that head's weight on x times a known number.
"""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit

from jax_extract.methods.by_value.section import Section
from jax_extract.methods.stages.packing import Packing
from jax_extract.methods.stages.reader import Logs, Reader
from jax_extract.methods.stages.sphere import tilted, unit
from jax_extract.numerics.arithmetic import joined, rms
from jax_extract.numerics.significance import TINY, Z_USUAL

_LONGEST, TRIAL_STEP = 0.4, 0.02
"""Of a step along a marker. The first leaves a token nine tenths of its length, and the second
keeps scores of ±100 soft."""

_SOFT = 0.7
"""The RMS change that a step may make in a score. The noise in a logit doubles at ±1.8."""

_WIDEST = 0.75
"""The sine between x and q. It leaves room for the marker."""

_TRIAL = 32
"""Pairs that give the change in a score to about 15%."""


@dataclasses.dataclass(frozen=True, eq=False)
class Marked(Reader):
    """Reads one head. The sphere's hidden rows must span the values.

    Attributes:
        gain: The value of the unit `marker`, in units of the noise.
        noise: The error of a shift in those units, with what the errors in the values let through.
        step: How far tokens are turned towards it.
    """

    sphere: Section
    marker: Float[np.ndarray, " width"]
    gain: float
    noise: float = 1.0
    step: float = TRIAL_STEP

    @classmethod
    def of(cls, sphere: Section, values: np.ndarray, heads: list[int]) -> Self:
        """The mean weight of several `heads` is read as if they were one."""
        marker = unit(np.linalg.pinv(values)[:, heads].sum(axis=1))
        return cls(sphere, np.ones(1, int), np.zeros(1), marker, np.sum(values @ marker))

    def with_best_step(self) -> Self:
        q = self.sphere.draw(_TRIAL)
        sharpness = _slope(*(self.but(step=s).logits(q, q) for s in (TRIAL_STEP, -TRIAL_STEP)))
        return self.but(step=float(np.clip(_SOFT / (sharpness + TINY), TRIAL_STEP, _LONGEST)))

    def packing(self) -> Packing:
        """The noise in a weight does not depend on x, so x goes as far as the gate stays soft."""
        (q, towards), problem = self.sphere.draw(2, _TRIAL), self.sphere.problem
        sharpness = _slope(
            *(self.logits(tilted(q, towards, s), q) for s in (TRIAL_STEP, -TRIAL_STEP))
        )
        sine = min(_SOFT / (sharpness + TINY), _WIDEST)
        rounding = self.sphere.view.box.epsilon + problem.survey.relative_noise * sharpness / 2
        # A logit errs by at least four times its weight. A uniform head is measured against 1.
        noise = np.hypot(4 * self._error, rounding) / (sine * (sharpness or 1))
        reader = self.but(rounding=np.array([rounding]))
        return Packing(reader, np.array([1]), most=1, sine=sine, riding=sine, noise=noise)

    def marked(self, x: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokens with the values of q and the marker, and the factor on the rest of x."""
        hidden = self.sphere.hidden
        own, wanted = x @ hidden.T, (q + self.step * self.marker) @ hidden.T
        factor = np.sqrt((1 - np.vecdot(wanted, wanted)) / (1 - np.vecdot(own, own)))[..., None]
        return factor * x + (wanted - factor * own) @ hidden, factor[..., 0]

    def logits(self, x: np.ndarray, q: np.ndarray, distance: int = 1) -> Logs:
        """Of the weight on each x, once it is marked, against that on so many copies of q."""
        tokens = np.stack([q, self.marked(x, q)[0]], axis=1)
        weights = self._weights(tokens, (np.arange(distance + 1) == 0).astype(int)[None])
        return Logs(*(each.ravel() for each in self._as_logits(weights)))

    def scores(self, x: np.ndarray, q: np.ndarray, distances: Int[np.ndarray, " tokens"]) -> Logs:
        """One query for each. The marker's own score is part of the constant."""
        found = []
        for tokens, distance in zip(x.swapaxes(0, 1), distances, strict=True):
            tokens, factor = self.marked(tokens, q)
            places = (np.arange(distance + 1) == 0).astype(int)[None]
            value, variance = self._as_logits(self._weights(np.stack([q, tokens], axis=1), places))
            found.append(Logs(value / factor[:, None, None], variance / factor[:, None, None] ** 2))
        return joined(found, axis=2)

    def weights(
        self, x: np.ndarray, q: np.ndarray, places: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Those that unmarked tokens would get, from three queries each.

        As a token turns by θ towards the marker, its logit is a·cos θ + b·sin θ + c.
        """
        angles = np.arcsin(self.step) * np.array([-0.5, 0.5, 1.0])
        shares = np.linalg.solve([np.cos(angles), np.sin(angles), np.ones(3)], [1, 0, 1])
        found = np.empty((len(x), 1, x.shape[1], 3))
        for i, k in np.ndindex(found.shape[2:]):
            turned, tokens = self.but(step=np.sin(angles[k])), np.concatenate([q[:, None], x], 1)
            tokens[:, i + 1] = turned.marked(x[:, i], q)[0]
            found[..., i, k] = turned._weights(tokens, places)[..., 0]
        error = np.linalg.norm(shares * self._error * self.step / np.sin(angles))
        inside = (abs(found - 0.5) < 0.5 - error).all(axis=3)
        logits = np.log(found / (1 - found), out=np.zeros_like(found), where=inside[..., None])
        weights = np.where(inside, expit(logits @ shares), found @ shares)
        return weights, np.full(weights.shape, error)

    @property
    def _error(self) -> float:
        return float(np.hypot(self.noise / (self.step * self.gain), self.sphere.view.box.epsilon))

    def _weights(self, tokens: np.ndarray, places: np.ndarray) -> Float[np.ndarray, "batch 1 1"]:
        return self.sphere.shifts(tokens, places)[..., None] / (self.step * self.gain)

    def _as_logits(self, weights: np.ndarray) -> Logs:
        return self.as_logs(weights, np.full(weights.shape, self._error)).against_rest()


def _slope(up: Logs, down: Logs) -> float:
    """The RMS slope between logits a trial step either way, or 0 if it is lost in the noise."""
    changes, variances = up.value - down.value, up.variance + down.variance
    changes, variances = (each[np.isfinite(variances)] for each in (changes, variances))
    clear = np.sum(changes**2 / variances) > Z_USUAL * len(changes)
    return rms(changes) / (2 * TRIAL_STEP) if clear else 0.0
