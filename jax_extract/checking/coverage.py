"""The domain for which a result is vouched, and sequences from the whole of it.

A method asks a few lengths of centred Gaussian tokens. Clipping, padding masks and chunking all
leave those alone, so the final check draws every length, size and shape of input.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

import ml_dtypes
import numpy as np
from jaxtyping import Float

from jax_extract.checking.probes import MIDDLE
from jax_extract.common.immutable import Immutable
from jax_extract.engine.blackbox import Interface
from jax_extract.engine.domain import Domain
from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import TINY

Tokens: TypeAlias = Float[np.ndarray, "length width"]

RANGE = 1e3  # Sizes go this far either way from the usual. Outlier tokens of real models have 1e2.
LEAST_RANGE = 4.0  # Upwards. No domain is narrower, even where a small float type would overflow.

_LARGEST_MEAN = 30.0  # Times the tokens' spread, as in the outlier dimensions of real models.
_NEAR_USUAL = (0.5, 3.0)  # Here scores are soft, so that any change in them shows.
_SHARES = (0.5, 0.125, 0.375)  # Of usual, smaller and larger sizes. Most limits are on large ones.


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


def largest_size(box: Interface, usual: float) -> float:
    """Returns the largest size of a token to check, such that its squared norm stays finite."""
    finite = (float(ml_dtypes.finfo(box.dtype or "float64").max) / box.width) ** 0.5
    return min(RANGE * max(usual, 1), max(finite, LEAST_RANGE * usual))


class UsualSizes(NamedTuple):
    """A choice of units for each coordinate, and the sizes in them at which some head is soft."""

    units: Float[np.ndarray, " width"]
    sizes: Sequence[float]


def sampled_lengths(longest: int, per_octave: int, rng: np.random.Generator) -> list[int]:
    """Returns 1, 2, 3, 16 and the longest length, and random ones between, both odd and even."""
    steps = int(np.ceil(per_octave * np.log2(max(longest, 4) / 4)))
    drawn = (4 * 2 ** ((np.arange(steps) + rng.random(steps)) / per_octave)).astype(int)
    drawn += (drawn + np.arange(steps)) % 2
    return sorted({min(int(length), longest) for length in (1, 2, 3, MIDDLE, *drawn, longest)})


class Sampler(NamedTuple):
    """Draws sequences from a domain. `model` is in floats and in the black box's own units."""

    model: Attention
    usual: Sequence[UsualSizes]
    rng: np.random.Generator

    def draw(self, coverage: Coverage, count: int, length: int) -> np.ndarray:
        """Returns sequences [count, length, width]: an ordinary one, then each shape in turn."""
        rng, width = self.rng, self.model.width
        shapes: list[Callable[[Tokens, np.random.Generator], Tokens]]
        shapes = [lambda X, rng: X, _with_mean, _heavy_tailed, _in_runs, _repeated, self._aligned]
        shapes += [_with_zeros] if coverage.zeros else []
        chosen = np.resize(rng.permutation(len(shapes)), count - 1)
        sequences = [coverage.usual * rng.standard_normal((length, width))]
        for k in chosen:
            sizes = self._sizes(coverage)
            sequences.append(sizes * shapes[k](rng.standard_normal((length, width)), rng))
        domain = Domain(width, min(coverage.radius, coverage.largest * width**0.5))
        return np.concatenate([domain.shrink(each[None]) for each in sequences])

    def _sizes(self, coverage: Coverage) -> Float[np.ndarray, " width"]:
        """Returns a size for each coordinate: near a usual one, or anywhere under or over it."""
        units, sizes = self.usual[int(self.rng.integers(len(self.usual)))]
        soft = float(self.rng.choice(sizes))
        ranges = np.multiply(_NEAR_USUAL, soft), (coverage.smallest, soft), (soft, coverage.largest)
        return units * _log_uniform(self.rng, *ranges[self.rng.choice(len(ranges), p=_SHARES)])

    def _aligned(self, X: Tokens, rng: np.random.Generator) -> Tokens:
        """Turns tokens towards what one head looks for, and the first of them fully.

        Behind a norm, nothing else makes scores large or lets the farthest token win.
        """
        if not self.model.heads:
            return X
        scoring = self.model.score_factors.of_heads([rng.integers(self.model.heads)])
        wanted = formula.score_vectors(scoring, self.model.normalised(X[-1:]))[0, 0]
        cosines = rng.uniform(rng.choice([-1, 0.5]), 1, (len(X) - 1, 1))
        cosines[:1] = 1
        X[:-1] = cosines * wanted / (rms(wanted) + TINY) + np.sqrt(1 - cosines**2) * X[:-1]
        return X


def _with_mean(X: Tokens, rng: np.random.Generator) -> Tokens:
    """Gives all tokens a mean: in one coordinate, in all alike, or in a random direction."""
    width = X.shape[1]
    means = [np.arange(width) == rng.integers(width), np.ones(width), rng.standard_normal(width)]
    size = rng.choice([-1, 1]) * _log_uniform(rng, 1, _LARGEST_MEAN)
    return X + size * means[rng.integers(len(means))]


def _heavy_tailed(X: Tokens, rng: np.random.Generator) -> Tokens:
    """Gives Cauchy's distribution to each entry, or to each token as a whole."""
    return X / abs(rng.standard_normal((len(X), rng.choice([1, X.shape[1]]))))


def _in_runs(X: Tokens, rng: np.random.Generator) -> Tokens:
    """Makes three runs of similar tokens, whose weights do not average out in a long sequence."""
    runs = np.searchsorted(np.sort(rng.integers(len(X), size=2)), np.arange(len(X)))
    return (rng.standard_normal((3, X.shape[1]))[runs] + X / 2) / np.hypot(1, 1 / 2)


def _repeated(X: Tokens, rng: np.random.Generator) -> Tokens:
    """Makes exact copies of a few tokens, side by side or mixed."""
    picks = rng.integers(min(len(X), int(rng.integers(2, 4))), size=len(X))
    return X[np.sort(picks) if rng.random() < 0.5 else picks]


def _with_zeros(X: Tokens, rng: np.random.Generator) -> Tokens:
    """Puts in zero tokens as padding on the left or the right, or scattered; or zero entries."""
    places = np.arange(len(X))[:, None]
    cut = rng.integers(1, max(len(X), 2))
    masks = [places >= cut, places < cut, rng.random((len(X), 1)) < 0.5, rng.random(X.shape) < 0.5]
    return X * masks[rng.integers(len(masks))]


def _log_uniform(rng: np.random.Generator, first: float, second: float) -> float:
    return float(first * (second / first) ** rng.random())
