import itertools
import pickle

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, OUTSIDE, gaussian
from jax_extract.common.status import Failure
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.model.canonical import replace
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.survey.causes import true_cause
from jax_extract.survey.survey import survey
from support import Counted, batched, numpy_box

TRUTH = gaussian(4, 2, 0)
METHODS = [jx.Isolation(), jx.Interpolation(heads=2)]


def outside_cases():
    """The slow ones compile many lengths, or isolation's fits of up to eight heads."""
    for name, method in itertools.product(OUTSIDE, METHODS):
        is_slow = name in ("bfloat16", "a window of 8 tokens")
        is_slow |= (name, method.name) == ("scores capped by tanh", "isolation")
        marks = [pytest.mark.slow] if is_slow else []
        yield pytest.param(name, method, marks=marks, id=f"{name}, {method.name}")


@pytest.mark.parametrize(("name", "method"), list(outside_cases()))
def test_black_boxes_outside_the_model_are_refused(name, method):
    result = jx.extract(OUTSIDE[name](TRUTH), method, throw=False)
    status, words = {
        "LayerNorm in front": ("not_attention", "as behind LayerNorm"),
        "rotary positions": ("not_attention", "position-dependent"),
        "scores capped by tanh": ("unexplained_residual", "capped scores"),
        "a window of 8 tokens": ("not_attention", "its last 8 tokens"),
        "bfloat16": ("insufficient_precision", "rounded"),
        "relative noise of 0.1": ("insufficient_precision", "the same query gets different"),
    }[name]
    # Float interpolation cannot tell a wrong form from too few digits, and names both.
    unsure = "capped" in name and method.name == "interpolation"
    # Isolation finds a model through bfloat16's rounding, though it cannot confirm it.
    if (name, method.name) == ("bfloat16", "isolation"):
        status, words = "unconfirmed", "exposed"
        assert jx.compare(result.model, TRUTH) < 0.1
    assert result.status == ("insufficient_precision" if unsure else status)
    assert words in result.message


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize(
    ("fn", "status"),
    [
        (lambda X: np.full(len(X), np.nan), jx.Status.NON_FINITE_ANSWER),
        (lambda X: np.zeros((len(X), 1)), jx.Status.WRONG_SHAPE),
        (lambda X: np.zeros(len(X) + 1), jx.Status.WRONG_SHAPE),
        (lambda X: None, jx.Status.WRONG_SHAPE),
        (lambda X, rng=np.random.default_rng(0): rng.normal(size=len(X)), jx.Status.NOT_ATTENTION),  # noqa: B008
        (lambda X: np.sin(X).sum(axis=(1, 2)), jx.Status.NOT_ATTENTION),
        (lambda X: X.sum(axis=(1, 2)), jx.Status.NOT_ATTENTION),
    ],
)
def test_broken_black_boxes_fail_by_name_with_honest_counts(fn, status, method):
    box = Counted(fn)
    with pytest.raises(jx.ExtractionError) as caught:
        jx.extract(jx.Oracle.from_batched(box, width=4), method)
    result = pickle.loads(pickle.dumps(caught.value)).result
    assert (result.status, result.model) == (status, None)
    assert result.queries + result.check_queries == len(box.lengths)


@pytest.mark.parametrize(
    ("oracle", "status"),
    [
        (lambda: jx.Oracle.from_jax(lambda X: X[-1], width=3), jx.Status.WRONG_SHAPE),
        (
            lambda: jx.Oracle.from_jax(lambda X: jnp.sum(X) * jnp.nan, width=3),
            jx.Status.NON_FINITE_ANSWER,
        ),
        (lambda: jx.Oracle.from_mpmath(lambda X: X[-1], width=3, digits=30), jx.Status.WRONG_SHAPE),
        (
            lambda: jx.Oracle.from_mpmath(lambda X: mpmath.nan, width=3, digits=30),
            jx.Status.NON_FINITE_ANSWER,
        ),
    ],
)
def test_the_other_backends_name_bad_answers_too(oracle, status):
    assert jx.extract(oracle(), throw=False).status is status


def test_a_black_box_that_breaks_midway():
    box = Counted(lambda X: numpy_box(TRUTH)(X) * (np.nan if len(box.lengths) > 700 else 1))
    assert (
        jx.extract(jx.Oracle.from_batched(box, width=4), throw=False).status
        is jx.Status.NON_FINITE_ANSWER
    )


