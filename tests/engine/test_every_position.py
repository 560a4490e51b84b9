"""A black box that answers at every position gives each prefix's answer for one query."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import gaussian
from jax_extract.engine.journal import open_journal
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View
from support import batched, numpy_box

TRUTH = gaussian(3, 2, 0, biases=True)
X = np.random.default_rng(0).normal(size=(5, 4, 3))


def causal(X):
    return np.stack([numpy_box(TRUTH)(X[:, : end + 1]) for end in range(X.shape[1])], axis=1)


def causal_in_jax(X):
    return jnp.stack([TRUTH(X[None, : end + 1])[0] for end in range(len(X))])


ORACLES = {
    "jax": lambda: jx.Oracle.from_jax(causal_in_jax, width=3, every_position=True),
    "batched": lambda: jx.Oracle.from_batched(causal, width=3, every_position=True, max_batch=2),
    "last only": lambda: batched(TRUTH),
}


@pytest.mark.parametrize("name", ORACLES)
def test_prefixes_cost_one_query_a_sequence_where_every_position_is_given(name):
    oracle, units = ORACLES[name](), np.array([1.0, 2.0, 0.5])
    view = View.of(Meter(oracle)).in_units(units)
    np.testing.assert_allclose(view.ask_prefixes(X)[..., 0], causal(X * units), atol=1e-12)
    assert view.meter.spent == (5 if oracle.every_position else 20)
    np.testing.assert_allclose(oracle(X), causal(X)[:, -1], atol=1e-12)


def test_a_journal_keeps_every_position_apart_from_the_last(tmp_path):
    oracle = ORACLES["batched"]()
    for replayed in (0, 10):
        with open_journal(tmp_path, oracle) as journal:
            view = View.of(Meter(oracle, journal=journal)).checks("survey")
            np.testing.assert_allclose(view.ask_prefixes(X)[..., 0], causal(X))
            np.testing.assert_allclose(view.ask(X)[:, 0], causal(X)[:, -1])
        assert view.meter.replayed == replayed


def test_such_a_black_box_is_recovered_and_one_that_lacks_the_axis_is_named():
    oracle = jx.Oracle.from_batched(causal, width=3, every_position=True, max_length=8)
    assert jx.compare(jx.extract(oracle).model, TRUTH) < 1e-9
    lacking = jx.Oracle.from_batched(numpy_box(TRUTH), width=3, every_position=True)
    assert jx.extract(lacking, throw=False).status is jx.Status.WRONG_SHAPE
