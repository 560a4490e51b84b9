"""The heads' value maps from vector answers: count the heads, read their maps mixed, and unmix."""

import math
from typing import NamedTuple

import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.methods.base import ROUGH
from jax_extract.methods.stages.algebra import rank_of
from jax_extract.methods.stages.effort import MOST_EFFORT, NEAR_ENOUGH, goal_for
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.stages.values import linking
from jax_extract.methods.stages.values.completion import completed_maps, completion_cost
from jax_extract.methods.stages.values.mixture import ask_triples, find_mixture
from jax_extract.methods.stages.values.spans import BEST_GAIN, Spans, count_heads, first_count
from jax_extract.methods.stages.weights import OVERLAP_SAMPLES, VectorReader
from jax_extract.model.formula import Factored
from jax_extract.numerics import kernels
from jax_extract.numerics.arithmetic import norms
from jax_extract.numerics.significance import NOISE_BOUND

_LEAST_SAVING = 2  # A completion takes longer than spans do, so it must halve their queries.
_PASSES = 3  # The first shows how the spans' errors turn into the heads', and the next acts on it.
_ROUGHEST = 0.2  # A span with more error may have noise in place of its weakest head.

# The error of the spans up to which the fewest samples find the mixture. Rougher ones need more in
# proportion: at 0.13, SmolLM2's two most alike heads needed five times as many.
_SMOOTH = 0.025

# Arrays of the size of all value maps, at the peak: the spans, the mixed and unmixed maps, and the
# dense model of the final check with its squares.
_ARRAYS = 6


class Values(NamedTuple):
    """The value maps M_h for unit tokens, in units of the noise."""

    maps: Factored
    errors: np.ndarray  # The norm of each one's error.
    leak: float = 0.0  # The largest share of a map that is really some other head's.


