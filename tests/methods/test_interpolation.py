import collections
import re

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, gaussian
from jax_extract.methods.interpolation import float_path
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.methods.isolation.residual import predict
from jax_extract.model.canonical import canonicalise, replace
from jax_extract.numerics.devices import full_precision
from jax_extract_models.twins import PaperTwin
from support import Counted, batched, exact, mpmath_box


def twin(model, digits):
    return jx.Oracle.from_mpmath(PaperTwin(model.W, model.v), width=model.width, digits=digits)


@pytest.mark.parametrize(("d", "H"), [(1, 1), (1, 3), (3, 1), (2, 3)])
@pytest.mark.parametrize("variant", ["known", "bound", "direct", "affine"])
def test_query_counts_are_the_papers_when_counted_from_outside(d, H, variant):
    method, longest, count = {
        "known": (jx.Interpolation(heads=H), 2 * H + 1, 4 * H * d**2 - 2 * H + 1),
        "bound": (
            jx.Interpolation(max_heads=H + 2),
            2 * H + 5,
            4 * (H + 2) * d**2 - 2 * (H + 2) + 1,
        ),
        "direct": (
            jx.Interpolation(heads=H, direct_baselines=True),
            2 * H + 1,
            4 * H * d**2 - 2 * H + 2 * d - 1,
        ),
        "affine": (
            jx.Interpolation(heads=H, affine=True),
            2 * H + 1,
            2 * H * (2 * d**2 + 2 * d - 1) + 2 * d + 1,
        ),
    }[variant]
    truth = gaussian(d, H, 0, biases=variant == "affine")
    box = Counted(mpmath_box(truth))
    result = jx.extract(jx.Oracle.from_mpmath(box, width=d, digits=60), method)
    assert len(box.lengths) - result.check_queries == result.queries == count
    assert result.check_queries < 1000
    assert jx.compare(result.model, truth) < 1e-25
    # The final check's longer queries aside, nothing exceeds the schedule's length.
    assert result.longest == longest
    assert max(box.lengths[: box.lengths.index(16)]) == longest


@pytest.mark.parametrize(("d", "H"), [(3, 8), (16, 4)])
def test_180_digits_give_over_100(d, H):
    truth = gaussian(d, H, 1)
    result = jx.extract(twin(truth, 180), jx.Interpolation(heads=H))
    assert jx.compare(result.model, truth) <= 10 * result.error_estimate < 1e-100


@pytest.mark.parametrize("name", HARD)
def test_degenerate_heads_come_out_canonical(name):
    truth = HARD[name](gaussian(2, 3, 2))
    result = jx.extract(twin(truth, 180), jx.Interpolation(max_heads=4))
    assert result.model.heads == canonicalise(truth).heads
    assert jx.compare(result.model, truth) < 1e-100


def test_heads_that_differ_beyond_float64_are_kept_apart():
    base = replace(gaussian(2, 2, 0), digits=200)
    with jx.arithmetic.precision(200):
        truth = replace(base, W=np.stack([base.W[0], base.W[0] + base.W[1] * 1e-20]))
    assert jx.compare(jx.extract(exact(truth, 200), jx.Interpolation(heads=2)).model, truth) < 1e-50


@pytest.mark.parametrize("make", [exact, batched])
def test_no_heads_at_all_under_a_bound(make):
    truth = HARD["cancelling heads"](gaussian(3, 2, 0))
    result = jx.extract(make(truth), jx.Interpolation(max_heads=2))
    assert (result.model.heads, result.queries) == (0, 69)


@pytest.mark.parametrize("biases", [False, True])
def test_an_exact_black_box_needs_no_hints(biases):
    truth = gaussian(2, 5, 3, biases)
    result = jx.extract(exact(truth, 100))
    assert result.method == "interpolation"
    assert jx.compare(result.model, truth) < 1e-40


def test_float64_recovers_two_heads_in_99_of_100():
    recovered = 0
    for seed in range(100):
        truth = gaussian(3, 2, seed)
        result = jx.extract(batched(truth), jx.Interpolation(heads=2), seed=seed, throw=False)
        assert not result.ok or jx.compare(result.model, truth) < 1e-2
        recovered += result.ok
    assert recovered >= 99


