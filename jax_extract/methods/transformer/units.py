"""The ReLU units, from the jumps of the gradient at their kinks.

With Y the heads' mean tokens, T = v·Y/2 + Σ_k a_k |b_k·Y|/2, where a_k = ±1. A one-token query
sets every head's mean to that token, whatever W is, so kinks are sought with those. Between two
kinks, short sequences near the token move each head's mean differently, by amounts that the known
W predicts. That gives the whole gradient in Y, and its jump at kink k is ±b_k.
"""

import functools
import itertools

import numpy as np
import scipy.linalg

from jax_extract.common.status import Failure, Status
from jax_extract.methods.transformer import kinks
from jax_extract.model import canonical
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.model.transformer import Transformer
from jax_extract.numerics.arithmetic import Real, least_squares, like, matmul, norm, rms, to_float
from jax_extract.numerics.significance import NOISE_BOUND, Z_RARE, Z_USUAL
from jax_extract.survey.problem import Problem

_PATHS = 12  # Each finds most of the units that are left, so this many find thousands.
_SLACK = 2 * NOISE_BOUND  # In units of the noise. A kink is a difference of several answers.
_RESOLUTIONS = (1e-9, 1e-3)  # Kinks are placed to √noise, within what float64 and pieces allow.
_NARROWEST = 5e-3  # In a shorter piece, probes would be so small that digits are lost.
_WIDEST = 0.12  # A longer stretch takes in the errors of the known units that it crosses.
_STEPS = 4.0 ** -np.arange(2, 6)  # Of probes, as shares of that. The first seldom crosses a kink.
_PROBE_LENGTH = 5  # Enough tokens for a few heads each to pick another.
_SPARE_PROBES = 5  # On top of 9/8 of the unknowns, so that even a tiny fit shows its misfit.
_SOFT_SCORES = 2  # Scores at which attention is soft.
_SCORE_ERROR = 1e-3  # Saturating scores are as large as leaves this error in them.
_LARGEST_SCORES = 1e7  # Float32 holds no larger score exactly.

HIDDEN_HEAD = (
    "The answer depends on more than the heads that were found, so a head is absent from the "
    "odd part (its Σ_k a_k b_k is zero). Only the attention part can be recovered."
)


def read_units(problem: Problem, heads: Estimate) -> Estimate:
    """Returns the Transformer that has these heads."""
    model = heads.model
    reader = _Reader(problem, heads)
    for _ in range(_PATHS if model.heads else 0):
        # The path from x through y to −x crosses every unit's kink once.
        x, y = like(problem.rng.standard_normal((2, model.width)), reader.W)
        if all([reader.read_segment(x, y), reader.read_segment(y, -x)]):
            break
    # The units take the place of the values. They inherit the heads' error through the mean tokens.
    error = reader.unit_error + Z_USUAL * reader.head_error * norm(reader.v)
    of_each = [error / max(model.heads, 1) ** 0.5] * model.heads
    spread = Errors.even(model.width, v=of_each, linear=error)
    errors = heads.errors._replace(v=spread.v, linear=spread.linear)
    return heads.but(model=reader.transformer(), errors=errors)


