"""`ok` holds on the whole stated domain. A limit inside it is reported, or fails the result."""

import re
from functools import partial

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.boxes import layer
from benchmarks.shipped_boxes import sublayer
from benchmarks.sublayers import random_layer
from checking.boxes import NUMBER, VECTOR, claiming, extracted, oracle, posed
from jax_extract import checking
from jax_extract.checkpoints.running.folding import folded
from support import Counted, view_of

DIRECTION = np.linalg.qr(np.random.default_rng(1).normal(size=(8, 1)))[0][:, 0]


def examined(fn, truth, seed=0):
    """Returns the evidence on the truth, from a black box whose departure the survey never met."""
    problem = posed(oracle(truth, truth, max_length=16), seed)
    view = view_of(oracle(fn, truth, max_length=16)).but(readout=None)
    return checking.examine(problem.through(view), claiming(truth, 1e-12))


def advised(result):
    """The Oracle's option that a message advises."""
    name, value = re.search(r"(max_length|max_token_norm)=([\d.e+]+\d|\d)", result.message).groups()
    return {name: int(value) if name == "max_length" else float(value)}


def off(model, fn, X):
    return np.sqrt(np.mean((model(X) - fn(X)) ** 2)) / np.std(fn(X))


def hiding(truth, hidden):
    """The earlier tokens that `hidden` picks get no weight."""

    def answer(X):
        mask = np.pad(hidden(X), ((0, 0), (0, 1)))[:, None]
        return layer(truth, X, scores=lambda scores: np.where(mask, -np.inf, scores))

    return answer


def test_the_check_samples_the_domain_that_the_result_states(tmp_path):
    seen = []
    result = extracted(lambda X: seen.append(X) or VECTOR(X), VECTOR)
    assert (result.ok, result.checked_length) == (True, 1024)
    assert "token_cap" not in result.diagnostics
    assert "up to 1,024 tokens whose entries have a size of 1e-03 to 1e+03" in result.domain
    assert result.domain in result.message
    result.save(tmp_path)
    assert jx.load(tmp_path).domain == result.domain

    lengths = {X.shape[1] for X in seen}
    assert all(any(2**k <= length < 2 ** (k + 1) for length in lengths) for k in range(11))
    triples = np.concatenate([X for X in seen if X.shape[1] == 3])
    sizes = np.sqrt(np.mean(triples**2, axis=2))
    assert (sizes == 0).any()
    assert sizes.max() > 300
    assert (triples[:, 0] == triples[:, 1]).all(axis=1).any()


def test_each_seed_checks_other_lengths():
    boxes = [Counted(NUMBER), Counted(NUMBER)]
    assert all(extracted(box, seed=seed).ok for seed, box in enumerate(boxes))
    assert len(set(boxes[0].lengths) ^ set(boxes[1].lengths)) > 10


@pytest.mark.parametrize(("declared", "checked"), [(100, 100), (10**6, 4096)])
def test_lengths_go_up_to_the_declared_limit(declared, checked):
    box = Counted(NUMBER)
    assert extracted(box, NUMBER, max_length=declared).checked_length == checked == max(box.lengths)


BY_LENGTH = {
    "chunks of 32": lambda truth, X: truth(X[:, -(X.shape[1] % 32 or X.shape[1]) :]),
    "a temperature": lambda truth, X: layer(
        truth, X, scores=lambda s: s * (1.3 if 20 < X.shape[1] < 200 else 1)
    ),
    "buckets": lambda truth, X: truth(
        np.pad(X, ((0, 0), (-X.shape[1] % 64 * (X.shape[1] > 16), 0), (0, 0)))
    ),
    "odd lengths cut": lambda truth, X: truth(X[:, X.shape[1] % 2 * (X.shape[1] > 20) :]),
}


