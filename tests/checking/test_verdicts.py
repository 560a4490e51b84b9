"""What a result says of itself is true: its status, its advice and its limits."""

import dataclasses

import numpy as np
import pytest

import jax_extract as jx
from checking.boxes import NUMBER, VECTOR, claiming, extracted, hooked, oracle, posed
from jax_extract import checking
from jax_extract.model.canonical import replace
from jax_extract.numerics.arithmetic import norms
from jax_extract.results.truth import judged
from jax_extract.survey.natural import natural_survey

CAPPED = oracle(VECTOR, VECTOR, max_token_norm=4, max_length=16)
ROUGH = CAPPED.with_noise(8e-2)


def verdict_on(estimate, box, **options):
    problem = posed(box, surveyor=natural_survey, **options)
    return checking.verdict(problem, checking.examine(problem, estimate))


@pytest.fixture(scope="module")
def unconfirmed():
    return jx.extract(ROUGH, jx.Fit(), max_queries=12_000, throw=False)


def test_a_model_that_fits_but_is_unconfirmed_never_reads_as_a_defence(unconfirmed):
    assert jx.compare(unconfirmed.model, VECTOR) < 1e-2
    assert unconfirmed.status is jx.Status.UNCONFIRMED
    assert not unconfirmed.ok
    assert "take the weights to be exposed" in unconfirmed.message
    assert "Raise max_queries" in unconfirmed.message
    assert "Turn" not in unconfirmed.message


def test_a_right_model_behind_noise_is_confirmed_once_the_budget_allows():
    estimate, box = claiming(VECTOR, 2e-3), CAPPED.with_noise(1e-2)
    short = verdict_on(estimate, box, budget=600)
    assert (short.status, "Raise max_queries" in short.message) == (jx.Status.UNCONFIRMED, True)
    assert verdict_on(estimate, box, budget=200_000) is None


@pytest.mark.slow
def test_the_advice_to_raise_a_fits_budget_works_and_positions_are_then_excluded():
    result = jx.extract(ROUGH, jx.Fit(), max_queries=200_000)
    assert result.diagnostics["position_floor"] <= 1e-2
    assert result.resolution < 2 / 3


@pytest.mark.parametrize(
    ("dtype", "advice"), [("float64", "compare the model"), ("float32", "Run that part in float64")]
)
def test_a_model_is_unconfirmed_while_positions_could_hide_over_the_tolerance(dtype, advice):
    box = oracle(lambda X: NUMBER(X.astype(dtype)), max_length=16)
    failure = verdict_on(claiming(NUMBER, 1e-6, position_floor=0.010001), box)
    assert failure.status is jx.Status.UNCONFIRMED
    assert "positions that change the scores by 1.0001e-02, over the tolerance" in failure.message
    assert advice in failure.message


def test_a_stage_may_build_only_on_heads_that_a_glance_confirms():
    problem = posed(oracle(NUMBER))
    checking.confirm(problem, claiming(NUMBER, 1e-9))
    with pytest.raises(RuntimeError, match="A head was missed"):
        checking.confirm(problem, claiming(NUMBER.of_heads([0]), 1e-9))


@pytest.mark.parametrize("offset", [1e7, 1e14])
def test_an_offset_that_drowns_the_heads_is_a_failure(offset):
    result = extracted(hooked(replace(NUMBER, offset=offset)), dtype="float32")
    assert result.status is jx.Status.INSUFFICIENT_PRECISION


def test_a_model_with_no_heads_is_refused_if_the_noise_would_hide_one():
    linear = jx.Attention(np.zeros((0, 8, 8)), np.zeros((0, 8)), skip=np.ones(8))
    assert jx.check(linear, oracle(linear, max_length=16)).ok
    problem = posed(oracle(linear, max_length=16).with_noise(0.2), tolerance=0.02)
    evidence = checking.examine(problem, claiming(linear)).but(error=0.0)
    assert "The noise would hide a head" in checking.verdict(problem, evidence).message


def test_true_weights_overrule_the_check_in_both_directions(unconfirmed, tmp_path):
    right = judged(unconfirmed, VECTOR)
    assert (right.ok, right.source["check_status"]) == (True, "unconfirmed")
    right.save(tmp_path)
    assert jx.load(tmp_path).ok

    passed = extracted(NUMBER, max_length=16)
    assert judged(passed, NUMBER).ok
    for other in (replace(NUMBER, W=1.05 * NUMBER.W), NUMBER.of_heads([0])):
        assert judged(passed, other).status is jx.Status.WRONG_MODEL


def test_true_weights_do_not_vouch_for_what_their_error_cannot_see():
    units = np.append(1e3, np.ones(7))
    truth = NUMBER.rescaled(units)
    wrong = replace(truth, W=truth.W * np.where(np.outer(units, units) == 1, 2, 1))
    assert jx.compare(wrong, truth) < 1e-2
    assert not judged(jx.check(wrong, oracle(truth, truth)), truth).ok

    rng = np.random.default_rng(0)
    network = jx.Transformer(NUMBER.W, rng.normal(size=3), rng.normal(size=(3, 2, 8)))
    failed = jx.check(NUMBER, oracle(network, NUMBER))
    assert not judged(dataclasses.replace(failed, model=network.attention), network).ok


@pytest.mark.parametrize("noise", [1e-6, 3e-3])
def test_heads_are_merged_only_under_the_stated_resolution(noise):
    """Their values are equal, which hides them best."""
    single = VECTOR.of_heads([0])

    def checked_against(truth):
        problem = posed(oracle(truth, truth, max_length=16).with_noise(4 * noise))
        evidence = checking.examine(problem, claiming(single, noise))
        return not checking.verdict(problem, evidence), evidence.resolution

    is_ok, resolution = checked_against(single)
    assert is_ok
    assert noise**0.5 < resolution < 20 * noise**0.5
    for direction in NUMBER.W * np.linalg.norm(single.W) / norms(NUMBER.W)[:, None, None]:
        for gap in resolution * np.array([0.3, 1.5, 3]):
            halves = single.W + np.multiply.outer([gap / 2, -gap / 2], direction)
            is_ok, stated = checked_against(jx.Attention(halves, single.v[[0, 0]] / 2))
            assert not is_ok or gap < stated
