"""One trial of a sweep: its target, its method, its defences and its budget."""

import dataclasses
from typing import Any

from jax_extract.common import limits
from jax_extract.experiments.targets import RANDOM, Subject
from jax_extract.recovery.choice import IN_FLOATS

METHODS = tuple(sorted(["auto", "interpolation", *IN_FLOATS]))
DTYPES = ("float64", "float32", "float16", "bfloat16")


@dataclasses.dataclass(frozen=True)
class Trial:
    """`precision` is a dtype, or digits. `heads` is None if they are not known.

    `noise` is relative to each answer. Noise is off at 0, and any other limit at None.
    """

    width: int
    heads: int | None
    method: str
    precision: str
    noise: float
    seed: int
    target: Subject = RANDOM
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
            object.__setattr__(self, "precision", str(self.digits))
        elif self.precision not in DTYPES:
            raise ValueError(
                f"a precision is {', '.join(DTYPES)} or digits, not {self.precision!r}"
            )
        for name, (least, most) in _WHOLE.items():
            if getattr(self, name) is not None:
                limits.whole_number(name, getattr(self, name), least, most)
        for name, off in _REAL.items():
            if getattr(self, name) != off:
                limits.positive_number(name, getattr(self, name))

    @property
    def digits(self) -> int | None:
        return int(self.precision) if self.precision.isdecimal() else None

    @property
    def settings(self) -> dict[str, Any]:
        """As the log has them."""
        return vars(self) | {"target": self.target.label}


_WHOLE: dict[str, tuple[int, int | None]] = {
    "width": (1, limits.MAX_WIDTH),
    "heads": (1, limits.MAX_HEADS),
    "digits": (1, limits.MAX_DIGITS),
    "round_digits": (1, limits.MAX_DIGITS),
    "round_decimals": (0, limits.MAX_DIGITS),
    "max_queries": (0, None),
}
_REAL = {"noise": 0, "absolute_noise": 0, "max_token_norm": None, "tolerance": None}

SETTINGS = tuple(field.name for field in dataclasses.fields(Trial))
REAL_SETTINGS = tuple(_REAL)

OPTIONAL = {
    field.name: field.default
    for field in dataclasses.fields(Trial)
    if field.default is not dataclasses.MISSING
} | {"target": RANDOM.label}
"""With their defaults. A log of release 0.1.0 has no columns for them."""
