"""Nothing wrong is `ok`, and a failure names its true cause."""

import itertools

import numpy as np
import pytest

import jax_extract as jx
from benchmarks import trust
from benchmarks.boxes import layer
from benchmarks.targets import HARD, arrays_of, gaussian
from jax_extract.model.canonical import replace
from support import Counted, batched, exact, numpy_box

RNG = np.random.default_rng(0)
BOX = jx.Attention(RNG.normal(size=(2, 8, 8)) / 8, RNG.normal(size=(2, 8)))
ANSWER = numpy_box(BOX)


def attempt(fn, width=8, dtype="float64", **options):
    return jx.extract(jx.Oracle.from_batched(fn, width=width, dtype=dtype, **options), throw=False)


def in_its_dtype(model, **hooks):
    return lambda X: layer(model, X, **hooks)


def near(gap, sign=1):
    """BOX's first head, and one `gap` away with the other's v, or with the opposite of its own."""
    W = np.stack([BOX.W[0], BOX.W[0] + gap * BOX.W[1]])
    return jx.Attention(W, BOX.v if sign == 1 else [BOX.v[0], -BOX.v[0]])


@pytest.mark.parametrize(
    ("group", "kind"), [(g, k) for g, kinds in trust.KINDS.items() for k in kinds]
)
def test_a_sample_of_the_trust_benchmark(group, kind):
    verdict = trust.judge(group, kind, seed=100)
    assert not verdict.wrong
    assert verdict.recovered or not verdict.due


@pytest.mark.parametrize("window", [2, 16, 32, 64, 255])
def test_a_window_is_named_and_recovered_within_it(window):
    def windowed(X):
        return ANSWER(X[:, -window:])

    result = attempt(windowed)
    assert result.status is jx.Status.NOT_ATTENTION
    assert f"its last {window} tokens" in result.message
    assert attempt(windowed, max_length=window).ok == (window > 2)


def test_top_k_attention_is_named():
    def top_16(scores):
        return np.where(scores >= np.sort(scores, axis=2)[..., -16:][..., :1], scores, -np.inf)

    result = attempt(in_its_dtype(BOX, scores=top_16))
    assert result.status is jx.Status.NOT_ATTENTION
    assert "up to 16 tokens, and not on" in result.message


@pytest.mark.parametrize("outlier", [1e4, 1e2, 1e-4])
@pytest.mark.parametrize("values_too", [False, True])
def test_outlier_dimensions_are_right_in_both_units(outlier, values_too):
    s = np.append(outlier, np.ones(7))
    truth = BOX.rescaled(s) if values_too else replace(BOX, W=BOX.W * np.outer(s, s))
    result = attempt(in_its_dtype(truth), dtype="float32")
    assert result.ok or (outlier < 1 and not values_too)  # That v drowns all the others.
    if result.ok:
        X = np.random.default_rng(1).normal(size=(200, 5, 8)) / s
        assert np.std(result.model(X) - truth(X)) < 1e-3 * np.std(truth(X))
        assert jx.compare(result.model, truth) <= min(1e-2, 10 * result.error_estimate)


@pytest.mark.parametrize("size", [1e2, 1e5])
def test_w_cannot_hide_an_error_in_a_far_smaller_matrix(size):
    truth = gaussian(4, 2, 0, biases=True).rescaled(np.full(4, 1 / size))
    wrong = replace(truth, W=truth.W * 1.1)
    assert jx.compare(wrong, truth) < 1e-2
    assert not jx.check(wrong, batched(truth)).ok
    found = jx.extract(batched(truth, dtype="float32")).model
    assert jx.compare(*(model.rescaled(np.full(4, size)) for model in (found, truth))) < 1e-3


def test_interpolation_is_judged_in_balanced_units_too():
    s = np.append(1e3, np.ones(7))
    truth = BOX.of_heads([0]).rescaled(s)
    oracle = jx.Oracle.from_batched(in_its_dtype(truth), width=8, dtype="float32")
    result = jx.extract(oracle, jx.Interpolation(heads=1), throw=False)
    assert (
        jx.compare(result.model, truth)
        < 1e-2
        < jx.compare(*(m.rescaled(1 / s) for m in (result.model, truth)))
    )
    assert result.status is jx.Status.INSUFFICIENT_PRECISION


