"""Each head's score matrix on a subspace of tokens, by two regressions.

For one q a score is affine in x, so a regression on x gives one column. That column is affine in q,
so a second regression gives the matrix S for which x scores xᵀS·(√s·q, 1), on a subspace of s
dimensions. The factor √s gives all entries of S the same noise.
"""

import math

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.algebra import chunks, spread_out, tilted, unit, with_one
from jax_extract.methods.stages.design import Design
from jax_extract.methods.stages.effort import NEEDED, Measured
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.steering import Target
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.regression import regress, regress_many, within_range
from jax_extract.numerics.significance import MISFIT_BOUND, TINY

# The range of sines, relative to the design's. At a single angle, the part of a column along q
# would pass for a constant.
_SINE_RANGE = (0.5, 1.25)

_TRIAL_SCORES = 128  # Enough to show how noisy the needed ones are, to about a fifth.


class NotBilinear(Failure):
    """The weights were read, but their logarithms are not bilinear in the tokens."""


def read_matrices(
    design: Design, size: int, effort: float, known: Scores | None, groups: int = 1
) -> Measured:
    """Returns the matrices [heads, groups, size, size + 1], with a variance for each.

    Args:
        design: How to ask.
        size: The subspace is that of so many rows of the sphere's basis.
        effort: It goes equally to more samples for a column and to more columns, which stand in for
            those at which a head is saturated.
        known: Rough scores on the subspace, if there are any, by which tokens are steered.
        groups: 1 if all distances share a matrix. Otherwise the number of distances.
    """
    sphere = design.sphere
    rng = sphere.rng
    count = sphere.sampling.samples(size, effort**0.5)
    repeats = math.ceil((size * groups / design.tokens + 1) * count / size)
    every_q = np.vstack([unit(geometry.simplex(rng, size)), spread_out(rng, size, count - size)])
    sphere.view.require(len(every_q) * repeats)
    parts = []
    for part in chunks(len(every_q), repeats * design.tokens * sphere.view.width):
        q = every_q[part]
        towards = spread_out(rng, size, 1, design.tokens, repeats).swapaxes(1, 2)
        sines = design.sine * rng.uniform(*_SINE_RANGE, (len(q), repeats, design.tokens))
        x, scores = _ask(design, known, q, towards, sines.clip(max=1))
        x = x.reshape(len(q), repeats, groups, -1, size).swapaxes(1, 2)
        value, variance = (_by_group(each, groups) for each in scores)
        parts.append(regress_many(with_constants(x), value, variance, np.eye(size)))
    columns = joined(parts)
    excess = columns.excess(axis=0)
    _require_bilinear(np.median(excess, axis=0))

    variances = within_range((columns.variance * excess + TINY).T, size + 1)
    features = with_one(size**0.5 * every_q)[None, None]
    found = regress(features, columns.solution.swapaxes(0, 2), variances)
    excess = found.misfit.sum(axis=2) / (count - size)
    _require_bilinear(excess)
    # What is the same for all of a column, such as the rounding of its q, shows only here.
    variance = found.variances.sum(axis=2) * np.maximum(excess, 1)
    return Measured(found.solution.mT, variance[..., None, None])


def tokens_a_query(design: Design, known: Scores | None, distances: np.ndarray) -> int:
    """Returns how many of these distances should share a query. Steering makes room for more."""
    if known is None:
        return design.tokens
    most = min(design.most_tokens, len(distances))
    if most <= design.tokens:
        return most

    def cost(tokens: int) -> float:
        """Returns the queries that a given accuracy takes, up to a factor, from a trial."""
        q = spread_out(design.sphere.rng, known.width, _TRIAL_SCORES // tokens)
        towards = spread_out(design.sphere.rng, known.width, len(q), 1, tokens)
        _, scores = _ask(design.but(distances=distances[-tokens:]), known, q, towards, design.sine)
        needed = np.quantile(scores.variance, NEEDED, axis=(0, 1, 3), method="higher")
        return np.max(needed / known.sizes**2) / tokens

    return min(sorted({design.tokens, math.isqrt(design.tokens * most), most}), key=cost)


def with_constants(features: np.ndarray) -> np.ndarray:
    """Returns features [..., repeats, tokens, size] as rows, with a constant for each distance."""
    *sets, repeats, tokens, _ = features.shape
    constants = np.broadcast_to(np.eye(tokens), (*sets, repeats, tokens, tokens))
    features = features - features.mean(axis=-3, keepdims=True)  # Tokens near q hardly vary.
    return np.append(features, constants, axis=-1).reshape(*sets, repeats * tokens, -1)


def _ask(
    design: Design,
    known: Scores | None,
    q: np.ndarray,
    towards: np.ndarray,
    sines: np.ndarray | float,
) -> tuple[np.ndarray, Measured]:
    """Returns tokens x in the subspace's coordinates, and their scores."""
    if known is None:
        x = tilted(q[:, None, None], towards, sines)
    else:
        x = Target.even(known, q, design.distances[None]).tokens(q, towards, sines)
    basis = design.sphere.basis[: q.shape[1]]
    return x, design.scores(np.tensordot(x, basis, axes=1), q @ basis)


def _by_group(scores: np.ndarray, groups: int) -> np.ndarray:
    """Rearranges [batch, repeats, heads, tokens] as [batch, groups, heads, samples]."""
    batch, repeats, heads, _ = scores.shape
    scores = scores.reshape(batch, repeats, heads, groups, -1).swapaxes(1, 3)
    return scores.reshape(batch, groups, heads, -1)


def _require_bilinear(excess: np.ndarray) -> None:
    """Fails if any head's scores miss a fit by far more than their variance."""
    if excess.max() > MISFIT_BOUND**2:
        raise NotBilinear(
            Status.NOT_ATTENTION,
            "The heads and their values were found, but their scores are not bilinear in the "
            f"tokens: they miss by {excess.max() ** 0.5:.2g} times their noise. Top-k is "
            "outside the model. Capped scores and normalised queries and keys are read only by "
            "Unmixing, from all the outputs of one layer in float32 or better.",
        )
