"""Unmixing from end to end. The black boxes are NumPy, apart from a few that must be Flax."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks import trust
from benchmarks.shipped_boxes import KINDS, sublayer
from benchmarks.sublayers import NORMS, POSITIONS, as_target, random_layer
from jax_extract.checkpoints.running.folding import folded
from jax_extract.numerics import kernels
from jax_extract_models import Rotary
from support import Counted

WIDTH, HEADS = 16, 2


def target(norm="layer", positions="none", dtype="float64", hooks=(), limits=(), **options):
    layer, params = random_layer(WIDTH, options.pop("heads", HEADS), 0, norm, positions, **options)
    return of_params(layer, params, dtype, hooks, limits)


def of_params(layer, params, dtype="float64", hooks=(), limits=()):
    box, truth = Counted(lambda X: sublayer(layer, params, X, **dict(hooks))), folded(layer, params)
    shape = {"width": truth.width, "outputs": truth.outputs, "dtype": dtype}
    return jx.Oracle.from_batched(box, **shape, **dict(limits)), truth, box


@pytest.mark.parametrize(("dtype", "within"), [("float64", 1e-9), ("float32", 1e-3)])
@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("norm", NORMS)
def test_each_norm_with_each_kind_of_position(norm, positions, dtype, within, before_the_check):
    oracle, truth, box = target(norm, positions, dtype)
    result = jx.extract(oracle)
    assert (result.method, result.model.norm, result.checked_length) == ("unmixing", norm, 1024)
    assert jx.compare(result.model, truth) < min(within, 10 * result.error_estimate)
    assert result.model.describe() == truth.describe()
    assert (result.queries + result.check_queries, result.tokens) == (
        len(box.lengths),
        sum(box.lengths),
    )
    assert norm or before_the_check[0] <= 2 * WIDTH**0.5


@pytest.mark.parametrize(
    "options",
    [
        {"residual": True},
        {"residual": True, "norm": None, "positions": "rotary"},
        {"epsilon": 0.0},
        {"epsilon": 1e-12, "norm": "rms"},
        {"epsilon": 0.5},
        {"heads": 4, "key_heads": 2, "positions": "rotary", "out_features": 24},
        {"head_size": 2},
        {"head_size": 7, "positions": "partial rotary"},
        {"head_size": 24, "positions": "partial rotary"},
        {"rotary": Rotary((np.pi / 2, 2.9, 2.9, 1e-3))},
        {"window": 3},
        {"window": 255, "positions": "rotary"},
        {"heads": 1, "head_size": 8, "out_features": 3},
    ],
    ids=str,
)
def test_shapes_and_options_need_no_hints(options):
    oracle, truth, _ = target(**options)
    assert jx.compare(jx.extract(oracle).model, truth) < 1e-9


@pytest.mark.parametrize(
    ("part", "factor"), [("query", 30), ("query", 0.01), ("query", 0), ("out", 1e-4)]
)
@pytest.mark.parametrize("positions", ["none", "ALiBi"])
def test_a_head_that_is_sharp_soft_uniform_or_weak(part, factor, positions):
    layer, params = random_layer(WIDTH, 3, 1, "rms", positions)
    if part == "query":
        params[part]["kernel"][:, 0] *= factor
        params[part]["bias"][0] *= factor
    else:
        params[part]["kernel"][0] *= factor
    oracle, truth, _ = of_params(layer, params)
    assert jx.compare(jx.extract(oracle).model, truth) < 1e-8


def test_heads_that_differ_only_in_their_bias_by_distance():
    layer, params = random_layer(WIDTH, 2, 0, "rms", "T5's bias", key_heads=1)
    params["query"] = {name: array[..., [0, 0], :] for name, array in params["query"].items()}
    oracle, truth, _ = of_params(layer, params)
    assert jx.compare(jx.extract(oracle).model, truth) < 1e-8


def test_a_bias_that_hides_the_last_token_and_the_far_ones():
    """As in T5, where one head all but ignores the last token, and another the far ones."""
    layer, params = random_layer(32, 2, 0, "rms", "T5's bias")
    params["relative_bias"][0, 0] = -13
    params["relative_bias"][:, 1] = np.linspace(5, -10, 32)
    oracle, truth, _ = of_params(layer, params, "float32")
    assert jx.compare(jx.extract(oracle).model, truth) < 1e-3


@pytest.mark.parametrize(("dtype", "within"), [("bfloat16", 3e-2), ("float16", 1e-2)])
def test_flax_in_16_bits(dtype, within):
    oracle, truth = as_target(*random_layer(32, 2, 0, "layer"), dtype)
    assert jx.compare(jx.extract(oracle, tolerance=within).model, truth) < within


def test_the_compiled_kernels_give_what_numpy_gives(monkeypatch, compilations):
    oracle, truth, _ = target(positions="none", limits={"max_length": 6})
    monkeypatch.setattr(kernels, "_repays_compiling", lambda flops: True)
    assert jx.compare(jx.extract(oracle).model, truth) < 1e-9
    assert {"jit(_solve)", "jit(_given)", "jit(_split)"} <= set(compilations)


@pytest.mark.parametrize("declared", [True, False])
def test_a_black_box_that_takes_only_short_sequences(declared):
    def short(X):
        assert X.shape[1] <= 20
        return X

    limits = {"max_length": 20} if declared else {}
    oracle, truth, _ = target(positions="T5's bias", hooks={"tokens": short}, limits=limits)
    result = jx.extract(oracle)
    assert result.checked_length == 20
    assert jx.compare(result.model, truth, length=20) < 1e-9 < 0.1 < jx.compare(result.model, truth)


@pytest.mark.parametrize("norm", [None, "rms"])
def test_a_cap_under_the_natural_size(norm):
    oracle, truth, box = target(norm, "rotary", limits={"max_token_norm": 2.0}, residual=True)
    assert jx.compare(jx.extract(oracle).model, truth) < 1e-8
    assert box.largest <= 2


@pytest.mark.parametrize("sharpness", [0.1, 1, 5])
def test_directions_beyond_the_core_are_read_under_a_tight_cap(sharpness):
    layer, params = random_layer(WIDTH, HEADS, 0, head_size=3)
    params["query"]["kernel"] *= sharpness
    oracle, truth, box = of_params(layer, params, limits={"max_token_norm": WIDTH**0.5})
    assert jx.compare(jx.extract(oracle, jx.Unmixing()).model, truth) < 1e-9
    assert box.largest <= WIDTH**0.5


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_a_bare_layer_whose_natural_tokens_are_not_of_size_1(size):
    truth = target(None)[1].rescaled(np.full(WIDTH, 1 / size))
    result = jx.extract(jx.Oracle.from_batched(truth, width=WIDTH, outputs=WIDTH), jx.Unmixing())
    assert jx.compare(result.model, truth) < 1e-9


@pytest.mark.parametrize("options", [{"out_features": 5}, {"head_size": 1}], ids=str)
def test_isolation_takes_over_a_bare_layer_that_cannot_be_unmixed(options):
    oracle, truth, box = target(None, **options)
    result = jx.extract(oracle)
    assert (result.method, result.queries + result.check_queries) == ("isolation", len(box.lengths))
    assert jx.compare(result.model, truth) < 1e-9


def top_20(scores):
    return np.where(scores >= np.sort(scores, axis=2)[..., -20:][..., :1], scores, -1e30)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"out_features": 5}, "too_many_heads", "3 outputs a head"),
        ({"head_size": 1}, "unexplained_residual", "rank 1"),
        ({"hooks": {"scores": lambda s: 50 * np.tanh(s / 50)}}, "not_attention", "Capped scores"),
        (
            {"hooks": {"vectors": lambda z: z / np.linalg.norm(z, axis=-1, keepdims=True)}},
            "not_attention",
            "normalised queries",
        ),
        ({"hooks": {"sink": -6.0}}, "not_attention", "sinks"),
        ({"hooks": {"scores": top_20}}, "not_attention", "top-k"),
        ({"hooks": {"answers": lambda y: y + 1e-4 * y**2}}, "not_attention", "nonlinear"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failures_behind_a_norm_name_their_cause(options, status, words):
    result = jx.extract(target(**options)[0], jx.Unmixing(), throw=False)
    assert result.status == status
    assert words in result.message


def test_a_budget_is_kept_and_a_journal_resumes(tmp_path):
    oracle, _, box = target(positions="rotary")
    whole = jx.extract(oracle)
    box.lengths.clear()
    short = jx.extract(oracle, max_queries=1500, journal=tmp_path, throw=False)
    assert short.status == "budget_spent"
    assert len(box.lengths) <= 1500
    resumed = jx.extract(oracle, journal=tmp_path)
    assert jx.compare(resumed.model, whole.model) < 1e-14
    assert resumed.diagnostics["replayed_queries"] > 1000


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


@pytest.mark.parametrize(
    "wrong",
    [
        {"norm": "rms"},
        {"norm": None},
        {"epsilon": 2e-5},
        {"rotary": Rotary.geometric(8, base=9_000)},
        {"window": 100},
        {"alibi": True},
        {"residual": True},
    ],
    ids=str,
)
def test_the_check_tells_a_wrong_norm_or_position_from_the_right_one(wrong):
    layer, params = random_layer(WIDTH, HEADS, 0, "layer", "rotary")
    oracle, truth, _ = of_params(layer, params, "float32")
    other = folded(layer.clone(**wrong), params)
    assert jx.compare(other, truth) > 1e-2
    assert (jx.check(truth, oracle).ok, jx.check(other, oracle).ok) == (True, False)


@pytest.mark.parametrize(
    ("group", "kind"), [(g, kind) for g in ("inside", "outside") for kind in KINDS[g]]
)
def test_random_black_boxes_are_recovered_or_refused(group, kind):
    verdicts = [trust.judge(group, kind, seed) for seed in range(3)]
    assert not any(each.wrong for each in verdicts)
    assert all(each.recovered for each in verdicts if each.due)


@pytest.mark.parametrize("positions", ["none", "partial rotary", "T5's bias"])
def test_the_polish_reaches_a_tolerance_that_a_first_reading_misses(positions):
    layer, params = random_layer(32, 2, 0, "layer", positions, head_size=8)
    oracle, truth, _ = of_params(layer, params, limits={"max_length": 24})
    result = jx.extract(oracle.with_noise(3e-4), tolerance=2e-3)
    assert result.queries_by_stage["polish"] > 0
    assert jx.compare(result.model, truth, length=24) < min(2e-3, 2 * result.error_estimate)


def test_rotary_positions_from_answers_in_bfloat16():
    layer, params = random_layer(24, 2, 0, "rms", "rotary", head_size=6)
    oracle, truth, _ = of_params(layer, params, "bfloat16", limits={"max_length": 24})
    result = jx.extract(oracle.rounded(bits=8), tolerance=5e-2)
    assert jx.compare(result.model, truth, length=24) < 3e-2


@pytest.mark.parametrize("angle", [1.5e-4, 4e-4])
def test_a_rotation_too_slow_for_one_rough_score_to_show_is_not_overlooked(angle):
    oracle, truth, _ = target(heads=1, head_size=4, rotary=Rotary((angle, angle)))
    result = jx.extract(oracle.with_noise(2e-3), throw=False)
    error = jx.compare(result.model, truth)
    assert error < 1.5 * result.error_estimate
    assert error < 1e-2 or not result.ok


@pytest.mark.parametrize("seed", range(4))
def test_rounding_on_long_sequences_is_not_taken_for_positions(seed):
    oracle, truth = as_target(*random_layer(6, 2, seed), "float64")
    assert jx.extract(oracle, seed=seed).model.describe() == truth.describe()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("seed", range(3))
def test_a_bare_layer_meets_the_aim_that_isolation_has(seed, dtype):
    oracle, truth, _ = of_params(*random_layer(WIDTH, 4, seed), dtype)
    assert jx.compare(jx.extract(oracle).model, truth) < {"float64": 1e-9, "float32": 1e-3}[dtype]
