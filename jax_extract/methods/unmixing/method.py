"""The `Unmixing` method, which reads every head's attention weights from one vector answer.

With g_hi the weight that head h gives token i, a difference is Σ_h Σ_i g_hi (x_i − q)·v_h. Once the
values v_h are known, that is linear in the weights, and their logarithms are the scores. So the
values are found first, then the scores on a subspace and everywhere, and last the positions.
"""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

from jax_extract.engine.blackbox import Interface
from jax_extract.methods.base import ROUGH, is_capped
from jax_extract.methods.stages.design import choose_design, find_window, is_rotary, most_tokens
from jax_extract.methods.stages.gains import read_in_balance
from jax_extract.methods.stages.method import NaturalSizeMethod, estimate_of, read_scores
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.stages.values.maps import read_values
from jax_extract.methods.stages.values.spans import OUTPUTS_A_HEAD, first_count
from jax_extract.methods.stages.weights import VectorReader
from jax_extract.model.estimate import Estimate
from jax_extract.survey.natural import NARROWEST
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey

_OVERHEAD = 2_000  # The queries of the survey, trials and checks, which hardly grow with the layer.
_SINGLE_TOKENS = 4  # About so many queries for each dimension read the linear part and the norm.


@dataclasses.dataclass(frozen=True)
class Unmixing(NaturalSizeMethod):
    """Recovers a layer from vector answers, with tokens of natural size, in any float type.

    It needs no hints. A norm and its ε, a residual connection, the heads and their ranks, rotary
    positions, biases by distance, a sliding window and the noise are all found by queries. The
    black box must have at least three outputs a head.
    """

    name: ClassVar[str] = "unmixing"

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

    def is_hindered(self, measured: Survey) -> bool:
        return measured.relative_noise > ROUGH and is_capped(measured)

    def usual_queries(self, box: Interface) -> int:
        return 60 * box.width  # Real layers take 40 for each dimension, and 100 or more if rotary.

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        yield read_in_balance(problem, Sphere, unmixed)


def unmixed(sphere: Sphere) -> Estimate:
    """Runs every stage of unmixing, and returns the model with its errors."""
    values = read_values(sphere)
    reader = VectorReader.of(sphere.during("probes"), values.maps, values.leak)
    length, window = find_window(reader)
    design = choose_design(reader, length)
    scores = read_scores(design, for_biases=design, rotary=is_rotary(design, length), length=length)
    return estimate_of(sphere, values, scores, window)


def typical_queries(width: int, heads: int, rank: int, outputs: int, rotary: bool) -> int | None:
    """Returns about what a layer costs in float32, checks included, or None if it cannot be read.

    Unlike `usual_queries`, this is told the layer's shape, as `inspect` is by a checkpoint.
    """
    if OUTPUTS_A_HEAD * heads > outputs or width < NARROWEST or rank < 2:
        return None
    tokens = most_tokens(heads, rank, outputs)
    size = min(Sphere.sampling.subspace(rank), width)
    on_subspace = Sphere.sampling.samples(size) ** 2 / (1 if rotary else tokens)
    beyond_it = 2 * (width - size) * (Sphere.sampling.samples(rank) / tokens + 1)
    for_values = width * (first_count(heads) + _SINGLE_TOKENS)
    return round(_OVERHEAD + for_values + on_subspace + beyond_it)
