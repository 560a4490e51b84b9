"""The stages of unmixing, each against the identity that it rests on."""

import numpy as np
import pytest
from scipy.special import softmax

from jax_extract.methods.stages import bridge, rotation
from jax_extract.methods.stages.belief import Belief, Block, Scores
from jax_extract.methods.stages.levelling import Levels
from jax_extract.methods.stages.spaces import Spaces
from jax_extract.methods.stages.sphere import unit
from jax_extract.model import formula
from jax_extract.model.formula import Factored
from jax_extract.model.positions import Positions
from jax_extract.numerics.regression import regress_many


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_the_bridge_carries_one_mixture_to_every_direction(rng):
    M, basis = rng.normal(size=(3, 10, 20)), np.linalg.qr(rng.normal(size=(10, 10)))[0]

    def spaces(directions):
        shifts = rng.normal(size=(len(directions), 5, 3)) @ (directions @ M).swapaxes(0, 1)
        return Spaces(*np.linalg.svd(shifts, full_matrices=False)[1:], None)

    mixed = bridge.carry(spaces(basis[:1]), spaces(bridge.grouped(basis, 5)), 3, 5, 10).values
    mixture = mixed[:, 0] @ np.linalg.pinv(basis[0] @ M)
    np.testing.assert_allclose(basis.T @ mixed, np.tensordot(mixture, M, axes=1), atol=1e-10)


def test_a_regression_ignores_unseen_samples_and_knows_its_error(rng):
    features, truth = rng.normal(size=(1, 30, 4)), rng.normal(size=(400, 4))
    variances = rng.choice([1e-6, 1e-2, np.inf], (1, 400, 30))
    noise = np.minimum(variances, 1e6) ** 0.5 * rng.normal(size=variances.shape)
    found = regress_many(features, truth @ features[0].T + noise, variances, np.eye(4)[None])
    errors = np.sum((found.solution[0] - truth) ** 2, axis=1)
    assert np.mean(errors / found.variance[0]) == pytest.approx(1, abs=0.2)


def test_strides_show_slow_pairs_and_near_distances_undo_their_aliasing(rng):
    angles = np.array([2.5, 0.4, 3e-3, 1e-3, 0, 0])
    truth = rotation.Rotation(rng.normal(size=(20, 12)), rng.normal(size=(12, 21)), angles)

    def read(distances):
        values = truth.keys @ truth.turned_queries(distances)
        noise = 1e-3 * rng.normal(size=values.shape)
        return rotation.Matrices(distances, values + noise, np.full(len(values), 420e-6))

    near, far = read(np.arange(2, 10)), read(np.arange(2, 256, 17))
    found = rotation.fitted(rotation.realised_far(far, near), far)
    np.testing.assert_allclose(np.sort(abs(found.angles))[::-1], angles, rtol=1e-3, atol=0)


def random_heads(rng, width, rank, sharpness, turning):
    keys, queries = rng.normal(size=(3, width, rank)), rng.normal(size=(3, rank, width + 1))
    queries *= np.append(np.ones(width), 0.1) * np.reshape(sharpness, (-1, 1, 1)) / rank**0.5
    positions = Positions().filled(3, rank)
    return Factored(keys, queries), positions.but(
        angles=turning * rng.uniform(0, 1, positions.angles.shape)
    )


@pytest.mark.parametrize("turning", [False, True])
def test_levelled_tokens_lie_far_from_q_and_get_even_weights(turning, rng):
    scoring, positions = random_heads(rng, 200, 8, [1, 5, 30], turning)
    positions, slots = positions.but(slope=np.array([0, -0.2, 0])), np.array([3, 9, 19])
    q, directions = unit(rng.normal(size=(50, 200))), rng.normal(size=(50, 3, 1, 200))
    x = Levels.of(scoring, positions, q, slots).tokens(directions, 0.1)[:, :, 0]
    X = q[:, None].repeat(20, axis=1)
    X[:, 19 - slots] = x
    weights = softmax(formula.scores(scoring, X, positions), axis=2)[..., 19 - slots]
    np.testing.assert_allclose(np.linalg.norm(x, axis=2), 1)
    assert np.median(abs(np.vecdot(x, q[:, None]))) < 0.2
    assert np.quantile(abs(np.log(4 * weights)), 0.75, axis=(0, 2)).max() < 1


@pytest.mark.parametrize("turning", [False, True])
def test_a_belief_predicts_the_error_of_its_own_fit(turning, rng):
    width, distances, noise = 40, np.arange(1, 9), 0.01
    truth, positions = random_heads(rng, width, 4, 1, turning)
    start = Factored(*(each + 0.05 * each.std() * rng.normal(size=each.shape) for each in truth))
    q, x = unit(rng.normal(size=(200, width))), unit(rng.normal(size=(200, 8, width)))

    def errors(scoring):
        fresh = (
            formula.scores_at(s, positions, x[::-1], q, distances[None]) for s in (scoring, truth)
        )
        return np.std(next(fresh) - next(fresh), axis=(0, 2))

    scores = formula.scores_at(truth, positions, x, q, distances[None]).swapaxes(1, 2)
    scores += noise * rng.normal(size=scores.shape) + rng.normal(size=(200, 1, 3))
    x1, q1 = (np.append(width**0.5 * a, np.ones_like(a[..., :1]), axis=-1) for a in (x, q))
    answers = [Block(x1, q1, distances, scores, np.full(scores.shape, noise**2), 1.0)]
    before = Belief.of(Scores(start, positions, np.ones(3), errors(start), 9), distances, width)
    after = before.after(before.told(answers, np.full(3, noise / 2)))
    found = errors(after._replace(factors=before.fitted(answers, after.errors)).scoring)
    assert np.all(after.errors < before.errors / 10)
    np.testing.assert_allclose(found, after.errors, rtol=0.3)
