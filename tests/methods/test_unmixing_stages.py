"""The stages of unmixing, each against the identity that it rests on."""

import numpy as np
import pytest

import jax_extract as jx
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View
from jax_extract.methods.stages.algebra import unit
from jax_extract.methods.stages.effort import Measured
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.positions import rotation_fit, rotation_start
from jax_extract.methods.stages.positions.rotary import RotaryHead
from jax_extract.methods.stages.scores.posterior import Batch, Posterior
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.stages.steering import Target
from jax_extract.methods.stages.values import linking, mixture, spans
from jax_extract.methods.stages.weights import VectorReader
from jax_extract.model import formula
from jax_extract.numerics import kernels
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey

HEADS, WIDTH, OUTPUTS = 3, 10, 20


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def layer(rng):
    """A bare layer, its sphere, and its value maps in the sphere's units."""
    values = formula.Factored(rng.normal(size=(HEADS, WIDTH, 4)), rng.normal(size=(HEADS, 4, 20)))
    model = jx.Attention(rng.normal(size=(HEADS, WIDTH, WIDTH)) / WIDTH, values.dense())
    view = View.of(Meter(jx.Oracle.from_batched(model, width=WIDTH, outputs=OUTPUTS)))
    sphere = Sphere.measure(Problem(view, survey(view, rng), rng, 1e-2, 1e-9))
    return model, sphere, values._replace(right=values.right * sphere.radius / sphere.noise)


def test_linking_gives_one_mixture_along_every_direction(layer):
    _, sphere, values = layer
    heads, patterns = spans.count_heads(sphere)
    first, others = (
        spans.Spans(sphere, patterns, heads, directions)
        for directions in (sphere.basis[:1], linking.grouped(sphere.basis, 3))
    )
    first.ask(8)
    others.ask(8)
    mixed, _ = linking.link(first.vectors[0, :heads], others, 3)
    shares = sphere.basis[0] @ mixed @ np.linalg.pinv(sphere.basis[0] @ values.dense())
    assert heads == HEADS
    np.testing.assert_allclose(mixed, np.tensordot(shares, values.dense(), axes=1), atol=1e-10)


def test_the_product_rule_of_softmax_undoes_a_mixture(rng):
    alpha, gamma = rng.random((2, 100, HEADS))
    own = mixture.Triples(alpha, gamma * (1 - alpha), gamma + 1e-9 * rng.random((100, 1)), 1e-9)
    mixing = rng.normal(size=(HEADS, HEADS))
    found, _ = mixture.find_mixture(own.in_basis(mixing), np.eye(HEADS), rng)
    permutation = mixing @ np.linalg.inv(found)
    np.testing.assert_allclose(np.sort(permutation), [[0, 0, 1]] * HEADS, atol=1e-6)


def test_rows_of_low_rank_give_back_what_a_final_norm_hid(rng):
    rows = rng.normal(size=(2, 9, 4)) @ rng.normal(size=(2, 4, 30))
    blind = unit(rng.normal(size=(2, 7, 30)))
    seen = rows.copy()
    seen[:, 2:] -= np.vecdot(rows[:, 2:], blind)[..., None] * blind
    np.testing.assert_allclose(unit(spans.completed(seen, blind, 4)), unit(rows), atol=1e-10)


@pytest.mark.parametrize("compiled", [False, True])
def test_one_answer_shows_every_weight(compiled, layer, monkeypatch):
    monkeypatch.setattr(kernels, "WORTH_COMPILING", 0 if compiled else np.inf)
    model, sphere, values = layer
    X = sphere.draw(5, 3)
    found = VectorReader.of(sphere, values).weights(X[:, :2], X[:, 2], np.array([[1, 2, 0]]))
    truth = formula.softmax(formula.scores(model.score_factors, sphere.radius * X))[..., :2]
    assert np.all(abs(found.value - truth) < 10 * found.variance**0.5)
    assert found.variance.max() < 1e-24


def noisy_matrices(truth, distances, noise, rng):
    values = truth.at(np.array(distances))
    variances = np.full(len(values), values[0].size * noise**2)
    values += noise * rng.normal(size=values.shape)
    return rotation_fit.Matrices(np.array(distances), values, variances)


def random_rotation(size, angles, rng):
    keys, queries = (rng.normal(size=(rows, 2 * len(angles))) for rows in (size, size + 1))
    return rotation_fit.Rotation(keys, queries, np.array(angles))


