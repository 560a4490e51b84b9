"""The inputs for which a result is vouched: the domain that the final check samples."""

import dataclasses
import math
from typing import Self

from jax_extract.common.immutable import Immutable
from jax_extract.engine.domain import Domain


@dataclasses.dataclass(frozen=True)
class Coverage(Immutable):
    """A domain of sequences, in the black box's own units.

    Attributes:
        length: The longest sequence.
        smallest, largest: The range of the RMS of a token's entries.
        usual: That RMS where attention is neither uniform nor saturated.
        radius: The largest norm of a token that is legal, or safe from a limit that was found.
        token_cap: That norm, if it comes from a limit that was found and not declared.
        zeros: Whether tokens may be zero.
        magnified: Whether only directions count, since every token is sent very large.
        limits: What was found to bound the domain, in sentences.
    """

    length: int
    smallest: float
    largest: float
    usual: float
    radius: float = math.inf
    token_cap: float = math.inf
    zeros: bool = True
    magnified: bool = False
    limits: tuple[str, ...] = ()

    def capped(self, radius: float, reason: str) -> Self:
        """Returns the domain with only the tokens up to this norm."""
        cap = min(self.token_cap, Domain.just_inside(radius))
        return self.but(radius=min(self.radius, cap), token_cap=cap, limits=(*self.limits, reason))

    def shortened(self, length: int, reason: str) -> Self:
        """Returns the domain with only the sequences up to this length."""
        return self.but(length=length, limits=(*self.limits, reason))

    def is_capped_above_ordinary(self, width: int) -> bool:
        """Whether a cap was found that leaves room for tokens of about the usual size."""
        return self.usual * width**0.5 / 2 <= self.token_cap < math.inf

    def describe(self, width: int) -> str:
        """Returns the domain in plain words."""
        tokens = f"tokens whose entries have a size of {self.smallest:.0e} to {self.largest:.0e}"
        if self.magnified:
            tokens = "very large tokens"
        elif self.radius < self.largest * width**0.5:
            tokens = f"tokens of norm {self.smallest * width**0.5:.0e} to {self.radius:.3g}"
        special = "zero and repeated tokens" if self.zeros else "repeated tokens"
        kinds = f"with shifted means, heavy tails, and {special}"
        domain = f"Sequences of up to {self.length:,} {tokens}, {kinds}."
        return " ".join([domain, *dict.fromkeys(self.limits)])