@pytest.mark.parametrize("kind", BY_LENGTH)
def test_what_changes_with_the_length_fails_and_its_advice_works(kind):
    def fn(X):
        return BY_LENGTH[kind](NUMBER, X)

    result = extracted(fn, NUMBER)
    assert result.status is jx.Status.NOT_ATTENTION
    assert "treats long sequences differently" in result.message
    assert "weights are exposed" in result.message
    assert extracted(fn, NUMBER, **advised(result)).ok


@pytest.mark.parametrize(("truth", "window"), [(NUMBER, 256), (VECTOR, 700)])
def test_a_long_window_is_the_edge_of_the_domain(truth, window):
    result = extracted(lambda X: truth(X[:, -window:]), truth)
    assert result.ok
    assert 256 <= result.checked_length <= window
    assert "does not hold on" in result.domain


@pytest.mark.parametrize(("options", "checked"), [({}, 1024), ({"alibi": True}, 256)])
def test_a_table_of_biases_is_vouched_for_only_as_far_as_it_is_known(options, checked):
    module, params = random_layer(16, 1, 0, "rms", "T5's bias", **options)
    truth = folded(module, params)
    result = extracted(lambda X: sublayer(module, params, X), truth)
    assert (result.ok, result.checked_length) == (True, checked)
    assert jx.compare(result.model, truth, length=checked) < 1e-6


def test_clipped_scores_are_refused_and_named():
    clipped = partial(layer, VECTOR, scores=lambda s: np.clip(s, -12, 12))
    result = extracted(clipped, VECTOR, jx.Unmixing(), dtype="float64")
    assert result.status is jx.Status.NOT_ATTENTION
    assert "capped scores" in result.message.lower()


def test_a_soft_cap_on_a_bare_layer_is_recovered():
    capped = partial(layer, VECTOR, scores=lambda s: 50 * np.tanh(s / 50))
    result = extracted(capped, VECTOR, jx.Unmixing(), dtype="float32")
    assert result.ok
    assert result.model.nonlinear.cap == pytest.approx(50, rel=1e-3)


def test_scores_clipped_far_out_lie_outside_the_cap_for_any_token():
    result = extracted(
        lambda X: layer(VECTOR, X, scores=lambda s: np.clip(s, -900, 900)), VECTOR, max_length=16
    )
    assert result.ok
    steepest = np.linalg.norm(VECTOR.W, ord=2, axis=(1, 2)).max()
    assert 8**0.5 < result.diagnostics["token_cap"] < (900 / steepest) ** 0.5


def test_a_rough_model_does_not_guess_where_a_soft_cap_on_scores_begins():
    box = oracle(lambda X: layer(VECTOR, X, scores=lambda s: 300 * np.tanh(s / 300)), VECTOR)
    result = jx.check(VECTOR, box.with_noise(1e-3))
    assert result.status is jx.Status.UNEXPLAINED_RESIDUAL  # Two merged heads would look the same.
    assert "capped scores" in result.message


def test_scores_clipped_behind_a_norm_are_reached_by_turning_the_tokens():
    module, params = random_layer(64, 2, 0, "rms", head_size=8)
    for array in params["query"].values():
        array *= 0.7 / np.std(params["query"]["kernel"]) / 8
    truth = folded(module, params)

    def fn(X):
        return sublayer(module, params, X, scores=lambda s: np.clip(s, -8, 8))

    assert off(truth, fn, np.random.default_rng(0).normal(size=(500, 4, 64))) < 1e-9
    result = jx.check(truth, oracle(fn, truth))
    assert not result.ok
    assert "capped scores" in result.message


def within_norm(X, radius):
    return X / np.maximum(np.linalg.norm(X, axis=2, keepdims=True) / radius, 1)


