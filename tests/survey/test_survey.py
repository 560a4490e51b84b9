"""Each measurement of the survey, on black boxes whose properties are known."""

import dataclasses

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import gaussian
from jax_extract.common.status import Failure, Status
from jax_extract.engine.domain import Domain
from jax_extract.engine.store import Samples
from jax_extract.model.norm import Norm
from jax_extract.numerics import arithmetic
from jax_extract.survey import causes
from jax_extract.survey.cap import find_bend, find_cap
from jax_extract.survey.causes import find_dropout
from jax_extract.survey.identities import find_window, has_biases, measure_traits
from jax_extract.survey.natural import natural_survey, shows_a_norm
from jax_extract.survey.scale import find_scale
from jax_extract.survey.survey import survey, survey_odd_part
from jax_extract.survey.units import has_outliers, in_natural_units
from support import exact, numpy_box, view_of

WIDTH = 6
TRUTH = gaussian(WIDTH, 2, 0, biases=True)
f = numpy_box(TRUTH)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def boxed(function, **options):
    return jx.Oracle.from_batched(function, width=WIDTH, **options)


def surveyed(oracle, how=survey):
    return how(view_of(oracle).but(readout=None), np.random.default_rng(1))


def cause(measured, status=Status.UNEXPLAINED_RESIDUAL):
    return causes.true_cause(measured, Failure(status, "As it was."), np.random.default_rng(2))


@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_the_scale_follows_the_tokens(size):
    ratio = surveyed(boxed(lambda X: f(X / size))).scale / surveyed(boxed(f)).scale
    assert 0.5 < ratio / size < 2


def test_a_layer_with_no_bend_gets_a_guessed_scale_and_a_constant_is_silent():
    assert surveyed(boxed(lambda X: X[:, -1, 0])).scale == WIDTH**-0.5
    assert surveyed(boxed(lambda X: np.ones(len(X)))).silent


@pytest.mark.parametrize(
    ("spoil", "noise", "rounded"),
    [
        (lambda box: box.with_noise(1e-6), 1e-6, False),
        (lambda box: box.rounded(decimals=3), 1e-3 / 12**0.5, True),
        (lambda box: box.rounded(decimals=1), 1e-1 / 12**0.5, True),
    ],
)
def test_noise_is_measured(spoil, noise, rounded):
    measured = surveyed(spoil(boxed(f)))
    assert 0.5 < measured.noise / noise < 2
    assert measured.rounded == rounded


@pytest.mark.parametrize(
    ("spoil", "noise"),
    [(lambda box: box.with_noise(1e-40), 1e-40), (lambda box: box.rounded(decimals=2), 3e-3)],
)
def test_noise_is_measured_in_mpmath(spoil, noise, rng):
    with arithmetic.precision(60):
        measured = surveyed(spoil(exact(gaussian(2, 1, 0), digits=60)))
        assert 0.2 < measured.noise / noise < 5
        assert not has_biases(measured, rng)
        assert find_dropout(measured) is None


def test_the_odd_part_hides_the_kinks_of_a_relu():
    assert surveyed(boxed(lambda X: f(X) + abs(X).sum(axis=(1, 2))), survey_odd_part).noise < 1e-13


@pytest.mark.parametrize(("kind", "residual"), [("rms", True), ("layer", False)])
def test_a_norm_is_found_with_its_epsilon_and_any_residual(kind, residual, rng):
    oracle = boxed(lambda X: f(Norm(kind, 1e-5)(X)) + residual * X[:, -1, 0])
    measured = surveyed(oracle, natural_survey)
    assert (measured.norm.kind, measured.residual) == (kind, residual)
    assert measured.norm.epsilon == pytest.approx(1e-5, rel=1e-8)
    assert shows_a_norm(measured.view, rng)
    assert measure_traits(surveyed(oracle), rng).norm == kind


def test_an_epsilon_too_small_to_measure_is_zero():
    assert surveyed(boxed(lambda X: f(Norm("rms", 1e-40)(X))), natural_survey).norm.epsilon == 0


@pytest.mark.parametrize("function", [f, lambda X: f(np.tanh(X))], ids=["bare", "tanh"])
def test_no_other_bend_passes_for_a_norm(function, rng):
    assert not shows_a_norm(surveyed(boxed(function)).view, rng)


def test_tokens_are_kept_near_their_natural_size_whatever_that_is():
    for size in (1, 1000):
        measured = surveyed(boxed(lambda X, size=size: f(X / size)), natural_survey)
        assert size / 4 < measured.view.domain.room < 2 * size


def test_a_layer_that_bends_through_the_noise_only_at_its_cap_is_surveyed_there():
    oracle = boxed(lambda X: f(X / 100), max_token_norm=40 * WIDTH**0.5).with_noise(1e-2)
    assert surveyed(oracle, natural_survey).scale == pytest.approx(40, rel=0.01)


def test_outlier_coordinates_get_units_that_even_them_out(rng):
    gains = np.array([300, 1, 1, 1e-6, 1, 1])
    measured = surveyed(boxed(lambda X: f(X * gains), dtype="float32"))
    assert has_outliers(measured, gains > 1, rng)
    evened = gains * in_natural_units(measured, rng).view.units
    assert evened.max() / evened.min() < 30


