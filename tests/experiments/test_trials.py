"""`jx.interpolation_trials`"""

import jax
import numpy as np
import pytest

import jax_extract as jx

RNG = np.random.default_rng(0)
W, V = RNG.normal(size=(200, 2, 3, 3)), RNG.normal(size=(200, 2, 3))
SEEDS = np.arange(200)


def test_trials_give_their_true_errors_under_the_callers_jit_and_vmap():
    def one(W, v, keys, noise):
        return jx.interpolation_trials(W, v, keys, noise=noise)

    # Optimising this program would take several times as long as compiling it.
    run = jax.jit(
        jax.vmap(one, in_axes=(0, 0, 0, None)),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    broken = W.copy()
    broken[-1] = np.nan
    with jax.enable_x64(True):
        keys = jax.vmap(jax.random.key)(SEEDS)
        batches = [each.reshape(2, 4, 25, *each.shape[1:]) for each in (broken, V, keys)]
        found = [run(*batches, noise) for noise in (0.0, 1e-13, 1e-11)]
    trials, low, high = jax.tree.map(lambda x: np.asarray(x).reshape(200, *x.shape[3:]), found)
    assert trials.ok.sum() >= 197
    assert (trials.ok[-1], trials.error[-1]) == (False, np.inf)
    assert np.median(high.error[:-1] / low.error[:-1]) == pytest.approx(100, rel=0.2)
    for k in range(5):
        model = jx.Attention(trials.W[k], trials.v[k])
        true_error = jx.compare(model, jx.Attention(W[k], V[k]))
        assert trials.error[k] == pytest.approx(true_error, rel=1e-6, abs=0)


def test_trials_name_bad_arguments():
    with jax.enable_x64(True):
        with pytest.raises(ValueError, match="shapes"):
            jx.interpolation_trials(W, V, np.arange(3))
        with pytest.raises(TypeError, match="floating-point"):
            jx.interpolation_trials(W.astype(int), V, SEEDS)


def test_trials_refuse_to_run_without_x64():
    with pytest.raises(ValueError, match="x64"):
        jx.interpolation_trials(W, V, SEEDS)
