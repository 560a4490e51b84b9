"""What unmixing and isolation by value share as methods.

They differ in how they find the values, and in how they then see attention weights. Their survey,
the way from weights to scores, and the model that they make of it all are the same.
"""

import math
from typing import ClassVar

import numpy as np

from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.stages.design import Design, packed
from jax_extract.methods.stages.effort import within_allowance
from jax_extract.methods.stages.factors import Scores, or_largest
from jax_extract.methods.stages.positions import biases, drift
from jax_extract.methods.stages.scores import extension, subspace
from jax_extract.methods.stages.scores.finish import finished
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.stages.values.maps import Values
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.model.formula import Factored
from jax_extract.numerics.arithmetic import norms, rms
from jax_extract.numerics.significance import NOISE_FREEDOM, Z_USUAL
from jax_extract.survey import causes
from jax_extract.survey.identities import Traits
from jax_extract.survey.natural import natural_survey
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey


class NaturalSizeMethod(Method):
    """A method whose tokens have the natural size, so that it can read norms and positions."""

    reads_vectors: ClassVar[bool] = True
    reads_norms: ClassVar[bool] = True
    reads_positions: ClassVar[bool] = True

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        return natural_survey(view, rng)

    def admit(self, problem: Problem, traits: Traits) -> None:
        causes.require_softmax(traits, behind_norm=problem.survey.norm is not None)


def read_scores(design: Design, for_biases: Design, rotary: bool, length: int) -> Scores:
    """Returns the keys, queries and positions of the heads that a design's reader sees.

    Args:
        design: How to ask for the keys and queries.
        for_biases: How to ask for the biases by distance, which takes several tokens a query.
        rotary: Whether the scores turn with distance.
        length: That of the longest sequence to read.
    """
    sphere = design.sphere
    fuller = packed(design, length) if design.can_polish else design
    # No polish mends the noise that packing would add to the matrices of a rotation.
    for_subspace = design if rotary else fuller
    inside = subspace.read_subspace(for_subspace.during("subspace"), rotary, length)
    # A large key bias hides the tokens at some distances, which the packing has not allowed for.
    for_extension = design if inside.has_large_key_bias.any() else fuller
    scores = extension.extend(for_extension, inside)
    for_biases = for_biases.during("distances")
    if design.can_polish:
        floors = scores.sizes * subspace.lasting_errors(inside, design)
        scores = finished(fuller, for_biases, scores, floors)
        # Packing can hide tokens from a head in other ways too, and no polish mends that.
        if for_extension.tokens > design.tokens and _has_lost_a_head(sphere, scores):
            scores = finished(design, for_biases, extension.extend(design, inside), floors)
    if inside.awaits_far_fit and _deserves_far_matrices(sphere, scores):
        sphere = sphere.but(sampling=sphere.sampling._replace(fits_generator=False))
        return read_scores(design.with_reader(sphere=sphere), for_biases, rotary, length)
    found = biases.read_biases(for_biases, scores.with_one_error())
    found = found.but(errors=np.maximum(found.errors, scores.worst_far_errors))
    return drift.with_drift(for_biases, found)


def _has_lost_a_head(sphere: Sphere, scores: Scores) -> bool:
    """Whether a head would be refused at near distances, and the budget allows a second reading."""
    is_refused = np.any(scores.errors > sphere.problem.tolerance * scores.sizes)
    return bool(is_refused and sphere.affordable > sphere.view.meter.spent)


def _deserves_far_matrices(sphere: Sphere, scores: Scores) -> bool:
    """Whether a fit of the generator has fallen so short that it pays to ask as much again."""
    spent = sphere.view.meter.spent
    # The result would be refused. Its w can err as much again as its W.
    if np.any(2**0.5 * scores.worst_far_errors > sphere.problem.tolerance * scores.sizes):
        return sphere.affordable > spent
    error = scores.with_one_error().worst_error
    is_short = error > Z_USUAL * sphere.problem.aim
    return is_short and within_allowance(sphere, sphere.affordable, error, scores.length) > spent


def estimate_of(sphere: Sphere, values: Values, scores: Scores, window: int | None) -> Estimate:
    """Returns the model and its errors, from values and scores that are for unit tokens."""
    norm = sphere.problem.survey.norm
    width = sphere.view.width
    radius = sphere.seen_radius
    size = radius / width**0.5  # The RMS of a token's entries, as the heads see it.
    keys, queries = scores.scoring
    scoring = Factored(keys / radius, queries / np.append(np.full(width, radius), 1))
    maps = Factored(values.maps.left, values.maps.right * sphere.noise / radius)
    skip = sphere.skip if norm else sphere.slope / radius - maps.dense().sum(axis=0)
    is_scalar = sphere.view.box.outputs is None
    positions = scores.positions.but(window=window)
    model = Attention.of(scoring, maps, skip, sphere.offset, norm, positions, is_scalar)

    # The errors, in the units of the model.
    noise = rms(sphere.noise)
    of_v = values.errors * noise / radius / sphere.outputs**0.5
    of_linear = noise / size
    if norm:
        of_linear = math.hypot(*of_v, of_linear * sphere.problem.survey.residual)
    # w errs as one column of W does, and in proportion to itself through the keys.
    small = scoring.compact()
    w = norms(small[..., -1])
    share = w / or_largest(np.hypot(size * norms(small[..., :-1]), w))
    of_w = scores.errors / size * np.hypot(width**-0.5, share)
    of_offset = noise / min(width, NOISE_FREEDOM) ** 0.5
    errors = Errors.even(width, scores.errors / size**2, of_w, of_v, of_linear, of_offset)
    return Estimate(model, errors)
