"""Sequences from the whole of a domain, of the kinds that recovery itself never sends.

A method asks a few lengths of centred Gaussian tokens. Clipping, padding masks and chunking all
leave those alone, so the final check draws every length, size and shape of input.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float

from jax_extract.checking.coverage import Coverage
from jax_extract.checking.probes import MIDDLE
from jax_extract.engine.domain import Domain
from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import TINY

Tokens: TypeAlias = Float[np.ndarray, "length width"]

_LARGEST_SHIFT = 30.0  # Times the tokens' spread, as in the outlier dimensions of real models.
_NEAR_USUAL = (0.5, 3.0)  # Here scores are soft, so that any change in them shows.
_SHARES = (0.5, 0.125, 0.375)  # Of usual, smaller and larger sizes. Most limits are on large ones.


class Natural(NamedTuple):
    """A choice of units for each coordinate, and sizes in them at which some head is soft."""

    units: Float[np.ndarray, " width"]
    sizes: Sequence[float]


def lengths(longest: int, per_octave: int, rng: np.random.Generator) -> list[int]:
    """Lengths 1, 2, 3, 16 and the longest, and random ones between, both odd and even."""
    steps = int(np.ceil(per_octave * np.log2(max(longest, 4) / 4)))
    drawn = (4 * 2 ** ((np.arange(steps) + rng.random(steps)) / per_octave)).astype(int)
    drawn += (drawn + np.arange(steps)) % 2
    return sorted({min(int(length), longest) for length in (1, 2, 3, MIDDLE, *drawn, longest)})


class Sampler:
    """Draws sequences from a domain. `model` is in floats and in the black box's own units."""

    def __init__(
        self, model: Attention, naturals: Sequence[Natural], rng: np.random.Generator
    ) -> None:
        self._model = model
        self._naturals = naturals
        self._rng = rng

    def draw(
        self, coverage: Coverage, count: int, length: int
    ) -> Float[np.ndarray, "count length width"]:
        """The first sequence is an ordinary one. The others take the shapes in turn."""
        shapes: list[Callable[[Tokens, np.random.Generator], Tokens]]
        shapes = [_gaussian, _shifted, _heavy_tailed, _in_runs, _repeated, self._aligned]
        shapes += [_with_zeros] if coverage.zeros else []
        chosen = np.resize(self._rng.permutation(len(shapes)), count - 1)
        ordinary = coverage.usual * self._rng.standard_normal((length, self._model.width))
        X = np.stack([ordinary, *(self._one(coverage, shapes[k], length) for k in chosen)])
        radius = min(coverage.radius, coverage.largest * self._model.width**0.5)
        return Domain(self._model.width, radius).shrink(X)

    def _one(
        self,
        coverage: Coverage,
        shape: Callable[[Tokens, np.random.Generator], Tokens],
        length: int,
    ) -> Tokens:
        rng = self._rng
        units, sizes = self._naturals[int(rng.integers(len(self._naturals)))]
        soft = float(rng.choice(sizes))
        ranges = [
            np.multiply(_NEAR_USUAL, soft),
            (coverage.smallest, soft),
            (soft, coverage.largest),
        ]
        size = _log_uniform(rng, *ranges[rng.choice(len(ranges), p=_SHARES)])
        return size * units * shape(rng.standard_normal((length, len(units))), rng)

    def _aligned(self, X: Tokens, rng: np.random.Generator) -> Tokens:
        """Tokens that are turned towards what one head looks for, the first of them fully.

        Behind a norm, nothing else makes scores large or lets the farthest token win.
        """
        model = self._model
        if not model.heads:
            return X
        scoring = model.of_heads([rng.integers(model.heads)]).score_factors
        wanted = formula.score_vectors(scoring, model.normalised(X[-1:]))[0, 0]
        cosines = rng.uniform(rng.choice([-1, 0.5]), 1, (len(X) - 1, 1))
        cosines[:1] = 1
        X[:-1] = cosines * wanted / (rms(wanted) + TINY) + np.sqrt(1 - cosines**2) * X[:-1]
        return X


def _gaussian(X: Tokens, rng: np.random.Generator) -> Tokens:
    return X


def _shifted(X: Tokens, rng: np.random.Generator) -> Tokens:
    """All tokens share a mean: in one coordinate, in all alike, or in a random direction."""
    width = X.shape[1]
    means = [np.arange(width) == rng.integers(width), np.ones(width), rng.standard_normal(width)]
    shift = rng.choice([-1, 1]) * _log_uniform(rng, 1, _LARGEST_SHIFT)
    return X + shift * means[rng.integers(len(means))]


def _heavy_tailed(X: Tokens, rng: np.random.Generator) -> Tokens:
    """Cauchy's distribution, for each entry or for each token as a whole."""
    divisors = rng.standard_normal((len(X), rng.choice([1, X.shape[1]])))
    return X / abs(divisors)


def _in_runs(X: Tokens, rng: np.random.Generator) -> Tokens:
    """Stretches of similar tokens, whose weights do not average out in a long sequence."""
    stretch = np.searchsorted(np.sort(rng.integers(len(X), size=2)), np.arange(len(X)))
    return (rng.standard_normal((3, X.shape[1]))[stretch] + X / 2) / np.hypot(1, 1 / 2)


def _repeated(X: Tokens, rng: np.random.Generator) -> Tokens:
    """Exact copies of a few tokens, side by side or mixed."""
    picks = rng.integers(min(len(X), int(rng.integers(2, 4))), size=len(X))
    return X[np.sort(picks) if rng.random() < 0.5 else picks]


def _with_zeros(X: Tokens, rng: np.random.Generator) -> Tokens:
    """Zero tokens as padding on the left or the right, or scattered; or zero entries."""
    places = np.arange(len(X))[:, None]
    cut = rng.integers(1, max(len(X), 2))
    masks = [places >= cut, places < cut, rng.random((len(X), 1)) < 0.5, rng.random(X.shape) < 0.5]
    return X * masks[rng.integers(len(masks))]


def _log_uniform(rng: np.random.Generator, first: float, second: float) -> float:
    return float(first * (second / first) ** rng.random())
