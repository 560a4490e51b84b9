import mpmath
import numpy as np
import pytest

from jax_extract.numerics import arithmetic


@pytest.mark.parametrize("size", [2, 9])
@pytest.mark.parametrize("spread", [1, 1e-200])
def test_products_and_solves_agree_with_mpmaths_matrices(size, spread):
    rng = np.random.default_rng(size)
    with mpmath.workdps(40):
        A, B = arithmetic.to_exact(rng.normal(size=(2, size, size))) / 3
        A[0, 0], A[1, 1] = mpmath.mpf(0), A[1, 1] * spread
        wanted = np.array((mpmath.matrix(A.tolist()) * mpmath.matrix(B.tolist())).tolist())
        assert abs(arithmetic.matmul(A, B) - wanted).max() < 1e-39
        assert abs(arithmetic.solve(A, wanted) - B).max() < 1e-35