def test_strides_show_slow_pairs_and_near_distances_undo_their_aliasing(rng):
    truth = random_rotation(20, [2.5, 0.4, 3e-3, 1e-3, 0, 0], rng)
    near, far = (noisy_matrices(truth, at, 1e-3, rng) for at in (range(2, 10), range(2, 256, 17)))
    found = rotation_fit.fitted(rotation_start.from_far(far, near), far)
    np.testing.assert_allclose(np.sort(abs(found.angles))[::-1], truth.angles, rtol=1e-3, atol=0)


def test_pairs_that_a_stride_aliases_together_are_parted(rng):
    truth = random_rotation(10, [0.3 + 6 * np.pi / 100, 0.3, 1e-3], rng)
    head = RotaryHead()
    for distances in ([1, 2], [101]):
        found = noisy_matrices(truth, distances, 1e-5, rng)
        head = head.plus(found.distances, Measured(found.values, found.variances))
    np.testing.assert_allclose(np.sort(abs(head.rotation.angles))[::-1], truth.angles, atol=1e-6)


def test_pairs_that_need_not_turn_are_brought_to_rest(rng):
    truth = random_rotation(12, [0.3, 0, 0], rng)
    start = truth._replace(angles=np.array([0.3, 1e-9, 2e-9]))
    head = RotaryHead((noisy_matrices(truth, range(2, 10), 1e-5, rng),), start)
    angles = head.with_fewest_turning().rotation.angles
    np.testing.assert_allclose(angles, truth.angles, rtol=1e-4, atol=0)


def random_scores(width, rank, sharpness, turning, rng):
    keys = rng.normal(size=(HEADS, width, rank))
    queries = rng.normal(size=(HEADS, width + 1, rank)) / (width * rank) ** 0.5
    scores = Scores.unbiased(keys, queries * np.reshape(sharpness, (-1, 1, 1)), np.zeros(HEADS), 9)
    angles = turning * rng.uniform(0, 1, scores.angles.shape)
    return scores.but(positions=scores.positions.but(angles=angles))


@pytest.mark.parametrize("turning", [False, True])
def test_steered_tokens_lie_far_from_q_and_get_even_weights(turning, rng):
    scores = random_scores(200, 8, [1, 5, 30], turning, rng)
    scores = scores.but(positions=scores.positions.but(slope=np.array([0, -0.2, 0])))
    distances = np.array([3, 9, 19])
    q = unit(rng.normal(size=(50, 200)))
    directions = unit(rng.normal(size=(50, 1, 3, 200)))
    x = Target.even(scores, q, distances[None]).tokens(q, directions, 0.1)[:, 0]
    X = q[:, None].repeat(20, axis=1)
    X[:, 19 - distances] = x
    weights = formula.softmax(formula.scores(scores.scoring, X, scores.positions))
    np.testing.assert_allclose(np.linalg.norm(x, axis=2), 1)
    assert np.median(abs(np.vecdot(x, q[:, None]))) < 0.2
    assert np.quantile(abs(np.log(4 * weights[..., 19 - distances])), 0.75, axis=(0, 2)).max() < 1


@pytest.mark.parametrize("turning", [False, True])
def test_a_posterior_predicts_the_error_of_its_own_fit(turning, rng):
    truth = random_scores(40, 4, 1, turning, rng)
    distances = np.arange(1, 9)
    noise = 0.01
    q = unit(rng.normal(size=(200, 40)))
    x = unit(rng.normal(size=(200, 8, 40)))

    def errors(scores):
        found, wanted = (each.at(x[::-1], q, distances[None]) for each in (scores, truth))
        return np.std(found - wanted, axis=(0, 2))

    def roughly(array):
        return array + 0.05 * array.std() * rng.normal(size=array.shape)

    start = truth.but(keys=roughly(truth.keys), queries=roughly(truth.queries))
    seen = truth.at(x, q, distances[None]).mT + rng.normal(size=(200, 1, HEADS))
    seen += noise * rng.normal(size=seen.shape)
    variances = np.full(seen.shape, noise**2)
    batches = [Batch(truth.features(x), truth.features(q), distances, seen, variances, 1.0)]
    before = Posterior.of(start.but(errors=errors(start)), distances)
    after = before.plus(before.information(batches, np.full(HEADS, noise / 2)))
    fitted = after._replace(factors=before.fitted(batches, after.errors))
    assert np.all(after.errors < before.errors / 10)
    np.testing.assert_allclose(errors(fitted.scores), after.errors, rtol=0.3)
