"""Normalised queries and keys, capped scores, sinks and a norm after the layer, from end to end."""

import functools

import jax
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.sublayers import PARTS, random_layer
from jax_extract.checkpoints.running.folding import folded
from jax_extract.model.formula import Factored
from jax_extract.model.nonlinear import NonlinearScores
from jax_extract_models import Rotary

LENGTH = 20
SANDWICH = "norms within heads, in a sandwich"
WORDS = {
    "norms within heads": "queries and keys normalised within heads",
    "norms across heads": "queries and keys normalised across heads",
    "a cap of 50": "scores capped at 50",
    "sinks": "a sink in each head",
    "post-norm": "followed by LayerNorm",
    "sandwich": "and then a residual connection",
    SANDWICH: "within heads, followed by RMSNorm",
}


def truth_of(part, seed=0, biases=1, **options):
    """tests/models holds this formula to Flax and to mpmath. In NumPy it compiles nothing."""
    options = {"positions": "rotary", "head_size": 6, **PARTS[part], **options}
    layer, params = random_layer(16, 2, seed, **options)
    for name in ("query", "key", "value", "out"):
        params[name]["bias"] *= biases
    return folded(layer, params)


def box(function, dtype="float64"):
    shape = {"width": 16, "outputs": 16, "dtype": dtype, "max_length": LENGTH}
    return jx.Oracle.from_batched(lambda X: function(X).astype(dtype), **shape)


@functools.cache
def recovered(part):
    return jx.extract(box(truth_of(part)))


@pytest.mark.parametrize("part", WORDS)
def test_each_part_is_found_and_named_with_no_hints(part):
    result, truth = recovered(part), truth_of(part)
    assert jx.compare(result.model, truth, length=LENGTH) < 1e-8
    assert WORDS[part] in result.model.describe()
    for name in ("nonlinear", "sinks", "output_norm"):
        assert bool(getattr(result.model, name)) == bool(getattr(truth, name))


@pytest.mark.parametrize(
    ("part", "options"),
    [
        (SANDWICH, {"biases": 0, "key_heads": 1}),
        ("sandwich", {"norm": None, "qk_norm": "all", "biases": 0}),
        ("norms within heads", {"norm": "layer", "positions": "none", "head_size": 5}),
        ("norms within heads", {"norm": None, "biases": 0}),
        ("sinks", {"norm": None, "residual": True, "positions": "window", "window": 7}),
        pytest.param("sinks", {"qk_norm": "head", "norm": "layer"}, marks=pytest.mark.slow),
        pytest.param("a cap of 5", {"qk_norm": "head"}, marks=pytest.mark.slow),
        pytest.param("a cap of 5", {"positions": "none", "norm": None}, marks=pytest.mark.slow),
    ],
)
def test_mixtures_in_float32(part, options):
    truth = truth_of(part, **options)
    result = jx.extract(box(truth, "float32"))
    assert jx.compare(result.model, truth, length=LENGTH) < min(2e-3, 10 * result.error_estimate)


def test_scores_that_are_lost_in_the_noise_do_not_spoil_the_norms():
    truth = truth_of("norms across heads")
    keys, queries = truth.score_factors
    sharp = truth.but(score_factors=Factored(keys, 2 * queries))
    assert jx.compare(jx.extract(box(sharp, "float32")).model, sharp, length=LENGTH) < 2e-3


def test_a_cap_that_is_never_reached_is_left_out():
    truth = truth_of("a cap of 50", score_cap=1e6)
    result = jx.extract(box(truth, "float32"))
    assert result.model.is_plain
    assert jx.compare(result.model, truth, length=LENGTH) < 2e-3


def test_dimensions_that_do_not_turn_are_reported():
    truth = truth_of("norms within heads", rotary=Rotary((0.7,)))
    words = jx.extract(box(truth)).model.describe()
    assert "rotary positions on 2 dimensions (the other 4 do not turn)" in words


def test_a_residual_connection_within_a_norm_comes_back_as_the_identity():
    assert np.allclose(recovered("post-norm").model.skip, np.eye(16) - 1 / 16)


def test_a_budget_that_ends_the_search_for_a_part_is_the_cause():
    result = jx.extract(box(truth_of("post-norm")), jx.Unmixing(), max_queries=900, throw=False)
    assert result.status == "budget_spent"
    assert "a norm after the layer could explain" in result.message


def moved(model, path, share):
    """Returns the model with one leaf changed at random by a share of its size."""

    def change(at, leaf):
        is_chosen = jax.tree_util.keystr(at) == path
        return leaf * (1 + is_chosen * share * np.random.default_rng(0).normal(size=np.shape(leaf)))

    return jax.tree_util.tree_map_with_path(change, model)


@pytest.mark.parametrize(
    ("part", "path"),
    [
        (SANDWICH, ".nonlinear.key_norm.factors"),
        (SANDWICH, ".nonlinear.query_norm.factors"),
        (SANDWICH, ".nonlinear.key_bias"),
        (SANDWICH, ".output_norm.gain"),
        (SANDWICH, ".positions.angles"),
        (SANDWICH, ".value_factors.left"),
        ("sinks", ".sinks.scoring"),
        ("sinks", ".sinks.values"),
        ("post-norm", ".output_norm.shift"),
        ("post-norm", ".score_factors.right"),
    ],
)
def test_the_check_and_compare_see_an_error_in_any_part(part, path):
    truth = truth_of(part)
    wrong = moved(truth, path, 0.2)
    assert jx.check(truth, box(truth)).ok
    assert jx.compare(wrong, truth, length=LENGTH) > 1e-2
    assert not jx.check(wrong, box(truth)).ok


def test_the_check_sees_a_wrong_cap_and_a_missing_one():
    truth = truth_of("a cap of 5")
    for cap in (6.0, None):
        wrong = truth.but(nonlinear=NonlinearScores(truth.key_bias, cap=cap))
        assert jx.compare(wrong, truth) > 1e-2
        assert not jx.check(wrong, box(truth)).ok


def test_a_black_box_that_departs_on_some_inputs_is_refused_as_exposed():
    truth = truth_of("sandwich")
    result = jx.extract(box(lambda X: truth(X[:, ::2] if X.shape[1] == 16 else X)), throw=False)
    assert not result.ok
    assert "safe" in result.message


@pytest.mark.parametrize(
    "part", [SANDWICH, "norms across heads", "a cap of 50", "sinks", "post-norm"]
)
def test_a_result_is_stored_and_exported_whole(part, tmp_path):
    result = recovered(part)
    result.save(tmp_path / "result")
    loaded = jx.load(tmp_path / "result")
    X = np.random.default_rng(0).normal(size=(3, 5, 16))
    assert np.array_equal(loaded.model(X), result.model(X))
    # An export is kept only if Flax gives the result's answers.
    assert jx.export(loaded, tmp_path / "flax").module.endswith("RecoveredAttention")


def test_a_model_with_every_part_has_gradients():
    truth = truth_of(SANDWICH, score_cap=5.0, sinks=True)
    X = np.random.default_rng(0).normal(size=(3, 5, 16))
    with jax.enable_x64(True):
        assert np.allclose(jax.jit(lambda model: model(X))(truth), truth(X))
        slopes = jax.jit(jax.grad(lambda model: (model(X) ** 2).sum()))(truth)
    slopes = jax.device_get(slopes)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))
    assert slopes.sinks.scoring.any()
    assert slopes.nonlinear.cap != 0
