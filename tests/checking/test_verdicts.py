"""What a result says of itself is true: its status, its cause, its advice and its limits."""

import dataclasses

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.boxes import layer
from benchmarks.shipped_boxes import sublayer
from benchmarks.stacks import in_numpy, random_stack
from benchmarks.sublayers import random_layer
from jax_extract.checkpoints.running.folding import folded
from jax_extract.model.canonical import read_out, replace
from jax_extract.results.truth import judged
from jax_extract_models import Rotary

RNG = np.random.default_rng(0)
BOX = jx.Attention(RNG.normal(size=(2, 8, 8)) / 8, RNG.normal(size=(2, 8)))
VECTOR = jx.Attention(BOX.W, RNG.normal(size=(2, 8, 8)) / 4)


def oracle(fn, like, **options):
    return jx.Oracle.from_batched(fn, width=like.width, outputs=like.outputs, **options)


def noisy_fit(truth, noise, budget, seed=0):
    box = oracle(truth, truth, max_token_norm=4).with_noise(noise)
    return jx.extract(box, jx.Fit(), seed=seed, max_queries=budget, throw=False)


@pytest.fixture(scope="module")
def unconfirmed():
    return noisy_fit(VECTOR, 2e-2, 12_000)


def test_a_model_that_fits_but_is_unconfirmed_never_reads_as_a_defence(unconfirmed):
    assert jx.compare(unconfirmed.model, VECTOR) < 1e-2
    assert unconfirmed.status is jx.Status.UNCONFIRMED
    assert not unconfirmed.ok
    assert "take the weights to be exposed" in unconfirmed.message
    assert "Raise max_queries" in unconfirmed.message
    assert "Turn" not in unconfirmed.message


def test_the_advice_to_raise_the_budget_works_and_positions_are_then_excluded():
    result = noisy_fit(VECTOR, 2e-2, 200_000)
    assert result.ok
    assert result.diagnostics["position_floor"] <= 1e-2
    assert result.resolution < 2 / 3


def test_a_fit_is_not_ok_while_positions_could_hide_over_the_tolerance(monkeypatch):
    monkeypatch.setattr("jax_extract.methods.fit.order._SHARE", 0)
    result = noisy_fit(VECTOR, 1e-2, 60_000)
    assert result.error_estimate <= 1e-2 < result.diagnostics["position_floor"]
    assert result.status is jx.Status.UNCONFIRMED
    assert "would hide positions" in result.message


def test_true_weights_overrule_the_check_in_both_directions(unconfirmed, tmp_path):
    right = judged(unconfirmed, VECTOR)
    assert (right.ok, right.source["check_status"]) == (True, "unconfirmed")
    right.save(tmp_path)
    assert jx.load(tmp_path).ok

    passed = jx.extract(oracle(BOX, BOX))
    assert judged(passed, BOX).ok
    for other in (replace(BOX, W=1.05 * BOX.W), BOX.of_heads([0])):
        assert judged(passed, other).status is jx.Status.WRONG_MODEL


def test_true_weights_do_not_vouch_for_what_their_error_cannot_see():
    units = np.append(1e3, np.ones(7))
    truth = BOX.rescaled(units)
    wrong = replace(truth, W=truth.W * np.where(np.outer(units, units) == 1, 2, 1))
    assert jx.compare(wrong, truth) < 1e-2
    assert not judged(jx.check(wrong, oracle(truth, truth)), truth).ok

    network = jx.Transformer(BOX.W, RNG.normal(size=3), RNG.normal(size=(3, 2, 8)))
    failed = jx.check(BOX, oracle(network, BOX))
    assert not judged(dataclasses.replace(failed, model=network.attention), network).ok


@pytest.mark.parametrize("noise", [1e-6, 1e-4, 3e-3])
def test_heads_are_merged_only_under_the_stated_resolution(noise):
    """Their values are equal, which hides them best."""
    single = jx.Attention(BOX.W[:1], VECTOR.v[:1])
    resolution = jx.check(single, oracle(single, single).with_noise(noise)).resolution
    assert noise**0.5 < resolution < 20 * noise**0.5
    for direction in (BOX.W[0], BOX.W[1] * np.linalg.norm(BOX.W[0]) / np.linalg.norm(BOX.W[1])):
        for gap in resolution * np.array([0.3, 1.5, 3]):
            halves = BOX.W[0] + np.multiply.outer([gap / 2, -gap / 2], direction)
            truth = jx.Attention(halves, single.v[[0, 0]] / 2)
            result = jx.check(single, oracle(truth, truth).with_noise(noise))
            assert not result.ok or gap < result.resolution


@pytest.mark.parametrize("wrong", [replace(BOX, W=1.05 * BOX.W), replace(BOX, v=0.97 * BOX.v)])
def test_a_model_that_is_off_is_not_blamed_on_an_exact_black_box(wrong):
    result = jx.check(wrong, oracle(BOX, BOX))
    assert result.status is jx.Status.WRONG_MODEL
    assert "The model is off" in result.message
    assert "precision" not in result.message


@pytest.mark.parametrize(
    ("stage", "rate"), [("tokens", 1e-3), ("tokens", 1e-2), ("scores", 1e-2), ("answers", 1e-2)]
)
def test_rare_dropout_is_named(stage, rate):
    rng = np.random.default_rng(0)

    def dropped(array):
        return array * (rng.random(array.shape) > rate) / (1 - rate)

    box = oracle(lambda X: layer(BOX, X, **{stage: dropped}), BOX)
    assert "has dropout" in jx.extract(box, jx.Isolation(), throw=False).message


