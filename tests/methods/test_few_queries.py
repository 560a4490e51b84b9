"""What saves queries in unmixing: completed values, a fitted rotation, and earlier positions."""

import numpy as np
import pytest
import scipy.linalg

import jax_extract as jx
from benchmarks.shipped_boxes import sublayer
from benchmarks.stacks import in_numpy, random_stack
from benchmarks.sublayers import as_target, random_layer
from jax_extract.checkpoints.running.folding import folded, heads_of
from jax_extract.methods.stages.algebra import unit
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.positions.far_fit import FarFit
from jax_extract.methods.stages.positions.generator import (
    power_changes,
    with_change,
    with_slowest_still,
)
from jax_extract.methods.stages.positions.rotation_fit import Rotation
from jax_extract.methods.stages.scores import finish
from jax_extract.methods.stages.values.spans import first_count


def recovered(layer, params, dtype, length, **options):
    """Returns the result, and its true error."""
    truth = folded(layer, params)
    shape = {"width": truth.width, "outputs": truth.outputs, "dtype": dtype, "max_length": length}
    oracle = jx.Oracle.from_batched(lambda X: sublayer(layer, params, X), **shape)
    result = jx.extract(oracle, jx.Unmixing(), **options)
    return result, jx.compare(result.model, truth, length=length)


@pytest.mark.parametrize(
    ("options", "is_completed"),
    [
        ({"norm": "layer", "residual": True}, True),
        ({"norm": None, "residual": True}, False),  # The one-token answers are not the heads' sum.
        ({"norm": "layer", "head_size": 10}, False),  # The output spaces are dependent.
    ],
    ids=str,
)
def test_values_are_completed_where_the_layer_allows_it(options, is_completed):
    result, error = recovered(*random_layer(80, 10, 0, **options), "float64", 6)
    assert error < 1e-9
    assert (result.queries_by_stage["values"] < 80 * first_count(10) * 2 / 3) == is_completed


def generator_of(angles):
    return scipy.linalg.block_diag(*([[0, -angle], [angle, 0]] for angle in angles))


def test_power_changes_are_those_of_the_matrix_exponential_to_first_order():
    angles = np.array([2.5, 0.3, 0.3, 1e-3, 0])
    change = 1e-7 * np.random.default_rng(0).normal(size=(10, 10))
    distances = np.array([1.0, 7, 200])
    before, after = (
        scipy.linalg.expm(distances[:, None, None] * (generator_of(angles) + each))
        for each in (0, change)
    )
    np.testing.assert_allclose(power_changes(angles, change, distances), after - before, atol=1e-8)


@pytest.mark.parametrize("angles", [[1, 0.1, 1e-4, 3e-5], [1, 0.1, 1e-4, 0], [0.5, 0, 0, 0]])
def test_a_changed_generator_gives_back_pairs_that_were_mixed_up_or_taken_to_be_still(angles):
    rng = np.random.default_rng(0)
    truth = Rotation(rng.normal(size=(20, 8)), rng.normal(size=(21, 8)), np.array(angles, float))
    mixing = scipy.linalg.block_diag(np.eye(4), np.linalg.qr(rng.normal(size=(4, 4)))[0])
    head = Rotation(truth.keys @ mixing, truth.queries @ mixing, truth.angles * [1, 1, 0, 0])
    change = mixing.T @ generator_of(angles) @ mixing - generator_of(head.angles)
    noise = 1e-10 * rng.normal(size=(8, 8))
    error = 256 * np.linalg.norm(head.keys @ noise @ head.queries.T)
    left, right, new_angles = with_change(head, change + noise, 256, error)
    found = Rotation(head.keys @ left, head.queries @ right, new_angles)
    np.testing.assert_allclose(found.angles, angles, rtol=1e-4, atol=0)
    far = np.array([255])
    assert np.linalg.norm(found.at(far) - truth.at(far)) < 2 * error


@pytest.mark.parametrize(("error", "turning"), [(0, 4), (1e-2, 3), (1, 2), (1e3, 0)])
def test_pairs_stand_still_if_the_far_error_could_explain_their_turns(error, turning):
    rng = np.random.default_rng(0)
    angles = np.array([1, 0.1, -1e-3, 1e-6])
    head = Rotation(rng.normal(size=(20, 8)), rng.normal(size=(21, 8)), angles)
    wanted = angles * (np.arange(4) < turning)
    np.testing.assert_array_equal(with_slowest_still(head, 256, error), wanted)


