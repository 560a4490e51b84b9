"""Attention sinks: each head also attends to something that is no token.

The tokens' weights then sum to less than one, so f([q]) is not linear in q, and a difference has
terms along every q·M_h. But if q lies in one fixed plane, those terms and the sinks' own values all
lie in one subspace of the outputs, of 3H + 1 dimensions at most. With that subspace left out,
unmixing finds the value maps as usual. They give the weights, and a regression on the weights gives
what was left out.

The ratios between the tokens' weights are those of a layer with no sinks, so the scores are read as
usual too. A sink's own score comes last.
"""

import dataclasses
from typing import Any, Self

import numpy as np

from jax_extract.common import limits
from jax_extract.methods.stages.algebra import rank_of, unit, with_one
from jax_extract.methods.stages.effort import Measured
from jax_extract.methods.stages.sphere import Sphere, token_basis
from jax_extract.methods.stages.values.maps import Values, read_values
from jax_extract.methods.stages.values.spans import OUTPUTS_A_HEAD
from jax_extract.methods.stages.weights import OVERLAP_SAMPLES, VectorReader
from jax_extract.model.attention import Attention
from jax_extract.model.formula import Factored
from jax_extract.model.sinks import Sinks
from jax_extract.numerics import kernels
from jax_extract.numerics.regression import regress, within_range
from jax_extract.numerics.significance import NOISE_FREEDOM, Z_USUAL
from jax_extract.survey.problem import Problem

