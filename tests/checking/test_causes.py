"""A run that fails names its true cause."""

import itertools

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.boxes import layer
from benchmarks.shipped_boxes import sublayer
from benchmarks.stacks import in_numpy, random_stack
from benchmarks.sublayers import random_layer
from benchmarks.targets import gaussian
from checking.boxes import NUMBER, extracted, hooked, oracle
from jax_extract.checkpoints.running.folding import folded
from support import Counted


@pytest.mark.parametrize("window", [2, 16, 255])
def test_a_window_is_named_and_recovered_within_it(window):
    def windowed(X):
        return NUMBER(X[:, -window:])

    result = extracted(windowed)
    assert result.status is jx.Status.NOT_ATTENTION
    assert f"its last {window} tokens" in result.message
    assert extracted(windowed, max_length=window).ok == (window > 2)


def test_top_k_attention_is_named():
    def top_16(scores):
        return np.where(scores >= np.sort(scores, axis=2)[..., -16:][..., :1], scores, -np.inf)

    result = extracted(hooked(NUMBER, scores=top_16))
    assert result.status is jx.Status.NOT_ATTENTION
    assert "up to 16 tokens, and not on" in result.message


def dropout(X, rate, rng=np.random.default_rng(0)):  # noqa: B008
    return NUMBER(X * (rng.random(X.shape) > rate) / (1 - rate))


def drifting(X, calls=itertools.count()):  # noqa: B008
    return NUMBER(X) * (1 + 1e-4 * next(calls))


def batch_second(X):
    """What PyTorch computes with batch_first=False: attention along the batch."""
    return NUMBER(np.stack([np.roll(X[:, -1], -1 - k, axis=0) for k in range(len(X))]))


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        pytest.param(
            hooked(NUMBER, tokens=lambda X: X.clip(-3, 3)), "clips", marks=pytest.mark.slow
        ),
        (lambda X: 4 * np.round(NUMBER(X) / 4), "rounded"),
        (batch_second, "rest of its batch"),
        (lambda X: dropout(X, 0.1), "the same query gets different answers"),
        (drifting, "drifts"),
        (hooked(NUMBER, sink=0.0), "sinks"),
        (lambda X: np.tanh(NUMBER(X)), "nonlinearity"),
    ],
)
def test_a_failure_names_its_true_cause(fn, words):
    result = extracted(fn)
    assert not result.ok
    assert words in result.message
    assert "LayerNorm" not in result.message


@pytest.mark.slow
def test_int8_activations_take_isolation_bounded_work():
    def quantised(X):
        step = np.maximum(abs(X).max(axis=2, keepdims=True), 1e-30) / 127
        return np.round(X / step) * step

    box = Counted(hooked(gaussian(24, 3, 0), tokens=quantised))
    result = jx.extract(jx.Oracle.from_batched(box, width=24), jx.Isolation(), throw=False)
    assert result.status is jx.Status.INSUFFICIENT_PRECISION
    assert len(box.lengths) < 50_000


@pytest.mark.parametrize(("stage", "rate"), [("tokens", 1e-3), ("scores", 1e-2), ("answers", 1e-2)])
def test_rare_dropout_is_named(stage, rate):
    rng = np.random.default_rng(0)

    def dropped(array):
        return array * (rng.random(array.shape) > rate) / (1 - rate)

    box = oracle(lambda X: layer(NUMBER, X, **{stage: dropped}), NUMBER)
    assert "has dropout" in jx.extract(box, jx.Isolation(), throw=False).message


def test_noise_under_a_rounding_step_is_not_called_dropout():
    box = oracle(NUMBER, NUMBER).with_noise(0.05).rounded(decimals=0)
    assert "has dropout" not in jx.extract(box, jx.Isolation(), throw=False).message


def test_a_float32_part_inside_a_float64_black_box_is_named():
    box = oracle(lambda X: NUMBER(X.astype(np.float32)), NUMBER)
    result = jx.extract(box, jx.Isolation(), tolerance=1e-9, throw=False)
    assert "as rough as float32's" in result.message


def normalised(y):
    return y / np.sqrt(np.mean(y**2, axis=-1, keepdims=True) + 1e-12)


@pytest.mark.parametrize("biases", [0, 1])
def test_a_post_norm_layer_is_sent_from_extract_heads_to_extract(biases):
    module, params = random_layer(16, 2, 0, residual=True)
    for part in params.values():
        part["bias"] *= biases
    box = oracle(lambda X: sublayer(module, params, X, answers=normalised), folded(module, params))
    message = jx.extract_heads(box, throw=False).message
    assert "jx.extract" in message
    assert "extract_heads" not in message
    assert jx.extract(box).model.output_norm.norm.kind == "rms"


@pytest.mark.parametrize("width", [2, 8])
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


def test_a_window_of_two_tokens_is_named():
    module, params = random_layer(16, 2, 0, "rms")
    box = oracle(lambda X: sublayer(module, params, X[:, -2:]), folded(module, params))
    assert "its last 2 tokens" in jx.extract(box, throw=False).message
