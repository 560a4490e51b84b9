"""Interpolation. Whole runs in floats all have width 3 and two heads, which compile once."""

import re

import jax
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, gaussian
from jax_extract.methods.interpolation import exact_path, float_path
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.methods.isolation.probes import predict
from jax_extract.model.canonical import canonicalise, replace
from jax_extract.numerics import arithmetic
from jax_extract.numerics.devices import full_precision
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey
from jax_extract_models.twins import PaperTwin
from support import Counted, batched, mpmath_box, numpy_box, view_of

SHORT = 9  # Enough for four heads. The final check is cheap at this length.


def exact(model, digits=50, max_length=SHORT):
    has_biases = np.any(model.w) or model.digits
    answer = mpmath_box(model) if has_biases else PaperTwin(model.W, model.v)
    return jx.Oracle.from_mpmath(answer, width=model.width, digits=digits, max_length=max_length)


def floats(model, **options):
    return batched(model, max_length=SHORT, **options)


def unchecked(oracle, method, seed=0):
    """The method's own estimate, without the final check."""
    with arithmetic.precision(oracle.digits):
        view, rng = view_of(oracle), np.random.default_rng(seed)
        return next(method.recover(Problem(view, survey(view, rng), rng, 1e-2, 1e-9)))


def samples(scores, values):
    r = np.exp(scores)
    return (values * r / (np.arange(1, 2 * len(r) + 1)[:, None] + r)).sum(axis=1)


@pytest.mark.parametrize("heads", [1, 2, 3])
def test_a_float_decoding_gives_the_scores_and_values(heads):
    scores, values = np.array([[-1.0, 0.2, 1.5], [0.7, -1.1, 2.0]])[:, :heads]
    with full_precision():
        found = jax.jit(float_path.decode, static_argnums=1)(samples(scores, values), heads)
    np.testing.assert_allclose(found, [scores, values], rtol=1e-7)


@pytest.mark.parametrize("r", [[0.5], [1e-20, 1, 1e20], [1, 2, 2, 2], [0.3, 1, 2, 5, 9]])
def test_an_exact_decoding_parts_poles_that_are_far_apart_or_equal_in_float64(r):
    with arithmetic.precision(300):
        r = arithmetic.to_exact(r) * (1 + arithmetic.to_exact(np.arange(len(r))) * 1e-20)
        values = np.arange(1, len(r) + 1)
        R = (values * r / (np.arange(1, 2 * len(r) + 1)[:, None] + r)).sum(axis=1)
        found = exact_path.decode(R[None])
    assert abs(found.values[0, np.argsort(found.scores[0])] - values).max() < 1e-100


@pytest.mark.parametrize("R", [lambda m: 1 / (m * m + 1), lambda m: 1 / ((m - 0.5) * (m + 1))])
def test_poles_off_the_negative_line_are_refused(R):
    with arithmetic.precision(30), pytest.raises(RuntimeError, match="distinct real poles"):
        exact_path.decode(R(arithmetic.to_exact([[1, 2, 3, 4]])))


@pytest.mark.parametrize(
    ("d", "H", "options", "count"),
    [
        (1, 1, {"heads": 1}, lambda d, H: 4 * H * d**2 - 2 * H + 1),
        (2, 3, {"heads": 3}, lambda d, H: 4 * H * d**2 - 2 * H + 1),
        (3, 1, {"max_heads": 3}, lambda d, H: 4 * H * d**2 - 2 * H + 1),
        (
            3,
            2,
            {"heads": 2, "direct_baselines": True},
            lambda d, H: 4 * H * d**2 - 2 * H + 2 * d - 1,
        ),
        (
            1,
            3,
            {"heads": 3, "affine": True},
            lambda d, H: 2 * H * (2 * d**2 + 2 * d - 1) + 2 * d + 1,
        ),
    ],
)
def test_query_counts_are_the_papers_when_counted_from_outside(d, H, options, count):
    truth, bound = gaussian(d, H, 0, biases="affine" in options), options.get("max_heads", H)
    box = Counted(mpmath_box(truth))
    oracle = jx.Oracle.from_mpmath(box, width=d, digits=60, max_length=SHORT)
    result = jx.extract(oracle, jx.Interpolation(**options))
    assert len(box.lengths) - result.check_queries == result.queries == count(d, bound)
    assert result.check_queries < 1000
    assert jx.compare(result.model, truth) < 1e-25
    assert result.longest == 2 * bound + 1


