"""The columns and rows of each W_h along the heads' values, which isolation leaves out.

A column is the slope of a head's scores as q turns towards a value. A row needs x to move along the
values, which wakes the other heads, so the rows of all heads are fitted together.
"""

import numpy as np

from jax_extract.methods.by_value.network import Gates, Linear, fit_network
from jax_extract.methods.by_value.one_head import TRIAL_STEP
from jax_extract.methods.by_value.subsphere import Subsphere
from jax_extract.methods.stages.algebra import chunks, tilted, unit, with_one
from jax_extract.methods.stages.design import Design
from jax_extract.methods.stages.effort import Measured
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.sphere import Sampling
from jax_extract.methods.stages.steering import Target
from jax_extract.model.positions import turned
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.regression import RegressionTable, regress_many
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, TINY, Z_USUAL

_LONGEST = 0.5  # The longest step along the values. It leaves room for a dual, and for steering.
_TRIAL_TOKENS = 4  # They give the steepness along one value to a factor of 2.

# These samples are random, and so need more to spare than the orthogonal ones elsewhere.
_SAMPLING = Sampling(oversampling=1.15)


def with_columns(design: Design, sphere: Subsphere, scores: Scores) -> Scores:
    """Completes one head's Q. The same tokens are scored as q turns either way along each value."""
    hidden = sphere.hidden

    def slopes(count: int, sines: np.ndarray) -> tuple[np.ndarray, Measured]:
        """Returns tokens x for each value, and the slopes of their scores [values, 1, tokens]."""
        middle = sphere.draw(len(hidden))
        q = np.sqrt(1 - sines**2) * middle
        target = Target.even(scores, q, design.distances[None])
        x = target.tokens(middle, sphere.draw(len(hidden), count, 1), design.sine)
        change = design.scores(x, q + sines * hidden).less(design.scores(x, q - sines * hidden))
        value, variance = change.at(np.s_[:, None, :, 0, 0])
        spans = 2 * sines[..., None]
        return x[:, :, 0], Measured(value / spans, variance / spans**2)

    # Scores may be several times steeper along a value than elsewhere.
    _, trial = slopes(_TRIAL_TOKENS, np.full((len(hidden), 1), TRIAL_STEP))
    steepness = np.sqrt(np.mean(trial.value**2 * np.isfinite(trial.variance), axis=2))
    count = _SAMPLING.samples(scores.keys.shape[2] + 1)
    x, change = slopes(count, np.minimum(1 / (steepness + TINY), _LONGEST))

    features = with_one(turned(x @ scores.keys, -design.distances[0] * scores.angles))
    found = regress_many(features, *change, scores.metric(scores.keys, -scores.angles))
    rows = hidden.T @ found.solution[:, 0] / scores.dimensions**0.5
    variance = np.sum(found.variance * found.excess(axis=0)) / scores.dimensions**2
    queries = scores.queries + np.pad(rows, ((0, 1), (0, 0)))
    return scores.but(queries=queries, errors=np.sqrt(scores.errors**2 + variance))


def with_rows(sphere: Subsphere, values: np.ndarray, scores: Scores, dual_step: float) -> Scores:
    """Completes all heads' K. Each q gives their b_h along the values, which are regressed on q.

    As a rule these rows are mixtures of those that a head has. They are new if its rank is full,
    or if its keys span some of the values.
    """
    hidden = sphere.hidden
    heads, width, rank = scores.keys.shape
    # A head's own dual is the steepest of these directions.
    soft = min(_LONGEST, 1 / scores.sizes.max(), Z_USUAL * dual_step)

    def ask(unknowns: int) -> tuple[np.ndarray, Measured]:
        """Returns last tokens, and the b_h along the values for them, [heads, values, tokens]."""
        count = _SAMPLING.samples(unknowns)
        along = sphere.rng.normal(size=(count, heads)) @ hidden / scores.dimensions**0.5
        q = unit(sphere.draw(count) + along)
        parts = chunks(count, 4 * _SAMPLING.samples(heads * (heads + 1)) * width)
        return q, joined([_fit_gates(sphere, values, scores, q[at], soft) for at in parts], axis=2)

    def errors_after(found: RegressionTable) -> np.ndarray:
        variance = np.sum(found.variance * np.maximum(found.excess(axis=1), 1), axis=1)
        return np.sqrt(scores.errors**2 + variance / scores.dimensions)

    # First as mixtures of the head's own rows: a regression on z.
    if scores.angles.any() or rank < scores.dimensions:
        q, measured = ask(rank)
        features = turned(scores.project(q), scores.angles[:, None])
        found = regress_many(features, *measured, scores.metric(scores.queries, scores.angles))
        errors = errors_after(found)
        is_tolerable = np.all(errors < sphere.problem.tolerance * scores.sizes / NOISE_BOUND)
        if scores.angles.any() or is_tolerable or found.excess(axis=1).max() < MISFIT_BOUND**2:
            return scores.but(keys=scores.keys + hidden.T @ found.solution, errors=errors)

    # That did not fit, so the rows are new: a regression on q itself, and matrices of full rank.
    q, measured = ask(width + 1)
    basis = np.vstack([sphere.basis, hidden])
    features = np.tile(scores.features(q @ basis.T), (heads, 1, 1))
    found = regress_many(features, *measured, np.eye(len(basis) + 1))
    rows = np.append(found.solution[..., :-1] @ basis, found.solution[..., -1:], axis=2)
    matrices = scores.queries @ scores.keys.mT + rows.mT @ hidden
    identity = np.tile(np.eye(width), (heads, 1, 1))
    whole = Scores.unbiased(identity, matrices, errors_after(found), scores.length)
    positions = scores.positions.but(angles=whole.angles, key_bias=whole.positions.key_bias)
    return whole.but(positions=positions, dimensions=scores.dimensions)


def _fit_gates(
    sphere: Subsphere, values: np.ndarray, scores: Scores, q: np.ndarray, soft: float
) -> Measured:
    """Returns b_h along each value, [heads, values, q]. The first steps keep every head soft."""
    hidden = sphere.hidden
    heads = len(values)
    count = _SAMPLING.samples(heads * (heads + 1))
    vectors, constants = scores.affine(q, np.array([[1]]))
    q = q[:, None]
    gates = Gates(vectors[:, 0], constants[:, 0] - scores.at(q, q[:, 0], np.array([[0]]))[..., 0])
    x = q[:, :0]
    differences = np.zeros((len(q), 0))
    for sine in (soft, _LONGEST) if soft < _LONGEST / 2 else (soft,):
        towards = sphere.rng.standard_normal((len(q), count, heads))
        fresh = gates.softened(tilted(q, towards @ hidden, sine), sphere.rng)
        x = np.append(x, fresh, axis=1)
        differences = np.append(differences, sphere.pair_differences(fresh, q), axis=1)
        features = with_one((x - q) @ hidden.T)
        known_values = Linear((x - q) @ values.T, features[..., :0])
        found, _ = fit_network(Linear(gates.scores(x), features), known_values, differences)
        gates = gates.plus(found.value, hidden, q)
    along_values = gates.vectors @ hidden.T, found.variance[..., :-1]
    return Measured(*(each.transpose(1, 2, 0) for each in along_values))
