"""What isolation by value leaves out: the columns and rows of each W_h along the heads' values."""

import numpy as np

from jax_extract.methods.by_value.marking import TRIAL_STEP
from jax_extract.methods.by_value.network import Side, fit_network, softened
from jax_extract.methods.by_value.section import Section
from jax_extract.methods.stages.belief import Scores, spread_gram
from jax_extract.methods.stages.effort import FOR_VECTORS
from jax_extract.methods.stages.levelling import Levels
from jax_extract.methods.stages.packing import Packing
from jax_extract.methods.stages.reader import Logs
from jax_extract.methods.stages.sphere import blocks, tilted, unit
from jax_extract.model.formula import Factored, in_pairs, score_vectors, scores_at
from jax_extract.model.positions import Positions, turned
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.regression import Fit, excess, regress_many
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, TINY, Z_USUAL

_LONGEST = 0.5
"""Of a step along the values. It leaves room for a marker, and for levelling."""

_TRIAL = 4
"""Tokens that give the steepness along one value to a factor of 2."""

_SAMPLES = FOR_VECTORS._replace(oversampling=1.15).samples
"""These samples are random, and so need more to spare than the orthogonal ones elsewhere."""


def with_columns(packing: Packing, section: Section, scores: Scores) -> Scores:
    """One head's. The same tokens are scored as q turns either way towards each value."""
    (keys, queries), positions, hidden = scores.scoring, scores.positions, section.hidden

    def slopes(count: int, sines: np.ndarray) -> tuple[np.ndarray, Logs]:
        middle, steps = section.draw(len(hidden)), sines[:, None] * hidden
        cosines = np.sqrt(1 - sines[:, None] ** 2)
        levels = Levels.of(scores.scoring, positions, cosines * middle, packing.distances)
        x = levels._replace(q=middle).tokens(section.draw(len(hidden), 1, count), packing.sine)
        x, spans = x.swapaxes(1, 2), 2 * sines[:, None, None, None]
        up, down = (packing.scores(x, (cosines * middle + s)[:, None]) for s in (steps, -steps))
        return x, Logs((up.value - down.value) / spans, (up.variance + down.variance) / spans**2)

    # Scores may be several times steeper along a value than elsewhere.
    trial = slopes(_TRIAL, np.full(len(hidden), TRIAL_STEP))[1]
    steepness = np.sqrt(np.mean(trial.value**2 * np.isfinite(trial.variance), axis=(1, 2, 3)))
    x, change = slopes(_SAMPLES(keys.shape[2] + 1), np.minimum(1 / (steepness + TINY), _LONGEST))

    features = turned(x[:, :, 0] @ keys[0], -packing.distances[0] * positions.angles)
    features = np.append(features, np.ones((*features.shape[:2], 1)), axis=2)
    metric = spread_gram(keys, -positions.angles, scores.reach)
    targets, variances = (each.reshape(len(x), 1, -1) for each in change)
    found = regress_many(features, targets, variances, metric)
    queries = queries + np.pad(found.solution[:, 0].T @ hidden, ((0, 0), (0, 1)))
    variance = np.sum(found.variance * excess(found, axis=0)) / len(section.basis) ** 2
    return scores._replace(
        scoring=Factored(keys, queries), errors=np.sqrt(scores.errors**2 + variance)
    )