_SAMPLES_AN_UNKNOWN = 3  # Gates vary less than tokens do, so two would leave weak directions.
_SPAN_SAMPLES = 8  # For each dimension of the subspace, so that its faint ones are found well.
_LEFT_OUT = 3  # Dimensions of each head's values: the plane's two, and the sink's.
_NO_WEIGHT = -50.0  # The score of a sink that no answer shows. Its weight is under any rounding.
_REGRESSION_ARRAYS = 4  # Of the size of the features, at the peak.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PlaneSphere(Sphere):
    """The sphere with its last tokens in a plane, and without the outputs that the plane reaches.

    Attributes:
        whole: The sphere with all its tokens and outputs. Only its residual connection is known.
        plane: Two orthonormal rows. The basis spans all other directions.
        kept: Orthonormal columns that span the outputs which are left.
    """

    whole: Sphere
    plane: np.ndarray
    kept: np.ndarray

    reads_prefixes = False  # Its answers need more work than `observe_twice` gives them.

    @classmethod
    def find(cls, problem: Problem) -> Self | None:
        """Returns the sphere, or None if tokens in a plane reach too many of the outputs."""
        width, outputs = problem.width, problem.view.box.outputs or 1
        basis = token_basis(problem)
        radius = problem.survey.scale * width**0.5
        nothing = np.zeros((width, outputs))
        noise = np.full(outputs, float(problem.survey.noise))
        whole = Sphere(problem, basis, radius, nothing[0], nothing, nothing, noise)
        if not (found := _reached_outputs(whole, basis[:2])):
            return None
        skip, reached = found
        whole = whole.but(skip=skip, slope=radius * skip)
        kept = np.linalg.qr(reached.T, mode="complete")[0][:, len(reached) :]
        parts = nothing[0] @ kept, whole.slope @ kept, skip @ kept, noise[len(reached) :]
        sphere = cls(problem, basis[2:], radius, *parts, whole=whole, plane=basis[:2], kept=kept)
        # Tokens in the plane should now leave nothing but noise.
        x, q = sphere.draw_last(2 * NOISE_FREEDOM, 1), sphere.draw_last(2 * NOISE_FREEDOM)
        left = sphere.differences(x, q, np.array([[1, 0]]))
        top = np.linalg.norm(left, ord=2) / sum(size**0.5 for size in left.shape)
        return sphere.but(correlation=max(float(top), 1.0))

    def draw_last(self, *shape: int) -> np.ndarray:
        return unit(self.rng.standard_normal((*shape, 2))) @ self.plane

    def answers(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> np.ndarray:
        return super().answers(x, q, places) @ self.kept


@dataclasses.dataclass(frozen=True, eq=False)
class SinkReader(VectorReader):
    """Reads the weights that tokens would get with no sinks.

    Its value maps have one more row, for the sink: it is the token (0, 1), and x is (x, 0).
    """

    def weights(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> Measured:
        value, variance = self.with_sinks(x, q, places)
        share = 1 - value[..., -1:]
        weights = value[..., :-1] / share
        return Measured(weights, (variance[..., :-1] + weights**2 * variance[..., -1:]) / share**2)

    def with_sinks(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> Measured:
        """Returns the true weights, with a last column for the sinks."""
        return self.solved(_steps(x, q), *self.sphere.observe(x, q, places))

    def overlap(self, tokens: int) -> np.ndarray:
        x, q = self.sphere.draw(OVERLAP_SAMPLES, tokens), self.sphere.draw(OVERLAP_SAMPLES)
        return self.inflation(_steps(x, q))


def read_values_with_sinks(plane: PlaneSphere) -> tuple[Values, SinkReader, np.ndarray]:
    """Returns the whole value maps, a reader on the whole sphere, and the sinks' values."""
    sphere = plane.whole.during("values")
    partial = read_values(plane)
    reader = VectorReader.of(plane, partial.maps, partial.leak)
    heads, dimensions = len(reader.ranks), len(sphere.basis)
    unknowns = heads * (dimensions + 1) + 1
    count = _SAMPLES_AN_UNKNOWN * unknowns
    limits.require_memory(_REGRESSION_ARRAYS * 8 * count * unknowns)

    # Each head adds g_x·x + g_q·q times its map, and the rest of its weight times its sink's value.
    tokens = sphere.draw(count, 2)
    answers = sphere.differences(tokens[:, :1], tokens[:, 1], np.array([[1, 0]]))
    gates = reader.solved(tokens, answers @ plane.kept, None).value
    by_head = np.append(gates @ tokens @ sphere.basis.T, 1 - gates.sum(axis=2, keepdims=True), 2)
    found = regress(with_one(by_head.reshape(count, -1)), answers)
    maps = found.solution[:-1].reshape(heads, dimensions + 1, -1)
    maps = np.append(sphere.basis.T @ maps[:, :-1], maps[:, -1:], axis=1)
    variances = found.variances[:-1].reshape(heads, -1)[:, :-1].sum(axis=1)
    errors = np.sqrt(variances * found.misfit.sum() / (count - unknowns))

    left, strengths, right = kernels.svd(maps)
    ranks = np.array([rank_of(*e, maps.shape[1:]) for e in zip(strengths, errors, strict=True)])
    ranks = ranks.clip(reader.ranks, reader.ranks + _LEFT_OUT)
    rank = ranks.max()
    strengths = strengths[:, :rank] * (np.arange(rank) < ranks[:, None])
    left, right = left[..., :rank], strengths[..., None] * right[:, :rank]
    values = Values(Factored(left[:, :-1], right), errors, partial.leak)
    slope = sphere.slope + values.maps.dense().sum(axis=0) * sphere.noise
    sphere = sphere.but(offset=found.solution[-1] * sphere.noise, slope=slope).during("probes")
    of_sinks = (left[:, -1:] @ right)[:, 0] * sphere.noise
    return values, SinkReader.of(sphere, Factored(left, right), partial.leak), of_sinks


def with_sinks(reader: SinkReader, model: Attention, values: np.ndarray) -> Attention:
    """Adds the sinks to a model. For one token, their logit is their score less the token's own."""
    sphere = reader.sphere.during("sinks")
    unknowns = model.width + 1
    q = sphere.draw(_SAMPLES_AN_UNKNOWN * unknowns + NOISE_FREEDOM)
    weights = reader.but(sphere=sphere).with_sinks(q[:, None][:, :0], q, np.zeros((1, 1), int))
    logits, variances = (each[..., 0].T for each in reader.logits(weights))
    tokens = model.normalised(sphere.radius * q)
    scores = logits + model.scores(tokens[:, None])[..., 0].T

    # A weak prior decides what no answer shows.
    prior = np.broadcast_to(_NO_WEIGHT * np.eye(unknowns)[-1], (model.heads, unknowns))
    features = np.vstack([with_one(tokens), np.eye(unknowns)])
    variances = np.hstack([within_range(variances, unknowns), np.full(prior.shape, _NO_WEIGHT**2)])
    scoring = regress(features[None], np.hstack([scores, prior]), variances).solution
    return model.but(sinks=Sinks(scoring, values))


def _steps(x: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Returns the steps from q to each x and then to the sink, with a coordinate for the sink."""
    steps = np.pad(x, ((0, 0), (0, 1), (0, 1))) - np.pad(q, ((0, 0), (0, 1)))[:, None]
    steps[:, -1, -1] = 1
    return steps


def _reached_outputs(sphere: Sphere, plane: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns any residual connection, and rows that span the rest of the answers in a plane."""
    width, outputs = sphere.slope.shape
    skips: list[Any] = [sphere.skip] + [np.eye(width)] * (width == outputs)
    # H heads reach 3H + 1 dimensions, and unmixing needs 3H more.
    most = _LEFT_OUT * min((outputs - 1) // (_LEFT_OUT + OUTPUTS_A_HEAD), limits.MAX_HEADS) + 1
    answers, last = np.zeros((0, outputs)), np.zeros((0, width))
    wanted = 2 * NOISE_FREEDOM
    while wanted > len(answers):
        for length in range(1, sphere.short + 1):
            count = -(wanted - len(answers)) // (length - sphere.short - 1)
            tokens = unit(sphere.rng.standard_normal((count, length, 2))) @ plane
            places = np.arange(length)[None, ::-1]
            answers = np.vstack([answers, sphere.answers(tokens[:, 1:], tokens[:, 0], places)])
            last = np.vstack([last, sphere.radius * tokens[:, 0]])
        spans = [_span((answers - last @ skip) / sphere.noise) for skip in skips]
        skip, reached = min(zip(skips, spans, strict=True), key=lambda each: len(each[1]))
        if len(reached) > most:
            return None
        wanted = _SPAN_SAMPLES * len(reached)
    return skip, reached


def _span(rows: np.ndarray) -> np.ndarray:
    """Returns orthonormal rows for all that stands out of a noise of 1."""
    _, strengths, vectors = np.linalg.svd(rows, full_matrices=False)
    return vectors[strengths > Z_USUAL * sum(size**0.5 for size in rows.shape)]
