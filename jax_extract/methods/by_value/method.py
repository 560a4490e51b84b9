"""The `IsolationByValue` method: the values, and then each head's scores.

With b_h(q) = W_h q + w_h, the difference of a pair is Σ_h σ((x − q)·b_h(q)) (x − q)·v_h. So a head
is silent if x − q is orthogonal to its v, and that needs no large token.
"""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

from jax_extract.engine.blackbox import Interface
from jax_extract.methods.base import ROUGH, is_capped
from jax_extract.methods.by_value.scores import read_scores
from jax_extract.methods.by_value.subsphere import Subsphere
from jax_extract.methods.by_value.values import read_values
from jax_extract.methods.stages.gains import read_in_balance
from jax_extract.methods.stages.method import NaturalSizeMethod, estimate_of
from jax_extract.model.estimate import Estimate
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey

_NARROWEST = 10  # A head takes four dimensions, four must be left, and LayerNorm and noise two.
_QUERIES_AN_UNKNOWN = 1.3  # From 1.2 to 1.45 on pretrained layers in float32.
_OVERHEAD = 15_000  # The rest, as measured on small layers.


@dataclasses.dataclass(frozen=True)
class IsolationByValue(NaturalSizeMethod):
    """Recovers a layer from one number a query, with tokens of natural size, in float32 or float64.

    It needs no hints. A norm and its ε, a residual connection, the heads and their ranks, rotary
    positions, biases by distance and a sliding window are all found by queries. The width must be
    at least twice the number of heads, and six more.
    """

    name: ClassVar[str] = "by-value"
    is_fallback: ClassVar[bool] = True

    @staticmethod
    def obstacle(box: Interface) -> str | None:
        if box.digits is not None:
            return "IsolationByValue is for floating-point black boxes; use Interpolation"
        if (box.outputs or 1) > 1:
            return "IsolationByValue reads one number; give the Oracle a readout, or use Unmixing"
        if box.width < _NARROWEST:
            return f"IsolationByValue needs a width of at least {_NARROWEST}; use Fit"
        return None

    def is_hindered(self, measured: Survey) -> bool:
        return measured.relative_noise > ROUGH

    def helps(self, measured: Survey) -> bool:
        """Without a norm or a cap, isolation has already found all that this method could."""
        return bool(measured.norm or is_capped(measured)) and not self.is_hindered(measured)

    def usual_queries(self, box: Interface) -> int:
        return _OVERHEAD + super().usual_queries(box)

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        yield read_in_balance(problem, Subsphere, _isolated).with_uniform_heads()


def _isolated(sphere: Subsphere) -> Estimate:
    values = read_values(sphere)
    return estimate_of(sphere, values, read_scores(sphere, values.maps.dense()[..., 0]))


def typical_queries(width: int, heads: int, rank: int) -> int | None:
    """Returns about what a layer costs, checks included, or None if it is too narrow."""
    if width < max(_NARROWEST, 2 * heads + 6):
        return None
    rank = min(rank, width)
    unknowns = heads * (rank * (2 * width + 1 - rank) + width)
    return round(_OVERHEAD + _QUERIES_AN_UNKNOWN * unknowns)