@pytest.mark.parametrize(("d", "H"), [(3, 8), (8, 4)])
def test_float64_with_many_heads_is_never_wrongly_ok(d, H):
    statuses = collections.Counter()
    for seed in range(8):
        truth = gaussian(d, H, seed)
        result = jx.extract(batched(truth), jx.Interpolation(heads=H), seed=seed, throw=False)
        assert not result.ok or jx.compare(result.model, truth) < 1e-2
        statuses[result.status] += 1
    assert statuses.most_common(1)[0][0] == jx.Status.INSUFFICIENT_PRECISION


def test_the_digits_that_a_failure_suggests_are_enough():
    truth = gaussian(3, 6, 0)
    message = jx.extract(batched(truth), jx.Interpolation(heads=6), throw=False).message
    digits = int(re.search(r"--digits (\d+)", message)[1])
    assert (
        jx.compare(jx.extract(twin(truth, digits), jx.Interpolation(heads=6)).model, truth) < 1e-9
    )


@pytest.mark.parametrize("gap", [0, 1e-9, 1e-7, 1e-5])
def test_a_decoding_whose_poles_coincide_is_rescued_by_its_bridge(gap):
    schedule, truth = Schedule(3, 2, direct_baselines=True), gaussian(3, 2, 0)
    u, q = schedule.directions(0.75, np.random.default_rng(0))
    W = truth.W.copy()
    W[1] += (u[1] @ (W[0] - W[1]) @ q[2] + gap) * np.outer(
        np.linalg.inv(u)[:, 1], np.linalg.inv(q)[:, 2]
    )
    truth, pairs = replace(truth, W=W), schedule.pairs(u, q)
    with full_precision():
        found = float_path.solve(schedule, 2, u, q, predict(truth, pairs), truth(pairs.q[:, None]))
    assert jx.compare(jx.Attention(found.W, found.v), truth) < 1e-6


@pytest.mark.parametrize("make", [exact, batched])
@pytest.mark.parametrize(
    ("heads", "biases", "method", "status"),
    [
        (3, False, jx.Interpolation(heads=2), jx.Status.TOO_MANY_HEADS),
        (3, False, jx.Interpolation(max_heads=1), jx.Status.TOO_MANY_HEADS),
        (1, False, jx.Interpolation(heads=2), jx.Status.TOO_FEW_HEADS),
        (2, True, jx.Interpolation(heads=2), jx.Status.UNEXPECTED_BIASES),
    ],
)
def test_wrong_hints_fail_by_name(make, heads, biases, method, status):
    assert jx.extract(make(gaussian(3, heads, 0, biases)), method, throw=False).status is status


def test_error_grows_linearly_with_the_noise():
    truth, sizes = gaussian(2, 2, 0), 10.0 ** np.arange(-32, -11, 5)
    method = jx.Interpolation(heads=2, direct_baselines=True, scale=0.75)
    errors = [
        jx.compare(
            jx.extract(twin(truth, 60).with_noise(size, kind="bounded"), method).model, truth
        )
        for size in sizes
    ]
    assert np.polyfit(np.log(sizes), np.log(errors), 1)[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("seed", range(6))
def test_the_stability_bound_holds_and_is_not_idle(seed):
    truth = gaussian(2, 2, seed, biases=seed % 3 == 2)
    method = jx.Interpolation(heads=2, direct_baselines=seed % 3 == 1, affine=seed % 3 == 2)
    result = jx.extract(
        exact(truth).with_noise(1e-25, kind="bounded", seed=seed), method, seed=seed
    )
    found = result.diagnostics
    assert found["noise_limit"] > 1e-25
    assert 1e-4 < jx.compare(result.model, truth) / (found["stability_constant"] * 1e-25) <= 1
    assert min(found["pole_separation"], found["matching_margin"]) > 0
    enough = exact(truth).rounded(digits=int(found["digits_needed"]))
    assert jx.compare(jx.extract(enough, method, seed=seed).model, truth) < 1e-9


@pytest.mark.parametrize(
    "options",
    [{"heads": 0}, {"heads": 1025}, {"heads": 2, "max_heads": 3}, {"scale": -1.0}, {"heads": "2"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        jx.Interpolation(**options)
