import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, flax_truth, flax_weights, gaussian, oracle_of, stock_nnx
from jax_extract.methods.isolation import rounds
from jax_extract.methods.isolation.maps import Found, Map, unexplained
from jax_extract.methods.isolation.method import typical_queries, unknowns
from jax_extract.methods.isolation.steps import Step
from jax_extract.model.canonical import replace
from support import Counted, batched, numpy_box


def recovers(oracle, truth, within, **options):
    result = jx.extract(oracle, **options)
    error = jx.compare(result.model, truth)
    assert result.method == "isolation"
    assert error <= within
    assert error <= 10 * result.error_estimate
    return result


@pytest.mark.parametrize(("d", "H"), [(1, 1), (1, 2), (2, 4), (3, 4), (3, 8), (8, 4), (5, 0)])
@pytest.mark.parametrize("seed", range(3))
def test_float64_layers(d, H, seed):
    truth = gaussian(d, H, seed, biases=seed == 1)
    recovers(batched(truth), truth, 1e-9, seed=seed)


def test_a_tight_tolerance_is_met_within_ten_thousand_queries():
    truth = gaussian(8, 6, 0)
    result = recovers(batched(truth), truth, 1e-13, tolerance=1e-13)
    assert result.queries + result.check_queries <= 10_000


def test_a_loose_tolerance_spends_nothing_on_polish():
    truth = gaussian(8, 4, 0)
    assert "polish" not in recovers(batched(truth), truth, 1e-4, tolerance=1e-4).queries_by_stage


@pytest.mark.parametrize(("dtype", "within"), [("float64", 1e-9), ("float32", 1e-3)])
def test_low_rank_is_found_and_saves_queries(dtype, within):
    truth = flax_truth(flax_weights(96, 4, 8, 0), np.eye(96)[0])
    result = recovers(oracle_of(truth, dtype), truth, within)
    assert result.queries < unknowns(96, 4, 96) / 2
    assert result.queries == pytest.approx(typical_queries(96, 4, 8), rel=0.4)


def test_heads_of_different_ranks():
    truth = gaussian(40, 3, 0)
    W = np.stack(
        [W[:, :rank] @ W[:rank] / rank**0.5 for W, rank in zip(truth.W, (1, 9, 40), strict=True)]
    )
    truth = replace(truth, W=W)
    recovers(oracle_of(truth), truth, 1e-9)


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize(("dtype", "within"), [("float64", 1e-9), ("float32", 1e-3)])
def test_hard_targets(name, dtype, within):
    truth = HARD[name](gaussian(6, 3, 0, biases=dtype == "float64"))
    recovers(oracle_of(truth, dtype), truth, within)


@pytest.mark.parametrize("name", ["proportional W", "(W, v) and (−W, v)", "W = 0"])
def test_groups_are_parted_at_widths_too_large_to_polish(name):
    truth = HARD[name](gaussian(40, 3, 0))
    assert "polish" not in recovers(oracle_of(truth), truth, 1e-9).queries_by_stage


def test_a_head_with_only_a_query_bias():
    truth = gaussian(6, 3, 0, biases=True)
    truth = replace(truth, W=truth.W * np.array([0, 1, 1])[:, None, None])
    recovers(batched(truth), truth, 1e-9)


@pytest.mark.parametrize("groups", [None, 2])
def test_stock_nnx_layers_with_their_float32_softmax(groups):
    recovers(*stock_nnx(16, 4, 4, 0, groups), 1e-3)


@pytest.mark.parametrize("gain", [1, 10])
@pytest.mark.parametrize("seed", range(8))
def test_a_softmax_that_overflows_on_large_tokens(seed, gain):
    truth = gaussian(4, 2, seed)
    truth = replace(truth, W=gain * truth.W)

    def naive(X):
        weights = np.exp(np.einsum("bnd,hde,be->bhn", X, truth.W, X[:, -1]))
        return np.einsum("bhn,bnd,hd->b", weights / weights.sum(axis=2, keepdims=True), X, truth.v)

    recovers(jx.Oracle.from_batched(naive, width=4), truth, 1e-9, seed=seed)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda o: o.with_noise(1e-5, relative=True),
        lambda o: o.with_noise(1e-5, kind="bounded"),
        lambda o: o.rounded(digits=6),
    ],
)
def test_approximate_answers(spoil):
    truth = gaussian(16, 4, 0)
    recovers(spoil(oracle_of(truth)), truth, 1e-2)


