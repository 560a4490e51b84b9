"""One number a query, behind a norm, positions or a cap. The black boxes are NumPy."""

import types

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.shipped_boxes import sublayer
from benchmarks.sublayers import random_layer
from jax_extract.checkpoints.running.folding import folded
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View
from jax_extract.methods.by_value.gradients import _is_gradient
from jax_extract.methods.by_value.method import typical_queries
from jax_extract.model.canonical import read_out
from jax_extract.survey.norm import find_norm
from jax_extract_models import Rotary
from support import Counted

WIDTH, LENGTH = 20, 12


def target(norm="layer", positions="none", dtype="float64", hooks=(), limits=(), seed=0, **options):
    layer, params = random_layer(WIDTH, options.pop("heads", 2), seed, norm, positions, **options)
    return of_params(layer, params, dtype, hooks, **dict(limits))


def of_params(layer, params, dtype, hooks=(), max_length=LENGTH, **limits):
    box = Counted(lambda X: sublayer(layer, params, X, **dict(hooks))[:, 0])
    oracle = jx.Oracle.from_batched(box, width=WIDTH, dtype=dtype, max_length=max_length, **limits)
    return oracle, read_out(folded(layer, params), np.eye(WIDTH)[0]), box


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "rms", "dtype": "float32"},
        {"positions": "rotary", "dtype": "float32", "limits": {"max_length": 256}},
        {"positions": "ALiBi", "norm": "rms", "residual": True, "epsilon": 0.0},
        {"positions": "T5's bias"},
        {"norm": None, "window": 5},
        {"positions": "partial rotary", "norm": None},
        {"heads": 1},
        {"heads": 3, "head_size": 4, "key_heads": 1},
    ],
    ids=str,
)
def test_norms_positions_and_shapes_need_no_hints(options):
    oracle, truth, box = target(**options)
    result = jx.extract(oracle)
    error = jx.compare(result.model, truth, length=result.checked_length)
    assert (result.method, result.model.norm) == ("by-value", truth.norm)
    assert error < min(1e-3 if "dtype" in options else 1e-8, 10 * result.error_estimate)
    assert result.queries + result.check_queries == len(box.lengths)
    assert result.queries < typical_queries(WIDTH, truth.heads, WIDTH // truth.heads)


@pytest.mark.parametrize("rounding", [0, 1])
def test_slopes_that_are_only_rounding_are_no_gradient(rounding):
    """In float32 they can be zero, or the same single step of rounding each time."""
    step = 0.01
    found = rounding / step * np.eye(4)[:1]
    sphere = types.SimpleNamespace(step=step, slopes=lambda *asked: asked[-1] @ found.T)
    assert not _is_gradient(sphere, found, None, None)
    found = 100 / step * np.eye(4)[:1]
    assert _is_gradient(sphere, found, None, None)


def test_no_cost_is_foretold_for_too_many_heads():
    assert typical_queries(WIDTH, 8, 2) is None


def test_a_bare_layer_under_a_cap_gets_natural_tokens():
    cap = 1.06 * WIDTH**0.5
    oracle, truth, box = target(None, dtype="float32", limits={"max_token_norm": cap})
    result = jx.extract(oracle)
    assert (result.method, box.largest <= cap) == ("by-value", True)
    assert jx.compare(result.model, truth) < 1e-3


def test_a_budget_under_a_cap_is_used_to_reach_the_noise():
    oracle, truth, _ = target(None, dtype="float32", limits={"max_token_norm": WIDTH**0.5})
    first, finished = (
        jx.extract(oracle, max_queries=20_000, tolerance=each) for each in (1e-3, None)
    )
    assert (first.method, finished.method) == ("by-value", "fit")
    assert jx.compare(finished.model, truth) < min(1e-6, jx.compare(first.model, truth) / 3)


@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_one_number_tells_the_two_norms_apart(norm):
    for seed in range(12):
        view = View.of(Meter(target(norm, dtype="float32", seed=seed)[0], None, seed=seed))
        assert find_norm(view, np.random.default_rng(seed)).norm.kind == norm


@pytest.mark.parametrize(
    ("offset", "status"), [(100, "recovered"), (1000, "insufficient_precision")]
)
def test_a_slow_rotation_under_the_noise_is_found_or_claimed_as_an_error(offset, status):
    layer, params = random_layer(WIDTH, 2, 1, "rms", head_size=4, rotary=Rotary((1.2e-4,)))
    params["out"]["bias"] += offset  # It uses up the answers' digits.
    oracle, truth, _ = of_params(layer, params, "float32", max_length=256)
    result = jx.extract(oracle, jx.IsolationByValue(), throw=False, seed=1)
    assert result.status == status
    assert jx.compare(result.model, truth) < (1e-2 if result.ok else 2 * result.error_estimate)
    assert result.model.positions or not result.ok


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"heads": 10}, "too_many_heads", "no proof that the model is safe"),
        ({"hooks": {"scores": lambda s: 5 * np.tanh(s / 5)}}, "unexplained_residual", "capped"),
    ],
    ids=["too many heads", "capped scores"],
)
def test_a_failure_names_its_cause(options, status, words):
    result = jx.extract(target(**options)[0], jx.IsolationByValue(), throw=False)
    assert (result.status, words in result.message) == (status, True), result.message


@pytest.mark.parametrize(
    ("oracle", "words"),
    [
        (jx.Oracle.from_batched(np.sum, width=WIDTH, outputs=3), "one number"),
        (jx.Oracle.from_batched(np.sum, width=4), "width"),
        (jx.Oracle.from_mpmath(sum, width=WIDTH, digits=20), "floating-point"),
    ],
)
def test_it_says_what_it_cannot_read(oracle, words):
    with pytest.raises(ValueError, match=words):
        jx.extract(oracle, jx.IsolationByValue())