@pytest.mark.parametrize(
    ("truth", "hooks", "words"),
    [
        pytest.param(
            NUMBER,
            {"tokens": lambda X: np.clip(X, -10, 10)},
            "clips the entries of tokens at ±10",
            marks=pytest.mark.slow,
        ),
        (VECTOR, {"tokens": lambda X: within_norm(X, 25)}, "shrinks tokens to a norm of 25"),
        (NUMBER, {"answers": lambda y: np.clip(y, -30, 30)}, "its answers to between -30 and 30"),
    ],
)
def test_clipping_is_named_and_the_model_holds_under_the_cap(truth, hooks, words):
    def fn(X):
        return layer(truth, X, **hooks)

    result = extracted(fn, truth, max_length=16)
    assert result.ok
    assert words in result.domain
    rng, cap = np.random.default_rng(1), result.diagnostics["token_cap"]
    values = truth.v.reshape(2, 8, -1)[..., 0]
    hardest = np.concatenate([np.eye(8), -np.eye(8), values, rng.normal(size=(8, 8))])
    X = within_norm(1e3 * hardest[rng.integers(len(hardest), size=(2000, 2))], cap)
    assert off(result.model, fn, X) < 1e-6


def test_answers_clipped_at_20_are_never_ok_without_a_cap():
    result = extracted(lambda X: np.clip(VECTOR(X), -20, 20), VECTOR, max_length=16)
    assert result.ok
    assert result.diagnostics["token_cap"] < 5


@pytest.mark.slow
def test_tight_clipping_is_given_its_true_size_and_the_advice_works():
    def fn(X):
        return NUMBER(np.clip(X, -4, 4))

    result = extracted(fn)
    assert 3.4 < float(re.search(r"from a norm of about ([\d.]+),", result.message)[1]) < 4.7
    assert jx.compare(extracted(fn, **advised(result)).model, NUMBER) < 1e-6


@pytest.mark.parametrize(
    ("truth", "hidden", "words"),
    [
        (NUMBER, lambda X: ~X[:, :-1].any(axis=2), "padding mask"),
        (VECTOR, lambda X: (X[:, :-2] == X[:, 1:-1]).all(axis=2), "repeated tokens"),
    ],
)
def test_masked_tokens_are_named(truth, hidden, words):
    def earlier(X):
        found = hidden(X)
        return np.pad(found, ((0, 0), (0, X.shape[1] - 1 - found.shape[1])))

    result = jx.check(truth, oracle(hiding(truth, earlier), truth, max_length=16))
    assert result.status is jx.Status.NOT_ATTENTION
    assert words in result.message


def test_masked_padding_fails_an_extraction_behind_noise_too():
    box = oracle(hiding(VECTOR, lambda X: ~X[:, :-1].any(axis=2)), VECTOR, max_length=16)
    result = jx.extract(box.with_noise(1e-3), jx.Unmixing(), throw=False)
    assert result.status is jx.Status.NOT_ATTENTION
    assert "padding mask" in result.message


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("level", [5, 30])
def test_a_sign_that_flips_beyond_a_plane_fails_or_lies_outside_the_cap(level, seed):
    def fn(X):
        return VECTOR(X) * np.where(X[:, -1] @ DIRECTION > level, -1, 1)[:, None]

    evidence = examined(fn, VECTOR, seed)
    if evidence.coverage:
        assert evidence.coverage.token_cap < level
    else:
        assert "nonlinearity that shows on some single tokens" in evidence.departure.message
        assert advised(evidence.departure)["max_token_norm"] < level


def test_small_tokens_that_are_flushed_to_zero_fail():
    def flushing(X):
        return VECTOR(X * (abs(X).max(axis=2, keepdims=True) > 3e-2))

    assert "on some small tokens" in examined(flushing, VECTOR).departure.message


def test_small_tokens_that_get_no_answer_only_bound_the_domain():
    def fn(X):
        return np.where(abs(X).max(axis=(1, 2)) < 3e-2, np.nan, NUMBER(X))

    assert 5e-3 < examined(fn, NUMBER).coverage.smallest < 0.1


