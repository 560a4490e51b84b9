"""From the subspace to every direction, at a little over `rank` scores for each.

With q in the subspace, z = (q, 1)·Q is known, so the scores of tokens along a new direction e give
e·K. With x in the subspace, x·K is known, so the scores give z for a q along a new direction.
"""

import math
from collections.abc import Callable

import numpy as np

from jax_extract.methods.stages.algebra import chunks, spread_out, tilted
from jax_extract.methods.stages.design import STEERED_SINE, Design
from jax_extract.methods.stages.effort import ROUGHEST_START, Measured, refine
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.scores.matrices import with_constants
from jax_extract.methods.stages.scores.subspace import extended_errors
from jax_extract.methods.stages.steering import BOLD, SPREAD, Target
from jax_extract.model.positions import turned
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.regression import RegressionTable, regress_many
from jax_extract.numerics.significance import TINY

# Queries that are asked again with their steps reversed, for each q. The mean of such a pair is the
# constant of its scores, and three pairs add only a sixth to the variance of a score.
_MIRRORED = 3


def extend(design: Design, inside: Scores) -> Scores:
    """Returns the scores on the whole sphere, from those on the subspace."""
    basis = design.sphere.basis
    size = inside.width
    # From the variance of a new row to the squared relative error of a score. The subspace's
    # factors stand in for the whole ones, and hide errors along their weak sides.
    scale = size / np.maximum(size - inside.ranks, 1) / len(basis) / inside.sizes**2
    useless = 1 / (len(basis) * scale[:, None, None])  # An error as large as a typical row.

    def new_rows(stage: str, ask: Callable[[Design, Scores, float], Measured]) -> Measured:
        """Returns the rows of K or of Q beyond the subspace, as accurately as is needed."""

        def read(effort: float, _: object) -> Measured:
            value, variance = ask(design.during(stage), inside, effort)
            # A direction that was lost in the noise is better taken as zero.
            return Measured(value * (variance < useless), np.minimum(variance, useless))

        def with_error(rows: Measured) -> tuple[Measured, float]:
            return rows, np.max(scale * rows.variance.sum(axis=(1, 2))) ** 0.5

        goal = ROUGHEST_START if design.can_polish else None
        return refine(design.sphere, read, with_error, goal)

    keys = inside.keys
    linear = inside.queries[:, :-1] * size**0.5
    squared_errors = extended_errors(inside, design) ** 2
    if size < len(basis):
        new_keys = new_rows("keys", _read_keys)
        new_queries = new_rows("queries", _read_queries)
        keys = np.append(keys, new_keys.value, axis=1)
        linear = np.append(linear, new_queries.value, axis=1)
        squared_errors += scale * np.sum(new_keys.variance + new_queries.variance, axis=(1, 2))
    queries = np.append(basis.T @ linear / len(basis) ** 0.5, inside.queries[:, -1:], axis=1)
    whole = inside.but(keys=basis.T @ keys, queries=queries, dimensions=len(basis))
    far_errors = extended_errors(inside.but(errors=inside.far_errors), design)
    return whole.but(errors=whole.sizes * squared_errors**0.5, far_errors=whole.sizes * far_errors)


def _read_keys(design: Design, inside: Scores, effort: float) -> Measured:
    """Returns e·K for each direction e beyond the subspace, as [heads, directions, rank].

    Each query asks a group of directions, whose members take turns at the distances.
    """
    sphere = design.sphere
    tokens = design.tokens
    _, size, rank = inside.keys.shape
    within, beyond = np.split(sphere.basis, [size])
    groups = math.ceil(len(beyond) / tokens)
    mirrored = min(_MIRRORED, groups)
    count = sphere.sampling.samples(rank, effort)
    sphere.view.require(count * (groups + mirrored))
    q = _informative(sphere.rng, inside.queries[:, :-1], count)
    signs = sphere.rng.choice([-1.0, 1.0], (count, groups, tokens, 1))
    # The directions in each group, and the member that stands at each distance for each q.
    members = np.arange(groups * tokens).reshape(groups, tokens) % len(beyond)
    member_at = (np.arange(tokens) + np.arange(count)[:, None]) % tokens
    towards = sphere.rng.standard_normal((count, 1, tokens, size))
    bases, _, step = _base_tokens(design, inside, q, towards)
    asked = np.arange(groups + mirrored) % groups  # The first groups come again, reversed.
    lengths = step * np.append(signs, -signs[:, :mirrored], axis=1)
    parts = []
    for part in chunks(count, (groups + mirrored) * tokens * sphere.view.width):
        x = beyond[members[:, member_at[part]].swapaxes(0, 1)[:, asked]]
        x *= lengths[part]
        x += (1 - step**2) ** 0.5 * bases[part] @ within
        parts.append(design.scores(x, q[part] @ within))
    value, variance = _less_constants(joined(parts), mirrored)

    # One set of features for each head and each member of a group.
    places = np.argsort(member_at, axis=1).T
    phases = design.distances[places, None] * inside.angles[:, None, None]
    features = step * turned(inside.project(q)[:, None], phases)
    # From [q, groups, heads, distances] to [heads, members, groups, q].
    by_member = (each.T[places, :, :, np.arange(count)] for each in (value * signs.mT, variance))
    targets, variances = (each.transpose(2, 0, 3, 1) for each in by_member)
    metric = inside.metric(inside.queries, inside.angles)[:, None]
    found = regress_many(features, targets, variances, metric)
    group, member = np.divmod(np.arange(len(beyond)), tokens)
    found = RegressionTable(*(each[:, member, group] for each in found))
    return Measured(found.solution, (found.variance * found.excess(axis=1))[..., None])


