"""One decoding in mpmath.

The divided difference of m^k·R(m) over m = 1 … 2H removes every polynomial part and leaves the
moment μ_k = Σ_h γ_h (−r_h)^k, with γ_h = −c_h r_h / Π_m (m + r_h). Prony's method does the rest.
"""

import functools
import math
from typing import Any

import mpmath
import numpy as np
from jaxtyping import Shaped
from mpmath import fdot

from jax_extract.common.status import Failure, Status
from jax_extract.methods.interpolation.matching import Decoded
from jax_extract.numerics import arithmetic

_SPARE_STEPS = 6
"""Of Newton's method, for a float64 start to reach the range in which digits double."""

_ORDINARY_LOSS = 3
"""Digits a head that scores within ±3 may cost. The samples' own rounding costs more."""

_CONVERGED = 0.6
"""After a step in this share of the bits, over half, the next would be beyond the precision."""


def decode(R: Shaped[np.ndarray, "decodings samples"], heads: int) -> Decoded:
    """Scores and values from the first 2·heads samples of each decoding."""
    samples = R[:, : 2 * heads]
    moments = arithmetic.matmul(samples, _moment_matrix(heads))
    try:
        poles = [_decode_one(row) for row in moments]
        # Poles far apart make our own arithmetic lose digits that the samples still hold.
        for k, found in enumerate(poles):
            lost = 2 * heads * float(max(abs(score) for score, _ in found)) / math.log(10)
            if lost > arithmetic.GUARD_DIGITS + _ORDINARY_LOSS * heads:
                with mpmath.extradps(int(min(lost, heads * mpmath.mp.dps))):
                    poles[k] = _decode_one(arithmetic.matmul(samples[k], _moment_matrix(heads)))
    except (np.linalg.LinAlgError, ZeroDivisionError, mpmath.mp.NoConvergence) as error:
        raise Failure(
            Status.INSUFFICIENT_PRECISION, "A decoding has no set of distinct real poles."
        ) from error
    table = np.array(poles, dtype=object).reshape(len(R), heads, 2)
    return Decoded(table[:, :, 0], table[:, :, 1])


@functools.cache
def _moment_matrix(heads: int) -> np.ndarray:
    """Whole numbers that turn samples into (2H−1)!·μ."""
    n = 2 * heads
    rows = [
        [(-1) ** (n - m) * math.comb(n - 1, m - 1) * m**k for k in range(n)]
        for m in range(1, n + 1)
    ]
    return arithmetic.to_exact(np.array(rows, dtype=object))


def _decode_one(moments: np.ndarray) -> list[tuple[Any, Any]]:
    heads = len(moments) // 2
    hankel = moments[np.add.outer(np.arange(heads), np.arange(heads))]
    polynomial = [*arithmetic.solve(hankel, -moments[heads:]), mpmath.mpf(1)]
    slope = _derivative(polynomial)
    numerator = [fdot(polynomial[k + 1 :], moments[: heads - k]) for k in range(heads)]
    found = []
    for root in _real_roots(polynomial):
        powers = _powers(root, heads)
        gamma = fdot(numerator, powers) / fdot(slope, powers) / math.factorial(2 * heads - 1)
        value = gamma * math.prod(m - root for m in range(1, 2 * heads + 1)) / root
        found.append((mpmath.log(-root), value))
    return found


def _real_roots(polynomial: list[Any]) -> list[Any]:
    """Newton's method from float64 estimates; mpmath's slow solver where those are too rough."""
    rough = np.array(polynomial[::-1], dtype=np.float64)
    roots = []
    if np.isfinite(rough).all():
        roots = [_newton(polynomial, mpmath.mpf(start.real)) for start in np.roots(rough)]
    # Two starts that reached the same root would spoil the sum.
    close = mpmath.mpf(2) ** (-mpmath.mp.prec // 2)
    if not roots or None in roots or abs(sum(roots) / polynomial[-2] + 1) > close:
        roots = _eigenvalues(polynomial)
    if any(abs(root.imag) > close * abs(root) or root.real >= 0 for root in roots):
        raise np.linalg.LinAlgError("poles off the negative real line")
    return [root.real for root in roots]


def _newton(polynomial: list[Any], root: Any) -> Any:
    """The root near a start, or None. The digits double at each step."""
    slope = _derivative(polynomial)
    for _ in range(_SPARE_STEPS + int(math.log2(mpmath.mp.dps))):
        powers = _powers(root, len(polynomial))
        step = fdot(polynomial, powers) / fdot(slope, powers[:-1])
        root -= step
        if not step or mpmath.mag(step) - mpmath.mag(root) < -_CONVERGED * mpmath.mp.prec:
            return root
    return None


def _eigenvalues(polynomial: list[Any]) -> list[Any]:
    degree = len(polynomial) - 1
    companion = arithmetic.to_exact(np.eye(degree, k=-1))
    companion[:, -1] = [-coefficient for coefficient in polynomial[:-1]]
    if degree == 1:
        return [companion[0, 0]]
    with mpmath.extradps(mpmath.mp.dps):
        return list(mpmath.eig(mpmath.matrix(companion.tolist()), right=False))


def _derivative(polynomial: list[Any]) -> list[Any]:
    return [k * coefficient for k, coefficient in enumerate(polynomial)][1:]


def _powers(number: Any, count: int) -> list[Any]:
    powers = [mpmath.mpf(1)]
    while len(powers) < count:
        powers.append(powers[-1] * number)
    return powers
