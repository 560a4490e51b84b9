"""The `IsolationByValue` method: the values, and then each head's scores.

With b_h(q) = W_h q + w_h, the difference of a pair is Σ_h σ((x − q)·b_h(q)) (x − q)·v_h. So a head
is silent if x − q is orthogonal to its v, and that needs no large token. Once the values are known,
the stages that unmixing has for scores read one head at a time.
"""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import jax
import numpy as np

from jax_extract.engine.blackbox import Interface
from jax_extract.methods.base import ROUGH, is_capped
from jax_extract.methods.by_value.along_values import with_columns, with_rows
from jax_extract.methods.by_value.one_head import HeadReader
from jax_extract.methods.by_value.subsphere import Subsphere
from jax_extract.methods.by_value.values import read_values
from jax_extract.methods.stages.algebra import stacked
from jax_extract.methods.stages.design import find_window, is_rotary
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.gains import read_in_balance
from jax_extract.methods.stages.method import NaturalSizeMethod, estimate_of, read_scores
from jax_extract.model.estimate import Estimate
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey

_NARROWEST = 10  # A head takes four dimensions, four must be left, and LayerNorm and noise two.
_QUERIES_AN_UNKNOWN = 1.3  # From 1.2 to 1.45 on pretrained layers in float32.
_OVERHEAD = 15_000  # The rest, as measured on small layers.

_TOKENS = 4  # In a sequence that shows the biases. One of them only fixes the constant.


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


def typical_queries(width: int, heads: int, rank: int) -> int | None:
    """Returns about what a layer costs, checks included, or None if it is too narrow."""
    if width < max(_NARROWEST, 2 * heads + 6):
        return None
    rank = min(rank, width)
    unknowns = heads * (rank * (2 * width + 1 - rank) + width)
    return round(_OVERHEAD + _QUERIES_AN_UNKNOWN * unknowns)


def _isolated(sphere: Subsphere) -> Estimate:
    """Runs every stage of isolation by value, and returns the model with its errors."""
    values = read_values(sphere)
    scores, window = _scores_head_by_head(sphere, values.maps.dense()[..., 0])
    return estimate_of(sphere, values, scores, window)


def _scores_head_by_head(sphere: Subsphere, values: np.ndarray) -> tuple[Scores, int | None]:
    """Returns the scores of the heads that have these values v, and the sliding window if any."""
    sphere = sphere.during("probes").without(values)
    noise = sphere.typical_difference()

    def reader_of(*heads: int) -> HeadReader:
        return HeadReader.of(sphere, values, list(heads)).but(noise=noise).with_best_step()

    length, window = find_window(reader_of(*range(len(values))))
    readers = [reader_of(head) for head in range(len(values))]
    designs = [reader.design() for reader in readers]
    # A slow turn that a weak head hides shows on a strong one.
    rotary = any(is_rotary(design, length) for design in designs)
    tokens = min(_TOKENS, length - 1)
    rank = max(sphere.view.width // len(values), 2)
    found = []
    for design in designs:
        design = design.with_reader(ranks=np.array([rank]))
        for_biases = design.but(distances=1 + np.arange(tokens), most_tokens=tokens)
        scores = read_scores(design, for_biases, rotary, length)
        found.append(with_columns(design.during("along values"), sphere, scores))
        # Heads have one size as a rule, so the largest so far is the best guess at the next.
        rank = max(each.keys.shape[2] for each in found)
    dual_step = min(reader.step for reader in readers)
    return with_rows(sphere.during("along values"), values, _together(found), dual_step), window


def _together(heads: list[Scores]) -> Scores:
    """Returns the scores of several heads as one, padded with zeros to the highest rank."""
    every = np.arange(max(head.positions.table.shape[1] for head in heads))
    # If one head has a table, the others' slopes are written out as tables too.
    tabled = [h.but(positions=h.positions.but(table=h.positions.bias(every))) for h in heads]
    parts = [(head.keys, head.queries, head.positions, head.errors) for head in tabled]
    keys, queries, positions, errors = jax.tree.map(lambda *arrays: stacked(arrays)[:, 0], *parts)
    return heads[0].but(keys=keys, queries=queries, positions=positions, errors=errors)
