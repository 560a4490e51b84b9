"""The heads of whole blocks and models. The black boxes are NumPy, which compiles nothing."""

import equinox as eqx
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.shipped_boxes import sublayer
from benchmarks.stacks import as_target, in_numpy, random_stack
from benchmarks.sublayers import random_layer
from jax_extract.checkpoints.running.folding import heads_of
from jax_extract.engine.magnified import Magnified
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View
from jax_extract.methods.heads import method
from jax_extract.methods.unmixing.method import unmixed
from jax_extract.model.heads import HeadDifferences
from support import Counted

WIDTH, LENGTH = 24, 8


def oracle_of(function, outputs=WIDTH, **limits):
    return jx.Oracle.from_batched(
        function, width=WIDTH, outputs=outputs, max_length=LENGTH, **limits
    )


def target(layers=2, heads=2, before=lambda X: X, after=lambda y: y, limits=(), **options):
    stack, params = random_stack(WIDTH, heads, layers, 0, head_size=6, **options)
    box = Counted(lambda X: after(in_numpy(stack, params, before(X))))
    return oracle_of(box, stack.vocabulary or WIDTH, **dict(limits)), heads_of(stack, params), box


@pytest.mark.parametrize(
    "options",
    [
        {"layers": 1, "vocabulary": 30},
        {"layers": 3, "norm": "rms", "rotary": True, "final_norm": "rms"},
        {"final_norm": "layer", "positions": LENGTH},
        {"final_norm": "layer", "norm": "rms", "parallel": True, "vocabulary": 40},
    ],
    ids=str,
)
def test_every_head_is_found_with_no_hints(options):
    oracle, truth, box = target(**options)
    result = jx.extract_heads(oracle)
    assert result.model.describe() == truth.describe()
    assert jx.compare(result.model, truth, length=LENGTH) < min(1e-4, 10 * result.error_estimate)
    assert result.queries + result.check_queries == len(box.lengths)
    assert "The MLPs are not recovered" in result.message


def test_the_flax_stack_is_its_definition():
    stack, params = random_stack(
        8, 2, 1, 0, rotary=True, positions=5, final_norm="rms", vocabulary=9
    )
    X = np.random.default_rng(0).normal(size=(3, 5, 8))
    wanted = in_numpy(stack, params, X)
    np.testing.assert_allclose(as_target(stack, params)[0](X), wanted, atol=1e-12, rtol=0)


@pytest.mark.parametrize(("extrapolated", "power"), [(False, 1), (True, 2)])
def test_the_rest_of_a_model_fades_as_the_tokens_grow(extrapolated, power):
    oracle, truth, _ = target(positions=LENGTH)
    X, view = np.random.default_rng(0).normal(size=(9, 5, WIDTH)), View.of(Meter(oracle))

    def error(size):
        seen = Magnified.through(view, size, np.eye(WIDTH)).but(extrapolated=extrapolated).ask(X)
        return np.linalg.norm(seen - HeadDifferences.from_layer(truth, None)(X))

    assert error(1e3) / error(1e4) == pytest.approx(10**power, rel=0.1)


def test_float32_is_extrapolated():
    stack, params = random_stack(WIDTH, 2, 1, 0, head_size=6)

    def in_float32(X):
        return in_numpy(stack, params, X.astype(float)).astype(np.float32)

    oracle = oracle_of(in_float32, dtype="float32")
    assert jx.compare(jx.extract_heads(oracle).model, heads_of(stack, params)) < 1e-2


def test_only_a_tolerance_makes_the_polish_spend_more_than_its_allowance(monkeypatch):
    oracle, truth, _ = target(layers=1)
    oracle = oracle.rounded(digits=9)
    monkeypatch.setattr(method.SideBySide, "aim", lambda *_: 1.5e-4)
    unbounded = jx.extract_heads(oracle)
    monkeypatch.setattr(method._MagnifiedSphere, "most_for_aim", 0)
    bounded, asked = (jx.extract_heads(oracle, tolerance=each) for each in (None, 1.5e-4))
    spent = [each.queries_by_stage["polish"] for each in (bounded, unbounded, asked)]
    assert spent[0] < min(spent[1:])
    assert jx.compare(asked.model, truth) < 1.5e-4


def test_a_cap_that_leaves_room_is_kept():
    oracle, truth, box = target(limits={"max_token_norm": 1e6})
    assert jx.compare(jx.extract_heads(oracle).model, truth) < 1e-3
    assert box.largest <= 1e6


def clipped(X):
    return X / np.maximum(np.linalg.norm(X, axis=2, keepdims=True) / 50, 1)


def layer_norm(y):
    return (y - y.mean(axis=-1, keepdims=True)) / y.std(axis=-1, keepdims=True)


def post_norm():
    layer, params = random_layer(WIDTH, 2, 0, residual=True)
    mixing = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)) / WIDTH**0.5

    def block(X):
        y = layer_norm(sublayer(layer, params, X))
        return layer_norm(y + np.maximum(y @ mixing, 0))

    return oracle_of(block)


