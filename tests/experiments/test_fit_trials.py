"""`jx.fit_trials`"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_extract as jx
from jax_extract.methods.fit import pure

RNG = np.random.default_rng(0)
W, V = RNG.normal(size=(24, 4, 8, 8)), RNG.normal(size=(24, 4, 8))
SEEDS = np.arange(24)


@jax.jit
def under_vmap(W, noise):
    def one(W, v, seed):
        return jx.fit_trials(W, v, seeds=jax.random.key(seed), queries=4000, noise=noise)

    return jax.vmap(one)(W, V, SEEDS)


@pytest.mark.parametrize(
    ("size", "noise", "usual"), [(1, 0, 1e-9), (1, 1e-4, 2e-3), (0.1, 0, 1e-9)]
)
def test_trials_give_their_true_errors_under_the_callers_jit_and_vmap(size, noise, usual):
    targets = size * W
    targets[-1] = np.nan
    with jax.enable_x64(True):
        trials = jax.device_get(under_vmap(targets, float(noise)))
    assert trials.ok.sum() >= 21
    assert noise < np.median(trials.error) < usual
    assert (trials.ok[-1], trials.error[-1]) == (False, np.inf)
    for k in range(3):
        model = jx.Attention(trials.W[k], trials.v[k])
        true_error = jx.compare(model, jx.Attention(targets[k], V[k]))
        assert trials.error[k] == pytest.approx(true_error, rel=1e-3, abs=1e-13)


def test_trials_run_in_float32_without_x64():
    trials = jx.fit_trials(W[:6, :2, :3, :3], V[:6, :2, :3], seeds=SEEDS[:6], queries=600)
    assert trials.W.dtype == np.float32
    assert trials.ok.sum() >= 5


@pytest.mark.parametrize("more", [0, 1, 1234])
def test_a_recovery_asks_exactly_its_queries(more):
    asked = []

    def ask(u, q, copies):
        shape = np.broadcast_shapes(u.shape, q.shape)[:-1]
        asked.append(np.prod(shape))
        return jnp.ones(shape)

    plan = pure.Plan(5, 3, pure.Plan(5, 3, 0).fewest + more)
    jax.eval_shape(lambda key: pure.recover(plan, ask, key), jax.random.key(0))
    assert sum(asked) == plan.queries


def test_trials_name_bad_arguments():
    with pytest.raises(ValueError, match="shapes"):
        jx.fit_trials(W, V, np.arange(3))
    with pytest.raises(ValueError, match=r"queries must be \d+ or more"):
        jx.fit_trials(W, V, SEEDS, queries=100)
    with pytest.raises(ValueError, match="noise"):
        jx.fit_trials(W, V, SEEDS, noise=-1.0)
    with pytest.raises(TypeError, match="static"):
        jax.jit(lambda count: jx.fit_trials(W, V, SEEDS, queries=count))(2000)
