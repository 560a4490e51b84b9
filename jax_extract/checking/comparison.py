"""Asks probes, and sets each residual beside what the noise and the claimed errors allow.

This is the only part of the check that subtracts answers in mpmath. Such residuals can be too
small for a float, so they leave here as floats in a common `unit`.
"""

from typing import Any, NamedTuple

import numpy as np

from jax_extract.checking import frames, probes
from jax_extract.checking.probes import Prober, Probes
from jax_extract.checking.sensitivity import random_readouts, readout_slopes, sensitivity
from jax_extract.checking.steering import nudged
from jax_extract.engine.view import View
from jax_extract.model.canonical import in_floats
from jax_extract.model.estimate import Estimate
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import row_rms, to_float
from jax_extract.survey.problem import Problem

_EXACT_LONG_COUNT = 2  # In mpmath a long sequence takes seconds, and no noise needs averaging.
_FEW = 4  # Probes that set the common unit. A wrong head is soft on one of so many.
_LEAST_NOISE = 1e-50  # In the common unit. Then a float holds (residual ÷ noise)⁴.


class Comparison(NamedTuple):
    """One row for each probe. Its answer is taken through a random readout.

    Attributes:
        observed: The black box's answer, less one constant, since an offset may use up a float.
        residual: That less the model's, in the common unit.
        noise: What the black box's noise should leave in the residual, in that unit.
        allowed: What the noise and the claimed errors should leave together, in that unit.
        parts: How far the answer moves for a relative error of 1 in each head's scores, in each
            head's values, and in the linear part. [probes, 2·heads + 1].
        factor: Its derivative in a common factor of each head's scores. [probes, heads].
        curvature: Its second derivative as each head's W moves by its own size, along itself and
            in a random direction. [probes, heads, 2].
        size: The RMS entry of the largest token.
        step: That of the mean token less the last, which is all that a missed head shows in.
        extreme: Whether the probe is far beyond any head's own size.
    """

    observed: np.ndarray
    residual: np.ndarray
    noise: np.ndarray
    allowed: np.ndarray
    parts: np.ndarray
    factor: np.ndarray
    curvature: np.ndarray
    size: np.ndarray
    step: np.ndarray
    extreme: np.ndarray


