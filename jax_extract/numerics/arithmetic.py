"""Array operations that work alike on float64 arrays and on *exact* arrays.

An exact array is a NumPy array of `mpmath.mpf` objects. Code that computes through these functions
serves both kinds of black box, and needs no import of mpmath.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import mpmath
import numpy as np

Real: TypeAlias = Any  # A float or an `mpf`. The errors of an exact run can underflow a float.
_Arrays = TypeVar("_Arrays", bound=tuple[Any, ...])

GUARD_DIGITS = 15  # Our own arithmetic has these extra, so only the black box's rounding matters.
_LARGEST_EXPONENT = 2**20  # In a file. 5,000 digits need 2^14, and huge ones would never finish.
_WORTH_CONVERTING = 8  # From this size, the tenfold speed of whole numbers repays converting.


def precision(digits: int | None) -> contextlib.AbstractContextManager[object]:
    """Returns the context in which to compute with answers of so many digits (None for floats)."""
    return contextlib.nullcontext() if digits is None else mpmath.workdps(digits + GUARD_DIGITS)


def is_exact(array: np.ndarray) -> bool:
    """Whether an array holds `mpf` numbers."""
    return array.dtype == object


def is_finite(array: np.ndarray) -> bool:
    """Whether an array has no infinity and no NaN."""
    return all(map(mpmath.isfinite, array.flat)) if is_exact(array) else np.isfinite(array).all()


def each(function: Callable[[Any], Any], array: Any) -> np.ndarray:
    """Applies a scalar function to every entry, and returns an object array."""
    return np.asarray(np.frompyfunc(function, 1, 1)(array), dtype=object)


def to_exact(array: Any) -> np.ndarray:
    """Converts to `mpf` entries without rounding, whatever mpmath's current precision."""
    array = np.asarray(array)
    return each(mpmath.mpmathify, array if is_exact(array) else array.astype(np.float64))


def to_float(array: Any) -> np.ndarray:
    """Converts to float64."""
    return np.asarray(array, dtype=np.float64)


def like(array: Any, other: np.ndarray) -> np.ndarray:
    """Converts `array` to the kind of number that `other` holds."""
    return to_exact(array) if is_exact(other) else to_float(array)


def norm(array: Any) -> Real:
    """Returns the Euclidean norm of all entries."""
    flat = np.ravel(array)
    return mpmath.sqrt(mpmath.fdot(flat, flat)) if is_exact(flat) else float(np.linalg.norm(flat))


def norms(array: np.ndarray) -> np.ndarray:
    """Returns the Euclidean norm of each slice along the first axis."""
    return np.array([norm(part) for part in array], dtype=array.dtype)


def rms(array: Any) -> Real:
    """Returns the root mean square of all entries, or 0 if there are none."""
    return norm(array) / max(np.size(array), 1) ** 0.5


def row_rms(array: Any) -> Any:
    """Returns the root mean square along the last axis, of a NumPy or a JAX array."""
    return (array**2).mean(axis=-1) ** 0.5


def joined(parts: Sequence[_Arrays], axis: int = 0) -> _Arrays:
    """Concatenates named tuples of arrays, field by field."""
    return type(parts[0])(*(np.concatenate(field, axis) for field in zip(*parts, strict=True)))


def triangle(matrices: np.ndarray) -> np.ndarray:
    """Returns the R of a QR decomposition: no taller than wide, with the same column products."""
    return np.asarray(np.linalg.qr(matrices, mode="r"))


def matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiplies [..., k] by [k] or [k, n]. Exact products are summed exactly and rounded once."""
    if not (is_exact(left) or is_exact(right)):
        return left @ right
    shape = left.shape[:-1] + right.shape[1:]
    if len(right) == 0:
        return to_exact(np.zeros(shape))
    rows = to_exact(left).reshape(-1, len(right))
    columns = to_exact(right).reshape(len(right), -1).T
    if min(len(rows), len(columns)) >= _WORTH_CONVERTING:
        a, b = _fixed_point(rows), _fixed_point(columns)
        if a and b:
            return each(lambda n: mpmath.mpf((n, a[1] + b[1])), a[0] @ b[0].T).reshape(shape)
    pairs = itertools.product(rows.tolist(), columns.tolist())
    return np.array([mpmath.fdot(*pair) for pair in pairs], dtype=object).reshape(shape)


def _fixed_point(array: np.ndarray) -> tuple[np.ndarray, int] | None:
    """Returns whole numbers n and one exponent e with array = n·2^e, unless n would be huge."""
    parts = [number._mpf_ for number in array.flat]
    exponents = [exponent for _, mantissa, exponent, _ in parts if mantissa] or [0]
    least = min(exponents)
    if max(exponents) - least > 4 * mpmath.mp.prec or not is_finite(array):
        return None
    whole = [(-m if sign else m) << (e - least if m else 0) for sign, m, e, _ in parts]
    return np.array(whole, dtype=object).reshape(array.shape), least


def solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solves [n, n] x = [n] or [n, k]. A singular matrix raises `numpy.linalg.LinAlgError`.

    Exact arrays are eliminated here, since `mpmath.lu_solve` takes twice as long.
    """
    if not (is_exact(matrix) or is_exact(right)):
        return np.linalg.solve(matrix, right)
    size = len(matrix)
    rows = np.column_stack([to_exact(matrix), to_exact(right)])
    for k in range(size):
        pivot = k + int(np.argmax(abs(rows[k:, k])))
        if rows[pivot, k] == 0:
            raise np.linalg.LinAlgError("singular matrix")
        rows[[k, pivot]] = rows[[pivot, k]]
        rows[k, k:] = rows[k, k:] / rows[k, k]
        rows[k + 1 :, k + 1 :] -= rows[k + 1 :, k : k + 1] * rows[k, k + 1 :]
    for k in reversed(range(size)):
        rows[:k, size:] -= rows[:k, k : k + 1] * rows[k, size:]
    return rows[:, size:].reshape(right.shape)


def least_squares(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Minimises |matrix x − right|. Exact arrays use the normal equations, at twice the digits."""
    if not (is_exact(matrix) or is_exact(right)):
        return np.linalg.lstsq(matrix, right)[0]
    with mpmath.extradps(mpmath.mp.dps):
        matrix = to_exact(matrix)
        return solve(matmul(matrix.T, matrix), matmul(matrix.T, right))


def encode_exact(array: np.ndarray) -> bytes:
    """Returns ASCII words `mantissa:exponent` in hexadecimal, each worth mantissa·2^exponent."""
    parts = (number._mpf_ for number in array.flat)
    return " ".join(f"{'-' * sign}{int(m):x}:{int(e):x}" for sign, m, e, _ in parts).encode()


def decode_exact(data: bytes) -> np.ndarray:
    """Returns the flat exact array that `encode_exact` wrote."""
    pairs = [[int(part, 16) for part in word.split(":")] for word in data.decode().split()]
    if any(max(m.bit_length(), abs(e)) > _LARGEST_EXPONENT for m, e in pairs):
        raise ValueError("an exact number is out of range")
    return np.array([mpmath.ldexp(mpmath.mpmathify(m), e) for m, e in pairs], dtype=object)
