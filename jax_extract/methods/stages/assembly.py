"""From values and scores of unit tokens, in units of the noise, to an estimate."""

import math

import numpy as np

from jax_extract.methods.stages.belief import Scores
from jax_extract.methods.stages.columns import yardsticks
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.stages.values import Values
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.model.formula import Factored
from jax_extract.numerics.arithmetic import norms
from jax_extract.numerics.significance import NOISE_FREEDOM


def estimate_of(sphere: Sphere, values: Values, scores: Scores) -> Estimate:
    norm, radius, width = sphere.problem.survey.norm, sphere.seen, sphere.view.width
    (keys, queries), positions, errors = scores.scoring, scores.positions, scores.errors
    scoring = Factored(keys / radius, queries / np.append(np.full(width, radius), 1))
    maps = Factored(values.maps.left, values.maps.right * sphere.noise / radius)
    offset, slope, skip = sphere.one_token
    noise = math.sqrt(np.mean(sphere.noise**2))
    v = values.errors * noise / radius / sphere.outputs**0.5
    linear = noise * width**0.5 / radius
    if norm is None:
        skip = slope / radius - np.hstack(maps.left) @ np.vstack(maps.right)
    else:
        linear = math.hypot(*v, linear * sphere.problem.survey.residual)
    size = radius / width**0.5
    share = _share_of_w(scoring, size)
    claimed = Errors.even(
        width,
        errors / size**2,
        errors / size * share,
        v,
        linear,
        noise / min(width, NOISE_FREEDOM) ** 0.5,
    )
    scalar = sphere.view.box.outputs is None
    model = Attention.of(scoring, maps, skip, offset, norm, positions, scalar)
    return Estimate(model, claimed)


def _share_of_w(scoring: Factored, size: float) -> np.ndarray:
    """w errs as one column of W does, and in proportion to itself through the keys."""
    small = scoring.compact()
    W, w = norms(small[..., :-1]) * size, norms(small[..., -1])
    return np.hypot(scoring.left.shape[1] ** -0.5, w / yardsticks(np.hypot(W, w)))
