"""Someone else's model as a "method", so that the same driver checks it.

Nothing is claimed of such a model, so its errors must be measured. A small residual alone cannot
tell them from a weak head that is missing. But restricted to tokens in a small subspace, the black
box is still an attention layer, small enough to fit outright from the model's own restriction. If
that fit reaches the noise, no head is missing, and how far it moved is the model's error.

A model with a norm or positions gets no such fit. Its residual is taken for its error, and a
missing head that is weaker than that falls under the detection floor.
"""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from jax_extract import checking
from jax_extract.checking.probes import informative_sizes
from jax_extract.common.status import Failure, Status
from jax_extract.engine.blackbox import Interface
from jax_extract.engine.queries import largest_token
from jax_extract.engine.store import Samples, legal_copies
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.refine.polish import fit_heads, unknowns
from jax_extract.model import canonical
from jax_extract.model.attention import Attention
from jax_extract.model.base import as_sequences
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import norms, to_float
from jax_extract.numerics.gauss_newton import Options
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_FREEDOM, Z_USUAL
from jax_extract.survey import causes
from jax_extract.survey.identities import Traits
from jax_extract.survey.natural import natural_survey
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey, survey, survey_odd_part
from jax_extract.survey.units import in_natural_units

_SUBSPACE_WIDTH = 3  # The least in which random heads still have clearly different gates.
_SAMPLES_AN_UNKNOWN = 3  # So that a fit cannot absorb a missing head.
_DESCENT = Options(steps=60)  # The fit starts near its end, and needs far fewer if there is one.
_SOFT = 0.5  # The smallest scores that are sampled. They show W.
_SATURATED = 10  # The largest. They show v.
_NOT_ONLY_NOISE = 100  # An error in W is claimed to be at least this many times the noise.


@dataclasses.dataclass(frozen=True)
class Given(Method):
    """Yields `model` with the errors that it is measured to have."""

    model: Any

    name: ClassVar[str] = "check"

    def options(self) -> dict[str, Any]:
        return {}

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        if self.model is not self.model.attention:
            return survey_odd_part(view, rng)
        if self.model.norm or not self.model.is_plain:
            return natural_survey(view, rng)
        measured = survey(view, rng)
        return measured if view.box.digits is not None else in_natural_units(measured, rng)

    def admit(self, problem: Problem, traits: Traits) -> None:
        if not self.model.attention.is_plain:
            return None
        if self.model.norm or self.model.positions:
            return causes.require_softmax(traits, behind_norm=problem.survey.norm is not None)
        return super().admit(problem, traits)

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        problem = problem.through(problem.view.checks("measuring errors").but(odd=False))
        units, noise = problem.view.units, problem.survey.relative_noise
        model = self.model if units is None else self.model.rescaled(units)
        rounding = 10.0 ** -min(model.digits or 15, 300)  # That of the model's own numbers.
        estimate = _claiming(model, rounding, noise)
        yield estimate
        if not model.attention.is_plain:  # Its check needs no claim.
            return
        evidence = checking.glance(problem, estimate)
        if max(evidence.excess.values()) <= 1:
            return
        # Errors differ from part to part, so their smallest common size needs some room.
        error = max(Z_USUAL * evidence.least_error, rounding)
        largest = NOISE_BOUND * problem.tolerance
        if type(model) is Attention and model.is_bare and model.heads and error < largest:
            moved = _distance_to_fit(problem, model)
            error = rounding if moved is None else max(error, moved)
        yield _claiming(model, min(error, largest), noise)

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        """Blames the model, and not the precision, if its errors stand clear of the noise."""
        imprecise = failure and failure.status is Status.INSUFFICIENT_PRECISION
        if not (imprecise and estimate and estimate.model.heads):
            return failure
        evidence = checking.glance(problem.through(problem.view.but(odd=False)), estimate)
        if not (evidence.over_noise > NOISE_BOUND and evidence.distinct):
            return failure
        return Failure(
            Status.WRONG_MODEL,
            f"The model is off: it misses the answers by {float(evidence.residual):.1e} of their "
            f"spread, which is {evidence.over_noise:.1e} times their noise. So its weights cannot "
            f"be shown to be within the tolerance of {problem.tolerance:.1e}. Improve the model, "
            "or raise the tolerance.",
        )