def read_values(sphere: Sphere, stages: int = 1) -> Values:
    """Returns every head's value map, as accurately as the aim needs if `stages` share it."""
    heads, patterns = count_heads(sphere.during("heads"))
    basis = sphere.basis
    limits.require_memory(_ARRAYS * 8 * heads * len(basis) * max(sphere.outputs, len(basis)))

    # A trial on a few directions shows how many can be linked at once.
    some = basis[: min(linking.LARGEST_GROUP, sphere.outputs // heads)]
    trial = Spans(sphere.during("heads"), patterns, heads, some)
    trial.ask(2 * first_count(heads))
    size = linking.group_size(trial)

    trial.sphere = sphere.during("values")
    return _by_completion(trial, size, stages) or _by_spans(trial.sphere, trial, size, stages)


def _by_completion(trial: Spans, size: int, stages: int) -> Values | None:
    """Returns the maps from spans on a subspace alone, or None if that does not suit the layer."""
    sphere = trial.sphere
    dimensions = len(sphere.basis)
    most_rank = sphere.outputs // trial.heads  # With more, the output spaces are dependent.
    inside = 1 + (size - 1) * math.ceil(sphere.sampling.samples(most_rank) / (size - 1))
    saved = (dimensions - inside) * first_count(trial.heads)
    is_rough = sphere.problem.survey.relative_noise > ROUGH
    if is_rough or saved < _LEAST_SAVING * completion_cost(dimensions) or not _shows_the_sum(trial):
        return None
    subspace = sphere.within(inside)
    try:
        start = _by_spans(subspace, trial, size, stages, passes=1)
    except Failure as failure:  # A head may be too faint on a subspace, and yet show on the whole.
        if failure.status is not Status.UNEXPLAINED_RESIDUAL:
            raise
        return None
    start_error = np.max(start.errors / norms(start.maps.right))
    if start.maps.right.shape[1] > most_rank:
        return None
    found = completed_maps(sphere, subspace, start.maps, start_error)
    if found is None:
        return None
    maps, errors = found
    is_accurate = np.max(errors / norms(maps.right)) <= goal_for(sphere, stages=stages)
    return Values(maps, errors) if is_accurate else None


def _shows_the_sum(trial: Spans) -> bool:
    """Whether the one-token answers lie in the heads' spans, with no residual connection."""
    sphere = trial.sphere
    if sphere.blind(sphere.basis[0]) is not None:
        return False
    sums = trial.directions @ sphere.total_values / sphere.noise
    spans = trial.vectors[:, : trial.heads]
    outside = norms(sums - (sums[:, None] @ spans.mT @ spans)[:, 0])
    expected = sphere.outputs**0.5 + trial.errors * norms(sums)
    return bool(np.all(outside < np.minimum(NOISE_BOUND * expected, _ROUGHEST * norms(sums))))


def _by_spans(
    sphere: Sphere, trial: Spans, size: int, stages: int, passes: int = _PASSES
) -> Values:
    """Returns the maps from a span along every direction, linked in groups of this size."""
    patterns, heads = trial.patterns, trial.heads
    basis = sphere.basis
    spans = Spans(sphere, patterns, heads, linking.grouped(basis, size))
    spans.ask(first_count(heads))
    for_scores = sphere.view.remaining / 2  # Better values are of no use if the scores get nothing.
    span_goal = _ROUGHEST
    effort = 1
    for _ in range(passes):
        spans.top_up(span_goal, for_scores)
        # Every group leans on the first direction, so it is asked as often as a whole group.
        trial.ask(size * int(np.median(spans.samples)) - trial.samples[0], np.array([0]))
        mixed, covariance = linking.link(trial.vectors[0, :heads], spans, size)

        # Rough spans need more samples of the mixture.
        span_error = float(np.median(spans.errors))
        effort = max(effort, math.ceil(min(span_error, _ROUGHEST) / _SMOOTH))
        reader = VectorReader.of(sphere.during("unmixing"), Factored(None, mixed))
        weight_covariance = np.linalg.inv(reader.gram(sphere.draw(OVERLAP_SAMPLES, 1))).mean(axis=0)
        triples = ask_triples(reader.sphere, reader.weights, heads, patterns, effort)
        mixture, leaks = find_mixture(triples, weight_covariance, sphere.rng)
        noise = np.sqrt(np.vecdot(mixture @ covariance, mixture))
        values = _truncated(sphere, np.tensordot(mixture, mixed, axes=1), noise, leaks)

        error = np.max(values.errors / norms(values.maps.right))
        goal = goal_for(sphere, error / BEST_GAIN, stages)
        # Another pass would ask at least as many triples again, at two queries each.
        is_affordable = for_scores + 2 * len(triples.alpha) <= sphere.view.remaining
        if error <= NEAR_ENOUGH * goal or not is_affordable:
            break
        span_goal = min(NEAR_ENOUGH * span_error * goal / error, _ROUGHEST)
        # The leaks shrink with the spans' errors too, and should end under half of the goal.
        effort = min(math.ceil(effort * (2 * values.leak / error) ** 2), MOST_EFFORT)
    return values


def _truncated(sphere: Sphere, maps: np.ndarray, noise: np.ndarray, leaks: np.ndarray) -> Values:
    """Returns each map at the rank that stands out of its noise and the other heads' leaks."""
    left, strengths, right = kernels.svd(maps)
    rows = len(sphere.basis)
    columns = sphere.outputs
    sizes = norms(strengths)
    leaked = np.sqrt(leaks @ sizes**2)
    floors = sphere.correlation * np.hypot(noise, leaked)
    seen = [rank_of(*each, (rows, columns)) for each in zip(strengths, floors, strict=True)]
    ranks = np.maximum(seen, 2)
    kept = np.arange(strengths.shape[1]) < ranks[:, None]
    share_kept = ranks * (rows + columns - ranks) / (rows * columns)
    # What is dropped beyond the expected noise is signal, and so is an error too.
    lost = np.maximum(norms(strengths * ~kept) ** 2 - (1 - share_kept) * noise**2, 0)
    errors = np.sqrt(share_kept * noise**2 + lost + leaked**2)
    rank = ranks.max()
    right = (strengths * kept)[:, :rank, None] * right[:, :rank]
    return Values(Factored(left[..., :rank].copy(), right), errors, max(leaked / sizes))
