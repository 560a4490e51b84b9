"""The `Unmixing` method: the values, the scores on a core and then everywhere, and the biases."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from jax_extract.engine.blackbox import Interface
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.stages.assembly import estimate_of
from jax_extract.methods.stages.effort import FOR_VECTORS
from jax_extract.methods.stages.gains import read_in_balance
from jax_extract.methods.stages.packing import most_slots
from jax_extract.methods.stages.scores import read_scores
from jax_extract.methods.stages.spaces import OUTPUTS_A_HEAD, first_count
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.stages.values import read_values
from jax_extract.methods.stages.weights import VectorReader
from jax_extract.model.estimate import Estimate
from jax_extract.survey import causes
from jax_extract.survey.identities import Traits
from jax_extract.survey.natural import NARROWEST, natural_survey
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey

_OVERHEAD = 2_000
"""The queries of the survey, the trials and the checks, which hardly grow with the layer."""


@dataclasses.dataclass(frozen=True)
class Unmixing(Method):
    """Recovery from vector answers, with tokens of natural size, in any floating-point type.

    It needs no hints. A norm and its ε, a residual connection, the heads and their ranks, rotary
    positions, biases by distance, a sliding window and the noise are all found by queries. The
    black box must have at least three outputs a head.
    """

    name: ClassVar[str] = "unmixing"
    reads_vectors: ClassVar[bool] = True
    reads_norms: ClassVar[bool] = True
    reads_positions: ClassVar[bool] = True

    @staticmethod
    def obstacle(box: Interface) -> str | None:
        if box.digits is not None:
            return "Unmixing is for floating-point black boxes; use Interpolation"
        if (box.outputs or 1) < OUTPUTS_A_HEAD:
            return (
                f"Unmixing needs {OUTPUTS_A_HEAD} outputs a head; give the Oracle all of the "
                "layer's outputs (readout='all'), or use Isolation"
            )
        if box.width < NARROWEST:
            return f"Unmixing needs a width of at least {NARROWEST}; use Isolation"
        return None

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        return natural_survey(view, rng)

    def admit(self, problem: Problem, traits: Traits) -> None:
        causes.require_softmax(traits, behind_norm=problem.survey.norm is not None)

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        yield read_in_balance(problem, Sphere, unmixed)


def unmixed(sphere: Sphere) -> Estimate:
    values = read_values(sphere)
    reader = VectorReader.of(sphere, values.maps, values.leak)
    return estimate_of(sphere, values, read_scores(reader))


def typical_queries(width: int, heads: int, rank: int, outputs: int, rotary: bool) -> int | None:
    """About what a layer costs in float32, checks included. None if it cannot be unmixed."""
    if OUTPUTS_A_HEAD * heads > outputs or width < NARROWEST or rank < 2:
        return None
    rank, slots = min(rank, width), most_slots(heads, rank, outputs)
    size = min(FOR_VECTORS.core_size(rank), width)
    core = FOR_VECTORS.samples(size) ** 2 / (1 if rotary else slots)
    beyond = 2 * (width - size) * (FOR_VECTORS.samples(rank) / slots + 1)
    return round(_OVERHEAD + width * (first_count(heads) + 4) + core + beyond)
