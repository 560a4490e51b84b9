"""Whole runs of isolation. Most share the width 6, so that fits share their compilations."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, flax_truth, flax_weights, gaussian, stock_nnx
from jax_extract.common.status import Failure
from jax_extract.methods.isolation import boundaries, leftovers, search
from jax_extract.methods.isolation.method import typical_queries, unknowns
from jax_extract.methods.isolation.probes import read_linear_part
from jax_extract.model.canonical import replace
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey
from support import Counted, exact, numpy_box, view_of

SHORT = 6  # The final check is cheap at this length.
GOAL = {"float64": 1e-9, "float32": 1e-3}


def box(truth, dtype="float64", wrap=lambda answer: answer, **options):
    """A black box that computes in this dtype, with no compilation."""
    W, w, v, skip = (getattr(truth, name).astype(dtype) for name in ("W", "w", "v", "skip"))

    def answer(X):
        X = X.astype(dtype)
        scores = ((X[:, -1] @ W.mT).swapaxes(0, 1) + w) @ X.mT
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        mixed = (weights / weights.sum(axis=2, keepdims=True) * (v @ X.mT)).sum(axis=(1, 2))
        return mixed + X[:, -1] @ skip + float(truth.offset)

    options |= {"width": truth.width, "dtype": dtype, "max_length": SHORT}
    return jx.Oracle.from_batched(wrap(answer), **options)


def recovers(oracle, truth, within, **options):
    result = jx.extract(oracle, jx.Isolation(), **options)
    error = jx.compare(result.model, truth)
    assert error <= within
    assert error <= 10 * result.error_estimate
    return result


def pose(oracle):
    view, rng = view_of(oracle), np.random.default_rng(0)
    return Problem(view, survey(view, rng), rng, 1e-2, 1e-9)


def once(monkeypatch, module, name, replacement):
    """Replaces a function for one call. The replacement is given the function first."""
    original = getattr(module, name)

    def call(*arguments):
        monkeypatch.undo()
        return replacement(original, *arguments)

    monkeypatch.setattr(module, name, call)


@pytest.mark.parametrize(("d", "H", "biases"), [(1, 1, False), (1, 2, True), (3, 8, False)])
def test_more_heads_than_dimensions(d, H, biases):
    truth = gaussian(d, H, 0, biases)
    recovers(box(truth), truth, 1e-6, tolerance=1e-6)


def test_a_layer_with_no_heads():
    truth = gaussian(5, 0, 0, biases=True)
    assert recovers(box(truth), truth, 1e-9).model.heads == 0


def test_only_a_tight_tolerance_pays_for_a_polish():
    truth = gaussian(6, 3, 0)
    assert "polish" not in recovers(box(truth), truth, 1e-4, tolerance=1e-4).queries_by_stage
    tight = recovers(box(truth), truth, 1e-13, tolerance=1e-13)
    assert tight.queries + tight.check_queries <= 10_000


@pytest.mark.parametrize("dtype", GOAL)
def test_low_rank_is_found_and_saves_queries(dtype):
    truth = flax_truth(flax_weights(96, 4, 8, 0), np.eye(96)[0])
    result = recovers(box(truth, dtype), truth, GOAL[dtype])
    assert result.queries < unknowns(96, 4, 96) / 2
    assert result.queries == pytest.approx(typical_queries(96, 4, 8), rel=0.4)


def test_heads_of_different_ranks():
    truth = gaussian(40, 3, 0)
    W = [W[:, :rank] @ W[:rank] / rank**0.5 for W, rank in zip(truth.W, (1, 9, 40), strict=True)]
    truth = replace(truth, W=np.stack(W))
    recovers(box(truth), truth, 1e-9)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float64") for name in HARD]
    + [(name, "float32") for name in HARD if name != "proportional W"],  # One group is enough.
)
def test_hard_targets(name, dtype):
    truth = HARD[name](gaussian(6, 3, 0, biases=dtype == "float64"))
    recovers(box(truth, dtype), truth, GOAL[dtype])


def test_a_head_with_only_a_query_bias():
    truth = gaussian(6, 3, 0, biases=True)
    truth = replace(truth, W=truth.W * np.array([0, 1, 1])[:, None, None])
    recovers(box(truth), truth, 1e-9)


def test_a_mirrored_pair_is_nearly_always_found_by_one_fit():
    found = 0
    for seed in range(8):
        head = gaussian(3, 1, seed)
        truth = jx.Attention(np.concatenate([head.W, -head.W]), head.v.repeat(2, axis=0))
        problem = pose(box(truth))
        fitted, _ = leftovers.fit_leftovers(problem, read_linear_part(problem))
        found += fitted is not None and jx.compare(fitted.model, truth) < 1e-6
    assert found >= 7


def test_a_softmax_that_overflows_on_large_tokens():
    truth = gaussian(6, 2, 0)
    truth = replace(truth, W=10 * truth.W)

    def naive(X):
        weights = np.exp(np.einsum("bnd,hde,be->bhn", X, truth.W, X[:, -1]))
        return np.einsum("bhn,bnd,hd->b", weights / weights.sum(axis=2, keepdims=True), X, truth.v)

    recovers(jx.Oracle.from_batched(naive, width=6, max_length=SHORT), truth, 1e-9)


@pytest.mark.parametrize("cap", [3.0, 300.0, 1e6])
def test_a_cap_is_respected_and_the_largest_token_is_reported(cap):
    truth = gaussian(6, 2, 0)
    counted = Counted(numpy_box(truth))
    oracle = jx.Oracle.from_batched(counted, width=6, max_token_norm=cap, max_length=SHORT)
    assert recovers(oracle, truth, 1e-4).largest_token == pytest.approx(counted.largest)
    assert counted.largest <= cap


def test_bounded_noise_and_rounded_answers():
    truth = gaussian(6, 3, 0)
    recovers(box(truth).with_noise(1e-5, kind="bounded"), truth, 1e-2)
    recovers(box(truth).rounded(digits=6), truth, 1e-2)


def test_twelve_heads_in_float32_share_their_calls():
    truth, calls = gaussian(16, 12, 0), []
    oracle = box(truth, "float32", lambda answer: lambda X: calls.append(1) or answer(X))
    recovers(oracle, truth, 1e-3)
    assert len(calls) <= 150


def test_a_large_rough_model_is_read_again_only_while_the_budget_allows():
    truth = gaussian(40, 2, 0)
    free = recovers(box(truth).with_noise(5e-5, relative=True), truth, 1e-2)
    budget = free.queries * 9 // 10
    tight = recovers(box(truth).with_noise(5e-5, relative=True), truth, 1e-2, max_queries=budget)
    assert free.error_estimate < tight.error_estimate


def test_a_head_missed_by_the_first_sweeps_spoils_nothing_and_is_found_later(monkeypatch):
    async def forgetful(find, *arguments):
        return (await find(*arguments))[0][1:], 0, 1.0

    once(monkeypatch, boundaries, "find_boundaries", forgetful)
    truth = gaussian(50, 4, 0)
    recovers(box(truth), truth, 1e-9)


@pytest.mark.parametrize("gap", [1.0, 4e-4])
def test_a_first_round_that_is_lost_costs_no_more_readings(gap, monkeypatch):
    async def false_alarm(*arguments):
        return [], 1, gap

    truth = gaussian(6, 3, 0)
    usual = recovers(box(truth), truth, 1e-6, tolerance=1e-6)
    once(monkeypatch, boundaries, "find_boundaries", false_alarm)
    late = recovers(box(truth), truth, 1e-6, tolerance=1e-6)
    assert late.queries_by_stage["regions"] < 2 * usual.queries_by_stage["regions"]


@pytest.mark.parametrize("height", [1e-2, 1e-3])
def test_a_step_that_is_barely_above_the_noise_waits_for_a_better_z(height, monkeypatch):
    truth = gaussian(6, 3, 0)
    unit = truth.v[0] / np.linalg.norm(truth.v[0])

    def unlucky(choose, *arguments):
        z = choose(*arguments)
        return z + (height - z @ unit) * unit

    once(monkeypatch, search, "choose_z", unlucky)
    recovers(box(truth).with_noise(1e-5, relative=True), truth, 1e-3)


def test_the_same_seed_gives_the_same_result():
    oracle = box(gaussian(6, 3, 0))
    first, again, other = (jx.extract(oracle, seed=seed) for seed in (5, 5, 6))
    assert first.method == "isolation"
    assert np.array_equal(first.model.W, again.model.W)
    assert first.queries == again.queries
    assert not np.array_equal(first.model.W, other.model.W)


@pytest.mark.parametrize(("gap", "cause"), [(1e-7, "their W differ"), (1e-9, "values cancel")])
def test_close_heads_that_no_fit_parts_are_named(gap, cause, monkeypatch):
    monkeypatch.setattr(leftovers, "fit_leftovers", lambda *arguments: (None, 1.0))
    base = gaussian(6, 2, 0)
    v = [base.v[0], -base.v[0]] if cause == "values cancel" else base.v
    truth = jx.Attention([base.W[0], base.W[0] + gap * base.W[1]], v)
    result = jx.extract(box(truth), jx.Isolation(), throw=False)
    assert result.status is jx.Status.INSUFFICIENT_PRECISION
    assert cause in result.message


@pytest.mark.parametrize(("noise", "blamed"), [(3e-3, True), (1e-6, False)])
def test_noise_is_blamed_for_missing_heads_only_if_it_is_high(noise, blamed):
    problem = pose(box(gaussian(6, 2, 0)).with_noise(noise, relative=True))
    failure = Failure(jx.Status.UNEXPLAINED_RESIDUAL, "")
    assert ("relative noise" in jx.Isolation().review(problem, None, failure).message) == blamed


def test_limits_are_enforced():
    with pytest.raises(ValueError, match="use Interpolation"):
        jx.extract(exact(gaussian(2, 1, 0)), jx.Isolation())
    with pytest.raises(Failure, match="1025 heads"):
        search.require_room(1025, 2)


@pytest.mark.slow
def test_a_stock_nnx_layer_with_its_float32_softmax():
    recovers(*stock_nnx(16, 4, 4, 0, groups=2), 1e-3)


@pytest.mark.slow
def test_a_group_is_parted_at_a_width_too_large_to_polish():
    truth = HARD["proportional W"](gaussian(40, 3, 0))
    assert "polish" not in recovers(box(truth), truth, 1e-9).queries_by_stage
