"""One trial of a sweep: its settings, and its row in the log."""

import dataclasses

from jax_extract.common import limits
from jax_extract.common.status import Status
from jax_extract.engine.blackbox import DTYPES
from jax_extract.recovery.choice import IN_FLOATS

METHODS = tuple(sorted(["auto", "interpolation", *IN_FLOATS]))

_LARGEST = 2**63 - 1  # The most that SQLite holds.
# The least and the most of each field that is a whole number.
WHOLE_NUMBERS = {
    "width": (1, limits.MAX_WIDTH),
    "heads": (1, limits.MAX_HEADS),
    "round_digits": (1, limits.MAX_DIGITS),
    "round_decimals": (0, limits.MAX_DIGITS),
    **dict.fromkeys(("seed", "max_queries", "queries", "check_queries"), (0, _LARGEST)),
}
# The value that turns off each setting that is a real number.
REAL_SETTINGS = {"noise": 0, "absolute_noise": 0, "max_token_norm": None, "tolerance": None}


@dataclasses.dataclass(frozen=True)
class Trial:
    """One extraction. Noise is off at 0, and any other limit at None."""

    width: int
    heads: int | None  # None if they are not known.
    method: str
    precision: str  # A dtype, or a number of digits.
    noise: float  # Relative to each answer.
    seed: int
    target: str = "random"  # The target's label.
    absolute_noise: float = 0.0
    round_digits: int | None = None
    round_decimals: int | None = None
    max_token_norm: float | None = None
    max_queries: int | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"a method is one of {', '.join(METHODS)}, not {self.method!r}")
        if self.digits is not None:
            limits.whole_number("digits", self.digits, most=limits.MAX_DIGITS)
        elif self.precision not in DTYPES:
            raise ValueError(f"a precision is {', '.join(DTYPES)} or digits: {self.precision!r}")
        for name, value in vars(self).items():
            if name in WHOLE_NUMBERS and value is not None:
                limits.whole_number(name, value, *WHOLE_NUMBERS[name])
            if name in REAL_SETTINGS and value != REAL_SETTINGS[name]:
                limits.positive_number(name, value)

    @property
    def digits(self) -> int | None:
        """mpmath's precision, or None for floating point."""
        return int(self.precision) if self.precision.isdecimal() else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row(Trial):
    """A trial with its outcome. Apart from `error`, these are attributes of its `Result`."""

    error: float | None = None  # Against the true weights, if they are known.
    ok: bool
    status: Status
    error_estimate: float
    residual: float
    queries: int
    check_queries: int
    seconds: float


SETTINGS = tuple(field.name for field in dataclasses.fields(Trial))
AXES = tuple(name for name in SETTINGS if name != "seed")
COLUMNS = tuple(field.name for field in dataclasses.fields(Row))
