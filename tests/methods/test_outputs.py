import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, gaussian
from jax_extract.model.canonical import replace


def with_outputs(model, outputs=3):
    rng = np.random.default_rng(0)
    v = rng.normal(size=(*model.v.shape, outputs))
    return replace(model, v=v, skip=rng.normal(size=v.shape[1:]), offset=rng.normal(size=outputs))


@pytest.mark.parametrize("name", [None, "proportional W", "W = 0", "(W, v) and (−W, v)"])
def test_every_output_costs_about_hd_more(name):
    truth = with_outputs(HARD.get(name, lambda model: model)(gaussian(8, 3, 0, biases=True)))
    result = jx.extract(jx.Oracle.from_batched(truth, width=8, outputs=3))
    assert jx.compare(result.model, truth) < 1e-9
    assert result.queries_by_stage["outputs"] < 1.1 * 3 * 8 + 8 + 40


def test_every_output_in_mpmath():
    truth = replace(with_outputs(gaussian(2, 2, 0, biases=True)), digits=60)
    result = jx.extract(
        jx.Oracle.from_mpmath(lambda X: list(truth([X])[0]), width=2, digits=60, outputs=3)
    )
    assert jx.compare(result.model, truth) < 1e-40
