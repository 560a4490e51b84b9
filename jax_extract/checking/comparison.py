"""A model's answers beside the black box's, in one frame."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped

from jax_extract.checking import frames, probes
from jax_extract.checking.closer import mean_residual
from jax_extract.checking.frames import Frame
from jax_extract.checking.probes import Prober, Probes
from jax_extract.checking.sensitivity import sensitivity
from jax_extract.model import canonical
from jax_extract.model.estimate import Estimate
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import joined, matmul, norm, to_float
from jax_extract.survey.problem import Problem

_EXACT_LONG_COUNT = 2
"""In mpmath a long sequence takes seconds, and no noise needs averaging."""


class Comparison(NamedTuple):
    """One row a query.

    Attributes:
        noise: What the black box's noise should leave in the residual.
        allowed: What that and the claimed errors should leave together.
        parts: How far the answer moves for a relative error of 1 in each part of the model.
        stretch: How it moves, with its sign, as each head's scores grow by one factor.
        bends: Its second derivative as each head's W moves by its own size, in two directions.
        size: The RMS entry of the largest token.
        shift: That of the mean token less the last, which is all that a missed head shows in.
    """

    observed: Shaped[np.ndarray, " count"]
    predicted: Shaped[np.ndarray, " count"]
    noise: Shaped[np.ndarray, " count"]
    allowed: Shaped[np.ndarray, " count"]
    parts: Float[np.ndarray, "count parts"]
    stretch: Float[np.ndarray, "count heads"]
    bends: Float[np.ndarray, "count heads 2"]
    size: Float[np.ndarray, " count"]
    shift: Float[np.ndarray, " count"]
    length: Float[np.ndarray, " count"]
    extreme: Bool[np.ndarray, " count"]

    @property
    def residual(self) -> np.ndarray:
        return self.observed - self.predicted

    def where(self, chosen: np.ndarray) -> "Comparison":
        return Comparison(*(column[chosen] for column in self))


class Examiner:
    """Compares an estimate with the black box, on sequences that are natural in one frame."""

    def __init__(self, problem: Problem, estimate: Estimate, frame: Frame) -> None:
        self._problem, self._frame, self._working = problem, frame, estimate.model
        self.estimate = estimate.rescaled(frame)
        self._heads = canonical.in_floats(self.estimate.model.attention)
        scale = frames.scale_in(problem, frame)
        scales = scale, max(scale, frames.bilinear_size(self.estimate) or 0)
        self._prober = Prober(self._heads, scales, float(self.estimate.error), problem.rng)
        readout = problem.view.readout if self._heads.outputs is None else None
        # Clipping that ordinary tokens meet is part of the function, so only extreme ones avoid it.
        self._view = problem.view.but(readout=readout, domain=problem.survey.view.domain)

    def short(self, counts: dict[int, int]) -> Comparison:
        """On sequences of lengths that the black box is known to accept."""
        batches = [self._draw(count, length) for length, count in counts.items()]
        answers = self._view.ask_each(*(batch.X for batch in batches))
        return joined([self._compare(*each) for each in zip(batches, answers, strict=True)])

    def averaged(self, counts: dict[int, int], repeats: int) -> Comparison:
        """As `short`, with the noise of so many answers averaged."""
        model, found = self._working, []
        for length, count in counts.items():
            X, _ = batch = self._draw(count, length)
            residual = mean_residual(self._view, model, X, repeats, self._problem.rng)
            found.append(self._compare(batch, model(X) + residual, repeats))
        return joined(found)

    def long(self, share: float) -> list[Comparison]:
        """On ever longer sequences, as far as the black box accepts them."""
        view = self._view
        found: list[Comparison] = []
        accepted = max(view.meter.longest, *probes.SHORT_COUNTS)
        checked = max(probes.SHORT_COUNTS)
        # Beyond what recovery saw, unless that was as long as the check goes.
        middle = max(probes.MIDDLE, accepted + 1) if accepted < LONG else probes.MIDDLE
        few = probes.LONG_COUNT if view.box.digits is None else _EXACT_LONG_COUNT
        for wanted, count in ((middle, probes.MIDDLE_COUNT), (max(LONG, middle + 1), few)):
            length = int(min(wanted, view.domain.max_length))
            if length <= checked:
                break
            batch = self._draw(max(int(share * count), 1), length)
            if (answers := view.ask_unless_refused(batch.X, expected=False)) is None:
                return found + self._at_the_limit(batch, accepted)
            found.append(self._compare(batch, answers))
            accepted, checked = max(accepted, length), length
        return found

    def given(self, X: np.ndarray) -> Comparison:
        """On the user's own sequences, in working units."""
        return self._compare(Probes(X, np.zeros(len(X), dtype=bool)), self._view.ask(X))

    def _at_the_limit(self, batch: Probes, accepted: int) -> list[Comparison]:
        """On the longest sequences that are accepted, given that these were refused."""
        batch = self._draw(probes.LONG_COUNT, self._view.longest_accepted(batch.X, accepted))
        answers = self._view.ask_unless_refused(batch.X, expected=False)
        return [] if answers is None else [self._compare(batch, answers)]

    def _draw(self, count: int, length: int) -> Probes:
        X, extreme = self._prober.draw(count, length)
        X = self._view.domain.shrink(frames.sent(X, self._frame))
        X[extreme] = self._view.domain.capped(self._problem.survey.cap).shrink(X[extreme])
        return Probes(X, extreme)

    def _compare(self, batch: Probes, observed: np.ndarray, repeats: int = 1) -> Comparison:
        problem, estimate, X = self._problem, self.estimate, batch.X
        predicted = self._working(X)
        framed = X if self._frame is None else X / self._frame
        slopes = estimate.model.slopes(framed)
        # An error in any output shows through a readout that recovery knew nothing of.
        readout = problem.rng.standard_normal(slopes.shape[-1])
        readout = readout / norm(readout) if len(readout) > 1 else np.ones(1)
        observed, predicted = (
            matmul(a.reshape(len(X), -1), readout) for a in (observed, predicted)
        )

        felt = sensitivity(self._heads, slopes @ readout, self._heads.normalised(framed))
        size = frames.size_of(problem, self._working, X)
        noise = problem.survey.noise_at(size) + felt.rounding * problem.survey.relative_noise
        noise = noise / repeats**0.5
        allowed = (felt.of_errors(estimate.errors, self._heads) + noise**2) ** 0.5
        shift = frames.shift_of(problem, self._working, X)
        parts, length = felt.of_parts(estimate.reference_sizes), np.full(len(X), X.shape[1])
        of_queries = size, to_float(shift), length, batch.extreme
        of_model = parts, felt.stretch, felt.of_splits(estimate.reference_sizes)
        return Comparison(observed, predicted, noise, allowed, *of_model, *of_queries)
