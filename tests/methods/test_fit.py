"""The Fit method. Most cases share a width and keep their samples few, to share compilations."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.boxes import layer
from benchmarks.targets import arrays_of
from checking.boxes import claiming
from jax_extract.common.status import Failure
from jax_extract.engine.store import Samples
from jax_extract.methods.fit import effort, epsilon
from jax_extract.methods.fit.assembly import estimate_of
from jax_extract.methods.fit.method import Finishing
from jax_extract.methods.fit.search import grown
from jax_extract.methods.fit.student import Design, Student
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.model.norm import Norm
from jax_extract.survey.problem import Problem
from support import view_of

WIDTH = 8
CAP = 1.1 * WIDTH**0.5


def secret(seed, outputs=None, skip=0.3):
    rng = np.random.default_rng(seed)
    more = (outputs,) if outputs else ()
    K, Q = rng.normal(size=(2, 2, WIDTH, 3)) / (WIDTH * 3**0.5) ** 0.5
    return jx.Attention(
        K @ Q.mT * 1.5,
        rng.normal(size=(2, WIDTH, *more)) / 4,
        w=(K @ rng.normal(size=(2, 3, 1)))[..., 0] / 3,
        skip=skip * rng.normal(size=(WIDTH, *more)) / 3,
        offset=rng.normal(size=more) / 4,
    )


def boxed(function, outputs=None, max_length=16, **limits):
    return jx.Oracle.from_batched(
        function, width=WIDTH, outputs=outputs, max_length=max_length, **limits
    )


def pose(oracle, seed=0):
    rng = np.random.default_rng(seed)
    view = view_of(oracle).but(readout=None)
    return Problem(view, jx.Fit().survey(view, rng), rng, 1e-2, 1e-3)


def design_of(problem, count=2000):
    """Pairs with entries of the survey's size."""
    x, q = problem.survey.scale * problem.rng.normal(size=(2, count, WIDTH))
    copies = problem.rng.choice([1, 2], count)
    noise = np.full(count, problem.survey.noise)
    return Design.of(Samples.ask(problem.view, x - q, q, copies, noise), problem.survey)


def scoring_in(problem, model):
    size = problem.survey.scale
    return model.scoring * size * np.append(np.full(WIDTH, size), 1)


@pytest.mark.parametrize(
    ("defence", "outputs"),
    [
        (lambda box: box.rounded(decimals=2), None),
        (lambda box: box.with_noise(1e-2, relative=True), 6),
    ],
    ids=["rounded number", "noisy vector"],
)
def test_extract_gets_past_a_cap_with_rough_answers(defence, outputs):
    truth = secret(8, outputs)
    oracle = defence(boxed(truth, outputs, max_token_norm=CAP))
    result = jx.extract(oracle, max_queries=13_000)
    assert result.method == "fit"
    assert jx.compare(result.model, truth) < result.error_estimate < 1e-2
    assert result.largest_token <= CAP
    assert np.linalg.matrix_rank(result.model.scoring).tolist() == [3, 3]


@pytest.mark.slow
def test_a_budget_leaves_enough_to_confirm_a_weak_head_under_slight_noise():
    even = secret(9)
    truth = jx.Attention(**arrays_of(even) | {"v": even.v * [[1], [0.03]]})
    oracle = boxed(truth, max_length=None, max_token_norm=CAP).with_noise(3e-4)
    assert jx.compare(jx.extract(oracle, max_queries=20_000).model, truth) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("budget", [15_000, 60_000])
def test_finishing_never_makes_a_fit_worse(budget):
    truth = secret(4)
    oracle = boxed(truth, max_token_norm=CAP).rounded(decimals=4)
    alone, chosen = (jx.extract(oracle, how, max_queries=budget) for how in (jx.Fit(), None))
    assert jx.compare(chosen.model, truth) < 1.5 * jx.compare(alone.model, truth)


def test_finishing_averages_the_rounding_of_a_model_that_is_already_good():
    truth = secret(4)
    rough = jx.Attention(**arrays_of(truth) | {"W": truth.W * 1.001})
    oracle = boxed(lambda X: truth(X).astype("float32"), max_token_norm=CAP, dtype="float32")
    result = jx.extract(oracle, Finishing(rough), max_queries=8000)
    assert result.queries_by_stage["refining"] > result.queries_by_stage["search"]
    assert jx.compare(result.model, truth) < 1e-7


