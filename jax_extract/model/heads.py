"""The attention heads of a whole block or model, without anything else that it computes."""

from typing import Any, Self

import equinox as eqx
import numpy as np

from jax_extract.model.attention import Attention
from jax_extract.model.base import Array
from jax_extract.model.formula import Factored
from jax_extract.model.norm import NORM_NAMES, Norm

ONLY_HEADS = (
    "The MLPs are not recovered, nor which layer each head is in. The heads were checked on very "
    "large tokens only, and are no replica of the model; extract_replica (--replica) makes one."
)


class Heads(Attention):
    """The heads of all layers, in no order, as one wide layer behind a norm.

    This is no replica of the model. Its answer is what all the heads would add to the residual
    stream if each saw the input tokens. A final LayerNorm hides the mean of the stream, so under
    one each v_h is centred along its outputs.

    Attributes:
        final_norm: The model's last norm: None, "rms" or "layer".
    """

    final_norm: str | None = eqx.field(static=True, kw_only=True)

    @classmethod
    def from_layer(cls, layer: Attention, final_norm: str | None) -> Self:
        """Takes the heads of a layer with a norm. Large tokens do not show its ε or offset."""
        assert layer.norm
        alone = _without_linear_part(layer, final_norm).but(normalisation=Norm(layer.norm, 0.0))
        return cls.from_fields(**_layer_fields(alone), final_norm=final_norm)

    def as_layer(self) -> Attention:
        """Returns the same heads as a plain layer, which can be part of a block."""
        return Attention.from_fields(**_layer_fields(self))

    def comparable(self, truth: Attention) -> Attention:
        if truth.norm:
            return Heads.from_layer(truth, self.final_norm)
        return _without_linear_part(truth, self.final_norm)

    def require_valid(self) -> None:
        super().require_valid()
        if (
            not self.norm
            or self.outputs != self.width
            or self.final_norm not in (None, *NORM_NAMES)
        ):
            raise ValueError(f"no heads have norm {self.norm!r} and final_norm {self.final_norm!r}")

    def _norm_in_words(self) -> str:
        final = f", before a final {NORM_NAMES[self.final_norm]}" if self.final_norm else ""
        return NORM_NAMES[str(self.norm)] + final


class HeadDifferences(Heads):
    """The same heads, answering f(X) − f([q]) as a `Magnified` view of their model does."""

    def answer(self, X: Array, at: Any = -1, bias: Any = 0.0) -> Array:
        differences = super().answer(X, at, bias) - super().answer(X[:, at, None])
        return visible(differences, X[:, at], self.final_norm)


def hidden_direction(q: np.ndarray, final_norm: str) -> np.ndarray:
    """Returns the direction along which a final norm hides small changes of a stream near q."""
    return Norm(final_norm, 0.0)(q) / q.shape[-1] ** 0.5


def visible(differences: Array, q: Array, final_norm: str | None) -> Array:
    """Removes from each difference the part that the final norm hides."""
    if final_norm is None:
        return differences
    hidden = hidden_direction(q, final_norm)
    return differences - (differences * hidden).sum(axis=-1, keepdims=True) * hidden


def _layer_fields(layer: Attention) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in Attention.__dataclass_fields__}


def _without_linear_part(layer: Attention, final_norm: str | None) -> Attention:
    left, right = layer.value_factors
    if final_norm == "layer":
        right = right - right.mean(axis=2, keepdims=True)
    return layer.but(
        value_factors=Factored(left, right),
        skip_weights=0 * layer.skip_weights,
        output_bias=0 * layer.output_bias,
    )
