"""Asks sequences from anywhere in a domain, and says on which the model misses the answer."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jax_extract.checking import frames
from jax_extract.checking.leeway import Leeway
from jax_extract.engine.domain import Domain
from jax_extract.model.canonical import in_floats
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics.arithmetic import to_float
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.problem import Problem

_ASKED_AGAIN = 2  # With the first answer, these give a median that one glitch cannot move.
_MOST_CONFIRMED = 4  # Of one length. So many misses that repeat are no chance.


class Answered(NamedTuple):
    """Sequences of one length. An answer is NaN if it overflowed or was refused."""

    X: Float[np.ndarray, "count length width"]
    observed: Float[np.ndarray, "count outputs"]
    missed: Bool[np.ndarray, " count"]

    @property
    def length(self) -> int:
        return self.X.shape[1]

    @property
    def unanswered(self) -> Bool[np.ndarray, " count"]:
        return ~np.isfinite(self.observed).all(axis=1)

    @property
    def norms(self) -> Float[np.ndarray, " count"]:
        """That of each sequence's largest token."""
        return np.linalg.norm(self.X, axis=2).max(axis=1)

    @property
    def padded(self) -> Bool[np.ndarray, " count"]:
        """Whether each sequence has a zero token."""
        return np.count_nonzero(self.X, axis=2).min(axis=1) == 0

    def where(self, chosen: np.ndarray) -> "Answered":
        return Answered(*(column[chosen] for column in self))


class Judge:
    """Works in floats and in the black box's own units, whatever recovery worked in.

    `excess` is how many times the claimed errors the residual was on ordinary sequences.
    `is_keen` says whether errors and noise are so small that any miss of the tolerance shows.
    """

    def __init__(self, problem: Problem, estimate: Estimate, excess: float) -> None:
        self._problem = problem
        self._working = estimate.model
        units = problem.view.units
        self.units = np.ones(problem.width) if units is None else units
        own = estimate.rescaled(None if units is None else 1 / units)
        self.model = in_floats(own.model)
        # A magnified view sets the size of its tokens itself, and so has no cap to respect.
        legal = dataclasses.replace(Domain.of(problem.view.box), radius=np.inf)
        self.view = problem.view.but(units=None, readout=None, may_overflow=True, domain=legal)
        roughness = max(excess * estimate.error, problem.survey.relative_noise)
        self.is_keen = bool(NOISE_BOUND**2 * roughness <= problem.tolerance)
        self._leeway = Leeway(
            self.model,
            Errors(*(excess * to_float(each) for each in own.errors)),
            excess * float(estimate.error),
            float(problem.survey.relative_noise),
            problem.tolerance,
            problem.rng,
        )

    def ask(self, X: np.ndarray) -> Answered:
        """A miss counts only if it repeats, so that heavy-tailed noise is not taken for one."""
        if (dtype := self.view.box.dtype) and self.view.box.max_token_norm is None:
            X = X.astype(dtype).astype(float)  # Then the rounding of the tokens is no noise.
        observed = self._answers(X)
        predicted = self.predict(X)
        room = self.room(X, predicted)
        ratios = np.nan_to_num(self._leeway.size_of(observed - predicted) / room, nan=np.inf)
        suspects = np.argsort(-ratios)[: min(np.sum(ratios > 1), _MOST_CONFIRMED)]
        missed = ratios > 1
        if len(suspects) and self.view.remaining >= _ASKED_AGAIN * len(suspects):
            repeats = [self._answers(X[suspects]) for _ in range(_ASKED_AGAIN)]
            observed[suspects] = _middle(np.stack([observed[suspects], *repeats]))
            missed[suspects] = ~self.explains(X[suspects], observed[suspects])
            missed &= missed[suspects].any()
        return Answered(X, observed, missed)

    def predict(self, X: np.ndarray) -> Float[np.ndarray, "count outputs"]:
        return self.model(X).reshape(len(X), -1)

    def explains(
        self, X: np.ndarray, observed: np.ndarray, predicted: np.ndarray | None = None
    ) -> Bool[np.ndarray, " count"]:
        """Whether each answer is within its leeway of the model's, or else of `predicted`."""
        predicted = self.predict(X) if predicted is None else predicted
        return self._leeway.size_of(observed - predicted) <= self.room(X, predicted)

    def room(self, X: np.ndarray, predicted: np.ndarray) -> Float[np.ndarray, " count"]:
        survey = self._problem.survey
        fixed = to_float(frames.noise_of(self._problem, self._working, X / self.units))
        if survey.silent:  # Heads that cancel leave the rounding of their parts, as in the survey.
            rounding = NOISE_BOUND**2 * float(self.view.box.epsilon)
            fixed = np.maximum(fixed, rounding * np.linalg.norm(X, axis=2).max(axis=1))
        # Noise may be in proportion to the answer, which can be far larger than the survey's.
        centre = to_float(survey.answers).mean(axis=0)
        relative = float(survey.relative_noise) * self._leeway.size_of(predicted - centre)
        return self._leeway.of(X, np.maximum(fixed, relative))

    def _answers(self, X: np.ndarray) -> Float[np.ndarray, "count outputs"]:
        """A black box that raises on some of these sequences is asked them one at a time."""
        answers = self.view.ask_unless_refused(X, expected=False)
        if answers is not None:
            return np.array(to_float(answers))
        nothing = np.full((1, self.view.box.outputs or 1), np.nan)
        each = (self.view.ask_unless_refused(sequence[None], expected=True) for sequence in X)
        return np.concatenate([nothing if found is None else to_float(found) for found in each])


def _middle(answers: np.ndarray) -> np.ndarray:
    """The median of repeated answers. It is NaN only if most of them are."""
    return np.sort(answers, axis=0)[len(answers) // 2]