@pytest.mark.parametrize("seed", range(8))
def test_answers_that_round_to_zero_do_not_shrink_the_tokens(seed):
    truth = jx.Attention(secret(seed).W, secret(seed).v)
    assert pose(boxed(truth, max_token_norm=CAP).rounded(decimals=2), seed).survey.scale > 0.7


@pytest.mark.parametrize("size", [20, 1000])
@pytest.mark.parametrize("seed", range(2))
def test_noise_does_not_pass_for_the_bend_of_a_layer_that_takes_large_tokens(seed, size):
    truth = jx.Attention(secret(seed, 3).W / size**2, secret(seed, 3).v)
    measured = pose(boxed(truth, 3, max_token_norm=size * CAP).with_noise(1e-2), seed).survey
    assert size / 4 < measured.scale < size * 1.1


def test_a_layer_that_takes_large_tokens_is_fitted_through_noise():
    """Its W is so small that a slight bias by distance would count, so the fit is unconfirmed."""
    truth = jx.Attention(secret(0).W / 20**2, secret(0).v)
    oracle = boxed(truth, max_token_norm=20 * CAP).with_noise(1e-2)
    result = jx.extract(oracle, jx.Fit(), max_queries=8000, throw=False)
    assert result.status is jx.Status.UNCONFIRMED
    assert result.largest_token > 20
    assert jx.compare(result.model, truth) < 1e-2


def test_clean_answers_are_fitted_to_their_last_digits(before_the_check):
    truth = secret(0)
    result = jx.extract(boxed(truth), jx.Fit())
    assert jx.compare(result.model, truth) < 1e-12
    assert before_the_check[0] < 2 * WIDTH**0.5
    assert result.diagnostics["position_floor"] < 1e-9


@pytest.mark.parametrize(("kind", "residual"), [("rms", 0), ("layer", 1)])
def test_one_number_behind_a_norm(kind, residual):
    heads = secret(1, skip=0)
    norm = Norm(kind, 1e-5)
    skip = residual * secret(2).skip
    result = jx.extract(boxed(lambda X: layer(heads, norm(X)) + X[:, -1] @ skip), jx.Fit())
    assert result.model.norm == kind
    assert result.model.normalisation.epsilon == pytest.approx(1e-5, rel=1e-6)
    centre = np.eye(WIDTH) - (kind == "layer") / WIDTH
    wanted = jx.Attention(
        centre @ heads.W @ centre,
        heads.v @ centre,
        w=heads.w @ centre,
        skip=skip,
        offset=heads.offset,
    )
    assert jx.compare(jx.Attention(**arrays_of(result.model)), wanted) < 1e-9


def test_epsilon_is_read_again_through_noise():
    heads = secret(1, skip=0)
    problem = pose(boxed(lambda X: layer(heads, Norm("rms", 1e-5)(X))).with_noise(1e-3))
    start = Estimate(heads.but(normalisation=problem.survey.norm), claiming(heads, 1e-9).errors)
    estimate = epsilon.with_better_epsilon(problem, start)
    assert abs(estimate.model.normalisation.epsilon / 1e-5 - 1) < 2 * estimate.error < 1e-2


@pytest.mark.parametrize(
    "bias",
    [lambda far: -1e-3 * far, lambda far: np.where(far < 230, 0, -np.inf)],
    ids=["slope", "window"],
)
def test_positions_that_the_noise_hides_on_short_sequences_are_named(bias):
    truth = secret(3)

    def biased(X):
        return layer(truth, X, scores=lambda scores: scores + bias(np.arange(X.shape[1])[::-1]))

    oracle = boxed(biased, max_length=None, max_token_norm=CAP).with_noise(2e-3)
    result = jx.extract(oracle, jx.Fit(), throw=False)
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
    monkeypatch.setattr(effort, "_MOST_FEATURES", 100_000)
    oracle = boxed(secret(3), max_token_norm=CAP).rounded(decimals=1)
    result = jx.extract(oracle, jx.Fit(), max_queries=10_000, throw=False)
    assert result.status == "insufficient_precision"
    assert "answers in memory" in result.message
    assert "max_queries" not in result.message
    held = result.queries_by_stage["search"] + result.queries_by_stage["refining"]
    assert held <= effort.most_samples(oracle, heads=2)


