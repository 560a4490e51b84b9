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
from jax_extract.numerics.arithmetic import Real, norms, to_float
from jax_extract.numerics.significance import TINY, Z_RARE


class Errors(NamedTuple):
    """The standard error of each entry of a model, for one output.

    An axis of length 1 stands for all its entries. `linear` is for skip + Σ v_h, which one-token
    queries give far better than either part.
    """

    W: Shaped[np.ndarray, "heads #width #width"]
    w: Shaped[np.ndarray, "heads #width"]
    v: Shaped[np.ndarray, "heads #width"]
    linear: Shaped[np.ndarray, " #width"]
    offset: Real

    @classmethod
    def even(
        cls, width: int, W: Any = (), w: Any = (), v: Any = (), linear: Real = 0, offset: Real = 0.0
    ) -> Self:
        """Returns errors of these norms, one for each head, spread evenly over their entries."""
        root = width**0.5
        w, v = (np.reshape(each, (-1, 1)) / root for each in (w, v))
        return cls(np.reshape(W, (-1, 1, 1)) / width, w, v, np.array([linear / root]), offset)

    def norms(self, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, Real]:
        """Returns the norms of the errors of each W, w and v, and of the linear part."""

        def total(errors: np.ndarray) -> np.ndarray:
            return norms(errors) * np.prod([width / size for size in errors.shape[1:]]) ** 0.5

        return total(self.W), total(self.w), total(self.v), total(self.linear[None])[0]

    def variances(self, factor: Real) -> "Errors":
        """Returns the squares of `factor` times these errors, in floats."""
        return Errors(*(to_float(each * factor) ** 2 for each in self))


@dataclasses.dataclass(frozen=True, eq=False)
class Estimate(Immutable):
    """A model with the standard errors to expect in it.

    Attributes:
        diagnostics: Figures that are particular to the method.
        partial: Whether the model is only of a part of the black box, such as one readout.
    """

    model: Any
    errors: Errors
    diagnostics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    partial: bool = False

    @classmethod
    def of_head(cls, scoring: Factored, v: np.ndarray, errors: tuple[float, float, float]) -> Self:
        """Returns an estimate of one head, given the norms of the errors of its W, w and v."""
        values = Factored(None, v[None, :, None])
        model = Attention.of(scoring, values, np.zeros((len(v), 1)), np.zeros(1), scalar=True)
        return cls(model, Errors.even(len(v), *errors))

    @functools.cached_property
    def reference_sizes(self) -> tuple[np.ndarray, np.ndarray, Real]:
        """What errors are relative to: in each [W_h | w_h], each v_h, and the linear part.

        The last two are given for a typical output.
        """
        sizes, values, largest = canonical.reference_sizes(self.model.attention)
        root = (self.model.attention.outputs or 1) ** 0.5
        return sizes, values / root, largest / root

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

    def rescaled(self, units: Float[np.ndarray, " width"] | None) -> Self:
        """Returns the estimate for tokens that are multiplied by `units` before they are sent."""
        if units is None:
            return self
        W, w, v, linear, offset = self.errors
        errors = Errors(W * np.outer(units, units), w * units, v * units, linear * units, offset)
        return self.but(model=self.model.rescaled(units), errors=errors)

    def with_heads(self, *additions: "Estimate") -> Self:
        """Returns these heads and those of each addition, with the same answers to one token."""
        errors = [self.errors, *(each.errors for each in additions)]
        stacked = {}
        for name in ("W", "w", "v"):
            parts = [getattr(each, name) for each in errors]
            shape = np.broadcast_shapes(*(part.shape[1:] for part in parts))
            stacked[name] = np.concatenate([np.broadcast_to(p, (len(p), *shape)) for p in parts])
        model = canonical.joined(self.model, *(each.model for each in additions))
        return self.but(model=model, errors=self.errors._replace(**stacked))

    def with_errors_of_at_least(self, least: Float[np.ndarray, " heads"] | float) -> Self:
        """Returns the estimate with each head's errors scaled up to this relative size."""
        growth = np.maximum(1, least / (self.head_errors + TINY))[:, None]
        W, w, v, *_ = self.errors
        errors = self.errors._replace(W=W * growth[..., None], w=w * growth, v=v * growth)
        return self.but(errors=errors)

    def with_uniform_heads(self) -> Self:
        """Sets to zero each [W_h | w_h] that is lost in its own error. The check tests this."""
        left, right = self.model.score_factors
        errors = self.scoring_errors
        lost = (norms(self.model.score_factors.compact()) < Z_RARE * errors) & (errors < np.inf)
        if not lost.any():
            return self
        scoring = Factored(left, np.where(lost[:, None, None], 0 * right, right))
        return self.but(model=self.model.but(score_factors=scoring))