@pytest.mark.parametrize("sharpness", [1, 0.05])
def test_far_samples_mend_slow_pairs_with_no_matrix_read_far_off(sharpness):
    layer, params = random_layer(32, 2, 0, "layer", "rotary")
    params["query"] = {name: sharpness * array for name, array in params["query"].items()}
    result, error = recovered(layer, params, "float32", 256, tolerance=1e-4 / sharpness**0.5)
    assert error < 1e-4 / sharpness**0.5
    assert result.queries_by_stage["subspace"] < 2 * 41 * 42  # Two readings of near distances.


def with_large_key_bias(seed, size):
    """A layer like Pythia's, whose key bias turns and moves the scores far more than keys do."""
    layer, params = random_layer(32, 2, seed, "layer", "partial rotary")
    params["query"] = {name: 0.3 * array for name, array in params["query"].items()}
    params["key"]["bias"] = size * np.random.default_rng(seed).normal(size=(2, 16))
    return layer, params


@pytest.mark.parametrize("seed", range(3))
def test_far_samples_also_do_under_a_large_key_bias(seed):
    result, error = recovered(*with_large_key_bias(seed, 10), "float32", 256, seed=seed)
    assert error < min(1e-3, result.error_estimate)
    assert result.queries_by_stage["subspace"] < 2 * 41 * 42


def test_the_claimed_error_covers_what_a_wrong_angle_does_to_a_large_key_bias():
    rng = np.random.default_rng(0)
    keys, queries = rng.normal(size=(1, 20, 2)), rng.normal(size=(1, 21, 2))
    truth = Scores.unbiased(keys, queries, np.zeros(1), 256)
    truth = truth.but(positions=truth.positions.but(angles=np.array([[0.1]])))
    x, q = unit(rng.normal(size=(4000, 1, 20))), unit(rng.normal(size=(4000, 20)))

    def with_key_bias(size):
        right = truth.but(positions=truth.positions.but(key_bias=np.full((1, 2), size)))
        wrong = right.but(positions=right.positions.but(angles=right.angles + 1e-6))
        far = np.array([[255]])
        return wrong, np.std(wrong.at(x, q, far) - right.at(x, q, far))

    _, of_the_keys = with_key_bias(0.0)
    wrong, error = with_key_bias(2.0)
    assert error > 2 * of_the_keys
    assert wrong.but(far_errors=of_the_keys).worst_far_errors == pytest.approx(error, rel=0.3)


@pytest.mark.slow
def test_a_bias_by_distance_may_hide_the_last_near_matrices_of_a_rotation():
    layer, params = random_layer(32, 2, 0, "layer", "rotary", alibi=True, alibi_scale=12)
    result = jx.extract(as_target(layer, params, "float32")[0], tolerance=1e-3, throw=False)
    assert jx.compare(result.model, folded(layer, params), length=8) < 1e-2


def test_far_matrices_are_read_after_all_if_the_far_fit_mends_nothing(monkeypatch):
    monkeypatch.setattr(finish, "fit_far", lambda scores, *_: FarFit(scores, scores.sizes / 10))
    layer, params = random_layer(32, 2, 0, "layer", "rotary")
    result, error = recovered(layer, params, "float32", 256, tolerance=1e-4)
    assert error < 1e-4
    assert result.queries_by_stage["subspace"] > 3 * 41 * 42


def at_every_position(function):
    return lambda X: np.stack([function(X[:, : end + 1]) for end in range(X.shape[1])], axis=1)


@pytest.mark.parametrize("is_whole", [False, True])
def test_every_position_saves_queries_for_the_values(is_whole):
    if is_whole:
        stack, params = random_stack(24, 2, 2, 0, head_size=6, final_norm="layer", positions=8)
        function, truth = lambda X: in_numpy(stack, params, X), heads_of(stack, params)
    else:
        layer, params = random_layer(24, 4, 0, "layer", "rotary")
        function, truth = lambda X: sublayer(layer, params, X), folded(layer, params)
    extract = jx.extract_heads if is_whole else jx.extract
    shape = {"width": 24, "outputs": 24, "max_length": 8}
    last = extract(jx.Oracle.from_batched(function, **shape))
    every = extract(
        jx.Oracle.from_batched(at_every_position(function), **shape, every_position=True)
    )
    assert jx.compare(every.model, truth, length=8) < (1e-4 if is_whole else 1e-9)
    assert every.queries_by_stage["values"] < 0.7 * last.queries_by_stage["values"]
    assert every.queries < last.queries
