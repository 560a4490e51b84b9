import numpy as np
import pytest

import jax_extract as jx
from benchmarks.boxes import layer
from benchmarks.targets import arrays_of
from jax_extract.checking import steering
from jax_extract.common.status import Failure
from jax_extract.methods.fit.descent import Student
from jax_extract.methods.fit.samples import Samples
from jax_extract.methods.fit.selection import grown
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.model.norm import Norm
from jax_extract.survey.problem import Problem
from support import cli_json, view_of

WIDTH = 8
CAP = 1.1 * WIDTH**0.5


def secret(seed, outputs=None, rank=3, skip=0.3):
    rng, more = np.random.default_rng(seed), (outputs,) if outputs else ()
    K, Q = rng.normal(size=(2, 2, WIDTH, rank)) / (WIDTH * rank**0.5) ** 0.5
    return jx.Attention(
        K @ Q.mT * 1.5,
        rng.normal(size=(2, WIDTH, *more)) / 4,
        w=(K @ rng.normal(size=(2, rank, 1)))[..., 0] / 3,
        skip=skip * rng.normal(size=(WIDTH, *more)) / 3,
        offset=rng.normal(size=more) / 4,
    )


def boxed(function, outputs=None, **limits):
    return jx.Oracle.from_batched(function, width=WIDTH, outputs=outputs, **limits)


def samples_of(truth, count, noise, rng):
    x, q = rng.normal(size=(2, count, WIDTH))
    copies = rng.choice([1, 2], count)
    short, long = (layer(truth, np.stack([x] + [q] * m, axis=1)) for m in (1, 2))
    answers = np.where(copies == 1, short, long)[:, None] + noise * rng.normal(size=(count, 1))
    return Samples(x - q, np.insert(q, WIDTH, 1, axis=1), copies * 1.0, q, answers, np.ones(count))


DEFENCES = {
    "decimals": lambda box: box.rounded(decimals=2),
    "relative": lambda box: box.with_noise(1e-2, relative=True),
    "absolute": lambda box: box.with_noise(5e-3),
}


@pytest.mark.parametrize("outputs", [None, 6])
@pytest.mark.parametrize("defence", DEFENCES)
def test_extract_gets_past_a_cap_with_rough_answers(defence, outputs):
    truth = secret(len(defence), outputs)
    oracle = DEFENCES[defence](boxed(truth, outputs, max_token_norm=CAP))
    result = jx.extract(oracle, max_queries=30_000)
    assert result.method == "fit"
    assert jx.compare(result.model, truth) < result.error_estimate < 1e-2
    assert result.largest_token <= CAP
    assert np.linalg.matrix_rank(result.model.scoring).tolist() == [3, 3]


def test_a_budget_leaves_enough_to_confirm_a_weak_head_under_slight_noise():
    even = secret(9)
    truth = jx.Attention(**arrays_of(even) | {"v": even.v * [[1], [0.03]]})
    oracle = boxed(truth, max_token_norm=CAP).with_noise(3e-4)
    assert jx.compare(jx.extract(oracle, max_queries=20_000).model, truth) < 1e-2


@pytest.mark.parametrize("seed", range(8))
def test_answers_that_round_to_zero_do_not_shrink_the_tokens(seed):
    truth = jx.Attention(secret(seed).W, secret(seed).v)
    view = view_of(boxed(truth, max_token_norm=CAP).rounded(decimals=2)).but(readout=None)
    assert jx.Fit().survey(view, np.random.default_rng(seed)).scale > 0.7


@pytest.mark.parametrize("budget", [15_000, 60_000])
def test_finishing_never_makes_a_fit_worse(budget):
    truth = secret(4)
    oracle = boxed(truth, max_token_norm=CAP).rounded(decimals=4)
    alone, chosen = (jx.extract(oracle, how, max_queries=budget) for how in (jx.Fit(), None))
    assert jx.compare(chosen.model, truth) < 1.5 * jx.compare(alone.model, truth)


@pytest.mark.parametrize("size", [20, 1000])
@pytest.mark.parametrize("seed", range(2))
def test_noise_does_not_pass_for_the_bend_of_a_layer_that_takes_large_tokens(seed, size):
    truth = jx.Attention(secret(seed, 3).W / size**2, secret(seed, 3).v)
    oracle = boxed(truth, 3, max_token_norm=size * CAP).with_noise(1e-2)
    result = jx.extract(oracle, jx.Fit(), max_queries=8000, seed=seed, throw=False)
    assert result.largest_token > size
    assert not result.ok or jx.compare(result.model, truth) < 1e-2


def test_clean_answers_are_fitted_to_their_last_digits(before_the_check):
    result = jx.extract(boxed(truth := secret(0)), jx.Fit())
    assert jx.compare(result.model, truth) < 1e-12
    assert before_the_check[0] < 2 * WIDTH**0.5


@pytest.mark.parametrize(("kind", "residual"), [("rms", 0), ("layer", 0), ("layer", 1)])
def test_one_number_behind_a_norm(kind, residual):
    heads, norm, skip = secret(1, skip=0), Norm(kind, 1e-5), residual * secret(2).skip
    result = jx.extract(boxed(lambda X: layer(heads, norm(X)) + X[:, -1] @ skip))
    assert (result.method, result.model.norm) == ("fit", kind)
    assert result.model.normalisation.epsilon == pytest.approx(1e-5, rel=1e-6)
    centre = np.eye(WIDTH) - (kind == "layer") / WIDTH
    wanted = jx.Attention(
        centre @ heads.W @ centre,
        heads.v @ centre,
        w=heads.w @ centre,
        skip=skip,
        offset=heads.offset,
    )
    found = jx.Attention(**arrays_of(result.model))
    assert jx.compare(found, wanted) < 1e-9


