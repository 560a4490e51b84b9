"""The ReLU units, from the jumps of the gradient at their kinks.

With Y the heads' mean tokens, T = v·Y/2 + Σ_k a_k |b_k·Y|/2, where a_k = ±1. One-token queries
set every head's mean to that token, whatever W is, so kinks are sought with those. Between two
kinks, short sequences near the token move each head's mean differently, by amounts that the known
W predicts. That gives the whole gradient, and its jump at kink k is ±b_k.
"""

import dataclasses
import functools
import itertools

import numpy as np
import scipy.linalg

from jax_extract.methods.transformer.conditions import hidden_head
from jax_extract.methods.transformer.kinks import find_pieces
from jax_extract.model import canonical
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.model.transformer import Transformer
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import Real, like, matmul, norm, rms, to_float
from jax_extract.numerics.significance import NOISE_BOUND, Z_RARE, Z_USUAL
from jax_extract.survey.problem import Problem

_LINES = 12
"""Each path finds most of the units that are left, so this many find thousands."""

_SLACK = 2 * NOISE_BOUND
"""In units of the noise. A kink or a misfit is a difference of several answers."""

_SPARE_PROBES = 5
"""Beyond an eighth more than the unknowns, so that the misfit can be measured at any size."""

_NARROWEST, _WIDEST = 5e-3, 0.12
"""The stretch beside a kink in which a gradient is read. A narrower one only allows probes so
small that digits are lost; a wider one takes in the errors of the known units that it crosses."""

_STEPS = 1 / 16 / 4.0 ** np.arange(4)
"""Sizes of probes, as shares of the stretch. The first seldom crosses a kink; then they shrink."""

_PINCHES = (1e-9, 1e-3)
"""The range of √noise, at which a kink is pinched: places are float64, and stretches are short."""

_PROBE_LENGTH = 5
"""Enough tokens for a few heads each to pick another."""

_SOFT, _SCORE_ERROR, _HARDEST = 2, 1e-3, 1e7
"""Scores of probes: soft ones; or as hard as leaves that error in them, and finite in float32."""


@dataclasses.dataclass(frozen=True)
class _Unit:
    sign: int
    weights: np.ndarray
    error: Real


@dataclasses.dataclass(frozen=True)
class _Search:
    """`error` is the relative error of the attention part."""

    problem: Problem
    attention: Attention
    error: Real
    units: tuple[_Unit, ...] = ()

    def means(self, X: np.ndarray) -> np.ndarray:
        return self.attention.mean_tokens(X).reshape(len(X), -1)

    def residual(self, stage: str, X: np.ndarray, Y: np.ndarray) -> np.ndarray:
        """The answers, less the units that are known."""
        answers = self.problem.view.during(stage).ask(X)
        if not self.units:
            return answers
        known = abs(matmul(Y, np.stack([unit.weights for unit in self.units], axis=1)))
        return answers - matmul(known, np.array([unit.sign / 2 for unit in self.units]))

    @property
    def unit_error(self) -> Real:
        return sum(unit.error**2 for unit in self.units) ** 0.5

    @property
    def noise(self) -> Real:
        """The noise of an answer, for tokens with entries of RMS 1. The even part doubles it."""
        return 2 * self.problem.survey.noise / self.problem.survey.scale


def read_units(problem: Problem, heads: Estimate) -> Estimate:
    """The Transformer with these heads."""
    model = heads.model
    search = _Search(problem, model, max(heads.error, problem.survey.relative_noise))
    for _ in range(_LINES if model.heads else 0):
        # The path x, x', −x crosses every unit's hyperplane once.
        corners, bent = like(problem.rng.standard_normal((2, model.width)), model.W), False
        for ends in (corners, (corners[1], -corners[0])):
            found, kinked = _read_segment(search, *ends)
            search, bent = (
                dataclasses.replace(search, units=(*search.units, *found)),
                bent or kinked,
            )
        if not bent:
            break
    # The units take the place of the values. They inherit the heads' error through the mean tokens.
    error = search.unit_error + Z_USUAL * search.error * norm(model.v)
    spread = Errors.even(
        model.width, v=[error / max(model.heads, 1) ** 0.5] * model.heads, linear=error
    )
    return heads.but(
        model=_oriented(search), errors=heads.errors._replace(v=spread.v, linear=spread.linear)
    )


