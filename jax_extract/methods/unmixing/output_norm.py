"""A norm after the layer: norm(x + attention(x)), or x + norm(attention(x)).

Let z be the layer's own output, times the norm's gain. Less any residual connection and the norm's
shift, an answer is u = z/σ, with an unknown scale σ for each answer. So the answers lie on an
ellipsoid round the shift, and give z only as a direction.

For one token z is affine in it, which fixes those σ up to one factor. For more tokens, the
difference z − z([q]) is then known but for its part along u. That is a blind direction, such as a
whole model's final norm has, and unmixing reads past it.
"""

import dataclasses
from typing import Any, Self

import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.algebra import unit, with_one
from jax_extract.methods.stages.sphere import Sphere, token_basis
from jax_extract.methods.unmixing.projective import Projection, fit_projection
from jax_extract.model.attention import Attention
from jax_extract.model.canonical import with_outputs
from jax_extract.model.estimate import Estimate
from jax_extract.model.norm import Norm, OutputNorm
from jax_extract.numerics.arithmetic import norm, rms
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, NOISE_FREEDOM, TINY
from jax_extract.survey.problem import Problem

_SAMPLES_AN_OUTPUT = 3  # The ellipsoid has two unknowns for each.
_SQUARE_ARRAYS = 5  # With an entry for each two samples, at the peak of the fit.
_DEPENDENT = 1e-10  # Squares of answers that span few dimensions are dependent to about this.
_CENTRED = 1e-2  # Under LayerNorm, z's mean is this much of its RMS at most. Otherwise it is 1/√d.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class NormedSphere(Sphere):
    """The sphere of a layer with a norm after it. Its offset, slope and differences are z's.

    Attributes:
        residual: Whether the last token is added after the norm.
        rank: That of the answers to one token.
    """

    shift: np.ndarray
    residual: bool
    rank: int

    reads_prefixes = False  # Its answers need more work than `observe_twice` gives them.

    @classmethod
    def find(cls, problem: Problem) -> Self | None:
        """Returns the sphere, or None if the answers to one token are not those of such a layer."""
        width = problem.width
        if problem.view.box.outputs != width:
            return None
        basis = token_basis(problem)
        radius = problem.survey.scale * width**0.5
        count = _SAMPLES_AN_OUTPUT * width + NOISE_FREEDOM
        limits.require_memory(_SQUARE_ARRAYS * 8 * count**2)
        q = unit(problem.rng.standard_normal((count, len(basis))))
        tokens = radius * q @ basis
        answers = problem.view.ask(tokens[:, None])
        noise = float(problem.survey.noise)
        for residual in (False, True):
            if fit := _projection(q, answers - residual * tokens, noise):
                (_, shift, linear, _), rank = fit
                parts = basis, radius, linear[-1], basis.T @ linear[:-1], np.zeros((width, width))
                found = cls(problem, *parts, np.ones(1), shift=shift, residual=residual, rank=rank)
                return found.with_noise()
        return None

    @property
    def most_patterns(self) -> float:
        """Blind directions lie near the answers to one token, and must not span all of those."""
        return min(self.outputs // 2, 3 * self.rank // 4)

    def directions(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Returns u for sequences that are described as for `differences`."""
        return self.answers(x, q, places) - self.shift - self.residual * self.radius * q

    def observe(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> tuple[Any, Any]:
        blind = unit(self.directions(x, q, places) / self.noise)
        alone = (self.offset + q @ self.slope) / self.noise
        return np.vecdot(alone, blind)[:, None] * blind - alone, blind


def with_output_norm(sphere: NormedSphere, estimate: Estimate) -> Estimate:
    """Parts the gain from a model of z, and puts the norm after it.

    With the gains g, every answer has mean((u/g)²) + ε/σ² = 1. That is linear in 1/g² and in ε.
    """
    model = estimate.model
    count = _SAMPLES_AN_OUTPUT * sphere.outputs + NOISE_FREEDOM
    tokens = sphere.draw(count, 3)
    u = sphere.directions(tokens[:, :2], tokens[:, 2], np.array([[1, 2, 0]]))
    z = model(sphere.radius * tokens)
    scales = np.vecdot(z, u) / np.vecdot(u, u)
    solution = _summing_to_one(np.column_stack([u**2 / sphere.outputs, scales**-2]))
    if not np.all(solution[:-1] > 0):
        raise Failure(
            Status.UNEXPLAINED_RESIDUAL,
            "The heads were found before a norm on the outputs, so take them to be exposed. The "
            "norm's gains were not: some are zero, or the outputs span too few dimensions.",
        )
    gain, kind = _signed(solution[:-1] ** -0.5, z)

    # The scale of z is free, so a residual connection within the norm is made the identity.
    has_skip = norm(model.skip_weights) > NOISE_BOUND * _skip_error(estimate)
    skip = model.skip_weights * has_skip
    diagonal = np.diag(skip) / gain
    scale = diagonal.sum() / (sphere.outputs - (kind == "layer")) if has_skip else 1.0
    after = Norm(kind, max(solution[-1], 0) / scale**2)
    gain = np.sign(scale) * gain
    model = with_outputs(model.but(skip_weights=skip), lambda rows: rows / (gain * abs(scale)))
    model = model.but(output_norm=OutputNorm(after, gain, sphere.shift, sphere.residual))
    growth = 1 / rms(gain * scale)
    errors = estimate.errors
    grown = {name: getattr(errors, name) * growth for name in ("v", "linear", "offset")}
    return estimate.but(model=model, errors=errors._replace(**grown))


def _skip_error(estimate: Estimate) -> float:
    """Returns the norm of the error of the skip, which has that of every head's values."""
    model: Attention = estimate.model
    return norm(estimate.errors.norms(model.width)[2]) * len(model.output_bias) ** 0.5


def _signed(sizes: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns the gains and the kind of norm. Only LayerNorm shows signs: z/g has no mean."""
    weakest = np.linalg.svd(z / sizes, full_matrices=False)[2][-1]
    for signs in (np.ones(len(sizes)), np.copysign(1, weakest * weakest.sum())):
        inner = z / (sizes * signs)
        if rms(inner.mean(axis=1)) * len(sizes) ** 0.5 < _CENTRED * rms(inner):
            return sizes * signs, "layer"
    return sizes, "rms"


def _projection(q: np.ndarray, answers: np.ndarray, noise: float) -> tuple[Projection, int] | None:
    """Returns the fit to some one-token answers and their rank, if it leaves only noise.

    The ellipsoid gives only a rough shift, since ε moves each answer off it.
    """
    mean = answers.mean(axis=0)
    _, strengths, rows = np.linalg.svd(answers - mean, full_matrices=False)
    span = rows[strengths > NOISE_BOUND * noise * sum(size**0.5 for size in answers.shape)]
    if len(span) < 2:
        return None
    try:
        shift = mean + _centre((answers - mean) @ span.T, span)
        found = fit_projection(with_one(q), answers, shift)
    except (np.linalg.LinAlgError, ValueError):  # The answers lie on nothing like an ellipsoid.
        return None
    return (found, len(span)) if found.misfit < MISFIT_BOUND * noise else None


def _centre(points: np.ndarray, span: np.ndarray) -> np.ndarray:
    """Returns the centre of an ellipsoid along the axes, from points given in a span's rows."""
    solution = _summing_to_one(np.hstack([(points @ span) ** 2, -2 * points]))
    of_squares, of_points = np.split(solution, [span.shape[1]])
    return np.linalg.solve(span * of_squares @ span.T, of_points) @ span


def _summing_to_one(features: np.ndarray) -> np.ndarray:
    """Returns the shortest combination of the columns that is most nearly 1 in every row."""
    lengths = np.linalg.norm(features, axis=0) + TINY
    return np.linalg.lstsq(features / lengths, np.ones(len(features)), _DEPENDENT)[0] / lengths
