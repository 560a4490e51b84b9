"""`jx.check` accepts a good model of any kind, and says what is wrong with any other."""

import mpmath
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.shipped_boxes import sublayer
from benchmarks.sublayers import random_layer
from benchmarks.targets import HARD, arrays_of, gaussian
from checking.boxes import NUMBER, VECTOR, claiming, oracle, posed
from jax_extract import checking
from jax_extract.checkpoints.running.folding import folded
from jax_extract.model.canonical import replace
from jax_extract.model.formula import Factored
from jax_extract.numerics import arithmetic
from support import Counted, mpmath_box

# Every bare model here has two heads, so that the fit which measures its error compiles once.
TRUTH = HARD["one v ÷ 100"](gaussian(5, 2, 0, biases=True))


def checked(model, truth, **options):
    return jx.check(model, oracle(truth, truth, max_length=16), **options)


def nudged(model, size):
    rng = np.random.default_rng(0)
    arrays = arrays_of(model).items()
    return replace(model, **{n: a * (1 + size * rng.normal(size=a.shape)) for n, a in arrays})


@pytest.mark.parametrize("size", [0, 1e-8, 1e-5])
def test_a_good_model_is_accepted_and_its_error_estimated(size):
    model, box = nudged(TRUTH, size), Counted(TRUTH)
    result = jx.check(model, oracle(box, TRUTH, max_length=16))
    assert (result.ok, result.checked_length) == (True, 16)
    np.testing.assert_array_equal(result.model.W, model.W)
    assert jx.compare(model, TRUTH) <= result.error_estimate <= 1e3 * size + 1e-10
    assert (result.queries, result.check_queries) == (0, len(box.lengths))


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (replace(NUMBER, W=1.05 * NUMBER.W), NUMBER),
        (replace(NUMBER, v=0.97 * NUMBER.v), NUMBER),
        (nudged(TRUTH, 3e-2), TRUTH),
        (replace(TRUTH, W=TRUTH.W * [[[1.1]], [[1]]]), TRUTH),
        (replace(VECTOR, v=VECTOR.v * np.append(np.ones(7), 1.2)), VECTOR),
    ],
    ids=["W", "v", "every weight", "a weak head", "one output"],
)
def test_a_model_that_is_off_is_not_blamed_on_an_exact_black_box(model, truth):
    result = checked(model, truth)
    assert result.status is jx.Status.WRONG_MODEL
    assert "The model is off" in result.message
    assert "precision" not in result.message


def test_a_model_that_holds_no_numbers_is_refused():
    with pytest.raises(jx.ExtractionError):
        checked(replace(TRUTH, W=TRUTH.W * np.nan), TRUTH, throw=True)


def test_a_head_that_is_split_in_two_is_refused():
    truth = TRUTH.of_heads([1])
    twice = truth.of_heads([0, 0])
    halves = replace(twice, v=twice.v / 2)
    assert "too close to tell apart" in checked(halves, truth).message


@pytest.mark.parametrize("strength", [1e-2, 1e-5])
def test_a_missing_head_is_seen_far_under_the_tolerance(strength):
    three = gaussian(5, 3, 0, biases=True)
    truth = replace(three, v=three.v * [[strength], [1], [1]])
    without = replace(truth.of_heads([1, 2]), skip=truth.skip + truth.v[0])
    assert checked(without, truth).status is jx.Status.UNEXPLAINED_RESIDUAL


@pytest.mark.parametrize("size", [1e2, 1e5])
def test_w_cannot_hide_an_error_in_a_far_smaller_matrix(size):
    truth = gaussian(4, 2, 0, biases=True).rescaled(np.full(4, 1 / size))
    wrong = replace(truth, W=truth.W * 1.1)
    assert jx.compare(wrong, truth) < 1e-2
    assert checked(truth, truth).ok
    assert not checked(wrong, truth).ok


@pytest.mark.parametrize(
    ("norm", "positions", "sharpness", "noise"),
    [
        ("layer", "none", 30, 0),
        ("layer", "none", 5, 2e-3),
        ("rms", "rotary", 30, 2e-3),
        ("rms", "rotary", 1, 0),
        (None, "ALiBi", 5, 0),
        (None, "ALiBi", 1, 2e-3),
    ],
)
def test_scores_that_are_too_large_by_one_factor_are_refused(norm, positions, sharpness, noise):
    layer, params = random_layer(16, 2, 0, norm, positions)
    for array in params["query"].values():
        array *= sharpness
    truth = folded(layer, params)
    box = oracle(lambda X: sublayer(layer, params, X), truth, max_length=16)
    keys, queries = truth.score_factors
    wrong = truth.but(score_factors=Factored(keys, queries * [[[1.015]], [[1]]]))
    assert jx.check(truth, box).ok
    result = jx.check(wrong, box.with_noise(noise) if noise else box, max_queries=5_000)
    assert not result.ok
    assert result.error_estimate > 1e-2


def test_the_users_own_inputs_are_asked():
    box = oracle(lambda X: TRUTH(X) + 5 * (X[:, 0, 0] == 7), TRUTH)
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(200, 5)), rng.normal(size=(6, 4, 5))]
    assert jx.check(TRUTH, box, inputs).ok
    inputs[1][0, 0, 0] = 7
    assert "answers are off by" in jx.check(TRUTH, box, inputs=inputs[1]).message


def test_a_transformers_units_are_checked_beside_its_heads():
    rng, signs = np.random.default_rng(0), np.array([1, 1, 1, -1])
    network = jx.Transformer(TRUTH.W, rng.normal(size=4), rng.normal(size=(4, 2, 5)))
    flipped = jx.Transformer(TRUTH.W, network.a * signs, network.b * signs[:, None, None])
    assert jx.compare(flipped, network) < 1e-12
    box = oracle(network, TRUTH, max_length=16)
    assert jx.check(network, box).ok
    assert not jx.check(flipped, box).ok


def test_residuals_that_are_too_small_for_a_float_are_weighed():
    truth = replace(gaussian(2, 1, 0), digits=400)
    box = jx.Oracle.from_mpmath(mpmath_box(truth), width=2, digits=400, max_length=3)
    result = jx.check(truth, box)
    assert (result.ok, result.error_estimate < 1e-290) == (True, True)
    with arithmetic.precision(400):
        problem = posed(box)
        for error in map(mpmath.mpf, ["1e-5", "1e-350"]):
            wrong = claiming(replace(truth, W=truth.W * (1 + error)))
            assert 0.1 < checking.glance(problem, wrong).residual / error < 3


@pytest.mark.parametrize(
    ("model", "inputs", "words"),
    [
        (NUMBER, None, "width"),
        (TRUTH, np.ones((2, 3, 4)), "shape"),
        (TRUTH, [], "at least one"),
        (TRUTH, np.ones((1, 9, 5)), "max_length"),
    ],
)
def test_bad_arguments_are_refused_before_any_query(model, inputs, words):
    with pytest.raises(ValueError, match=words):
        jx.check(model, oracle(pytest.fail, TRUTH, max_length=8), inputs)
