"""The inputs for which a result is vouched: the domain that the final check samples."""

import dataclasses
import math

from jax_extract.engine.domain import Domain


@dataclasses.dataclass(frozen=True)
class Coverage:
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

    def capped(self, radius: float, reason: str) -> "Coverage":
        """Only the tokens up to this norm."""
        inside = Domain.just_inside(radius)
        return dataclasses.replace(
            self,
            radius=min(self.radius, inside),
            token_cap=min(self.token_cap, inside),
            limits=(*self.limits, reason),
        )

    def shortened(self, length: int, reason: str) -> "Coverage":
        """Only the sequences up to this length."""
        return dataclasses.replace(self, length=length, limits=(*self.limits, reason))

    def is_capped_above_ordinary(self, width: int) -> bool:
        """Whether a cap was found that leaves room for tokens of about the usual size."""
        return self.usual * width**0.5 / 2 <= self.token_cap < math.inf

    def describe(self, width: int) -> str:
        """The domain in plain words."""
        if self.magnified:
            tokens = "very large tokens"
        elif self.radius < self.largest * width**0.5:
            tokens = f"tokens of norm {self.smallest * width**0.5:.0e} to {self.radius:.3g}"
        else:
            tokens = (
                f"tokens whose entries have a size of {self.smallest:.0e} to {self.largest:.0e}"
            )
        special = "zero and repeated tokens" if self.zeros else "repeated tokens"
        domain = (
            f"Sequences of up to {self.length:,} {tokens}, with shifted means, heavy tails, "
            f"and {special}."
        )
        return " ".join([domain, *dict.fromkeys(self.limits)])
