"""A model with the errors to expect in it: what passes from one stage of recovery to the next."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Shaped

from jax_extract.common.immutable import Immutable
from jax_extract.model import canonical
from jax_extract.model.attention import Attention
from jax_extract.model.formula import Factored
from jax_extract.numerics.arithmetic import Real, norms
from jax_extract.numerics.significance import TINY, Z_RARE


class Errors(NamedTuple):
    """The standard error of each entry, for one output. An axis of length 1 stands for all.

    `linear` is for skip + Σ v_h, which one-token queries give far better than either part.
    """

    W: Shaped[np.ndarray, "heads #width #width"]
    w: Shaped[np.ndarray, "heads #width"]
    v: Shaped[np.ndarray, "heads #width"]
    linear: Shaped[np.ndarray, " #width"]
    offset: Real

    @classmethod
    def even(
        cls,
        width: int,
        W: Any = (),
        w: Any = (),
        v: Any = (),
        linear: Real = 0.0,
        offset: Real = 0.0,
    ) -> Self:
        """Errors of these norms, spread evenly over their entries."""
        root = width**0.5
        w, v = (np.reshape(each, (-1, 1)) / root for each in (w, v))
        return cls(np.reshape(W, (-1, 1, 1)) / width, w, v, np.array([linear / root]), offset)

    def norms(self, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, Real]:
        """The norms of the errors of each W, w and v, and of the linear part."""

        def total(errors: np.ndarray) -> np.ndarray:
            return norms(errors) * np.prod([width / size for size in errors.shape[1:]]) ** 0.5

        return total(self.W), total(self.w), total(self.v), total(self.linear[None])[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Estimate(Immutable):
    """Attributes:
    diagnostics: Figures particular to the method.
    partial: Whether the model is only of a part of the black box, such as one readout.
    """

    model: Any
    errors: Errors
    diagnostics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    partial: bool = False

    @classmethod
    def of_head(cls, scoring: Factored, v: np.ndarray, errors: tuple[float, float, float]) -> Self:
        """One head, with the norms of the errors of its W, w and v."""
        values, skip = Factored(None, v[None, :, None]), np.zeros((len(v), 1))
        model = Attention.of(scoring, values, skip, np.zeros(1), scalar=True)
        return cls(model, Errors.even(len(v), *errors))

    @functools.cached_property
    def scoring_errors(self) -> Shaped[np.ndarray, " heads"]:
        """The norm of the error of each [W_h | w_h]."""
        W, w, _, _ = self.errors.norms(self.model.width)
        return (W**2 + w**2) ** 0.5

    @functools.cached_property
    def head_errors(self) -> Shaped[np.ndarray, " heads"]:
        """Each head's expected error, relative to its own size."""
        sizes, values, _ = self.reference_sizes
        v = self.errors.norms(self.model.width)[2]
        return np.maximum(self.scoring_errors / sizes, v / np.where(values == 0, TINY, values))

    @property
    def error(self) -> Real:
        """The expected error, as `compare` defines it."""
        linear = max(self.errors.norms(self.model.width)[3], self.errors.offset)
        return max([linear / self.reference_sizes[2], *self.head_errors])

    @functools.cached_property
    def reference_sizes(self) -> tuple[np.ndarray, np.ndarray, Real]:
        """What errors are relative to, with values given for a typical output."""
        sizes, values, largest = canonical.reference_sizes(self.model.attention)
        root = (self.model.attention.outputs or 1) ** 0.5
        return sizes, values / root, largest / root

    def rescaled(self, units: Float[np.ndarray, " width"] | None) -> Self:
        """The estimate for tokens that are multiplied by `units` before they are sent."""
        if units is None:
            return self
        W, w, v, linear, offset = self.errors
        errors = Errors(W * np.outer(units, units), w * units, v * units, linear * units, offset)
        return self.but(model=self.model.rescaled(units), errors=errors)

    def with_heads(self, *additions: "Estimate") -> Self:
        """These heads and those of each addition, with the one-token answers kept as they are."""

        every: list[Estimate] = [self, *additions]

        def stacked(name: str) -> np.ndarray:
            parts = [getattr(each.errors, name) for each in every]
            shape = np.broadcast_shapes(*(part.shape[1:] for part in parts))
            return np.concatenate([np.broadcast_to(part, (len(part), *shape)) for part in parts])

        model = canonical.joined(self.model, *(each.model for each in additions))
        return self.but(model=model, errors=self.errors._replace(**{n: stacked(n) for n in "Wwv"}))

    def with_uniform_heads(self) -> Self:
        """Set to zero each [W_h | w_h] that is lost in its own error. The check tests this."""
        sizes, errors = norms(self.model.score_factors.compact()), self.scoring_errors
        zero = ((sizes < Z_RARE * errors) & (errors < np.inf)).astype(bool)
        if not zero.any():
            return self
        left, right = self.model.score_factors
        scoring = Factored(left, np.where(zero[:, None, None], 0 * right, right))
        return self.but(model=self.model.but(score_factors=scoring))