def test_180_digits_give_over_100_for_eight_heads():
    truth = gaussian(3, 8, 1)
    result = jx.extract(exact(truth, 180, 17), jx.Interpolation(heads=8))
    assert jx.compare(result.model, truth) <= 10 * result.error_estimate < 1e-100


@pytest.mark.parametrize("name", sorted(HARD.keys() - {"one W × 100"}))
def test_degenerate_heads_come_out_canonical(name):
    truth = HARD[name](gaussian(2, 3, 2))
    model = unchecked(exact(truth, 180), jx.Interpolation(max_heads=4)).model
    assert model.heads == canonicalise(truth).heads
    assert jx.compare(model, truth) < 1e-100


def test_a_far_stronger_head_is_recovered():
    truth = HARD["one W × 100"](gaussian(2, 3, 2))
    assert (
        jx.compare(jx.extract(exact(truth, 400), jx.Interpolation(heads=3)).model, truth) < 1e-100
    )


def test_heads_that_differ_beyond_float64_are_kept_apart():
    base = replace(gaussian(2, 2, 0), digits=200)
    with arithmetic.precision(200):
        truth = replace(base, W=np.stack([base.W[0], base.W[0] + base.W[1] * 1e-20]))
    assert jx.compare(jx.extract(exact(truth, 200), jx.Interpolation(heads=2)).model, truth) < 1e-50


@pytest.mark.parametrize("make", [exact, floats])
def test_no_heads_at_all_under_a_bound(make):
    truth = HARD["cancelling heads"](gaussian(3, 2, 0))
    result = jx.extract(make(truth), jx.Interpolation(max_heads=2))
    assert (result.model.heads, result.queries) == (0, 69)


@pytest.mark.parametrize(("biases", "max_length"), [(False, 7), (True, SHORT)])
def test_an_exact_black_box_needs_no_hints(biases, max_length):
    truth = gaussian(2, 3, 3, biases)
    result = jx.extract(exact(truth, 100, max_length))
    assert result.method == "interpolation"
    assert jx.compare(result.model, truth) < 1e-40


def test_float64_recovers_two_heads_in_99_of_100():
    recovered = 0
    for seed in range(100):
        truth = gaussian(3, 2, seed)
        estimate = unchecked(floats(truth), jx.Interpolation(heads=2), seed)
        recovered += max(jx.compare(estimate.model, truth), estimate.error) < 1e-2
    assert recovered >= 99


def test_a_cap_is_respected():
    truth = gaussian(3, 2, 0)
    box = Counted(numpy_box(truth))
    oracle = jx.Oracle.from_batched(box, width=3, max_token_norm=2.0, max_length=SHORT)
    assert jx.compare(jx.extract(oracle, jx.Interpolation(heads=2)).model, truth) < 1e-4
    assert box.largest <= 2.0
    with pytest.raises(ValueError, match="under a third"):
        jx.extract(oracle, jx.Interpolation(heads=2, scale=1.0))


def test_the_digits_that_a_failure_suggests_are_enough():
    truth, method = gaussian(3, 2, 0), jx.Interpolation(heads=2)
    result = jx.extract(floats(truth), method, tolerance=1e-15, throw=False)
    assert result.status is jx.Status.INSUFFICIENT_PRECISION
    digits = int(re.search(r"--digits (\d+)", result.message)[1])
    assert jx.compare(jx.extract(exact(truth, digits), method).model, truth) < 1e-15


