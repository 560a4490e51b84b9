"""From the schedule's answers to the weights, in mpmath.

The divided difference of m^k·R(m) over m = 1 … 2H removes every polynomial part. It leaves the
moment μ_k = Σ_h γ_h (−r_h)^k, with γ_h = −c_h r_h / Π_m (m + r_h). Prony's method then finds the
r_h and the γ_h from 2H moments.
"""

import functools
import math
from collections.abc import Callable

import mpmath
import numpy as np
from jaxtyping import Shaped

from jax_extract.common.status import Failure, Status
from jax_extract.methods.interpolation.matching import Decoded, Weights, assemble, match_columns
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import matmul, to_exact, to_float

_ORDINARY_LOSS = 3  # Digits a head that scores within ±3 may cost. The samples' rounding is more.
_CONVERGED = 0.6  # After a Newton step in this share of the bits, the next would be beyond them.


def solve(
    schedule: Schedule, u: np.ndarray, q: np.ndarray, column: Callable, baselines: np.ndarray
) -> Weights:
    """Decodes and matches a column at a time, so that few numbers are held at once.

    `column(j)` gives 2H answers for each decoding of column j. The last has the bridges in u.
    """
    first = decode(column(0) - baselines[0])
    row_bridges = decode(column(schedule.all_columns) - baselines[0])
    u_inverse = arithmetic.solve(to_exact(u), np.eye(len(u)))
    q_inverse = arithmetic.solve(to_exact(schedule.lifted(q)), np.eye(len(q)))
    if schedule.baselines == 1:  # f([q]) = q·Σ_h v_h.
        summed = matmul(u_inverse, first.values.sum(axis=1))
        baselines = np.append(baselines, matmul(schedule.with_bridges(u, q)[1][1:], summed))

    scores = [first.scores]
    margins = np.empty((len(q) - 1, len(u)))
    for j in range(1, len(q)):
        other, bridge = (decode(column(k) - baselines[k]) for k in (j, len(q) + j - 1))
        order, margins[j - 1] = match_columns(first, other, bridge, schedule.bridge_weight)
        scores.append(np.take_along_axis(other.scores, order, axis=1))
    rows = Decoded(np.stack(scores, axis=1), first.values)
    return assemble(rows, row_bridges, margins.ravel(), u_inverse, q_inverse)


def decode(R: Shaped[np.ndarray, "decodings 2*heads"]) -> Decoded:
    """Returns each decoding's scores and values."""
    heads = R.shape[1] // 2
    scores, values = np.empty((2, len(R), heads), dtype=object)
    try:
        for k, moments in enumerate(matmul(R, _moment_matrix(heads))):
            scores[k], values[k] = _prony(moments)
            # Poles far apart make our own arithmetic lose digits that the samples still hold.
            lost = 2 * heads * float(abs(scores[k]).max()) / math.log(10)
            if lost > arithmetic.GUARD_DIGITS + _ORDINARY_LOSS * heads:
                with mpmath.extradps(int(min(lost, heads * mpmath.mp.dps))):
                    scores[k], values[k] = _prony(matmul(R[k], _moment_matrix(heads)))
    except (np.linalg.LinAlgError, ZeroDivisionError, mpmath.mp.NoConvergence) as error:
        message = "A decoding has no set of distinct real poles."
        raise Failure(Status.INSUFFICIENT_PRECISION, message) from error
    return Decoded(scores, values)


@functools.cache
def _moment_matrix(heads: int) -> np.ndarray:
    """Returns the whole numbers that turn samples into (2H−1)!·μ."""
    n = 2 * heads
    weights = {m: (-1) ** (n - m) * math.comb(n - 1, m - 1) for m in range(1, n + 1)}
    return to_exact(np.array([[weights[m] * m**k for k in range(n)] for m in weights], object))


def _prony(moments: np.ndarray) -> Decoded:
    """Returns one decoding's scores and values. The −r_h are the roots of a polynomial Q."""
    heads = len(moments) // 2
    hankel = moments[np.add.outer(np.arange(heads), np.arange(heads))]
    Q = np.append(1, arithmetic.solve(hankel, -moments[heads:])[::-1])
    roots = _real_roots(Q)
    if roots.max() >= 0:
        raise np.linalg.LinAlgError("a pole is off the negative real line")
    numerator = [mpmath.fdot(Q[k::-1], moments) for k in range(heads)]
    powers = np.vander(roots, heads)
    gamma = matmul(powers, np.array(numerator)) / matmul(powers, np.polyder(Q))
    distances = np.arange(1, 2 * heads + 1) - roots[:, None]
    values = gamma * distances.prod(axis=1) / (roots * math.factorial(2 * heads - 1))
    return Decoded(arithmetic.each(mpmath.log, -roots), values)


def _real_roots(polynomial: np.ndarray) -> np.ndarray:
    """Refines float64 roots by Newton's method, or by mpmath's slower one if they are too rough."""
    # Rounding can turn two close roots into a complex pair. Part those along the real line.
    rough = np.roots(np.nan_to_num(to_float(polynomial)))
    roots = starts = to_exact(rough.real + rough.imag)
    bits = mpmath.mp.prec
    small = mpmath.ldexp(1, -int(_CONVERGED * bits))
    slope = np.polyder(polynomial)
    for _ in range(bits.bit_length()):  # The digits double at each step.
        powers = np.vander(roots, len(polynomial))
        steps = matmul(powers, polynomial) / matmul(powers[:, 1:], slope)
        roots = roots - steps
        # Two starts that found the same root would spoil the sum.
        if max(abs(steps / roots).max(), abs(roots.sum() / polynomial[1] + 1)) < small:
            return roots
    # Close roots gain only one bit a step, and need twice the bits to settle.
    options = {"maxsteps": bits, "extraprec": bits, "cleanup": False, "roots_init": starts.tolist()}
    return np.array(mpmath.polyroots(polynomial.tolist(), **options))