def _less_constants(scores: Measured, mirrored: int) -> Measured:
    """Removes each q's constants, from scores whose last repeats mirror the first."""
    first = scores.at(np.s_[:, :mirrored])
    last = scores.at(np.s_[:, -mirrored:])
    weights = 4 / (first.variance + last.variance)
    total = weights.sum(axis=1, keepdims=True) + TINY
    constants = np.sum(weights * (first.value + last.value) / 2, axis=1, keepdims=True) / total
    variance = np.where(total > TINY, 1 / total, np.inf)
    return scores.at(np.s_[:, :-mirrored]).less(Measured(constants, variance))


def _read_queries(design: Design, inside: Scores, effort: float) -> Measured:
    """Returns f·Q for each direction f beyond the subspace, as [heads, directions, rank].

    The last token is q = cos·q₀ ± sin·f, and x is a step from q within the subspace. Where heads
    are sharp, those steps are steered for q₀, and only f's small part of q moves the scores.
    """
    sphere = design.sphere
    heads, size, rank = inside.keys.shape
    within, beyond = np.split(sphere.basis, [size])
    repeats = math.ceil(sphere.sampling.samples(rank, effort) / design.tokens) + 1
    sphere.view.require(repeats * (len(beyond) + 1))
    origin = spread_out(sphere.rng, size, 1)
    directions = _informative(sphere.rng, inside.keys, repeats, design.tokens)
    bases, base_sine, step = _base_tokens(design, inside, origin, directions[None], SPREAD)
    length = max(base_sine, step)
    sine = step / length
    cosine = (1 - sine**2) ** 0.5
    signs = sphere.rng.choice([-1.0, 1.0], (len(beyond), 1))
    every_q = cosine * origin @ within + sine * signs * beyond
    if cosine:
        directions = tilted(origin, bases[0], 1.0)
        every_q = np.append(origin @ within, every_q, axis=0)
    steps = length * directions @ within
    parts = []
    for part in chunks(len(every_q), steps.size):
        q = every_q[part]
        parts.append(design.scores(steps + (1 - length**2) ** 0.5 * q[:, None, None], q))
    value, variance = (np.moveaxis(a, 2, 0).reshape(heads, len(every_q), -1) for a in joined(parts))
    if cosine:  # The scores for q₀ are taken from the answers, which know them best.
        value = value[:, 1:] - cosine * value[:, :1]
        variance = variance[:, 1:] + cosine**2 * variance[:, :1]

    phases = -design.distances[:, None] * inside.angles[:, None, None]
    features = with_constants(step * turned(directions @ inside.keys[:, None], phases))
    metric = inside.metric(inside.keys, -inside.angles) / size
    found = regress_many(features, value, variance, metric)
    of_bias = (1 - cosine) / sine * inside.queries[:, -1:]
    variance = found.variance * found.excess(axis=1)
    return Measured(signs * (found.solution - of_bias), variance[..., None])


def _base_tokens(
    design: Design, inside: Scores, q: np.ndarray, towards: np.ndarray, spread: float = 0.0
) -> tuple[np.ndarray, float, float]:
    """Returns tokens from which to take small steps, their sine from q, and the length of a step.

    A weight is read through (x − q)·M_h, so it is least noisy far from q. So these tokens lie far
    from q, roughly `towards` some directions, and are steered to even weights. A small subspace may
    have no room for that, and then they are q itself.
    """
    vectors, wanted = Target.even(inside, q, design.distances[None])
    # Many copies of q are to share half the weight, and a few get as much as any other token.
    wanted = wanted - math.log(min(design.distances.max() + 1 - design.tokens, design.tokens))
    q = q[:, None, None]

    def target(step: float) -> Target:
        """Returns the target for tokens that are shortened to make room for such a step."""
        return Target((1 - step**2) ** 0.5 * vectors, wanted)

    def noise(option: tuple[np.ndarray, float, float]) -> float:
        """Returns the logarithm of the noise to expect in a score, up to a constant."""
        tokens, sine, step = option
        return target(step).unevenness(tokens) - math.log(math.hypot(sine, step))

    # At a fixed angle from q, what is left to steer is a unit vector orthogonal to q.
    far = target(design.steered_step)
    of_q = far.products(q)
    sideways = far.vectors - of_q[..., None] * q[..., None, :]
    lacking = wanted - (1 - STEERED_SINE**2) ** 0.5 * of_q
    turn = Target(STEERED_SINE * sideways, lacking).steer(tilted(q, towards, 1.0), spread, BOLD)
    steered = tilted(q, turn, STEERED_SINE), STEERED_SINE, design.steered_step
    unmoved = np.broadcast_to(q, turn.shape), 0.0, design.sine
    return min(steered, unmoved, key=noise)


def _informative(rng: np.random.Generator, factors: np.ndarray, *shape: int) -> np.ndarray:
    """Returns well-spread unit vectors. A lone head gets only those that its factor sees."""
    heads, size, rank = factors.shape
    if heads > 1 or rank >= size:
        return spread_out(rng, size, *shape)
    return spread_out(rng, rank, *shape) @ np.linalg.qr(factors[0])[0].T