def test_a_fit_that_found_nothing_predicts_no_budget():
    lost = Estimate(secret(4), Errors.even(WIDTH, [1, 1], [1, 1], [1e154, 1]))
    failure = Failure(jx.Status.INSUFFICIENT_PRECISION, "")
    problem = pose(boxed(secret(4)))
    assert jx.Fit().review(problem, lost, failure) is failure
    assert effort.next_count(problem, lost, 2000, 2000) == 0


@pytest.mark.slow
def test_capped_scores_are_not_taken_for_noise():
    oracle = boxed(lambda X: layer(secret(5), X, scores=lambda s: 3 * np.tanh(s / 3)))
    result = jx.extract(oracle, jx.Fit(), throw=False)
    assert result.status is jx.Status.UNEXPLAINED_RESIDUAL


def test_heads_that_miss_the_answers_are_not_taken_for_noise(monkeypatch):
    monkeypatch.setattr("jax_extract.methods.fit.method.grown", lambda student, rng: student)
    result = jx.extract(boxed(secret(5)), jx.Fit(), throw=False)
    assert result.status is jx.Status.UNEXPLAINED_RESIDUAL
    assert "A head was missed" in result.message


def test_what_a_fit_cannot_take_is_refused_with_its_reason():
    with pytest.raises(ValueError, match="at width 1 have two values"):
        jx.extract(jx.Oracle.from_batched(lambda X: X[:, -1, 0], width=1), jx.Fit())
    with pytest.raises(ValueError, match="up to 64 inputs"):
        jx.extract(jx.Oracle.from_batched(np.sum, width=65), jx.Fit())
    with pytest.raises(ValueError, match="floating-point"):
        jx.extract(jx.Oracle.from_mpmath(sum, width=2, digits=30), jx.Fit())
    with pytest.raises(ValueError, match="only method is Unmixing"):
        jx.extract_heads(boxed(np.sum, 8), jx.Fit())
    narrow = jx.Oracle.from_batched(lambda X: Norm("rms", 1e-5)(X)[..., 0].mean(axis=1), width=3)
    assert "width under 4" in jx.extract(narrow, jx.Fit(), throw=False).message


def test_the_claimed_error_is_that_of_a_fit_to_fresh_noise():
    truth = secret(6)
    problem = pose(boxed(truth).with_noise(1e-3))
    scoring = scoring_in(problem, truth)
    ratios = []
    for _ in range(8):
        student = Student(scoring, design_of(problem), steps=5)
        claimed = np.linalg.norm(student.typical_error(problem.rng).scoring)
        ratios.append(np.linalg.norm(student.scoring - scoring) / claimed)
    assert np.mean(ratios) == pytest.approx(1, abs=0.15)


def test_a_student_that_the_samples_do_not_determine_claims_no_error(monkeypatch):
    truth = secret(6)
    problem = pose(boxed(truth))
    student = Student(scoring_in(problem, truth), design_of(problem))
    monkeypatch.setattr(student, "typical_error", lambda rng: None)
    estimate = estimate_of(problem, student)
    assert estimate.error == np.inf
    assert jx.compare(estimate.model, truth) < 1e-12


def test_a_mirror_image_is_turned_and_a_split_head_is_merged():
    truth = secret(7)
    problem = pose(boxed(truth).with_noise(1e-4))
    first, second = scoring_in(problem, truth)
    apart = 0.02 * problem.rng.normal(size=first.shape)
    start = Student(np.array([-first, second + apart, second - apart]), design_of(problem))
    found = grown(start, problem.rng).scoring
    assert len(found) == 2
    assert all(min(np.linalg.norm(found - head, axis=(1, 2))) < 1e-3 for head in (first, second))


def test_more_heads_and_samples_compile_nothing_within_one_padded_size(compilations):
    problem = pose(boxed(secret(7)))
    heads = problem.rng.normal(size=(4, WIDTH, WIDTH + 1)) / WIDTH
    Student(heads[:1], design_of(problem, 1000), steps=1)
    compilations.clear()
    Student(heads, design_of(problem, 5000), steps=1).typical_error(problem.rng)
    assert compilations == []