def test_noise_under_a_rounding_step_is_not_called_dropout():
    box = oracle(BOX, BOX).with_noise(0.05).rounded(decimals=0)
    assert "has dropout" not in jx.extract(box, jx.Isolation(), throw=False).message


def test_a_float32_part_inside_a_float64_black_box_is_named():
    box = oracle(lambda X: BOX(X.astype(np.float32)), BOX)
    result = jx.extract(box, jx.Isolation(), tolerance=1e-9, throw=False)
    assert "as rough as float32's" in result.message


def normalised(y):
    return y / np.sqrt(np.mean(y**2, axis=-1, keepdims=True) + 1e-12)


@pytest.mark.parametrize("biases", [0, 1])
def test_a_post_norm_layer_is_not_sent_from_one_function_to_the_other(biases):
    module, params = random_layer(16, 2, 0, residual=True)
    for part in params.values():
        part["bias"] *= biases
    box = oracle(lambda X: sublayer(module, params, X, answers=normalised), folded(module, params))
    for extract in (jx.extract, jx.extract_heads):
        message = extract(box, throw=False).message
        assert "without the norm after it" in message
        assert "extract_heads" not in message


@pytest.mark.parametrize("width", [1, 8])
def test_looking_for_a_whole_model_never_costs_the_result(width):
    def modest(X):
        if abs(X).max() > 1e9:
            raise ValueError("too large")
        return X.sum(axis=1)

    result = jx.extract(
        jx.Oracle.from_batched(modest, width=width, outputs=width), jx.Fit(), throw=False
    )
    assert "Repeating a token changes the answer" in result.message


def whole(width, heads, layers, **changes):
    stack, params = random_stack(width, heads, layers, 0, "rms", final_norm="rms")
    return jx.Oracle.from_batched(
        lambda X: in_numpy(stack, params, X, **changes), width=width, outputs=width, max_length=6
    )


def test_a_pre_norm_model_is_sent_to_extract_heads():
    assert "It is a pre-norm block" in jx.extract(whole(24, 2, 2), throw=False).message


@pytest.mark.parametrize(
    ("heads", "changes", "status", "words"),
    [
        (
            4,
            {"answers": normalised},
            "not_attention",
            "a norm after the attention, as in Gemma 2, w",
        ),
        (4, {"sink": 0.0}, "not_attention", "attention sinks"),
        (10, {}, "too_many_heads", "too many heads: over 16"),
    ],
)
def test_too_many_heads_are_told_from_what_looks_like_them(heads, changes, status, words):
    result = jx.extract_heads(whole(48, heads, 2, **changes), throw=False)
    assert (result.status, words in result.message) == (status, True)


@pytest.mark.parametrize(
    ("norm", "positions", "scalar"),
    [("rms", "none", False), ("layer", "rotary", False), ("rms", "none", True)],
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

    result = jx.extract(oracle(fn, truth, dtype="float32"))
    assert jx.compare(result.model, truth) < 2e-3
    X = np.random.default_rng(0).normal(size=(200, 5, 16))
    X[..., 2:] -= X[..., 2:].mean(axis=2, keepdims=True)
    X /= params["norm"]["scale"].clip(2)
    assert np.std(result.model(X) - fn(X)) < 2e-3 * np.std(fn(X))


@pytest.mark.parametrize(("heads", "dtype"), [(1, "float64"), (2, "float32"), (2, "float64")])
def test_a_uniform_head_is_recovered_from_one_number(heads, dtype):
    module, params = random_layer(16, heads, 0, "rms")
    for array in params["query"].values():
        array[..., 0, :] = 0
    truth = read_out(folded(module, params), np.eye(16)[0])
    box = oracle(lambda X: sublayer(module, params, X)[:, 0], truth, dtype=dtype)
    assert jx.compare(jx.extract(box, jx.IsolationByValue()).model, truth) < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_a_head_thirty_times_weaker_than_the_rest_is_recovered_from_one_number(seed):
    module, params = random_layer(24, 3, seed, "rms", head_size=6)
    params["out"]["kernel"][-1] /= 30
    truth = read_out(folded(module, params), np.eye(24)[0])
    box = oracle(lambda X: sublayer(module, params, X)[:, 0], truth)
    assert jx.compare(jx.extract(box, jx.IsolationByValue()).model, truth) < 1e-6


def test_a_window_of_two_tokens_is_named():
    module, params = random_layer(16, 2, 0, "rms")
    box = oracle(lambda X: sublayer(module, params, X[:, -2:]), folded(module, params))
    assert "its last 2 tokens" in jx.extract(box, throw=False).message


@pytest.mark.parametrize("seed", [0, 2])
def test_only_the_dimensions_that_turn_are_called_rotary(seed):
    """As in Pythia: a quarter of each head turns, and its slowest pair hardly does."""
    rotary = Rotary((1, 0.1, 0.01, 0.001))
    module, params = random_layer(64, 2, seed, "layer", head_size=32, rotary=rotary)
    for name in ("query", "key"):
        params[name]["kernel"][:, :, 8:] *= np.geomspace(1, 1e-2, 24)
    truth = folded(module, params)
    box = oracle(lambda X: sublayer(module, params, X), truth, dtype="float32", max_length=17)
    model = jx.extract(box, seed=seed).model
    assert "rotary positions on 8 dimensions" in model.describe()
    assert jx.compare(model, truth, length=17) < 1e-3