@pytest.mark.parametrize("budget", [0, 100, 600, 1000, 1400, 100_000])
def test_the_budget_is_never_exceeded(budget):
    box = Counted(numpy_box(TRUTH))
    result = jx.extract(jx.Oracle.from_batched(box, width=4), max_queries=budget, throw=False)
    assert result.queries + result.check_queries == len(box.lengths) <= budget
    assert result.status is (jx.Status.RECOVERED if budget > 1400 else jx.Status.BUDGET_SPENT)


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("short", [1, 100])
def test_a_budget_that_is_a_little_short_still_leaves_room_for_the_check(method, short):
    free = jx.extract(batched(TRUTH), method)
    budget = free.queries + free.check_queries - short
    tight = jx.extract(batched(TRUTH), method, max_queries=budget)
    assert tight.queries + tight.check_queries <= budget
    assert jx.compare(tight.model, TRUTH) <= 10 * tight.error_estimate < 1e-4
    assert tight.checked_length == 1024


@pytest.mark.parametrize(
    ("width", "heads", "budget", "status"),
    [(4, 2, 100, jx.Status.BUDGET_SPENT), (4096, 128, None, jx.Status.LIMIT_EXCEEDED)],
)
def test_a_run_that_cannot_finish_is_refused_before_any_query(width, heads, budget, status):
    box = Counted(None)
    result = jx.extract(
        jx.Oracle.from_batched(box, width=width),
        jx.Interpolation(heads=heads),
        max_queries=budget,
        throw=False,
    )
    assert (result.status, box.lengths) == (status, [])


class Claims(Method):
    """A method that asks nothing, and claims a given model to a given absolute error."""

    name = "claims"

    def __init__(self, model, error):
        errors = Errors.even(model.width, *np.full((3, model.heads), error), error, error)
        self.estimate = Estimate(model, errors)

    def recover(self, problem):
        yield self.estimate


def test_our_own_breakdown_is_a_failure_and_the_black_boxs_is_its_exception():
    class Breaks(Method):
        name = "breaks"

        def recover(self, problem):
            problem.view.ask(np.ones((1, 7, 4)))
            yield np.linalg.inv(np.zeros((2, 2)))

    assert "singular" in jx.extract(batched(TRUTH), Breaks(), throw=False).message
    oracle = jx.Oracle.from_batched(lambda X: TRUTH(X) * (1 / (X.shape[1] != 7)), width=4)
    with pytest.raises(ZeroDivisionError):
        jx.extract(oracle, Breaks(), throw=False)


def spoiled(truth):
    weak, rest = np.array([1.1, 1, 1]), truth.of_heads([0, 1, 2, 2])
    return {
        "weak head's W off": replace(truth, W=truth.W * weak[:, None, None]),
        "weak head's v off": replace(truth, v=truth.v * weak[:, None]),
        "weak head missing": truth.of_heads([1, 2]),
        "weak head's sign flipped": replace(truth, W=truth.W * np.array([-1, 1, 1])[:, None, None]),
        "a head split in two": replace(
            rest,
            v=rest.v * [[1], [1], [0.5], [0.5]],
            W=rest.W + 1e-15 * np.arange(4)[:, None, None],
        ),
        "a skip that is not there": replace(truth, skip=truth.v[1] / 10),
    }


@pytest.mark.parametrize("fault", spoiled(gaussian(4, 3, 0)))
@pytest.mark.parametrize("weakness", ["one v ÷ 100", "one W ÷ 100"])
@pytest.mark.parametrize("claim", [1e-15, 1e-5])
def test_the_final_check_catches_a_wrong_model_whatever_the_method_claims(fault, weakness, claim):
    truth = HARD[weakness](gaussian(4, 3, 0))
    assert jx.extract(batched(truth), Claims(truth, claim)).ok
    assert not jx.extract(batched(truth), Claims(spoiled(truth)[fault], claim), throw=False).ok


@pytest.mark.parametrize("claim", [1e-15, 1e-6])
def test_a_missed_head_above_the_stated_floor_is_seen(claim):
    whole = gaussian(4, 3, 0)
    found = whole.of_heads([1, 2])
    floor = jx.extract(batched(found), Claims(found, claim)).detection_floor
    truth = replace(whole, v=whole.v * [[5 * floor], [1], [1]])
    # A one-token answer cannot tell a head from a skip, so a method would absorb that much.
    found = replace(found, skip=truth.v[0])
    assert not jx.extract(batched(truth), Claims(found, claim), throw=False).ok


@pytest.mark.parametrize(
    "options", [{"seed": -1}, {"tolerance": 0}, {"max_queries": 1.5}, {"method": "isolation"}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        jx.extract(batched(TRUTH), **options)


def test_one_glitch_is_not_taken_for_an_answer_that_depends_on_its_batch():
    glitches = []

    def answer(X):
        return TRUTH(X) + (np.arange(len(X)) == len(X) - 1) * (glitches.pop() if glitches else 0)

    rng = np.random.default_rng(0)
    measured = survey(View.of(Meter(jx.Oracle.from_batched(answer, width=4))), rng)
    glitches += [100, 0, 0]  # In the third call, which is the one among other sequences.
    failure = Failure(jx.Status.NOT_ATTENTION, "The first account.")
    assert true_cause(measured, failure, rng) is failure
