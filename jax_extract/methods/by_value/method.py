"""The `IsolationByValue` method: the values, and then each head's scores."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from jax_extract.engine.blackbox import Interface
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.by_value.scores import read_scores
from jax_extract.methods.by_value.section import Section
from jax_extract.methods.by_value.values import read_values
from jax_extract.methods.isolation.method import unknowns
from jax_extract.methods.stages.assembly import estimate_of
from jax_extract.methods.stages.gains import read_in_balance
from jax_extract.model.estimate import Estimate
from jax_extract.survey import causes
from jax_extract.survey.identities import Traits
from jax_extract.survey.natural import natural_survey
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey

_NARROWEST = 10
"""One head takes four dimensions, four must be left, and LayerNorm and noise take one each."""

_OVER_UNKNOWNS, _OVERHEAD = 1.3, 15_000
"""Measured in float32: from 1.2 to 1.45 on pretrained layers, and the rest on small ones."""


def typical_queries(width: int, heads: int, rank: int) -> int | None:
    """About what a layer costs, checks included. None if it is too narrow."""
    if width < max(_NARROWEST, 2 * heads + 6):
        return None
    return round(_OVERHEAD + _OVER_UNKNOWNS * unknowns(width, heads, rank))


@dataclasses.dataclass(frozen=True)
class IsolationByValue(Method):
    """Recovery from one number a query, with tokens of natural size, in float32 or float64.

    It needs no hints. A norm and its ε, a residual connection, the heads and their ranks, rotary
    positions, biases by distance and a sliding window are all found by queries. The width must be
    at least twice the number of heads, and six more.
    """

    name: ClassVar[str] = "by-value"
    reads_vectors: ClassVar[bool] = True
    reads_norms: ClassVar[bool] = True
    reads_positions: ClassVar[bool] = True

    @staticmethod
    def obstacle(box: Interface) -> str | None:
        if box.digits is not None:
            return "IsolationByValue is for floating-point black boxes; use Interpolation"
        if (box.outputs or 1) > 1:
            return "IsolationByValue reads one number; give the Oracle a readout, or use Unmixing"
        if box.width < _NARROWEST:
            return f"IsolationByValue needs a width of at least {_NARROWEST}; use Fit"
        return None

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        return natural_survey(view, rng)

    def admit(self, problem: Problem, traits: Traits) -> None:
        causes.require_softmax(traits, behind_norm=problem.survey.norm is not None)

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        yield read_in_balance(problem, Section, _isolated).with_uniform_heads()


def _isolated(sphere: Section) -> Estimate:
    values = read_values(sphere)
    return estimate_of(sphere, values, read_scores(sphere, values.maps.dense()[..., 0]))
