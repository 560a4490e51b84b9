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


def test_a_singular_matrix_is_refused():
    with pytest.raises(np.linalg.LinAlgError):
        arithmetic.solve(arithmetic.to_exact([[1, 2], [2, 4]]), np.ones(2))


def test_least_squares_keeps_the_digits_of_an_ill_conditioned_problem():
    with mpmath.workdps(40):
        matrix = arithmetic.to_exact(np.vander(np.arange(1.0, 13), 8))
        x = arithmetic.to_exact(np.arange(8)) / 7
        assert abs(arithmetic.least_squares(matrix, arithmetic.matmul(matrix, x)) - x).max() < 1e-28


def test_exact_numbers_survive_as_bytes_and_huge_ones_are_refused():
    with mpmath.workdps(60):
        numbers = arithmetic.to_exact([0, -1, 1e-200]) / 3
    assert (arithmetic.decode_exact(arithmetic.encode_exact(numbers)) == numbers).all()
    with pytest.raises(ValueError, match="out of range"):
        arithmetic.decode_exact(b"1:ffffffff")