def with_rows(section: Section, values: np.ndarray, scores: Scores, marker_step: float) -> Scores:
    """All heads'. Each q gives their b_h along the values, and those are regressed on q.

    As a rule these rows are mixtures of those that a head has. They are new if its rank is full,
    or if its keys span some of the values.
    """
    (keys, queries), positions, hidden = scores.scoring, scores.positions, section.hidden
    dimensions, (heads, rank, _) = len(section.basis), queries.shape
    # A head's own marker is the steepest of these directions.
    soft = min(_LONGEST, 1 / scores.sizes.max(), Z_USUAL * marker_step)

    def asked(unknowns: int) -> tuple[np.ndarray, list[np.ndarray]]:
        count = _SAMPLES(unknowns)
        along = section.rng.normal(size=(count, heads)) @ hidden / dimensions**0.5
        q = unit(section.draw(count) + along)
        parts = blocks(count, 4 * _SAMPLES(heads * (heads + 1)) * section.view.width)
        found = joined([_along_values(section, values, scores, q[at], soft) for at in parts])
        return q, [each.transpose(1, 2, 0) for each in found]

    def with_errors(found: Fit) -> Scores:
        variance = np.sum(found.variance * np.maximum(excess(found, axis=1), 1), axis=1)
        return scores._replace(errors=np.sqrt(scores.errors**2 + variance / dimensions))

    if positions.angles.any() or rank < dimensions:
        q, (b, variances) = asked(rank)
        z = score_vectors(Factored(None, queries), q).swapaxes(0, 1)
        units = np.append(np.full(section.view.width, dimensions**-0.5), 1)
        metric = spread_gram((queries * units).mT, positions.angles, scores.reach)
        found = regress_many(turned(z, positions.angles[:, None]), b, variances, metric)
        mixed = with_errors(found)._replace(
            scoring=Factored(keys + hidden.T @ found.solution, queries)
        )
        tolerable = np.all(mixed.errors < section.problem.tolerance * scores.sizes / NOISE_BOUND)
        if positions.angles.any() or tolerable or excess(found, axis=1).max() < MISFIT_BOUND**2:
            return mixed

    q, (b, variances) = asked(section.view.width + 1)
    basis = np.concatenate([section.basis, hidden])
    features = np.append(q @ basis.T, np.ones((len(q), 1)), axis=1)[None].repeat(heads, axis=0)
    metric = np.diag(np.append(np.full(len(basis), 1 / len(basis)), 1))[None]
    found = regress_many(features, b, variances, metric)
    rows = np.append(found.solution[..., :-1] @ basis, found.solution[..., -1:], axis=2)
    scoring = in_pairs(Factored(None, keys @ queries + hidden.T @ rows))
    idle = Positions().filled(*scoring.right.shape[:2])
    positions = positions.but(angles=idle.angles, key_bias=idle.key_bias)
    return with_errors(found)._replace(scoring=scoring, positions=positions)


def _along_values(
    section: Section, values: np.ndarray, scores: Scores, q: np.ndarray, soft: float
) -> Logs:
    """[q, heads, hidden rows]. The first steps keep the sharpest head soft."""
    (keys, queries), positions, hidden, rng = *scores[:2], section.hidden, section.rng
    heads, q = len(values), q[:, None]
    z = turned(score_vectors(Factored(None, queries), q[:, 0]), positions.angles)
    vectors = np.einsum("hwk,nhk->nhw", keys, z, optimize=True)
    own = scores_at(scores.scoring, positions, q, q[:, 0], np.array([[1, 0]]))
    constants = own[..., 0] - own[..., 1] - np.vecdot(vectors, q)
    x, shifts = np.zeros((len(q), 0, q.shape[2])), np.zeros((len(q), 0))
    for sine in (soft, _LONGEST) if soft < _LONGEST / 2 else (soft,):
        towards = rng.standard_normal((len(q), _SAMPLES(heads * (heads + 1)), heads)) @ hidden
        fresh = softened(tilted(q, towards, sine), vectors, constants, rng)
        x, shifts = np.append(x, fresh, axis=1), np.append(shifts, section.pair_shifts(fresh, q), 1)
        features = np.append((x - q) @ hidden.T, np.ones((*shifts.shape, 1)), axis=2)
        known = Side(x @ vectors.mT + constants[:, None], features)
        found = fit_network(known, Side((x - q) @ values.T, features[..., :0]), shifts)
        more = found.unknowns[..., :-1] @ hidden
        vectors, constants = (
            vectors + more,
            constants + found.unknowns[..., -1] - np.vecdot(more, q),
        )
    return Logs(vectors @ hidden.T, found.variances[..., :-1])