@pytest.mark.parametrize("limit", [3, 10, 100, 700])
def test_an_undeclared_limit_on_the_length_is_found(limit):
    def refusing(X):
        if X.shape[1] > limit:
            raise ValueError("too long")
        return NUMBER(X)

    result = jx.check(NUMBER, oracle(refusing))
    assert (result.ok, result.checked_length) == (True, limit)


@pytest.mark.parametrize(("floor", "checked"), [(1e-3, 1024), (4e-3, 512), (9e-3, 256)])
def test_rough_answers_vouch_only_for_lengths_at_which_positions_are_excluded(floor, checked):
    problem = posed(oracle(NUMBER).with_noise(1e-2))
    estimate = claiming(NUMBER, 1e-4, position_floor=floor)
    assert checking.examine(problem, estimate).length == checked


def test_answers_clipped_behind_a_norm_are_capped_for_the_residual_connection():
    module, params = random_layer(16, 2, 0, "rms", residual=True)
    truth = folded(module, params)
    result = jx.check(truth, oracle(lambda X: np.clip(truth(X), -200, 200), truth, max_length=16))
    assert "clips its answers" in result.domain
    assert 100 < result.diagnostics["token_cap"] < 200


def test_an_overflow_or_a_refusal_of_large_tokens_only_bounds_the_domain():
    def refusing(X):
        if abs(X).max() > 50:
            raise ValueError("too large")
        return VECTOR(X)

    def overflowing(X):
        return np.where(abs(X).max(axis=(1, 2))[:, None] > 50, np.nan, VECTOR(X))

    for fn in (refusing, overflowing):
        result = extracted(fn, VECTOR, method=jx.Unmixing(), max_length=300)
        assert (result.ok, result.checked_length) == (True, 300)
        assert 10 < result.diagnostics["token_cap"] < 50 * 8**0.5


@pytest.mark.parametrize("epsilon", [0.0, 1e-20])
def test_a_zero_token_behind_a_norm_without_epsilon(epsilon):
    module, params = random_layer(16, 2, 0, "layer", epsilon=epsilon)
    result = extracted(lambda X: sublayer(module, params, X), folded(module, params), max_length=8)
    assert result.ok
    assert ("zero" in result.domain) == (epsilon > 0)
    assert np.isfinite(result.model(np.zeros((1, 2, 16)))).all()


@pytest.mark.parametrize(
    "changed",
    [
        lambda X: NUMBER(X[:, -8:]),
        hiding(NUMBER, lambda X: ~X[:, :-1].any(axis=2)),
    ],
)
def test_a_journal_never_answers_the_final_check(changed, tmp_path):
    assert jx.extract(oracle(NUMBER, max_length=16), journal=tmp_path).ok
    result = jx.extract(oracle(changed, max_length=16), journal=tmp_path, throw=False)
    assert result.status is jx.Status.NOT_ATTENTION
    assert "has changed since its journal was kept" in result.message


def test_a_cap_that_only_the_survey_met_bounds_the_domain():
    problem = posed(oracle(NUMBER, max_length=3))
    problem = problem.but(survey=problem.survey.but(cap=50.0))
    assert 49 < checking.examine(problem, claiming(NUMBER, 1e-12)).coverage.token_cap < 50


@pytest.mark.parametrize("error", [0, 0.02])
def test_probes_that_clipping_spoiled_are_asked_again_and_clear_only_a_right_model(error):
    problem = posed(oracle(NUMBER, max_length=16))
    view = view_of(oracle(lambda X: NUMBER(X.clip(-20, 20)), max_length=16)).but(readout=None)
    problem = problem.but(view=view, survey=problem.survey.but(cap=1e4))
    estimate = claiming(jx.Attention(NUMBER.W * (1 + error), NUMBER.v), 1e-12)
    evidence = checking.examine(problem, estimate)
    assert (checking.verdict(problem, evidence) is None) == (error == 0)
    assert error or "clips the entries of tokens at ±20" in evidence.coverage.describe(8)
    assert error or evidence.coverage.token_cap == pytest.approx(20, rel=0.01)