@pytest.mark.parametrize("offset", [1e7, 1e9, 1e14])
def test_an_offset_that_drowns_the_heads_is_a_failure(offset):
    result = attempt(in_its_dtype(replace(BOX, offset=offset)), dtype="float32")
    assert result.status is jx.Status.INSUFFICIENT_PRECISION


def test_heads_closer_than_the_noise_fall_under_the_stated_resolution():
    result = attempt(in_its_dtype(near(1e-8)), dtype="float32")
    assert (result.ok, result.model.heads) == (True, 1)
    assert 1e-8 < result.resolution < 1
    assert f"closer than {result.resolution:.1e} may have been merged" in result.message


@pytest.mark.parametrize("gap", [1e-3, 1e-4, 1e-5])
def test_close_heads_are_parted(gap):
    result = attempt(numpy_box(near(gap)))
    assert result.ok
    assert jx.compare(result.model, near(gap)) < gap / 10


@pytest.mark.parametrize(("gap", "sign"), [(1e-8, 1), (1e-4, -1)])
def test_heads_that_are_too_close_are_recovered_or_named(gap, sign):
    result = attempt(numpy_box(near(gap, sign)))
    assert (
        jx.compare(result.model, near(gap, sign)) < 1e-2
        if result.ok
        else "too close to part at" in result.message
    )


@pytest.mark.parametrize("stage", ["tokens", "answers"])
def test_a_clip_is_found_and_the_run_goes_on_under_it(stage):
    result = attempt(in_its_dtype(BOX, **{stage: lambda a: np.clip(a, -1e3, 1e3)}))
    assert result.ok
    assert jx.compare(result.model, BOX) < 1e-9
    assert "clips" in result.message
    assert 30 < result.diagnostics["token_cap"] < 1e3


def dropout(X, rate, rng=np.random.default_rng(0)):  # noqa: B008
    return ANSWER(X * (rng.random(X.shape) > rate) / (1 - rate))


def drifting(X, calls=itertools.count()):  # noqa: B008
    return ANSWER(X) * (1 + 1e-4 * next(calls))


def batch_second(X):
    """What PyTorch computes with batch_first=False: attention along the batch."""
    return ANSWER(np.stack([np.roll(X[:, -1], -1 - k, axis=0) for k in range(len(X))]))


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (in_its_dtype(BOX, tokens=lambda X: np.clip(X, -3, 3)), "clips"),
        (lambda X: 4 * np.round(ANSWER(X) / 4), "rounded"),
        (batch_second, "rest of its batch"),
        (lambda X: dropout(X, 0.1), "the same query gets different answers"),
        (lambda X: dropout(X, 0.01), "the same query gets different answers"),
        (drifting, "drifts"),
        (in_its_dtype(BOX, sink=0.0), "sinks"),
        (lambda X: np.tanh(ANSWER(X)), "nonlinearity"),
    ],
)
def test_a_failure_names_its_true_cause(fn, words):
    result = attempt(fn)
    assert not result.ok
    assert words in result.message
    assert "LayerNorm" not in result.message


def test_a_norm_is_read_on_a_wide_layer_whose_keys_span_its_values():
    def normed(X):
        return ANSWER((X / np.sqrt(np.mean(X**2, axis=2, keepdims=True) + 1e-6))[..., :8])

    result = attempt(lambda X: normed(X) + X[:, -1, 0], width=130)
    assert (result.ok, result.model.norm) == (True, "rms")
    corner = jx.Attention(result.model.W[:, :8, :8], result.model.v[:, :8])
    assert jx.compare(corner, BOX) < 1e-8


def test_one_decimal_is_no_defence():
    assert jx.compare(attempt(lambda X: np.round(ANSWER(X), 1)).model, BOX) < 1e-2


def test_int8_activations_take_isolation_bounded_work():
    def quantised(X):
        step = np.maximum(abs(X).max(axis=2, keepdims=True), 1e-30) / 127
        return np.round(X / step) * step

    box = Counted(in_its_dtype(gaussian(24, 3, 0), tokens=quantised))
    result = jx.extract(jx.Oracle.from_batched(box, width=24), jx.Isolation(), throw=False)
    assert result.status is jx.Status.INSUFFICIENT_PRECISION
    assert len(box.lengths) < 50_000


TRUTH = HARD["one v ÷ 100"](gaussian(5, 3, 0, biases=True))