@pytest.mark.parametrize("cap", [3.0, 300.0, 1e6])
@pytest.mark.parametrize("method", [None, jx.Interpolation(heads=2)])
def test_methods_respect_a_token_cap_and_report_the_largest_token(cap, method):
    truth = gaussian(5, 2, 0)
    box = Counted(numpy_box(truth))
    result = jx.extract(jx.Oracle.from_batched(box, width=5, max_token_norm=cap), method)
    assert jx.compare(result.model, truth) < 1e-4
    assert result.largest_token == pytest.approx(box.largest)
    assert box.largest <= cap


def test_a_head_missed_by_the_first_sweeps_spoils_nothing_and_is_found_later(monkeypatch):
    find = rounds.find_maps

    async def forgetful(*arguments):
        monkeypatch.undo()
        return Found((await find(*arguments)).maps[1:])

    monkeypatch.setattr(rounds, "find_maps", forgetful)
    truth = gaussian(50, 4, 0)
    recovers(oracle_of(truth), truth, 1e-9)
    assert rounds.find_maps is find


@pytest.mark.parametrize("false_alarm", [Found([], unmapped=1), Found([], unmapped=1, gap=4e-4)])
def test_a_first_round_that_is_lost_costs_no_more_readings(false_alarm, monkeypatch):
    async def unlucky(*arguments):
        monkeypatch.undo()
        return false_alarm

    truth = gaussian(12, 4, 0)
    usual = recovers(oracle_of(truth, "float32"), truth, 1e-3)
    monkeypatch.setattr(rounds, "find_maps", unlucky)
    late = recovers(oracle_of(truth, "float32"), truth, 1e-3)
    assert late.queries_by_stage["masks"] < 2 * usual.queries_by_stage["masks"]


@pytest.mark.parametrize("seed", range(4))
def test_twelve_heads_in_float32_take_few_calls(seed):
    truth, calls = gaussian(16, 12, seed), []
    layer = oracle_of(truth, "float32")
    oracle = jx.Oracle.from_batched(
        lambda X: calls.append(1) or layer(X), width=16, dtype="float32"
    )
    recovers(oracle, truth, 1e-3, seed=seed)
    assert len(calls) <= 150


def test_a_rough_map_cannot_claim_two_steps():
    steps = [Step(np.array([x, 1.0]), np.array([1.0, 0]), 1e-7, 1e-3, 0, 1) for x in (0, 1e-3)]
    assert [step.q[0] for step in unexplained(steps, [Map(np.array([1.0, 0]), 0, 1e-2)])] == [1e-3]


def test_the_same_seed_gives_the_same_result():
    oracle = batched(gaussian(4, 2, 0))
    first, again, other = (jx.extract(oracle, seed=seed) for seed in (5, 5, 6))
    assert np.array_equal(first.model.W, again.model.W)
    assert first.queries == again.queries
    assert not np.array_equal(first.model.W, other.model.W)


def test_a_large_rough_model_is_read_again_only_while_the_budget_allows():
    truth = gaussian(40, 2, 0)

    def run(**options):
        oracle = oracle_of(truth).with_noise(5e-5, relative=True)
        return recovers(oracle, truth, 1e-2, **options)

    free = run()
    tight = run(max_queries=free.queries * 9 // 10)
    assert free.error_estimate < tight.error_estimate


@pytest.mark.parametrize("height", [1e-2, 3e-3, 1e-3])
def test_a_step_that_is_barely_above_the_noise_waits_for_a_better_z(height, monkeypatch):
    truth, choose = gaussian(16, 4, 0), rounds._choose_z

    def unlucky(*arguments):
        monkeypatch.undo()
        z, unit = choose(*arguments), truth.v[0] / np.linalg.norm(truth.v[0])
        return z + (height - z @ unit) * unit

    monkeypatch.setattr(rounds, "_choose_z", unlucky)
    recovers(oracle_of(truth).with_noise(1e-5, relative=True), truth, 1e-3)