class Examiner:
    """Compares an estimate with the black box in one frame, starting with short probes.

    Args:
        counts: How many probes to ask of each short length.

    Attributes:
        estimate: The estimate in the frame's units.
        unit: The common unit of residuals. It may be an `mpf`.
        by_length: The comparisons on probes.
        given: Those on the user's own sequences.
    """

    def __init__(
        self, problem: Problem, estimate: Estimate, frame: frames.Frame, counts: dict[int, int]
    ) -> None:
        self.problem = problem
        self.counts = counts
        self.estimate = estimate.rescaled(frame)
        self.frame = frame
        self._working = estimate.model
        self._model = in_floats(self.estimate.model)
        self.prober = Prober(problem, self.estimate, frame)
        readout = None if self._model.attention.outputs else problem.view.readout
        # Clipping that ordinary tokens meet is part of the function, so only extreme ones avoid it.
        self._view = problem.view.but(readout=readout, domain=problem.survey.view.domain)

        batches = [self._draw(count, length) for length, count in counts.items()]
        answers = self._view.ask_each(*(each.X for each in batches))
        # Floats have room for a unit that is far off, so a few probes can set it.
        sample = _residuals(self._working, batches[-1].X[:_FEW], answers[-1][:_FEW])
        claimed = min(estimate.error, 1) * problem.survey.spread
        self.unit = max(abs(sample).max(), problem.survey.noise, claimed)
        self._constant = answers[0].flat[0]
        self.by_length = dict(zip(counts, map(self._compare, batches, answers), strict=True))
        self.given: list[Comparison] = []

    def ask_long(self, share: float) -> None:
        """Adds a share of the longer probes, as far as the black box accepts them."""
        view = self._view
        accepted = max(view.meter.longest, probes.SHORT)
        # Go beyond what recovery saw, unless that was as long as probes are.
        middle = max(probes.MIDDLE, accepted + 1) if accepted < LONG else probes.MIDDLE
        few = probes.LONG_COUNT if view.box.digits is None else _EXACT_LONG_COUNT
        for length, count in (middle, probes.MIDDLE_COUNT), (max(LONG, middle + 1), few):
            length = int(min(length, view.domain.max_length))
            if (refused := self._try(max(int(share * count), 1), length)) is not None:
                longest = view.longest_accepted(refused, max(accepted, *self.by_length))
                self._try(probes.LONG_COUNT, longest)
                return

    def ask_given(self, X: np.ndarray) -> None:
        """Adds the user's own sequences, in working units."""
        self.given.append(self._compare(Probes(X, np.zeros(len(X), bool)), self._view.ask(X)))

    def average(self, repeats: int) -> None:
        """Replaces the short probes by half as many, each averaged over so many close copies."""
        for length, count in self.counts.items():
            batch = self._draw((count + 1) // 2, length)
            copies = (nudged(batch.X, self.problem.rng) for _ in range(repeats))
            mean = np.mean([residuals_of(self._view, self._working, X) for X in copies], axis=0)
            answers = self._working(batch.X).reshape(mean.shape) + mean
            self.by_length[length] = self._compare(batch, answers, repeats)

    def _try(self, count: int, length: int) -> np.ndarray | None:
        """Adds probes if none are so long yet. Returns them if the black box refuses them."""
        if length > max(self.by_length):
            batch = self._draw(count, length)
            answers = self._view.ask_unless_refused(batch.X, expected=False)
            if answers is None:
                return batch.X
            self.by_length[length] = self._compare(batch, answers)
        return None

    def _draw(self, count: int, length: int) -> Probes:
        X, extreme = self.prober.draw(count, length)
        X = self._view.domain.shrink(frames.sent(X, self.frame))
        X[extreme] = self._view.domain.capped(self.problem.survey.cap).shrink(X[extreme])
        return Probes(X, extreme)

    def _compare(self, batch: Probes, answers: np.ndarray, repeats: int = 1) -> Comparison:
        """Returns the comparison for answers that are each the mean of `repeats`."""
        problem, heads = self.problem, self._model.attention
        readout = random_readouts(heads.outputs, 1, problem.rng)
        residual = to_float(_residuals(self._working, batch.X, answers) / self.unit) @ readout[:, 0]
        observed = to_float(answers.reshape(len(residual), -1) @ readout[:, 0] - self._constant)

        X = batch.X if self.frame is None else batch.X / self.frame
        tokens = heads.normalised(X)
        found = sensitivity(heads, readout_slopes(self._model, X, readout)[..., 0], tokens)
        variances = self.estimate.errors.variances(1 / self.unit)
        of_errors, rounding = found.deviations(heads, variances, tokens)
        size = frames.size_of(problem, self._working, batch.X)
        noise = problem.survey.noise_at(size) + rounding * problem.survey.relative_noise
        noise = np.maximum(to_float(noise / self.unit) / repeats**0.5, _LEAST_NOISE)

        scoring, values, largest = map(to_float, self.estimate.reference_sizes)
        # An error may lie in W or in w, and in skip or in offset: take whichever shows less.
        last = np.minimum(row_rms(tokens[:, -1:]), 1)
        of_scores = np.sqrt(found.vectors.mean(axis=2)) * last * scoring
        parts = np.hstack([of_scores, np.sqrt(found.values.mean(axis=2)) * values, last * largest])
        found.curvature[..., 1] *= (last * scoring) ** 2

        mean_step = frames.sent((tokens - tokens[:, -1:]).mean(axis=1), self.frame)
        if heads.norm:
            step = problem.survey.scale * row_rms(mean_step)
        else:
            step = frames.size_of(problem, self._working, mean_step[:, None])
        of_answers = observed, residual, noise, np.hypot(noise, of_errors)
        of_model = parts, found.factor, found.curvature
        return Comparison(*of_answers, *of_model, size, step, batch.extreme)


def residuals_of(view: View, model: Any, X: np.ndarray) -> np.ndarray:
    """Asks sequences of a floating-point black box, and returns residuals [batch, outputs].

    Tokens are rounded first, where they stay legal, so that their rounding is not noise.
    """
    units = 1.0 if view.units is None else view.units
    rounded = view.box.as_received(X * units) / units
    X = rounded if np.linalg.norm(rounded, axis=2).max() <= view.domain.radius else X
    return _residuals(model, X, view.ask(X))


def _residuals(model: Any, X: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Returns the answers less the model's, [batch, outputs], in their own kind of number."""
    return answers.reshape(len(X), -1) - model(X).reshape(len(X), -1)