def lone(norm):
    layer, params = random_layer(WIDTH, 2, 0, norm)
    return oracle_of(lambda X: sublayer(layer, params, X))


def block_with(**hooks):
    layer, params = random_layer(WIDTH, 2, 0, "rms")
    return oracle_of(lambda X: X[:, -1] + sublayer(layer, params, X, **hooks))


def log_softmax(y):
    return y - np.log(np.exp(y).sum(axis=1, keepdims=True))


FAILURES = {
    "a post-norm block": (post_norm, "not_attention", "post-norm"),
    "a bare sub-layer": (lambda: lone(None), "not_attention", "use extract"),
    "a normed sub-layer": (lambda: lone("rms"), "not_attention", "use extract"),
    "too many heads": (lambda: target(3, 4)[0], "too_many_heads", "too many heads"),
    "too many, under a final norm": (
        lambda: target(3, 4, final_norm="rms")[0],
        "too_many_heads",
        "too many heads",
    ),
    "a norm after the attention": (
        lambda: block_with(answers=layer_norm),
        "not_attention",
        "Gemma 2",
    ),
    "sinks": (lambda: block_with(sink=0.0), "not_attention", "sinks"),
    "a cap": (lambda: target(limits={"max_token_norm": 30})[0], "limit_exceeded", "cap on tokens"),
    "clipping": (lambda: target(before=clipped)[0], "limit_exceeded", "cap on tokens"),
    "clipping, under a final norm": (
        lambda: target(before=clipped, final_norm="layer")[0],
        "limit_exceeded",
        "cap on tokens",
    ),
    "8 bits": (
        lambda: target()[0].rounded(bits=8),
        "insufficient_precision",
        "too little precision",
    ),
    "noise": (
        lambda: target(final_norm="rms")[0].with_noise(1e-2),
        "insufficient_precision",
        "too little precision",
    ),
    "an overflow": (
        lambda: target(after=lambda y: np.where(abs(y) < 10, y, np.inf))[0],
        "non_finite_answer",
        "overflows",
    ),
    "a hidden coordinate": (
        lambda: target(after=lambda y: y * (np.arange(WIDTH) > 0))[0],
        "insufficient_precision",
        "every direction",
    ),
    "log-probabilities": (
        lambda: target(after=log_softmax, final_norm="rms", vocabulary=40)[0],
        "not_attention",
        "raw logits",
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_names_its_true_cause(name):
    make, status, words = FAILURES[name]
    result = jx.extract_heads(make(), throw=False)
    assert (result.status, words in result.message) == (status, True), result.message


def test_extract_is_not_ok_on_a_whole_model_and_points_here():
    result = jx.extract(target(final_norm="layer", positions=LENGTH)[0], throw=False)
    assert not result.ok
    assert "extract_heads" in result.message


def test_a_model_that_lacks_a_head_fails_the_check(monkeypatch):
    def lacking(*arguments):
        found = unmixed(*arguments)
        errors = found.errors._replace(**{name: getattr(found.errors, name)[1:] for name in "Wwv"})
        return found.but(model=found.model.of_heads([1, 2, 3]), errors=errors)

    monkeypatch.setattr("jax_extract.methods.heads.method.unmixed", lacking)
    assert jx.extract_heads(target()[0], throw=False).status == "unexplained_residual"


def test_a_result_is_saved_whole_resumes_and_is_never_exported(tmp_path):
    oracle, _, box = target(final_norm="layer")
    short = jx.extract_heads(oracle, max_queries=1500, journal=tmp_path / "J", throw=False)
    assert (short.status, len(box.lengths) <= 1500) == ("budget_spent", True)
    result = jx.extract_heads(oracle, journal=tmp_path / "J")
    assert result.diagnostics["replayed_queries"] > 1000
    result.save(tmp_path / "R")
    loaded = jx.load(tmp_path / "R")
    assert eqx.tree_equal(loaded.model, result.model)
    assert "The MLPs are not recovered" in (tmp_path / "R" / "report.html").read_text("utf-8")
    with pytest.raises(ValueError, match="no replica"):
        jx.export(loaded, tmp_path / "E")
    with pytest.raises(ValueError, match="no replica"):
        jx.check(loaded.model, oracle)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([jx.Oracle.from_batched(np.sum, width=8)], "readout='all'"),
        ([jx.Oracle.from_batched(np.sum, width=8, outputs=7)], "as many logits"),
        ([jx.Oracle.from_mpmath(sum, width=8, outputs=8, digits=20)], "floating-point"),
        ([jx.Oracle.from_batched(np.sum, width=8, outputs=8), jx.Isolation()], "only method"),
    ],
)
def test_what_cannot_work_is_refused_before_any_query(arguments, words):
    with pytest.raises(ValueError, match=words):
        jx.extract_heads(*arguments)
