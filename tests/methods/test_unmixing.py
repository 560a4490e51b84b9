"""Unmixing from end to end, on NumPy black boxes that mostly share one shape and are short."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks import trust
from benchmarks.shipped_boxes import KINDS, sublayer
from benchmarks.sublayers import as_target, random_layer
from jax_extract.checkpoints.running.folding import folded
from jax_extract.methods.unmixing.method import typical_queries
from jax_extract_models import Rotary
from support import Counted

WIDTH, HEADS, LENGTH = 16, 2, 12


def target(norm="layer", positions="none", dtype="float64", hooks=(), limits=(), **options):
    layer, params = random_layer(WIDTH, options.pop("heads", HEADS), 0, norm, positions, **options)
    return of_params(layer, params, dtype, hooks, **dict(limits))


def of_params(layer, params, dtype="float64", hooks=(), max_length=LENGTH, **limits):
    box = Counted(lambda X: sublayer(layer, params, X, **dict(hooks)))
    truth = folded(layer, params)
    shape = {"width": truth.width, "outputs": truth.outputs, "dtype": dtype}
    return jx.Oracle.from_batched(box, **shape, max_length=max_length, **limits), truth, box


def error_of(result, truth):
    return jx.compare(result.model, truth, length=min(result.checked_length, 256))


@pytest.mark.parametrize(
    ("norm", "positions", "dtype", "length"),
    [
        (None, "none", "float32", LENGTH),
        ("layer", "rotary", "float32", None),
        ("rms", "partial rotary", "float32", LENGTH),
        (None, "ALiBi", "float64", LENGTH),
        ("layer", "T5's bias", "float64", 48),
        ("rms", "window", "float64", 48),
    ],
)
def test_norms_and_positions_need_no_hints(norm, positions, dtype, length, before_the_check):
    oracle, truth, box = target(norm, positions, dtype, limits={"max_length": length})
    result = jx.extract(oracle)
    within = {"float64": 1e-9, "float32": 1e-3}[dtype]
    assert (result.method, result.checked_length) == ("unmixing", length or 1024)
    assert error_of(result, truth) < min(within, 10 * result.error_estimate)
    assert result.model.describe() == truth.describe()
    assert result.queries + result.check_queries == len(box.lengths)
    assert result.tokens == sum(box.lengths)
    assert norm or before_the_check[0] <= 2 * WIDTH**0.5


@pytest.mark.parametrize(
    "options",
    [
        {"residual": True, "epsilon": 0.0, "window": 3},
        {"residual": True, "norm": None, "rotary": Rotary((np.pi / 2, 2.9, 2.9, 1e-3))},
        {"epsilon": 1e-12, "norm": "rms", "head_size": 2},
        {"epsilon": 0.5, "head_size": 7, "positions": "partial rotary"},
        {"head_size": 24, "positions": "partial rotary"},
        {"heads": 4, "key_heads": 2, "positions": "rotary", "out_features": 24},
        {"heads": 1, "head_size": 8, "out_features": 3},
        {"window": 255, "limits": {"max_length": 256}},
    ],
    ids=str,
)
def test_shapes_and_options_need_no_hints(options):
    oracle, truth, _ = target(**options)
    assert error_of(jx.extract(oracle), truth) < 1e-9


@pytest.mark.parametrize(
    ("part", "factor", "positions"),
    [("query", 30, "ALiBi"), ("query", 0.01, "none"), ("query", 0, "none"), ("out", 1e-4, "ALiBi")],
)
def test_a_head_that_is_sharp_soft_uniform_or_weak(part, factor, positions):
    layer, params = random_layer(WIDTH, HEADS, 1, "rms", positions)
    if part == "query":
        params[part]["kernel"][:, 0] *= factor
        params[part]["bias"][0] *= factor
    else:
        params[part]["kernel"][0] *= factor
    oracle, truth, _ = of_params(layer, params)
    assert error_of(jx.extract(oracle), truth) < 1e-8


def test_the_cost_is_foretold():
    result = jx.extract(target(dtype="float32")[0])
    spent = result.queries + result.check_queries
    assert 1 / 2 < spent / typical_queries(WIDTH, HEADS, 8, WIDTH, rotary=False) < 2
    assert typical_queries(WIDTH, HEADS, 8, 5, rotary=False) is None


@pytest.mark.parametrize(("part", "name"), [("norm", "scale"), ("value", "kernel")])
def test_a_huge_gain_in_the_norm_or_in_the_values_alone(part, name):
    layer, params = random_layer(WIDTH, HEADS, 0, "layer")
    params[part][name][3] *= 100
    oracle, truth, _ = of_params(layer, params)
    assert error_of(jx.extract(oracle, jx.Unmixing()), truth) < 1e-6


def test_heads_that_differ_only_in_their_bias_by_distance():
    layer, params = random_layer(WIDTH, HEADS, 0, "rms", "T5's bias", key_heads=1)
    params["query"] = {name: array[..., [0, 0], :] for name, array in params["query"].items()}
    oracle, truth, _ = of_params(layer, params)
    assert error_of(jx.extract(oracle), truth) < 1e-8


def test_a_bias_that_hides_the_last_token_and_the_far_ones():
    """As in T5, where one head all but ignores the last token, and another the far ones."""
    layer, params = random_layer(32, HEADS, 0, "rms", "T5's bias")
    params["relative_bias"][0, 0] = -13
    params["relative_bias"][:, 1] = np.linspace(5, -10, 32)
    oracle, truth, _ = of_params(layer, params, "float32", max_length=128)
    assert error_of(jx.extract(oracle), truth) < 1e-3


def test_a_limit_on_length_that_is_not_declared_is_found():
    def short(X):
        assert X.shape[1] <= 20
        return X

    options = {"hooks": {"tokens": short}, "limits": {"max_length": None}}
    oracle, truth, _ = target(positions="T5's bias", **options)
    result = jx.extract(oracle)
    assert result.checked_length == 20
    assert error_of(result, truth) < 1e-9 < 0.1 < jx.compare(result.model, truth)


@pytest.mark.parametrize(
    ("cap", "options"),
    [(2.0, {"norm": "rms", "positions": "rotary", "residual": True}), (4.0, {"head_size": 3})],
)
def test_a_cap_on_tokens_is_kept(cap, options):
    oracle, truth, box = target(**{"norm": None} | options, limits={"max_token_norm": cap})
    assert error_of(jx.extract(oracle, jx.Unmixing()), truth) < 1e-9
    assert box.largest <= cap


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_a_bare_layer_whose_natural_tokens_are_not_of_size_1(size):
    truth = target(None)[1].rescaled(np.full(WIDTH, 1 / size))
    oracle = jx.Oracle.from_batched(truth, width=WIDTH, outputs=WIDTH, max_length=LENGTH)
    assert error_of(jx.extract(oracle, jx.Unmixing()), truth) < 1e-9


def test_isolation_takes_over_a_bare_layer_that_cannot_be_unmixed():
    oracle, truth, box = target(None, head_size=1)
    result = jx.extract(oracle)
    assert (result.method, result.queries + result.check_queries) == ("isolation", len(box.lengths))
    assert error_of(result, truth) < 1e-9


def top_20(scores):
    return np.where(scores >= np.sort(scores, axis=2)[..., -20:][..., :1], scores, -1e30)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"out_features": 5}, "too_many_heads", "3 outputs a head"),
        ({"head_size": 1}, "unexplained_residual", "rank 1"),
        ({"hooks": {"scores": lambda s: s.clip(-1, 1)}}, "not_attention", "Clipped scores"),
        ({"hooks": {"sink": -6.0}, "out_features": 9}, "not_attention", "six outputs a head"),
        ({"hooks": {"scores": top_20}, "limits": {"max_length": 64}}, "not_attention", "top-k"),
        ({"hooks": {"answers": lambda y: y + 1e-4 * y**2}}, "not_attention", "nonlinear"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failures_behind_a_norm_name_their_cause(options, status, words):
    result = jx.extract(target(**options)[0], jx.Unmixing(), throw=False)
    assert result.status == status
    assert words in result.message


def test_rounding_that_hides_every_head_is_named():
    layer, params = random_layer(WIDTH, HEADS, 0, "rms", residual=True)
    params["out"]["kernel"] *= 1e-9
    result = jx.extract(of_params(layer, params, "float32")[0], jx.Unmixing(), throw=False)
    assert (result.status, "no head" in result.message) == ("insufficient_precision", True)


def test_rough_answers_under_a_tight_budget_give_an_honest_error():
    """One reading of everything takes about 5,000 queries, and the values could use up the rest."""
    oracle, truth, box = target(heads=4)
    result = jx.extract(oracle.with_noise(1e-3), jx.Unmixing(), max_queries=16_000, throw=False)
    assert len(box.lengths) <= 16_000
    assert jx.compare(result.model, truth, length=LENGTH) < 2 * result.error_estimate < 1


def test_a_budget_is_kept_and_a_journal_resumes(tmp_path):
    oracle, _, box = target(positions="rotary")
    whole = jx.extract(oracle)
    box.lengths.clear()
    short = jx.extract(oracle, max_queries=1500, journal=tmp_path, throw=False)
    assert short.status == "budget_spent"
    assert len(box.lengths) <= 1500
    resumed = jx.extract(oracle, journal=tmp_path)
    assert jx.compare(resumed.model, whole.model) < 1e-14
    assert resumed.diagnostics["replayed_queries"] > 500


@pytest.mark.parametrize(
    ("oracle", "words"),
    [
        (jx.Oracle.from_batched(np.sum, width=8), "readout='all'"),
        (jx.Oracle.from_batched(np.sum, width=3, outputs=8), "width of at least"),
        (jx.Oracle.from_mpmath(sum, width=8, outputs=8, digits=20), "floating-point"),
    ],
)
def test_black_boxes_that_unmixing_cannot_take_are_refused_before_any_query(oracle, words):
    with pytest.raises(ValueError, match=words):
        jx.extract(oracle, jx.Unmixing())


def test_the_check_tells_a_wrong_norm_or_position_from_the_right_one():
    layer, params = random_layer(WIDTH, HEADS, 0, "layer", "rotary")
    oracle, truth, _ = of_params(layer, params, "float32", max_length=128)
    assert jx.check(truth, oracle).ok
    wrong = [{"norm": "rms"}, {"norm": None}, {"epsilon": 2e-5}, {"residual": True}]
    wrong += [{"rotary": Rotary.geometric(8, base=9_000)}, {"window": 100}, {"alibi": True}]
    for changes in wrong:
        assert not jx.check(folded(layer.clone(**changes), params), oracle).ok, changes


def test_the_polish_reaches_a_tolerance_that_a_first_reading_misses():
    layer, params = random_layer(32, HEADS, 0, "layer", "T5's bias", head_size=8)
    oracle, truth, _ = of_params(layer, params, max_length=24)
    result = jx.extract(oracle.with_noise(3e-4), tolerance=2e-3)
    assert result.queries_by_stage["polish"] > 0
    assert error_of(result, truth) < min(2e-3, 2 * result.error_estimate)


def test_rotary_positions_from_answers_in_bfloat16():
    layer, params = random_layer(24, HEADS, 0, "rms", "rotary", head_size=6)
    oracle, truth, _ = of_params(layer, params, "bfloat16", max_length=24)
    assert error_of(jx.extract(oracle.rounded(bits=8), tolerance=3e-2), truth) < 3e-2


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "within"), [("bfloat16", 3e-2), ("float16", 1e-2)])
def test_flax_in_16_bits(dtype, within):
    oracle, truth = as_target(*random_layer(32, HEADS, 0, "layer"), dtype)
    assert jx.compare(jx.extract(oracle, tolerance=within).model, truth) < within


@pytest.mark.slow
@pytest.mark.parametrize("angle", [1.5e-4, 4e-4])
def test_a_rotation_too_slow_for_one_rough_score_to_show_is_not_overlooked(angle):
    options = {"head_size": 4, "rotary": Rotary((angle, angle)), "limits": {"max_length": None}}
    oracle, truth, _ = target(heads=1, **options)
    result = jx.extract(oracle.with_noise(2e-3), throw=False)
    error = jx.compare(result.model, truth)
    assert error < 1.5 * result.error_estimate
    assert error < 1e-2 or not result.ok


@pytest.mark.slow
def test_rounding_on_long_sequences_is_not_taken_for_positions():
    for seed in range(4):
        oracle, truth = as_target(*random_layer(6, HEADS, seed), "float64")
        assert jx.extract(oracle, seed=seed).model.describe() == truth.describe()


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2))])
@pytest.mark.parametrize("group", ["inside", "outside"])
def test_no_random_black_box_gets_a_wrong_verdict(group, seed):
    verdicts = [trust.judge(group, kind, seed) for kind in KINDS[group]]
    assert not any(each.wrong for each in verdicts)
    assert all(each.recovered for each in verdicts if each.due)
