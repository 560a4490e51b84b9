"""The attention heads of a whole block or model, without anything else that it computes."""

from typing import Any, Self

import numpy as np

from jax_extract.model.attention import Attention
from jax_extract.model.extended import ExtendedAttention
from jax_extract.model.formula import Factored
from jax_extract.model.norm import NORM_NAMES, Norm

ONLY_HEADS = (
    "The MLPs are not recovered, nor which layer each head is in. The heads were checked on very "
    "large tokens only, and are no replica of the model."
)


class Heads(ExtendedAttention):
    """The heads of all layers, in no order, as one wide layer behind a norm.

    This is no replica of the model. Its answer is what all the heads would add to the residual
    stream if each saw the input tokens. A final LayerNorm hides the mean of the stream, so under
    one each v_h is centred along its outputs.
    """

    kind = "heads"
    setting_names = (*ExtendedAttention.setting_names, "final_norm")

    def __init__(self, *, final_norm: str | None = None, **parts: Any) -> None:
        super().__init__(**parts)
        if not self.norm or self.outputs != self.width or final_norm not in (None, *NORM_NAMES):
            raise ValueError(f"there are no heads with norm={self.norm!r} and {final_norm=}")
        vars(self).update(_static=self._static._replace(final=final_norm))

    @classmethod
    def of(cls, model: Attention, final_norm: str | None) -> Self:
        """The heads of a model with a norm. Large tokens show neither its ε nor its offset."""
        assert model.norm
        static = model._static._replace(norm=Norm(model.norm, 0.0), final=final_norm)
        return cls._assemble((_alone(model, final_norm).parameters, model._leaves[1]), static)

    @property
    def final_norm(self) -> str | None:
        """None, "rms" or "layer"."""
        return self._static.final

    def __repr__(self) -> str:
        return f"Heads({self.describe()})"

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"final_norm": self.final_norm}

    def comparable(self, truth: Attention) -> Attention:
        final = self.final_norm
        return Heads.of(truth, final) if truth.norm else _alone(truth, final)

    def _norm_in_words(self) -> str:
        final = f", before a final {NORM_NAMES[self.final_norm]}" if self.final_norm else ""
        return NORM_NAMES[self._static.norm.kind] + final


class Shifts(Heads):
    """The same heads, answering as a `Magnified` view of their model does."""

    def _evaluate(self, X: Any) -> Any:
        shifts = super()._evaluate(X) - super()._evaluate(X[:, -1:])
        return visible(shifts, X[:, -1], self.final_norm)


def hidden_direction(q: np.ndarray, final_norm: str) -> np.ndarray:
    """The direction in which a final norm hides a small change of a stream that is nearly q."""
    return Norm(final_norm, 0.0)(q) / q.shape[-1] ** 0.5


def visible(shifts: np.ndarray, q: np.ndarray, final_norm: str | None) -> np.ndarray:
    if final_norm is None:
        return shifts
    hidden = hidden_direction(q, final_norm)
    return shifts - np.vecdot(shifts, hidden)[:, None] * hidden


def _alone(model: Attention, final_norm: str | None) -> Attention:
    _, (left, right), skip, offset = model.parameters
    right = right - right.mean(axis=2, keepdims=True) * (final_norm == "layer")
    return model.with_parameters(values=Factored(left, right), skip=0 * skip, offset=0 * offset)