def _read_segment(search: _Search, start: np.ndarray, end: np.ndarray) -> tuple[list[_Unit], bool]:
    """The units whose kinks are clear on a segment, and whether it had any kink."""
    problem = search.problem
    size = min(
        problem.survey.scale, problem.view.domain.radius / float(max(norm(start), norm(end)))
    )

    def tokens(t: np.ndarray) -> np.ndarray:
        return start + like(t, start)[:, None] * (end - start)

    def ask(t: np.ndarray) -> np.ndarray:
        X = size * tokens(t)[:, None]
        return search.residual("kinks", X, np.tile(X[:, 0], search.attention.heads)) / size

    @functools.cache
    def gradient(low: float, high: float) -> tuple[np.ndarray, Real] | None:
        return _gradient(search, to_float(tokens(np.array([(low + high) / 2])))[0], high - low)

    noise = _SLACK * search.noise + search.unit_error
    level = float(noise / (problem.survey.spread / problem.survey.scale))
    pieces = find_pieces(ask, noise, float(np.clip(level**0.5, *_PINCHES)))
    found, misfits = [], []
    for left, right in itertools.pairwise(pieces):
        if left.joined and min(left.end - left.start, right.end - right.start) > _NARROWEST:
            before = gradient(max(left.start, left.end - _WIDEST), left.end)
            after = gradient(right.start, min(right.end, right.start + _WIDEST))
            misfits.append(before is None and after is None)
            if before and after:
                sign = 1 if right.slope > left.slope else -1
                found.append(_Unit(sign, after[0] - before[0], before[1] + after[1]))
    if misfits and all(misfits) and (len(misfits) > 1 or not search.units):
        raise hidden_head()
    return found, len(pieces) != 1 or pieces[0].end - pieces[0].start < 1


def _gradient(search: _Search, token: np.ndarray, room: float) -> tuple[np.ndarray, Real] | None:
    """The residual's gradient in Y near a token, and its error. None if it is not linear."""
    for step in room * _STEPS:
        # Hard attention makes Y independent of the error in W, but cannot part proportional heads.
        for hard in (True, False):
            X = _probes(search, token, step, hard)
            sizes = np.linalg.norm(X[:, -1], axis=1) / norm(token)
            X = like(X, search.attention.W)
            Y = search.means(X)
            features = Y / sizes[:, None]
            strengths = np.linalg.svd(to_float(features), compute_uv=False)
            if NOISE_BOUND * strengths[-1] > step:
                break
        answers = search.residual("gradients", X, Y) / sizes
        slope = arithmetic.least_squares(features, answers)
        misfit = norm(answers - matmul(features, slope)) / (len(X) - len(slope)) ** 0.5
        from_heads = search.error * (norm(slope) + norm(search.attention.v))
        inherited = search.unit_error / 2 + from_heads * (1 if hard else _SLACK)
        if misfit <= Z_RARE * search.noise + step * inherited:
            return slope, misfit * norm(1 / strengths)
    return None


def _probes(search: _Search, token: np.ndarray, step: float, hard: bool) -> np.ndarray:
    """Sequences of tokens within `step` of one token, a few more than Y has entries.

    Many more are drawn than asked: pivoted QR picks those whose Y are most independent.
    """
    problem, model = search.problem, canonical.in_floats(search.attention)
    unknowns = model.heads * model.width
    count = 3 * unknowns + _SPARE_PROBES  # Three to choose from for each that is asked.
    X = token + step * problem.rng.standard_normal((count, _PROBE_LENGTH, model.width))
    X[:, -1] = token
    scores = float(np.clip(_SCORE_ERROR / search.error, _SOFT, _HARDEST)) if hard else _SOFT
    # T grows in proportion to Y, so a sequence may be scaled until its scores are of any size.
    gains = np.resize([float(norm(W)) or problem.survey.scale**-2 for W in model.W], count)
    X *= np.sqrt(scores / (step * rms(token) * gains))[:, None, None]
    X = problem.view.domain.shrink(X)
    Y = model.mean_tokens(X).reshape(count, -1) / np.linalg.norm(X[:, -1:], axis=2)
    order = scipy.linalg.qr(Y.T, mode="r", pivoting=True)[1]
    return X[order[: unknowns + unknowns // 8 + _SPARE_PROBES]]


def _oriented(search: _Search) -> Transformer:
    """Choose each unit's direction so that Σ_k a_k b_k = v.

    That has one solution when the b_k are independent. Otherwise ReLU(e·Y) − ReLU(−e·Y) makes up
    the difference, and the function is the same.
    """
    model = search.attention
    v = model.v.ravel()
    a = np.array([unit.sign for unit in search.units], dtype=float)
    b = like(np.array([unit.weights for unit in search.units]).reshape(len(a), len(v)), v)
    if len(a):
        b = b * np.where(np.linalg.lstsq(to_float(b).T * a, to_float(v))[0] < 0, -1.0, 1.0)[:, None]
    missing = (v - matmul(b.T, a)) / 2
    if norm(missing) > _SLACK * (search.unit_error + search.error * norm(v)):
        a, b = np.append(a, [1.0, -1.0]), np.concatenate([b, [missing, -missing]])
    return Transformer(model.W, a, b.reshape(len(a), *model.v.shape), digits=model.digits)
