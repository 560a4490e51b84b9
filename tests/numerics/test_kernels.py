"""Kernels and regressions, which must give the same in NumPy and compiled."""

import numpy as np
import pytest

from jax_extract.numerics import kernels
from jax_extract.numerics.regression import regress, regress_many


def product(shared, rows):
    return (rows @ shared,)


def test_work_is_compiled_by_its_size_and_in_one_shape(compilations):
    rng = np.random.default_rng(0)
    kernel = kernels.Kernel(product, rng.normal(size=(3, 2)))
    for count, work, compiled in [(70, 1, 0), (70, 2**27, 1), (37, 2**27, 1)]:
        rows = rng.normal(size=(count, 3))
        np.testing.assert_allclose(kernel(rows, work=work)[0], rows @ kernel.shared, rtol=1e-12)
        assert len(compilations) == compiled


def test_a_regression_is_weighted_least_squares():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30, 4)) * [1e-6, 1, 1, 1e6]
    targets = rng.normal(size=(30, 2))
    deviations = rng.uniform(0.1, 1, (30, 1))
    inverse = np.linalg.pinv(features / deviations)
    found = regress(features, targets, deviations[:, 0] ** 2)
    np.testing.assert_allclose(found.solution, inverse @ (targets / deviations), rtol=1e-6)
    np.testing.assert_allclose(found.variances, np.sum(inverse**2, axis=1), rtol=1e-6)
    alone = regress(features, targets[:, 1], deviations[:, 0] ** 2)
    np.testing.assert_allclose(alone.misfit, found.misfit[1])


@pytest.mark.parametrize("compiled", [False, True])
def test_many_regressions_ignore_unseen_samples_and_know_their_errors(compiled, monkeypatch):
    monkeypatch.setattr(kernels, "WORTH_COMPILING", 0 if compiled else np.inf)
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2, 33, 4))
    truth = rng.normal(size=(2, 200, 4))
    variances = rng.choice([1e-6, 1e-2, np.inf], (2, 200, 33))
    variances[0, 0, 3:] = np.inf  # This one has too few samples.
    noise = np.minimum(variances, 1e6) ** 0.5 * rng.normal(size=variances.shape)
    found = regress_many(features, truth @ features.mT + noise, variances, np.eye(4))
    errors = np.sum((found.solution - truth) ** 2, axis=2)
    assert np.mean(errors / found.variance) == pytest.approx(1, abs=0.2)
    assert np.median(found.excess(axis=1)) == pytest.approx(1, abs=0.2)
    assert 1e6 < found.variance[0, 0] < np.inf