@pytest.mark.parametrize(
    "bias",
    [lambda far: -1e-3 * far, lambda far: np.where(far < 230, 0, -np.inf)],
    ids=["slope", "window"],
)
def test_positions_that_the_noise_hides_on_short_sequences_are_named(bias):
    def biased(scores):
        return scores + bias(np.arange(scores.shape[2])[::-1])

    truth = secret(3)
    oracle = boxed(lambda X: layer(truth, X, scores=biased), max_token_norm=CAP).with_noise(2e-3)
    result = jx.extract(oracle, throw=False)
    assert result.status is jx.Status.NOT_ATTENTION
    assert "position-dependent" in result.message


def test_a_failure_says_what_was_tried_and_that_more_queries_would_help():
    oracle = boxed(secret(4), max_token_norm=CAP).with_noise(3e-2)
    result = jx.extract(oracle, max_queries=4_000, throw=False)
    assert result.status is jx.Status.BUDGET_SPENT
    assert "Raise max_queries" in result.message
    assert f"Tried: fit, with {result.queries + result.check_queries:,} queries" in result.message
    assert "no proof that the model is safe" in result.message


def test_a_fit_that_memory_stops_does_not_ask_for_a_larger_budget(monkeypatch):
    monkeypatch.setattr("jax_extract.methods.fit.effort._MOST_FEATURES", 100_000)
    oracle = boxed(secret(3), max_token_norm=CAP).rounded(decimals=1)
    result = jx.extract(oracle, jx.Fit(), max_queries=10_000, throw=False)
    assert result.status == "insufficient_precision"
    assert "2,941 answers in memory" in result.message


def test_a_fit_that_found_nothing_predicts_no_budget():
    rng, view = np.random.default_rng(0), view_of(boxed(secret(4))).but(readout=None)
    problem = Problem(view, jx.Fit().survey(view, rng), rng, 1e-2, 1e-3)
    lost = Estimate(secret(4), Errors.even(WIDTH, [1, 1], [1, 1], [1e154, 1]))
    failure = Failure(jx.Status.INSUFFICIENT_PRECISION, "")
    assert jx.Fit().review(problem, lost, failure) is failure


def test_capped_scores_are_not_taken_for_noise():
    oracle = boxed(lambda X: layer(secret(5), X, scores=lambda s: 3 * np.tanh(s / 3)))
    result = jx.extract(oracle, jx.Fit(), throw=False)
    assert result.status is jx.Status.UNEXPLAINED_RESIDUAL


def test_what_a_fit_cannot_take_is_refused_before_any_query():
    with pytest.raises(ValueError, match="up to 64 inputs"):
        jx.extract(jx.Oracle.from_batched(np.sum, width=65), jx.Fit())
    with pytest.raises(ValueError, match="only method is Unmixing"):
        jx.extract_heads(boxed(np.sum, 8), jx.Fit())


def test_the_claimed_error_is_that_of_a_fit_to_fresh_noise():
    rng, truth, ratios = np.random.default_rng(0), secret(6), []
    for _ in range(6):
        student = Student(truth.scoring, samples_of(truth, 2000, 1e-3, rng)).descended(5)
        claimed = np.linalg.norm(student.typical_error(rng).scoring)
        ratios.append(np.linalg.norm(student.scoring - truth.scoring) / claimed)
    assert np.mean(ratios) == pytest.approx(1, abs=0.15)


def test_a_mirror_image_is_turned_and_a_split_head_is_merged():
    rng, truth = np.random.default_rng(0), secret(7)
    first, second = truth.scoring
    apart = 0.02 * rng.normal(size=first.shape)
    start = Student(
        np.array([-first, second + apart, second - apart]), samples_of(truth, 2000, 1e-4, rng)
    )
    found = grown(start, rng).scoring
    assert len(found) == 2
    assert all(min(np.linalg.norm(found - head, axis=(1, 2))) < 1e-3 for head in truth.scoring)


def test_telling_pairs_give_the_true_derivative_and_beat_random_ones():
    rng, truth, owners = np.random.default_rng(0), secret(8), np.arange(200) % 2
    X, scores, along, _ = steering.telling_pairs(truth, 0.9, owners, rng)
    np.testing.assert_allclose(np.mean(X**2, axis=2), 0.81)
    first = owners == 0
    stretched = jx.Attention(
        **arrays_of(truth)
        | {"W": truth.W * [[[1 + 1e-6]], [[1]]], "w": truth.w * [[1 + 1e-6], [1]]}
    )
    change = (layer(stretched, X[first]) - layer(truth, X[first])) / 1e-6
    np.testing.assert_allclose(change, (along[:, 0] * scores)[first], atol=1e-5)
    random = steering.derivatives(truth, 0.9 * rng.normal(size=X.shape), owners)[1]
    assert np.mean(along**2) > 2 * np.mean(random**2)


def test_the_command_line_takes_the_method(checkpoint, tmp_path):
    found = cli_json("extract", checkpoint, "--method", "fit", "--out", tmp_path / "R")
    assert (found["method"], found["ok"]) == ("fit", True)
    assert jx.load(tmp_path / "R").diagnostics["position_floor"] < 1e-9
