"""The final check, shared by all methods: does a model predict answers it has never seen?

Two things are asked of the residual r on fresh queries.

1. It must be *explained*: no larger than the noise and the method's claimed errors allow.
   A missed head, or a black box outside the model, fails here.
2. It must be *small for every head*. A relative error e in one part of the model moves a random
   query's answer by about e·s, where the sensitivity s follows from the model. Blaming the whole
   residual on each part in turn bounds that part's error by r/s, so a strong head cannot hide a
   wrong weak one.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from jax_extract import canonical
from jax_extract.arithmetic import Real, norm, rms, to_float
from jax_extract.canonical import Attention
from jax_extract.engine.survey import Survey
from jax_extract.recovery.method import Candidate, Problem
from jax_extract.status import Failure, Status

SLACK = 10
"""How far a residual may exceed its expected size and still count as explained."""


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What fresh queries say about a model.

    Attributes:
        residual: RMS error ÷ RMS of the answers about their mean.
        excess: The residual in units of what noise and claimed errors would give.
        error: The estimated parameter error: the claim, or the bound from the residual.
        floor: The share of the answers under which a missed head would go unseen.
    """

    residual: Real
    excess: float
    error: Real
    floor: Real
    predicted: np.ndarray
    observed: np.ndarray

    @property
    def explained(self) -> bool:
        return self.excess <= SLACK


def examine(problem: Problem, candidate: Candidate, lengths: tuple[int, ...]) -> Evidence:
    """Compare a candidate with the black box on fresh sequences of these lengths."""
    model = canonical.replace(candidate.model, digits=None)
    batches = [
        problem.meter.within_reach(fresh_sequences(problem, candidate, length))
        for length in lengths
    ]
    observed = np.concatenate([problem.meter.ask(X) for X in batches])
    predicted = np.concatenate([candidate.model(X) for X in batches])
    parts = [_sensitivity(model, X, problem.survey) for X in batches]
    sensitivity = _Sensitivity(*(np.concatenate(column) for column in zip(*parts, strict=True)))
    allowed = _allowance(sensitivity, candidate, problem.survey)
    excess = rms((observed - predicted) / allowed)
    bounds = [excess / rms(column / allowed) for column in _relative(sensitivity, model).T]
    # Sequences differ hugely in size, so each counts in proportion to its own.
    sizes = np.maximum(sensitivity.size, problem.survey.scale)
    centre = (observed / sizes**2).sum() / (1 / sizes**2).sum()
    spread = rms((observed - centre) / sizes) if not problem.survey.silent else 1.0
    error = max([candidate.error, *bounds])
    return Evidence(
        residual=rms((observed - predicted) / sizes) / spread,
        excess=float(excess),
        error=error if _distinct(candidate.model, error) else max(error, 1.0),
        floor=SLACK / rms(sensitivity.move / allowed) / spread,
        predicted=to_float((predicted - centre) / sizes),
        observed=to_float((observed - centre) / sizes),
    )


def final_lengths(problem: Problem) -> tuple[int, ...]:
    return (1, 2, 3, max(problem.meter.ledger.longest + 1, 16))


def verdict(evidence: Evidence, tolerance: float) -> Failure | None:
    """None if the evidence confirms the model, or else what is wrong with it."""
    if not evidence.explained:
        return Failure(
            Status.UNEXPLAINED_RESIDUAL,
            f"On fresh queries the best model is off by {float(evidence.residual):.1e}, which is "
            f"{evidence.excess:.2g} times what the noise explains. A head was missed or could not "
            "be separated, or the black box is not plain attention. "
            "Try another seed or more digits.",
        )
    if not evidence.error <= tolerance:
        return Failure(
            Status.INSUFFICIENT_PRECISION,
            f"The estimated error is {float(evidence.error):.1e}, over the tolerance of "
            f"{tolerance:.1e}. Run the black box in higher precision, or raise the tolerance.",
        )
    return None


def telling_sizes(model: Attention, scale: float) -> Float[np.ndarray, "heads 2"]:
    """For each head, the entry sizes of u and q at which its scores u·b(q) are about ±1.

    q is as large as W q needs to show beside w, but not over 1, where w would be drowned.
    A uniform head has no size of its own, and gets the black box's.
    """
    sizes = np.full((model.heads, 2), [scale**2 / min(scale, 1), min(scale, 1)])
    for h, (W, w) in enumerate(zip(map(norm, model.W), map(norm, model.w), strict=True)):
        if W or w:
            q = min(1.0, max(W**-0.5, w / W)) if W else 1.0
            sizes[h] = 1 / np.hypot(W * q, w), q
    return sizes