def test_clipping_is_found_and_named(rng):
    assert find_cap(surveyed(boxed(f)), rng) == np.inf
    measured = surveyed(boxed(lambda X: f(np.clip(X, -50, 50))))
    measured = dataclasses.replace(measured, cap=find_cap(measured, rng))
    assert 5 < measured.own_cap < 50
    assert find_bend(measured, rng) == pytest.approx(50, rel=0.2)
    assert "max_token_norm=" in cause(measured).message


@pytest.mark.parametrize("window", [2, 5, 19])
def test_a_window_is_measured(window, rng):
    assert find_window(surveyed(boxed(lambda X: f(X[:, -window:]))), 20, rng) == window


def test_a_token_that_is_dropped_at_one_length_only_is_no_window(rng):
    measured = surveyed(boxed(lambda X: f(X[:, 1:] if X.shape[1] == 9 else X)))
    assert find_window(measured, 9, rng) is None


def test_a_window_is_measured_at_the_longest_length_that_is_accepted(rng):
    def refusing(X):
        if X.shape[1] > 9:
            raise ValueError("too long")
        return f(X[:, -8:])

    assert find_window(surveyed(boxed(refusing)), 9, rng) == 8


def test_chunks_are_not_taken_for_a_window(rng):
    measured = surveyed(boxed(lambda X: f(X[:, (X.shape[1] - 1) // 8 * 8 :])))
    assert "treats long sequences differently" in causes.length_effect(measured, 8, 20, rng).message


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda X: f(X) * X.shape[1], "Repeating a token"),
        (lambda X: np.tanh(f(X)), "not linear"),
        (lambda X: f(Norm("layer", 1e-5)(X)), "as behind LayerNorm"),
        (lambda X: f(X) + (X[:, 0, 0] - X[:, -1, 0]), "swapping two earlier tokens"),
        (lambda X: f(X[:, -2:]), "its last 2 tokens"),
    ],
)
def test_a_broken_identity_is_named(function, words, rng):
    measured = surveyed(boxed(function))
    with pytest.raises(Failure, match=words) as caught:
        causes.require_attention(measured, measure_traits(measured, rng), rng)
    assert caught.value.status is Status.NOT_ATTENTION


def test_a_nonlinearity_after_a_norm_is_named(rng):
    measured = surveyed(boxed(lambda X: np.tanh(f(Norm("rms", 1e-5)(X)))), natural_survey)
    with pytest.raises(causes.NotOneLayer, match="Something nonlinear may follow"):
        causes.require_softmax(measure_traits(measured, rng), behind_norm=False)


def test_float32_inside_a_float64_black_box_is_named():
    measured = surveyed(boxed(lambda X: f(X.astype(np.float32).astype(float))))
    with pytest.raises(Failure, match="as rough as float32's"):
        causes.require_signal(measured, tolerance=1e-12, averaging=1)


@pytest.mark.parametrize(
    ("oracle", "status", "words"),
    [
        (boxed(f), Status.UNEXPLAINED_RESIDUAL, "As it was."),
        (boxed(f).with_noise(1e-2), Status.INSUFFICIENT_PRECISION, "Averaging more answers"),
        (boxed(f).with_noise(10), Status.NOT_ATTENTION, "Turn those off"),
        (boxed(f).rounded(decimals=1), Status.INSUFFICIENT_PRECISION, "are rounded"),
        (boxed(lambda X: f(X - X.mean(axis=0))), Status.NOT_ATTENTION, "rest of its batch"),
        (boxed(lambda X: f(X[:, -2:])), Status.NOT_ATTENTION, "its last 2 tokens"),
    ],
)
def test_the_cause_of_a_vague_failure_is_found(oracle, status, words):
    found = cause(surveyed(oracle))
    assert found.status is status
    assert words in found.message


def test_drift_is_named():
    offsets = [0.0]
    measured = surveyed(boxed(lambda X: f(X) + offsets[-1]))
    offsets.append(0.1)
    assert "drifts" in cause(measured).message


def test_rare_dropout_is_told_from_noise_and_rounding(rng):
    dropping = boxed(lambda X: f(X) * (rng.random(len(X)) > 0.005))
    assert "has dropout" in find_dropout(surveyed(dropping)).message
    assert find_dropout(surveyed(boxed(f).with_noise(0.1))) is None
    assert find_dropout(surveyed(boxed(f).with_noise(1e-3).rounded(decimals=1))) is None


def test_the_store_keeps_each_answer_with_its_query(rng):
    u, q = rng.normal(size=(2, 9, WIDTH))
    copies = np.array([5, 1, 2] * 3)
    samples = Samples.ask(view_of(boxed(f)), u, q, copies, np.ones(9))
    both = samples.extended(samples)
    for u, q, copies, answer, _ in zip(*both, strict=True):
        assert answer == pytest.approx(f(np.array([[q + u] + [q] * copies]))[0])


def test_a_step_of_rounding_near_the_zero_token_is_not_the_bend_of_attention():
    layer = jx.Attention([[[-0.5]]], [[0.44]], offset=0.0045)

    def scale(seed):
        rng = np.random.default_rng(seed)
        return find_scale(lambda X: layer(X).round(2), Domain(1), 2.0**-53, rng)

    assert min(map(scale, range(100))) > 0.3
