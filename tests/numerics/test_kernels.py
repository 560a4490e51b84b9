"""The batched solver of the kernels, on the host."""

import numpy as np
import pytest

from jax_extract.numerics.kernels import solver


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [3, 70])
@pytest.mark.parametrize("definite", [True, False])
def test_the_solver_undoes_a_product(dtype, size, definite):
    rng = np.random.default_rng(0)
    rows, wanted = rng.normal(size=(4, size, 4 * size)), rng.normal(size=(4, size, 2))
    matrices = rows @ rows.swapaxes(1, 2)
    matrices[2] *= 1 if definite else -1
    given = matrices.astype(dtype)
    found = solver(given)((matrices @ wanted).astype(dtype))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, wanted, rtol=0, atol=100 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(given, matrices.astype(dtype))
