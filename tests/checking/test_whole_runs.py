"""Hard black boxes inside the model are recovered, and the check lets them through."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

import jax_extract as jx
from benchmarks import boxes, trust
from benchmarks.shipped_boxes import sublayer
from benchmarks.sublayers import random_layer
from benchmarks.targets import gaussian
from checking.boxes import NUMBER, claiming, extracted, hooked, oracle, posed
from jax_extract import checking
from jax_extract.checking import merged_heads, wide
from jax_extract.checking.comparison import Examiner
from jax_extract.checking.coverage import Coverage
from jax_extract.checkpoints.running.folding import folded
from jax_extract.model.canonical import read_out, replace
from jax_extract_models import Rotary


def near(gap, sign=1):
    """Returns a head, and one `gap` away that has another v, or the opposite of its own."""
    W = np.stack([NUMBER.W[0], NUMBER.W[0] + gap * NUMBER.W[1]])
    return jx.Attention(W, NUMBER.v if sign == 1 else [NUMBER.v[0], -NUMBER.v[0]])


@pytest.mark.parametrize(
    "kind", ["any rank and scale", "several outputs", "one number, with limits", "whole models"]
)
def test_a_sample_of_the_trust_benchmark_is_recovered(kind):
    assert trust.judge("inside", kind, seed=100).recovered


@pytest.mark.parametrize(("claim", "length"), [(1e-6, 1024), (4e-4, 512), (3e-3, 256)])
def test_positions_are_vouched_for_as_far_as_ten_times_their_claimed_error_allows(claim, length):
    layer = folded(*random_layer(12, 2, 0, "layer", "rotary"))
    estimate = SimpleNamespace(model=layer, error=claim, diagnostics={})
    problem = SimpleNamespace(tolerance=1e-2, survey=SimpleNamespace(relative_noise=1e-7))
    judge = SimpleNamespace(estimate=estimate, problem=problem)
    whole = Coverage(1024, 1e-3, 1e3, 1.0)
    assert wide._as_far_as_positions_are_known(judge, whole).length == length


@pytest.mark.slow
def test_slow_pairs_that_err_by_a_little_more_than_is_claimed_hold_on_the_stated_lengths():
    assert trust.judge("inside", "one number, uneven heads", seed=10138).recovered


def test_close_heads_whose_errors_cancel_are_not_accepted_on_their_claim_alone():
    assert trust.judge("rough", "heavy tails", seed=10071).status == "unconfirmed"


@pytest.mark.parametrize(("slope", "is_ok"), [(0, True), (3e-4, False)])
@pytest.mark.parametrize("task", ["isolation", "check"])
def test_positions_that_noise_would_hide_are_looked_for(task, slope, is_ok):
    truth = gaussian(4, 2, 0)
    rng = np.random.default_rng(0)

    def noisy(X):
        answers = boxes.layer(truth, X, scores=lambda s: s + slope * np.arange(X.shape[1]))
        return answers + 3e-4 * rng.normal(size=len(X))

    oracle = jx.Oracle.from_batched(noisy, width=4)
    if task == "check":
        result = jx.check(truth, oracle, throw=False)
    else:
        result = jx.extract(oracle, jx.Isolation(), throw=False)
    assert result.ok == is_ok
    assert ("position-dependent" in result.message) != is_ok


@pytest.mark.parametrize(("slope", "is_ok"), [(0, True), (1e-4, False)])
def test_a_transformer_is_tested_for_slight_positions_too(slope, is_ok):
    rng = np.random.default_rng(0)
    truth = jx.Transformer(*(rng.normal(size=shape) for shape in [(1, 4, 4), (3,), (3, 1, 4)]))

    def noisy(X):
        scores = X @ truth.W[0] @ X[:, -1, :, None] + slope * np.arange(X.shape[1])[:, None]
        mean = np.sum(softmax(scores, axis=1) * X, axis=1)
        return np.maximum(mean @ truth.b[:, 0].T, 0) @ truth.a + 1e-4 * rng.normal(size=len(X))

    result = jx.check(truth, jx.Oracle.from_batched(noisy, width=4), throw=False)
    assert result.ok == is_ok
    assert ("position-dependent" in result.message) != is_ok


@pytest.mark.parametrize("gap", [0, 0.1, 0.5])
def test_a_merged_head_is_judged_on_long_sequences_free_of_the_noise(gap):
    merged = gaussian(2, 1, 0)
    halves = np.array([1 - gap / 2, 1 + gap / 2])[:, None, None]
    truth = jx.Attention(halves * merged.W, merged.v.repeat(2, axis=0) / 2)
    problem = posed(jx.Oracle.from_batched(truth, width=2).with_noise(3e-3))
    examiner = Examiner(problem, claiming(merged, 1e-3), None, {2: 8})
    found = merged_heads.error_of_answers(examiner, Coverage(256, 1e-3, 1e3, 1.0))

    size = 1.5**0.5 * np.mean(examiner.prober.usual_sizes)
    X = size * np.random.default_rng(0).normal(size=(1000, 256, 2))
    error = np.std(merged(X) - truth(X)) / np.std(truth(X))
    assert 0.8 * error - 1e-3 <= found <= 1.5 * error + 1e-3


def test_a_merged_head_whose_long_answers_are_over_the_tolerance_is_not_ok():
    W = np.array([[0.5, -0.3], [0.2, 0.6]])
    merged = jx.Attention([W], [[1.0, 0.5]])
    truth = jx.Attention([0.8 * W, 1.2 * W], [[0.5, 0.25]] * 2)
    problem = posed(jx.Oracle.from_batched(truth, width=2).with_noise(3e-3), budget=20_000)
    evidence, failure = checking.check(problem, claiming(merged, 5e-3), ())
    assert evidence.coverage
    assert evidence.long_error > 1e-2
    assert "long sequences, the bound on the error of its answers" in str(failure)


@pytest.mark.parametrize(("budget", "status"), [(400, jx.Status.UNCONFIRMED), (2_000, None)])
def test_a_head_that_may_be_merged_is_not_ok_until_that_is_tested(budget, status):
    truth = jx.Attention([[[0.5, -0.3], [0.2, 0.6]]], [[1.0, 0.5]])
    problem = posed(jx.Oracle.from_batched(truth, width=2).with_noise(3e-3), budget=budget)
    evidence, failure = checking.check(problem, claiming(truth, 3e-3), ())
    assert evidence.resolution**2 / 8 > problem.tolerance
    assert (failure and failure.status) is status
    if failure:
        assert "stands in for two. Raise max_queries" in str(failure)


def test_a_window_that_cuts_off_one_token_of_a_sampled_length_is_outside_the_domain():
    assert trust.judge("outside", "a window of 256 or more", seed=10047).recovered


def test_a_black_box_is_not_called_constant_for_being_so_on_small_tokens():
    def with_dead_zone(X):
        return np.where(abs(X[:, -1, 0]) > 50, X[:, -1, 0], 0)

    oracle = jx.Oracle.from_batched(with_dead_zone, width=3)
    result = jx.check(jx.Attention(np.zeros((0, 3, 3)), np.zeros((0, 3))), oracle)
    assert not result.ok


@pytest.mark.parametrize("seed", range(3))
def test_one_head_does_not_pass_for_two_that_are_nearly_linear_at_the_natural_size(seed):
    truth = jx.Attention([-0.03 * np.eye(2), -0.07 * np.eye(2)], [[9.0, 4.0], [58.0, 26.0]])
    rng = np.random.default_rng(0)

    def noisy(X):
        return truth(X) * (1 + 2e-3 * rng.normal(size=len(X)))

    result = jx.extract(jx.Oracle.from_batched(noisy, width=2), jx.Fit(), seed=seed, throw=False)
    assert result.model.heads == 1
    assert result.status in ("unconfirmed", "unexplained_residual")
    assert "exposed" in result.message


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y, rng: y * (1 + 1e-6 * rng.normal(size=y.shape)),
        lambda y, rng: y + 1e-8 * rng.standard_t(1.5, y.shape),
        lambda y, rng: np.round(y, 1),
    ],
    ids=["relative noise", "heavy tails", "one decimal"],
)
def test_rough_answers_are_no_defence(spoil):
    rng = np.random.default_rng(0)
    result = extracted(lambda X: spoil(NUMBER(X), rng), max_length=16)
    assert result.ok
    assert jx.compare(result.model, NUMBER) < 1e-2


@pytest.mark.parametrize(("outlier", "values_too"), [(1e4, True), (1e2, False), (1e-4, True)])
def test_outlier_dimensions_are_right_in_both_units(outlier, values_too):
    units = np.append(outlier, np.ones(7))
    truth = NUMBER.rescaled(units)
    truth = truth if values_too else replace(truth, v=NUMBER.v)
    result = extracted(hooked(truth), dtype="float32", max_length=16)
    assert result.ok
    X = np.random.default_rng(1).normal(size=(200, 5, 8)) / units
    assert np.std(result.model(X) - truth(X)) < 1e-3 * np.std(truth(X))
    assert jx.compare(result.model, truth) <= min(1e-2, 10 * result.error_estimate)


@pytest.mark.slow
def test_a_matrix_that_is_far_smaller_than_w_is_right_at_its_own_size():
    units = np.full(4, 1e5)
    truth = gaussian(4, 2, 0, biases=True)
    result = extracted(hooked(truth.rescaled(1 / units)), truth, dtype="float32")
    assert result.ok
    assert jx.compare(result.model.rescaled(units), truth) < 1e-3


@pytest.mark.slow
def test_interpolation_is_judged_in_balanced_units_too():
    units = np.append(1e3, np.ones(7))
    balanced = NUMBER.of_heads([0])
    truth = balanced.rescaled(units)
    result = extracted(hooked(truth), method=jx.Interpolation(heads=1), dtype="float32")
    assert jx.compare(result.model, truth) < 1e-2
    assert jx.compare(result.model.rescaled(1 / units), balanced) > 1e-2
    assert result.status is jx.Status.INSUFFICIENT_PRECISION


def test_heads_closer_than_the_noise_fall_under_the_stated_resolution():
    result = extracted(hooked(near(1e-8)), dtype="float32")
    assert (result.ok, result.model.heads) == (True, 1)
    assert 1e-8 < result.resolution < 1
    assert f"closer than {result.resolution:.1e} may have been merged" in result.message


@pytest.mark.parametrize("gap", [1e-3, 1e-5])
def test_close_heads_are_parted(gap):
    result = extracted(near(gap), max_length=16)
    assert result.ok
    assert jx.compare(result.model, near(gap)) < gap / 10


@pytest.mark.slow
@pytest.mark.parametrize(("gap", "sign"), [(1e-8, 1), (1e-4, -1)])
def test_heads_that_are_too_close_are_recovered_or_named(gap, sign):
    result = extracted(near(gap, sign), max_length=16)
    is_right = result.ok and jx.compare(result.model, near(gap, sign)) < 1e-2
    assert is_right or "too close to part at" in result.message


@pytest.mark.parametrize("stage", ["tokens", "answers"])
def test_a_clip_is_found_and_the_run_goes_on_under_it(stage):
    result = extracted(hooked(NUMBER, **{stage: lambda a: np.clip(a, -1e3, 1e3)}), max_length=16)
    assert result.ok
    assert jx.compare(result.model, NUMBER) < 1e-9
    assert "clips" in result.message
    assert 30 < result.diagnostics["token_cap"] < 1e3


def test_a_norm_is_read_on_a_wide_layer_whose_keys_span_its_values():
    def normed(X):
        return NUMBER((X / np.sqrt(np.mean(X**2, axis=2, keepdims=True) + 1e-6))[..., :8])

    result = extracted(lambda X: normed(X) + X[:, -1, 0], gaussian(130, 1, 0), max_length=16)
    assert (result.ok, result.model.norm) == (True, "rms")
    corner = jx.Attention(result.model.W[:, :8, :8], result.model.v[:, :8])
    assert jx.compare(corner, NUMBER) < 1e-8


@pytest.mark.parametrize(
    ("norm", "positions", "scalar"),
    [("layer", "rotary", False), ("rms", "none", True)],
)
def test_a_norm_with_huge_gains_is_recovered_in_the_ordinary_coordinates_too(
    norm, positions, scalar
):
    module, params = random_layer(16, 2, 0, norm, positions, residual=scalar)
    params["norm"]["scale"][:2] = 90, 110
    truth = folded(module, params)
    truth = read_out(truth, np.eye(16)[0]) if scalar else truth

    def fn(X):
        return sublayer(module, params, X)[:, 0 if scalar else slice(None)]

    result = jx.extract(oracle(fn, truth, dtype="float32", max_length=16))
    assert jx.compare(result.model, truth) < 2e-3
    X = np.random.default_rng(0).normal(size=(200, 5, 16))
    X[..., 2:] -= X[..., 2:].mean(axis=2, keepdims=True)
    X /= params["norm"]["scale"].clip(2)
    assert np.std(result.model(X) - fn(X)) < 2e-3 * np.std(fn(X))


@pytest.mark.parametrize(("heads", "dtype"), [(1, "float64"), (2, "float32")])
def test_a_uniform_head_is_recovered_from_one_number(heads, dtype):
    module, params = random_layer(16, heads, 0, "rms")
    for array in params["query"].values():
        array[..., 0, :] = 0
    truth = read_out(folded(module, params), np.eye(16)[0])
    box = oracle(lambda X: sublayer(module, params, X)[:, 0], truth, dtype=dtype, max_length=16)
    assert jx.compare(jx.extract(box, jx.IsolationByValue()).model, truth) < 1e-3


def test_a_head_thirty_times_weaker_than_the_rest_is_recovered_from_one_number():
    module, params = random_layer(24, 3, 0, "rms", head_size=6)
    params["out"]["kernel"][-1] /= 30
    truth = read_out(folded(module, params), np.eye(24)[0])
    box = oracle(lambda X: sublayer(module, params, X)[:, 0], truth, max_length=16)
    assert jx.compare(jx.extract(box, jx.IsolationByValue()).model, truth) < 1e-6


def test_only_the_dimensions_that_turn_are_called_rotary():
    """As in Pythia: a quarter of each head turns, and its slowest pair hardly does."""
    rotary = Rotary((1, 0.1, 0.01, 0.001))
    module, params = random_layer(64, 2, 0, "layer", head_size=32, rotary=rotary)
    for name in ("query", "key"):
        params[name]["kernel"][:, :, 8:] *= np.geomspace(1, 1e-2, 24)
    truth = folded(module, params)
    box = oracle(lambda X: sublayer(module, params, X), truth, dtype="float32", max_length=17)
    model = jx.extract(box).model
    assert "rotary positions on 8 dimensions" in model.describe()
    assert jx.compare(model, truth, length=17) < 1e-3