@pytest.mark.slow
@pytest.mark.parametrize(("d", "H"), [(3, 8), (8, 4)])
def test_float64_with_many_heads_is_never_wrongly_ok(d, H):
    statuses = []
    for seed in range(8):
        truth = gaussian(d, H, seed)
        result = jx.extract(batched(truth), jx.Interpolation(heads=H), seed=seed, throw=False)
        assert not result.ok or jx.compare(result.model, truth) < 1e-2
        statuses.append(result.status)
    assert statuses.count(jx.Status.INSUFFICIENT_PRECISION) > 4


@pytest.mark.parametrize("gap", [0, 1e-9, 1e-7, 1e-5])
def test_a_decoding_whose_poles_coincide_is_rescued_by_its_bridge(gap):
    schedule, truth = Schedule(3, 2), gaussian(3, 2, 0)
    u, q = schedule.directions(0.75, np.random.default_rng(0))
    W = truth.W.copy()
    only_that_score = np.outer(np.linalg.inv(u)[:, 1], np.linalg.inv(q)[:, 2])
    W[1] += (u[1] @ (W[0] - W[1]) @ q[2] + gap) * only_that_score
    truth = replace(truth, W=W)
    answers = predict(truth, schedule.pairs(u, q))
    with full_precision():
        found = float_path.solve(schedule, 2, u, q, answers, truth(q[:1, None]))
    assert jx.compare(jx.Attention(found.W, found.v), truth) < 1e-6


@pytest.mark.parametrize(
    ("make", "heads", "biases", "method", "status"),
    [
        (floats, 3, False, jx.Interpolation(heads=2), jx.Status.TOO_MANY_HEADS),
        (exact, 3, False, jx.Interpolation(max_heads=1), jx.Status.TOO_MANY_HEADS),
        (exact, 1, False, jx.Interpolation(heads=2), jx.Status.TOO_FEW_HEADS),
        (floats, 2, True, jx.Interpolation(heads=2), jx.Status.UNEXPECTED_BIASES),
        (floats, 2, False, jx.Interpolation(heads=5), jx.Status.LIMIT_EXCEEDED),
        (batched, 2, False, jx.Interpolation(heads=17), jx.Status.INSUFFICIENT_PRECISION),
    ],
)
def test_wrong_hints_fail_by_name(make, heads, biases, method, status):
    assert jx.extract(make(gaussian(3, heads, 0, biases)), method, throw=False).status is status


def test_error_grows_linearly_with_the_noise():
    truth, sizes = gaussian(2, 2, 0), 10.0 ** np.arange(-42, -11, 10)
    method = jx.Interpolation(heads=2, direct_baselines=True, scale=0.75)
    oracles = (exact(truth, 60).with_noise(size, kind="bounded") for size in sizes)
    errors = [jx.compare(unchecked(oracle, method).model, truth) for oracle in oracles]
    assert np.polyfit(np.log(sizes), np.log(errors), 1)[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("options", [{}, {"direct_baselines": True}, {"affine": True}])
def test_the_stability_bound_holds_and_is_not_idle(options):
    truth = gaussian(2, 2, 0, biases="affine" in options)
    method = jx.Interpolation(heads=2, **options)
    estimate = unchecked(exact(truth).with_noise(1e-25, kind="bounded"), method)
    found = estimate.diagnostics
    assert found["noise_limit"] > 1e-25
    assert 1e-4 < jx.compare(estimate.model, truth) / (found["stability_constant"] * 1e-25) <= 1
    assert min(found["pole_separation"], found["matching_margin"]) > 0
    enough = exact(truth).rounded(digits=int(found["digits_needed"]))
    assert jx.compare(unchecked(enough, method).model, truth) < 1e-9


@pytest.mark.parametrize(
    "options",
    [
        {"heads": 0},
        {"heads": 1025},
        {"heads": 2, "max_heads": 3},
        {"scale": -1.0},
        {"heads": "2"},
        {"affine": "yes"},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        jx.Interpolation(**options)