def as_batches(inputs: Any, box: Interface) -> list[np.ndarray]:
    """Returns a user's sequences in one batch for each length, or raises on an illegal one."""
    by_length = collections.defaultdict(list)
    for item in inputs if np.iterable(inputs) else [inputs]:
        array = np.asarray(item, dtype=np.float64)
        batch = as_sequences(array[None] if array.ndim == 2 else array, box.width)
        by_length[batch.shape[1]].append(batch)
    batches = [np.concatenate(parts) for parts in by_length.values()]
    if not batches or not all(len(X) and np.isfinite(X).all() for X in batches):
        raise ValueError("inputs must hold at least one sequence, and only finite numbers")
    for X in batches:
        box.require_legal(largest_token(X), X.shape[1])
    return batches


def _claiming(model: Any, error: Any, noise: Any) -> Estimate:
    """Returns the model with the same relative error in every part."""
    sizes, values, largest = Estimate(model, Errors.even(model.width)).reference_sizes
    scoring = error * sizes / 2**0.5
    # A W that is small beside w is still put to the test at its own size, unless it is only noise.
    W = norms(model.attention.score_factors.compact()[..., :-1])
    most = np.maximum(W / (2 * NOISE_BOUND), _NOT_ONLY_NOISE * noise * sizes)
    parts = np.minimum(scoring, most), scoring / model.width**0.5, error * values
    return Estimate(model, Errors.even(model.width, *parts, error * largest, error * largest))


def _distance_to_fit(problem: Problem, model: Attention) -> float | None:
    """Returns the model's error on a random subspace, or None if no model near it fits there."""
    assert problem.view.readout is not None
    model = canonical.read_out(model, problem.view.readout)
    basis = geometry.rotation(problem.rng, model.width)[:_SUBSPACE_WIDTH]
    W, w, v = basis @ model.W @ basis.T, model.w @ basis.T, model.v @ basis.T
    start = Attention(W, v, w=w, skip=basis @ model.skip, offset=model.offset)
    fitted, misfit = fit_heads(start, _samples(problem, start, basis), _DESCENT)
    if not misfit < NOISE_BOUND:
        return None
    sizes, values, _ = fitted.reference_sizes
    of_scores = norms(fitted.model.scoring - start.scoring) / sizes
    of_values = norms(fitted.model.v - start.v) / values
    return float(np.max(np.maximum(of_scores, of_values) - Z_USUAL * fitted.head_errors, initial=0))


def _samples(problem: Problem, start: Attention, basis: np.ndarray) -> Samples:
    """Asks pairs in the span of the rows of `basis`, at the size of each head of `start`."""
    rng, view, survey = problem.rng, problem.view, problem.survey
    count = _SAMPLES_AN_UNKNOWN * unknowns(start.heads, start.width) + NOISE_FREEDOM
    sizes = informative_sizes(start, survey.scale)[rng.integers(start.heads, size=count)]
    sizes[:, 0] *= np.exp(rng.uniform(np.log(_SOFT), np.log(_SATURATED), count))
    tokens = sizes.T[:, :, None] * rng.standard_normal((2, count, start.width))
    u, q = view.domain.shrink_pairs(*tokens)
    copies = rng.choice(legal_copies(view), count)
    size = np.hypot(norms(u), norms(q)) / view.width**0.5
    asked = Samples.ask(view, u @ basis, q @ basis, copies, survey.noise_at(size))
    answers = to_float(asked.answers)
    # The fit itself is in float64, whatever the black box's precision.
    rounding = np.finfo(np.float64).eps * (abs(answers) + survey.spread * size / survey.scale)
    return Samples(u, q, copies, answers, to_float(asked.noise) + NOISE_BOUND * rounding)
