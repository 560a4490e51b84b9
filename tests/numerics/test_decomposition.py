import jax
import numpy as np
import pytest

from jax_extract.numerics import decomposition, devices
from jax_extract.numerics.decomposition import Terms, Unknown, decompose
from jax_extract.numerics.kronecker import kronecker_preconditioner

SLICES, SIDE, TERMS = 60, 12, 20
NO_TERMS = Terms(np.zeros((0, 0)), np.zeros((SIDE, 0)), np.zeros((SIDE, 0)))


def decomposed(slices, rank, unknown=None):
    options = {"noise": 1e-9, "aim": 1e-6, "rng": np.random.default_rng(0)}
    unknown = unknown or Unknown()
    return decompose(slices, unknown, NO_TERMS, rank=rank, report=lambda *_: None, **options)


def planted(rng):
    truth = Terms(*(rng.normal(size=(size, TERMS)) for size in (SLICES, SIDE, SIDE)))
    return truth, np.einsum("kj,aj,bj->kab", *truth) + rng.normal(size=(SIDE, SIDE))


def least_cosine(found, wanted):
    found, wanted = (each / np.linalg.norm(each, axis=0) for each in (found, wanted))
    return abs(wanted.T @ found).max(axis=1).min()


@pytest.mark.parametrize("seed", range(3))
def test_more_terms_than_rows_are_found_and_counted_through_what_is_unknown(seed):
    rng = np.random.default_rng(seed)
    truth, slices = planted(rng)
    left, right, rows, columns = rng.normal(size=(4, SLICES, SIDE))
    slices += left[:, :, None] * rows[:, None] + columns[:, :, None] * right[:, None]
    slices += rng.normal(size=(SLICES, 1, 1)) * np.eye(SIDE)
    found = decomposed(slices, 28, Unknown(left, right, np.eye(SIDE)))
    assert (found.terms.rank, found.is_full) == (TERMS, False)
    assert least_cosine(found.terms.left, truth.left) > 1 - 1e-6
    assert least_cosine(found.terms.right, truth.right) > 1 - 1e-6


def test_dead_terms_are_dropped_with_no_loss(monkeypatch):
    monkeypatch.setattr(decomposition, "_LEAST_ROOM", 2)
    truth, slices = planted(np.random.default_rng(0))
    found = decomposed(slices, 2 * TERMS).terms
    assert found.rank == TERMS
    assert least_cosine(found.left, truth.left) > 1 - 1e-6


def test_too_low_a_rank_says_so():
    assert decomposed(planted(np.random.default_rng(0))[1], 10).is_full


def test_slices_that_are_all_alike_have_no_terms():
    assert decomposed(np.ones((SLICES, SIDE, SIDE)), 10).terms.rank == 0


def test_a_kronecker_preconditioner_whitens_a_dense_layer():
    rng = np.random.default_rng(0)
    inputs = (
        rng.normal(size=(200, 8))
        * np.geomspace(1, 10, 8)
        @ np.linalg.qr(rng.normal(size=(8, 8)))[0]
    )
    outputs = np.diag(np.geomspace(1, 10, 8))

    def residuals(kernel):
        return (inputs @ kernel @ outputs).ravel()

    @jax.jit
    def jacobians(kernel):
        precondition = kronecker_preconditioner(residuals, kernel)
        whitened = jax.jacfwd(lambda move: residuals(precondition(move)))
        return [each(kernel).reshape(-1, 64) for each in (jax.jacfwd(residuals), whitened)]

    with devices.full_precision():
        before, after = (np.linalg.svd(J, compute_uv=False) for J in jacobians(np.zeros((8, 8))))
    assert before[0] / before[-1] > 50
    assert 1 / 3 < after[-1] < after[0] < 3
