"""Argument checks, and the sizes beyond which a run is refused."""

import math
import numbers

from jax_extract.common import memory
from jax_extract.common.status import Failure, Status

MAX_WIDTH = 4096
MAX_HEADS = 1024
MAX_DIGITS = 5000
MAX_LAYERS = 4096
MAX_TRIALS = 10**6
LONGEST_AXIS = 2**20  # Of an array in a file. Beside a zero, an axis of any length takes no bytes.
USUAL_LENGTH = 1024  # The final check's longest sequence, if the black box declares no limit.
LONGEST_CHECKED = 4096  # Whatever is declared. A black box may hold length² scores for each head.
DEFAULT_TOLERANCE = 1e-2  # The estimated error at which a model is accepted.


def length_to_check(declared: int | None) -> int:
    """Returns the final check's longest sequence, for a black box with this limit or with none."""
    return min(declared or USUAL_LENGTH, LONGEST_CHECKED)


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Returns `value` as an int, or raises an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = int(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} is {number:,}, over the limit of {most:,}")
    return number


def positive_number(name: str, value: object) -> float:
    """Returns `value` as a finite float above zero, or raises an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be finite and above zero, not {value}")
    return number


def require_memory(needed: float) -> None:
    """Refuses a run that is predicted to need more bytes than there are."""
    if shortage := memory.shortage(needed):
        raise Failure(
            Status.LIMIT_EXCEEDED,
            f"This run {shortage}. Use a larger machine, or fewer heads or digits.",
        )