class _Reader:
    """The units that are known so far, and the search for more in what they leave unexplained."""

    def __init__(self, problem: Problem, heads: Estimate) -> None:
        self.problem = problem
        self.attention = heads.model
        self.W = heads.model.W
        self.v = heads.model.v.ravel()
        self.head_error = max(heads.error, problem.survey.relative_noise)
        # For tokens with entries of RMS 1. The even part doubles what the survey found.
        self.noise = 2 * problem.survey.noise / problem.survey.scale
        self.a = np.zeros(0)
        self.b = like(np.zeros((0, len(self.v))), self.v)
        self.unit_error: Real = 0.0

    def read_segment(self, start: np.ndarray, end: np.ndarray) -> bool:
        """Adds the units whose kinks are clear on a segment. Returns whether it has no kink."""
        survey = self.problem.survey
        longest = float(max(norm(start), norm(end)))
        size = min(survey.scale, self.problem.view.domain.radius / longest)

        def ask(t: np.ndarray) -> np.ndarray:
            tokens = size * (start + like(t, start)[:, None] * (end - start))
            return self._ask("kinks", tokens[:, None], np.tile(tokens, len(self.W))) / size

        @functools.cache
        def gradient(low: float, high: float) -> tuple[np.ndarray, Real] | None:
            return self._gradient(to_float(start + (low + high) / 2 * (end - start)), high - low)

        noise = _SLACK * self.noise + self.unit_error
        resolution = np.clip(float(noise / (survey.spread / survey.scale)) ** 0.5, *_RESOLUTIONS)
        pieces = kinks.find_pieces(ask, noise, resolution)
        sides = []
        for left, right in itertools.pairwise(pieces):
            shorter = min(left.end - left.start, right.end - right.start)
            if left.joins(right, resolution) and shorter > _NARROWEST:
                before = gradient(max(left.start, left.end - _WIDEST), left.end)
                after = gradient(right.start, min(right.end, right.start + _WIDEST))
                sides.append((before, after, 1 if right.slope > left.slope else -1))
        # If the answer is nowhere linear in Y, a head is missing from Y. One kink may be bad luck.
        nowhere_linear = not any(before or after for before, after, _ in sides)
        if nowhere_linear and len(sides) > (1 if len(self.a) else 0):
            raise Failure(Status.HIDDEN_HEAD, HIDDEN_HEAD)
        for before, after, sign in sides:
            if before and after:
                self.a = np.append(self.a, sign)
                self.b = np.vstack([self.b, after[0] - before[0]])
                self.unit_error = (self.unit_error**2 + (before[1] + after[1]) ** 2) ** 0.5
        return len(pieces) == 1 and pieces[0].end - pieces[0].start == 1

    def transformer(self) -> Transformer:
        """Returns the model, with each unit's direction chosen so that Σ_k a_k b_k = v.

        That has one solution when the b_k are independent. Otherwise two more units,
        ReLU(e·Y) − ReLU(−e·Y), make up the difference, and the function is the same.
        """
        a = self.a
        directions = np.linalg.lstsq(to_float(self.b).T * a, to_float(self.v))[0]
        b = self.b * np.where(directions < 0, -1.0, 1.0)[:, None]
        missing = (self.v - matmul(b.T, a)) / 2
        if norm(missing) > _SLACK * (self.unit_error + self.head_error * norm(self.v)):
            a = np.append(a, [1.0, -1.0])
            b = np.vstack([b, missing, -missing])
        b = b.reshape(len(a), *self.W.shape[:2])
        return Transformer(self.W, a, b, digits=self.attention.digits)

    def _ask(self, stage: str, X: np.ndarray, Y: np.ndarray) -> np.ndarray:
        """Returns the answers to X, whose mean tokens are Y, less the units that are known."""
        answers = self.problem.view.during(stage).ask(X)
        return answers - matmul(abs(matmul(Y, self.b.T)), self.a / 2)

    def _gradient(self, token: np.ndarray, room: float) -> tuple[np.ndarray, Real] | None:
        """Returns the gradient in Y near a token and its error, or None if it is not constant."""
        for step in room * _STEPS:
            # Saturation makes Y independent of the error in W, but cannot part proportional heads.
            for saturated in (True, False):
                X = self._probes(token, step, saturated)
                sizes = np.linalg.norm(X[:, -1], axis=1) / norm(token)
                X = like(X, self.W)
                Y = self.attention.mean_tokens(X).reshape(len(X), -1)
                features = Y / sizes[:, None]
                singular_values = np.linalg.svd(to_float(features), compute_uv=False)
                if NOISE_BOUND * singular_values[-1] > step:
                    break
            answers = self._ask("gradients", X, Y) / sizes
            gradient = least_squares(features, answers)
            misfit = norm(answers - matmul(features, gradient)) / (len(X) - len(gradient)) ** 0.5
            from_heads = self.head_error * (norm(gradient) + norm(self.v))
            inherited = self.unit_error / 2 + from_heads * (1 if saturated else _SLACK)
            if misfit <= Z_RARE * self.noise + step * inherited:
                return gradient, misfit * norm(1 / singular_values)
        return None

    def _probes(self, token: np.ndarray, step: float, saturated: bool) -> np.ndarray:
        """Returns sequences of tokens within `step` of one token, a few more than Y has entries.

        Three times as many are drawn, and pivoted QR picks those whose Y are most independent.
        """
        problem = self.problem
        unknowns = len(self.v)
        length = int(min(_PROBE_LENGTH, problem.view.domain.max_length))
        shape = (3 * unknowns + _SPARE_PROBES, length, len(token))
        X = token + step * problem.rng.standard_normal(shape)
        X[:, -1] = token
        largest = np.clip(float(_SCORE_ERROR / self.head_error), _SOFT_SCORES, _LARGEST_SCORES)
        scores = largest if saturated else _SOFT_SCORES
        # T grows in proportion to Y, so a sequence may be scaled until its scores are of any size.
        gains = np.resize([float(norm(W)) or problem.survey.scale**-2 for W in self.W], len(X))
        X *= np.sqrt(scores / (step * rms(token) * gains))[:, None, None]
        X = problem.view.domain.shrink(X)
        Y = canonical.in_floats(self.attention).mean_tokens(X).reshape(len(X), -1)
        Y /= np.linalg.norm(X[:, -1:], axis=2)
        order = scipy.linalg.qr(Y.T, mode="r", pivoting=True)[1]
        return X[order[: unknowns + unknowns // 8 + _SPARE_PROBES]]
