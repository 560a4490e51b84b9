"""The heads on a subspace just large enough to show their ranks and their rotary positions.

A score matrix S = K·R^Δ·Qᵀ has the rank of the head size. Without rotation, its singular vectors
give K and Q. With rotation, it is read at several distances, which `positions/rotary.py` factors.
"""

import math

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.methods.base import ROUGH
from jax_extract.methods.stages.algebra import rank_of, stacked
from jax_extract.methods.stages.design import Design
from jax_extract.methods.stages.effort import ROUGHEST_START, Measured, goal_for, refine
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.positions.biases import read_biases
from jax_extract.methods.stages.positions.generator import with_slowest_still
from jax_extract.methods.stages.positions.rotary import RotaryHead, best_stride
from jax_extract.methods.stages.positions.rotation_fit import Rotation
from jax_extract.methods.stages.scores.matrices import read_matrices, tokens_a_query
from jax_extract.methods.stages.sphere import Sampling
from jax_extract.model.positions import Positions
from jax_extract.numerics.arithmetic import joined, norms

_LEAST_ROOM = 1.2  # A subspace that turns out to be only this many times the rank will still do.
_MIDDLE = 60  # The farthest distance at which near readings of a rough rotation still steer tokens.
_STEERABLE = 1.0  # The error of a score up to which steered tokens still get even weights.