def fresh_sequences(problem: Problem, candidate: Candidate, length: int) -> np.ndarray:
    """Random sequences: at each head's own size, at the black box's, and saturated."""
    model, rng, scale = (
        canonical.replace(candidate.model, digits=None),
        problem.rng,
        problem.survey.scale,
    )
    if length == 1:
        sizes = np.resize([scale, 1.0], problem.check_size // 3)
        return sizes[:, None, None] * rng.standard_normal((len(sizes), 1, model.width))
    count = max(problem.check_size, model.heads)
    X = rng.standard_normal((count, length, model.width))
    for sequence, (u, q, v) in zip(X, _settings(model, candidate, scale, rng), strict=False):
        # A component along v_h makes that head's attention count for more in the answer.
        sequence[:-1] += rng.standard_normal((length - 1, 1)) * v * model.width**0.5 / 2
        sequence[-1] *= q
        sequence[:-1] = sequence[-1] + u * sequence[:-1]
    return X


def _settings(
    model: Attention, candidate: Candidate, scale: float, rng: np.random.Generator
) -> Iterator[tuple[float, float, np.ndarray]]:
    """Endless choices of (size of u, size of q, unit vector to favour), each head's first."""
    # Saturated heads show v free of the error in W, and huge scores unmask a W taken for zero.
    # But the model must still place each switch of attention correctly.
    huge = float(np.clip(0.01 / max(float(candidate.error), 1e-8), 1, 1e6))
    nowhere = np.zeros(model.width)
    sizes = telling_sizes(model, scale)
    while True:
        for h in rng.permutation(model.heads):
            uniform = not (model.W[h].any() or model.w[h].any())
            u, q = sizes[h]
            yield u * (huge if uniform else 1.5), q, model.v[h] / (norm(model.v[h]) or 1)
        for k in range(max(1, model.heads // 4)):
            yield scale, scale, nowhere
            u, q = sizes[k] if model.heads else (scale, scale)
            yield max(u, scale) * min(huge, 300), q, nowhere


@dataclasses.dataclass(frozen=True)
class _Sensitivity:
    """How far each answer moves for an error of norm 1, in a random direction, in each part.

    `size`, `move` and `last` are the entry sizes of the largest token, of the mean token less the
    last, and of the last. `rounding` is the noise of the scores, for a relative noise of 1.
    """

    size: Float[np.ndarray, " batch"]
    move: Float[np.ndarray, " batch"]
    last: Float[np.ndarray, " batch"]
    w: Float[np.ndarray, "batch heads"]
    v: Float[np.ndarray, "batch heads"]
    rounding: Float[np.ndarray, " batch"]


def _sensitivity(model: Attention, X: np.ndarray, survey: Survey) -> tuple[np.ndarray, ...]:
    root = model.width**0.5
    q, moves = X[:, -1], X - X[:, -1:]
    weights = canonical.attention_weights(model, X)
    values = model.v @ moves.transpose(0, 2, 1)
    # Measured from the top token's value, a nearly saturated head's tiny pull does not cancel.
    values -= np.take_along_axis(values, weights.argmax(axis=2)[..., None], axis=2)
    pull = weights * (values - np.vecdot(weights, values)[..., None])
    size = np.linalg.norm(X, axis=2).max(axis=1) / root
    last = np.linalg.norm(q, axis=1) / root
    # The black box rounds each whole score x·b(q), though only their differences matter.
    gains = np.hypot(np.outer(last, [norm(W) for W in model.W]), [norm(w) for w in model.w])
    rounding = size * np.linalg.norm(np.linalg.norm(pull, axis=2) * gains, axis=1)
    w, v = (np.linalg.norm(each @ moves, axis=2) / root for each in (pull, weights))
    # A missed head shows only in how far its mean token lies from the last one.
    move = np.linalg.norm(moves.mean(axis=1), axis=1) / root
    return size, move, last, w, v, rounding


def _allowance(sensitivity: _Sensitivity, candidate: Candidate, survey: Survey) -> np.ndarray:
    """The residual that each query should have. A head that is called uniform gets no allowance."""
    errors = candidate.errors
    scoring = np.array([norm(matrix) > 0 for matrix in canonical.score_matrices(candidate.model)])
    scores = (sensitivity.last[:, None] * errors.W) ** 2 + errors.w**2
    heads = sensitivity.w**2 * scores * scoring + (sensitivity.v * errors.v) ** 2
    linear = (sensitivity.last * errors.linear) ** 2 + errors.offset**2
    noise = survey.noise_at(sensitivity.size) + sensitivity.rounding * survey.relative_noise
    return (heads.sum(axis=1) + linear + noise**2) ** 0.5


def _relative(sensitivity: _Sensitivity, model: Attention) -> Float[np.ndarray, "batch parts"]:
    """How far each answer moves, at least, for a relative error of 1 in each part."""
    sizes, values, largest = canonical.yardsticks(model)
    last = np.minimum(sensitivity.last, 1)[:, None]
    parts = [sensitivity.w * last * sizes, sensitivity.v * values, last * largest]
    return np.maximum(np.concatenate(parts, axis=1), 1e-150)


def _distinct(model: Attention, error: Real) -> bool:
    """Whether all heads differ by more than their error. Otherwise one head may have been split."""
    matrices, sizes = canonical.score_matrices(model), canonical.yardsticks(model)[0]
    # One row of each matrix settles nearly every pair.
    return all(
        any(norm(matrices[g, rows] - matrices[h, rows]) > limit for rows in (slice(1), slice(None)))
        for g, h in itertools.combinations(range(model.heads), 2)
        for limit in [3 * error * min(sizes[g], sizes[h])]
    )
