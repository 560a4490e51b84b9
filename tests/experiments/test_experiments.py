import jax
import numpy as np
import pytest

import jax_extract as jx
from support import batched

RNG = np.random.default_rng(0)
W, V = RNG.normal(size=(200, 2, 3, 3)), RNG.normal(size=(200, 2, 3))


def test_trials_recover_what_extract_recovers_and_a_failure_is_a_value():
    broken = W.copy()
    broken[-1] = np.nan
    with jax.enable_x64(True):
        trials = jax.device_get(jx.interpolation_trials(broken, V, np.arange(200)))
    assert trials.ok.sum() >= 197
    assert (trials.ok[-1], trials.error[-1]) == (False, np.inf)
    for k in range(5):
        truth, found = jx.Attention(W[k], V[k]), jx.Attention(trials.W[k], trials.v[k])
        result = jx.extract(batched(truth), jx.Interpolation(heads=2))
        assert trials.error[k] == pytest.approx(jx.compare(found, truth), rel=1e-6, abs=0)
        assert jx.compare(found, result.model) <= result.error_estimate + trials.error[k]


def test_trials_run_under_the_callers_jit_and_vmap():
    def one(noise):
        return jx.interpolation_trials(W[0], V[0], jax.random.key(0), noise=noise).error

    with jax.enable_x64(True):
        low, high = np.asarray(jax.jit(jax.vmap(one))(np.array([1e-13, 1e-11])))
    assert high / low == pytest.approx(100, rel=0.2)


def test_trials_refuse_to_run_without_x64():
    with pytest.raises(ValueError, match="x64"):
        jx.interpolation_trials(W, V, np.arange(200))
