"""The values of every output, from heads that were found through one readout."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, gaussian
from jax_extract.methods.refine.values import read_values
from jax_extract.model.canonical import replace
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics import arithmetic
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey
from support import view_of


def with_outputs(model, outputs=3):
    rng = np.random.default_rng(0)
    v = rng.normal(size=(*model.v.shape, outputs))
    return replace(model, v=v, skip=rng.normal(size=v.shape[1:]), offset=rng.normal(size=outputs))


def values_read(oracle, heads):
    """The model that `read_values` makes of these heads, and the queries that it takes."""
    view = view_of(oracle).but(readout=None)
    rng = np.random.default_rng(0)
    problem = Problem(view, survey(view, rng), rng, 1e-2, 1e-9)
    spent = view.meter.spent
    errors = Errors.even(heads.width, *np.full((3, heads.heads), 1e-14))
    return read_values(problem, Estimate(heads, errors)).model, view.meter.spent - spent


@pytest.mark.parametrize("name", ["proportional W", "W = 0", "(W, v) and (−W, v)"])
def test_heads_that_attend_alike_are_told_apart_in_about_hd_queries(name):
    heads = HARD[name](gaussian(8, 3, 0, biases=True))
    truth = with_outputs(heads)
    model, queries = values_read(jx.Oracle.from_batched(truth, width=8, outputs=3), heads)
    assert jx.compare(model, truth) < 1e-9
    assert queries < 1.1 * 3 * 8 + 8 + 40


def test_a_layer_without_heads_still_has_its_linear_part():
    heads = gaussian(4, 1, 0).of_heads([])
    truth = with_outputs(heads)
    model, _ = values_read(jx.Oracle.from_batched(truth, width=4, outputs=3), heads)
    np.testing.assert_allclose(model.skip, truth.skip, atol=1e-12)


def test_every_output_in_mpmath():
    heads = replace(gaussian(2, 2, 0, biases=True), digits=60)
    truth = with_outputs(heads)
    oracle = jx.Oracle.from_mpmath(lambda X: list(truth([X])[0]), width=2, digits=60, outputs=3)
    with arithmetic.precision(60):
        assert jx.compare(values_read(oracle, heads)[0], truth) < 1e-40


def test_extract_reads_every_output():
    truth = with_outputs(gaussian(4, 2, 0, biases=True))
    oracle = jx.Oracle.from_batched(truth, width=4, outputs=3, max_length=16)
    result = jx.extract(oracle, jx.Isolation())
    assert jx.compare(result.model, truth) < 1e-9
    assert result.queries_by_stage["outputs"] < 1.1 * 2 * 4 + 4 + 40
