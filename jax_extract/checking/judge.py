"""Asks sequences from anywhere in a domain, and says on which the model misses the answer.

A miss is a gap over the `Limit` of `allowance.py`. It counts only if it repeats, so that
heavy-tailed noise is not taken for one.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.checking import frames
from jax_extract.checking.allowance import Limit
from jax_extract.checking.sensitivity import random_readouts
from jax_extract.engine.domain import Domain
from jax_extract.model.canonical import in_floats
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import to_float
from jax_extract.survey.problem import Problem

_READOUTS = 8  # Random mixtures of the outputs. More would hardly steady an RMS further.
_ASKED_AGAIN = 2  # With the first answer, these give a median that one glitch cannot move.
_MOST_REPEATED = 4  # Misses of one length. So many that repeat are no chance.
_SHARP = 100  # With errors and noise so many times under the tolerance, any miss of that shows.
_CANCELLING = 100  # Heads that cancel leave up to so many roundings of a token, as in the survey.


class Outcome(NamedTuple):
    """One sequence with its answer, which is NaN if it overflowed or was refused."""

    X: Float[np.ndarray, "length width"]
    observed: Float[np.ndarray, " outputs"]
    missed: bool

    @property
    def answered(self) -> bool:
        return bool(np.isfinite(self.observed).all())

    @property
    def norm(self) -> float:
        """The norm of the largest token."""
        return np.sqrt(np.vecdot(self.X, self.X).max())

    @property
    def has_zero_token(self) -> bool:
        return not self.X.any(axis=1).all()


class Judge:
    """Works in floats and in the black box's own units, whatever recovery worked in.

    Args:
        excess: How many times the claimed errors the residual was on ordinary sequences.

    Attributes:
        is_sharp: Whether a departure shows from where it begins, and not only once it is gross.
    """

    def __init__(self, problem: Problem, estimate: Estimate, excess: float) -> None:
        self.problem = problem
        self.estimate = estimate
        self.units = np.ones(problem.width) if problem.view.units is None else problem.view.units
        own = estimate.rescaled(frames.own_frame(problem))
        self.model = in_floats(own.model)
        # A magnified view sets the size of its tokens itself, and so has no cap to respect.
        legal = dataclasses.replace(Domain.of(problem.view.box), radius=np.inf)
        self.view = problem.view.but(units=None, readout=None, may_overflow=True, domain=legal)
        error, noise = excess * float(estimate.error), float(problem.survey.relative_noise)
        self.is_sharp = _SHARP * max(error, noise) <= problem.tolerance
        self._limit = Limit(
            model=self.model,
            variances=own.errors.variances(excess),
            error=error,
            value_squares=frames.value_squares(self.model.attention),
            readouts=random_readouts(self.model.attention.outputs, _READOUTS, problem.rng),
            centre=to_float(problem.survey.answers).mean(axis=0),
            relative_noise=noise,
            tolerance=problem.tolerance,
        )

    def ask(self, X: np.ndarray) -> list[Outcome]:
        """Asks a batch of sequences, and the worst misses among them again."""
        if self.view.box.max_token_norm is None:
            X = self.view.box.as_received(X)  # Then the rounding of the tokens is no noise.
        observed = self._answers(X)
        ratios = self.ratios(X, observed)
        missed = ratios > 1
        worst = np.argsort(-ratios)[: min(missed.sum(), _MOST_REPEATED)]
        if len(worst) and self.view.remaining >= _ASKED_AGAIN * len(worst):
            answers = [observed[worst], *(self._answers(X[worst]) for _ in range(_ASKED_AGAIN))]
            # NaN sorts last, so this median is NaN only if most of the answers are.
            observed[worst] = np.sort(answers, axis=0)[len(answers) // 2]
            missed[worst] = self.ratios(X[worst], observed[worst]) > 1
            missed &= missed[worst].any()
        return list(map(Outcome, X, observed, missed))

    def ratios(
        self, X: np.ndarray, observed: np.ndarray, clip: tuple[float, float] = (-math.inf, math.inf)
    ) -> Float[np.ndarray, " batch"]:
        """Returns each gap over its limit, with the model's answers clipped to a range."""
        noise = to_float(frames.noise_of(self.problem, self.estimate.model, X / self.units))
        if self.problem.survey.silent:
            rounding = float(self.view.box.epsilon) * np.linalg.norm(X, axis=2).max(axis=1)
            noise = np.maximum(noise, _CANCELLING * rounding)
        return np.nan_to_num(self._limit.ratios(X, observed, noise, clip), nan=np.inf)

    def _answers(self, X: np.ndarray) -> Float[np.ndarray, "count outputs"]:
        """Returns the answers. A black box that raises on the batch is asked one at a time."""
        answers = self.view.ask_unless_refused(X, expected=False)
        if answers is not None:
            return np.array(to_float(answers))
        nothing = np.full((1, self.view.box.outputs or 1), np.nan)
        each = (self.view.ask_unless_refused(sequence[None], expected=True) for sequence in X)
        return np.concatenate([nothing if found is None else to_float(found) for found in each])
