"""The `Unmixing` method, which reads every head's attention weights from one vector answer.

With g_hi the weight that head h gives token i, a difference is Σ_h Σ_i g_hi (x_i − q)·v_h. Once the
values v_h are known, that is linear in the weights, and their logarithms are the scores. So the
values are found first, then the scores on a subspace and everywhere, and last the positions.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

from jax_extract.common.status import Failure, Status
from jax_extract.engine.blackbox import Interface
from jax_extract.methods.base import ROUGH, is_capped
from jax_extract.methods.stages.design import (
    choose_design,
    find_window,
    is_rotary,
    most_tokens,
)
from jax_extract.methods.stages.gains import read_in_balance
from jax_extract.methods.stages.method import NaturalSizeMethod, estimate_of, read_scores
from jax_extract.methods.stages.rough.method import read_rough_scores, suits_a_student
from jax_extract.methods.stages.scores.matrices import NotBilinear
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.stages.values.completion import completion_cost
from jax_extract.methods.stages.values.maps import Values, read_values
from jax_extract.methods.stages.values.spans import OUTPUTS_A_HEAD, first_count
from jax_extract.methods.stages.weights import VectorReader
from jax_extract.methods.unmixing import sinks
from jax_extract.methods.unmixing.epsilons import with_epsilons
from jax_extract.methods.unmixing.front import at_natural_size
from jax_extract.methods.unmixing.nonlinear import read_nonlinear
from jax_extract.methods.unmixing.output_norm import NormedSphere, with_output_norm
from jax_extract.methods.unmixing.sinks import PlaneSphere
from jax_extract.model.canonical import with_unit_divisors
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import norms
from jax_extract.numerics.significance import TINY
from jax_extract.survey.causes import NotOneLayer
from jax_extract.survey.identities import Traits
from jax_extract.survey.natural import NARROWEST
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey

_OVERHEAD = 2_000  # The queries of the survey, trials and checks, which hardly grow with the layer.
_SINGLE_TOKENS = 4  # About so many queries for each dimension read the linear part and the norm.


@dataclasses.dataclass(frozen=True)
class Unmixing(NaturalSizeMethod):
    """Recovers a layer from vector answers, with tokens of natural size, in any float type.

    It needs no hints. A norm and its ε, a residual connection, the heads and their ranks, rotary
    positions, biases by distance, a sliding window and the noise are all found by queries. So are
    normalised queries and keys, a cap on scores, sinks, and a norm after the layer. The black box
    must have at least three outputs a head.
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
        return 30 * box.width  # Real layers take 20 for each dimension, and 55 or more if rotary.

    def admit(self, problem: Problem, traits: Traits) -> None:
        """With precise answers, sinks or a norm after the layer may yet explain the traits."""
        if problem.survey.relative_noise > ROUGH:
            super().admit(problem, traits)

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        assert problem.traits
        try:
            super().admit(problem, problem.traits)
            yield read_in_balance(problem, Sphere, _with_plain_outputs)
        except NotOneLayer as refusal:
            yield _with_further_parts(problem, refusal)


def _with_plain_outputs(sphere: Sphere) -> Estimate:
    """Reads a layer whose answer to one token is linear."""
    # In rough answers, the values' error is also most of the noise in the scores.
    stages = 2 if sphere.problem.survey.relative_noise > ROUGH else 1
    return _with_epsilons(sphere, _values_and_scores(sphere, stages), in_front=False)


def _values_and_scores(sphere: Sphere, stages: int = 1) -> Estimate:
    """Reads the heads of a layer with no sinks. `stages` is as for `read_values`."""
    values = read_values(sphere, stages)
    reader = VectorReader.of(sphere.during("probes"), values.maps, values.leak)
    return _with_any_scores(values, reader)


def _with_further_parts(problem: Problem, refusal: NotOneLayer) -> Estimate:
    """Reads a layer with a norm after it or with sinks. Any other gets the refusal that it had."""
    sphere = _further_sphere(problem, refusal)
    if isinstance(sphere, NormedSphere):
        estimate = with_output_norm(sphere.during("norms"), _values_and_scores(sphere))
        return _with_epsilons(sphere, estimate, in_front=True)
    try:
        values, with_sinks, of_sinks = sinks.read_values_with_sinks(sphere)
        estimate = _with_any_scores(values, with_sinks)
    except Failure as failure:  # Other black boxes keep to few outputs in a plane too.
        is_a_limit = failure.status in (Status.BUDGET_SPENT, Status.LIMIT_EXCEEDED)
        raise (failure if is_a_limit else refusal) from failure
    estimate = estimate.but(model=sinks.with_sinks(with_sinks, estimate.model, of_sinks))
    return _with_epsilons(with_sinks.sphere, estimate, in_front=True)


def _further_sphere(problem: Problem, refusal: NotOneLayer) -> NormedSphere | PlaneSphere:
    """Returns the sphere of a layer with a norm after it or with sinks, or raises the refusal."""
    assert problem.traits
    kind: Any = NormedSphere if problem.traits.averages else PlaneSphere
    try:
        natural = at_natural_size(problem).during("one token")
        sphere = kind.find(natural) if natural.survey.relative_noise <= ROUGH else None
    except Failure as failure:
        if failure.status is not Status.BUDGET_SPENT:
            raise refusal from failure
        untried = "Sinks or a norm after the layer could explain that, and were not ruled out."
        raise Failure(failure.status, f"{refusal.message} {untried} {failure.message}") from failure
    if sphere is None:
        raise refusal
    return sphere


def _with_any_scores(values: Values, reader: VectorReader) -> Estimate:
    """Returns the model with bilinear scores, or else with the simplest others that fit."""
    sphere = reader.sphere
    length, window = find_window(reader)
    design = choose_design(reader, length)
    rotary = is_rotary(design, length)
    is_rough = sphere.problem.survey.relative_noise > ROUGH
    if is_rough and suits_a_student(design):
        scores = read_rough_scores(design, values.errors / norms(values.maps.right), rotary, length)
        return estimate_of(sphere, values, scores, window)
    try:
        return estimate_of(sphere, values, read_scores(design, design, rotary, length), window)
    except NotBilinear:
        if is_rough:
            raise
    scores, nonlinear = read_nonlinear(design, rotary, length)
    estimate = estimate_of(sphere, values, scores, window)
    model, errors = estimate.model.but(nonlinear=nonlinear), estimate.errors
    canonical = with_unit_divisors(model)
    growth = norms(canonical.score_factors.right) / (norms(model.score_factors.right) + TINY)
    errors = errors._replace(W=errors.W * growth[:, None, None], w=errors.w * growth[:, None])
    return estimate.but(model=canonical, errors=errors)


def _with_epsilons(sphere: Sphere, estimate: Estimate, in_front: bool) -> Estimate:
    return estimate.but(model=with_epsilons(sphere.during("norms"), estimate.model, in_front))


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
    for_values = width * first_count(heads)
    if heads * rank <= outputs:
        for_values = min(for_values, size * first_count(heads) + completion_cost(width))
    for_values += width * _SINGLE_TOKENS
    return round(_OVERHEAD + for_values + on_subspace + beyond_it)