def nudged(model, size):
    rng = np.random.default_rng(0)
    return replace(
        model, **{n: a * (1 + size * rng.normal(size=a.shape)) for n, a in arrays_of(model).items()}
    )


@pytest.mark.parametrize("size", [0, 1e-8, 1e-5])
def test_check_accepts_a_good_model_and_estimates_its_error(size):
    model, box = nudged(TRUTH, size), Counted(numpy_box(TRUTH))
    result = jx.check(model, jx.Oracle.from_batched(box, width=5))
    assert (result.ok, result.model, result.checked_length) == (True, model, 1024)
    assert jx.compare(model, TRUTH) <= result.error_estimate <= 1e3 * size + 1e-10
    assert (result.queries, result.check_queries) == (0, len(box.lengths))


@pytest.mark.parametrize(
    "model",
    [
        nudged(TRUTH, 3e-2),
        replace(TRUTH, W=TRUTH.W * np.array([1.1, 1, 1])[:, None, None]),
        replace(TRUTH.of_heads([1, 2]), skip=TRUTH.skip + TRUTH.v[0]),
        replace(
            TRUTH.of_heads([0, 1, 2, 2]),
            v=TRUTH.v[[0, 1, 2, 2]] * [[1], [1], [0.5], [0.5]],
            W=TRUTH.W[[0, 1, 2, 2]] + 1e-9 * np.arange(4)[:, None, None],
        ),
        replace(TRUTH, W=TRUTH.W * np.nan),
    ],
)
def test_check_refuses_a_wrong_model(model):
    assert not jx.check(model, batched(TRUTH)).ok
    with pytest.raises(jx.ExtractionError):
        jx.check(model, batched(TRUTH), throw=True)


def test_check_sees_a_missing_head_far_under_the_tolerance():
    faint = replace(TRUTH, v=TRUTH.v * [[1e-3], [1], [1]])
    without = replace(faint.of_heads([1, 2]), skip=faint.skip + faint.v[0])
    assert jx.check(without, batched(faint)).status is jx.Status.UNEXPLAINED_RESIDUAL


def test_check_uses_the_users_own_inputs(tmp_path):
    def with_a_trigger(X):
        return numpy_box(TRUTH)(X) + 5 * (X[:, 0, 0] == 7)

    oracle, rng = jx.Oracle.from_batched(with_a_trigger, width=5), np.random.default_rng(0)
    inputs = [rng.normal(size=(300, 5)), rng.normal(size=(6, 4, 5))]
    result = jx.check(TRUTH, oracle, inputs)
    assert (result.ok, result.checked_length) == (True, 1024)
    result.save(tmp_path / "R")
    assert jx.load(tmp_path / "R").checked_length == 1024
    inputs[1][0, 0, 0] = 7
    assert not jx.check(TRUTH, oracle, inputs=inputs[1]).ok


def test_check_takes_every_kind_of_model():
    rng = np.random.default_rng(0)
    network = jx.Transformer(TRUTH.W, rng.normal(size=4), rng.normal(size=(4, 3, 5)))
    other = jx.Transformer(
        TRUTH.W, network.a * [1, 1, 1, -1], network.b * np.array([1, 1, 1, -1])[:, None, None]
    )
    assert [jx.check(m, jx.Oracle.from_batched(network, width=5)).ok for m in (network, other)] == [
        True,
        False,
    ]
    wide = jx.Attention(TRUTH.W, rng.normal(size=(3, 5, 4)))
    wrong = replace(wide, v=wide.v * [1, 1, 1, 1.2])
    assert [
        jx.check(m, jx.Oracle.from_batched(wide, width=5, outputs=4)).ok for m in (wide, wrong)
    ] == [True, False]
    assert jx.check(gaussian(2, 2, 0), exact(gaussian(2, 2, 0), 30)).ok


@pytest.mark.parametrize(
    ("model", "inputs", "words"),
    [
        (BOX, None, "width"),
        (TRUTH, np.ones((2, 3, 4)), "shape"),
        (TRUTH, [], "at least one"),
        (TRUTH, np.ones((1, 9, 5)), "max_length"),
    ],
)
def test_check_refuses_bad_arguments_before_any_query(model, inputs, words):
    with pytest.raises(ValueError, match=words):
        jx.check(model, jx.Oracle.from_batched(pytest.fail, width=5, max_length=8), inputs)