def read_subspace(design: Design, rotary: bool, length: int) -> Scores:
    """Returns the scores on the first rows of the sphere's basis, in their coordinates."""
    dimensions = len(design.sphere.basis)
    rank = design.reader.ranks.max()  # That of the values is nearly always that of the scores too.
    while True:
        size = design.sphere.sampling.subspace(rank)
        # What is left over must fill a query, and be worth a stage of its own.
        if size + max(design.tokens, rank // 2) > dimensions:
            size = dimensions
        found = (_read_rotary if rotary else _read_plain)(design, size, length)
        if size == dimensions or _LEAST_ROOM * found.ranks.max() + 2 <= size:
            return found
        rank = size


def extended_errors(inside: Scores, design: Design) -> np.ndarray:
    """Returns the relative errors that those on the subspace cause in the whole matrices."""
    share_outside = 1 - inside.width / len(design.sphere.basis)
    growth = inside.ranks / np.maximum(inside.width - inside.ranks, 1) * share_outside
    return inside.errors / inside.sizes * np.hypot(1, growth)


def lasting_errors(inside: Scores, design: Design) -> np.ndarray:
    """Returns the relative errors that no later stage mends.

    None changes a rank, and only `far_errors` are left to a later fit of the rotation. A head whose
    scores have the rank of its values is taken to have no more under the noise.
    """
    if not design.can_polish:
        return extended_errors(inside, design)
    is_uncertain = inside.is_read_far | (inside.ranks < design.reader.ranks)
    return is_uncertain * inside.errors / inside.sizes


def _read_plain(design: Design, size: int, length: int) -> Scores:
    """Reads one matrix for each head, and keeps the singular vectors that stand out of noise."""
    distances = design.distances[0] + np.arange(design.most_tokens)

    def read(effort: float, known: Scores | None) -> Measured:
        tokens = tokens_a_query(design, known, distances)
        return read_matrices(design.but(distances=distances[:tokens]), size, effort, known)

    def factor(matrices: Measured) -> tuple[Scores, float]:
        noise = matrices.variance.ravel() ** 0.5
        left, strengths, right = np.linalg.svd(matrices.value[:, 0], full_matrices=False)
        seen = np.array([rank_of(*e, (size, size)) for e in zip(strengths, noise, strict=True)])
        # What such noise may hide would matter, so the polish is given room to find it.
        is_rough = (seen > 0) & (noise > goal_for(design.sphere) * norms(strengths))
        ranks = np.maximum(seen, is_rough * np.minimum(design.reader.ranks, size))
        kept = np.arange(size) < ranks[:, None]
        errors = np.maximum(noise, norms(strengths * ~kept)) / size**0.5
        keys = (left * kept[:, None])[..., : ranks.max()]
        queries = (right.mT * (strengths * kept)[:, None])[..., : ranks.max()]
        found = Scores.unbiased(keys, queries, errors, length)
        return found, lasting_errors(found, design).max()

    return refine(design.sphere, read, factor)


def _read_rotary(design: Design, size: int, length: int) -> Scores:
    """Reads near distances, and then ever wider strides until the farthest is known well enough."""
    sphere = design.sphere
    nearest = design.distances[0]
    # Two matrices cannot hold as many pairs as fill the subspace, so such heads get the default.
    sampling = sphere.sampling if design.reader.ranks.max() < size else Sampling()

    def with_readings(
        heads: list[RotaryHead], distances: np.ndarray, steer_to: int | None
    ) -> list[RotaryHead]:
        """Reads until tokens can be steered at the length `steer_to`, or until the goal is met."""

        def read(effort: float, latest: list[RotaryHead]) -> Measured:
            known = _as_scores(latest, length) if latest[0].readings else None
            tokens = tokens_a_query(design, known, distances)
            sets = np.array_split(distances, math.ceil(len(distances) / tokens))
            designs = (design.but(distances=each) for each in sets)
            return joined([read_matrices(d, size, effort, known, d.tokens) for d in designs], 1)

        def fit(matrices: Measured) -> tuple[list[RotaryHead], float]:
            fitted = [head.plus(distances, matrices.at(h)) for h, head in enumerate(heads)]
            found = _as_scores(fitted, steer_to or length)
            return fitted, max(found.errors if steer_to else lasting_errors(found, design))

        return refine(sphere, read, fit, _STEERABLE if steer_to else None, heads)

    def strided(heads: list[RotaryHead], end: int) -> np.ndarray:
        """Returns evenly spaced distances under `end`."""
        stride = best_stride(heads, max((end - 1 - nearest) // (sampling.far - 1), 1))
        # If tokens share a query, it has room for the nearest distance again.
        return np.arange(nearest, end, stride)[design.tokens == 1 : sampling.far]

    middle = min(_MIDDLE, length)
    # Further distances cost no more queries, as long as they fit into one.
    near = np.arange(nearest, min(nearest + max(sampling.near, design.tokens), length))
    heads = with_readings([RotaryHead() for _ in design.reader.ranks], near, middle)
    found = _as_scores(heads, length)
    if sphere.sampling.far and extended_errors(found, design).max() > goal_for(sphere):
        if start := _as_a_start(design, heads, near[-1] + 1, length):
            return start
        if middle < length and found.errors.max() > _STEERABLE:
            heads = with_readings(heads, strided(heads, middle), length)
        heads = with_readings(heads, strided(heads, length), None)
    return _as_scores([head.with_fewest_turning() for head in heads], length)


def _as_a_start(
    design: Design, heads: list[RotaryHead], near_length: int, length: int
) -> Scores | None:
    """Returns the scores with their far errors apart, if `positions/far_fit.py` can mend those.

    It takes far fewer queries than matrices do. But it needs precise answers, and no bias by
    distance. A pair that is lost in the noise would take a change that is not small.
    """
    sphere = design.sphere
    is_precise = sphere.problem.survey.relative_noise <= ROUGH
    if not (design.can_polish and is_precise and sphere.sampling.fits_generator):
        return None
    heads = [head.with_fewest_turning() for head in heads]
    found = _as_scores(heads, length)
    near = _as_scores(heads, near_length)
    is_linear = extended_errors(found, design).max() < ROUGHEST_START
    has_all_pairs = np.all(found.ranks + found.ranks % 2 >= design.reader.ranks)
    positions = _with_key_bias(design, near) if is_linear and has_all_pairs else None
    if positions is None:
        return None
    errors = np.minimum(near.errors, found.errors)
    far_errors = np.sqrt(found.errors**2 - errors**2)
    start = found.but(positions=positions, errors=errors, far_errors=far_errors)
    return _with_doubtful_pairs_still(start).but(awaits_far_fit=True)


def _with_doubtful_pairs_still(scores: Scores) -> Scores:
    """Stops the pairs that turn only by noise, where a large key bias would make much of them."""
    angles = scores.angles.copy()
    far_errors = np.asarray(scores.far_errors)
    for h in np.flatnonzero(scores.has_large_key_bias):
        head = Rotation(scores.keys[h] / scores.dimensions**0.5, scores.queries[h], angles[h])
        angles[h] = with_slowest_still(head, scores.length, far_errors[h])
    key_bias = scores.positions.key_bias * (angles != 0).repeat(2, axis=1)
    return scores.but(positions=scores.positions.but(angles=angles, key_bias=key_bias))


def _with_key_bias(design: Design, inside: Scores) -> Positions | None:
    """Returns the positions with their key bias, or None if the weights need more than that."""
    sphere = design.sphere.within(inside.width)
    queries = np.append(sphere.basis.T @ inside.queries[:, :-1], inside.queries[:, -1:], axis=1)
    whole = inside.but(keys=sphere.basis.T @ inside.keys, queries=queries)
    try:  # One round is enough to show a large bias.
        whole = read_biases(design.with_reader(sphere=sphere), whole, goal=math.inf)
    except Failure as failure:  # Scores that miss are no start. Far matrices will show why they do.
        if failure.status is not Status.NOT_ATTENTION:
            raise
        return None
    return None if whole.has_biases else whole.positions


def _as_scores(heads: list[RotaryHead], length: int) -> Scores:
    """Returns all heads' rotations as scores, with their errors on sequences of this length."""
    keys, queries, angles = map(stacked, zip(*(head.rotation for head in heads), strict=True))
    errors = np.array([head.error(length) for head in heads]) / keys.shape[1] ** 0.5
    found = Scores.unbiased(keys, queries, errors, length)
    return found.but(positions=found.positions.but(angles=angles)) if angles.size else found
