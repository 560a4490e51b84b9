"""The order of the heads and units, from what they do to one another's inputs.

At a moderate size t, each part reads the token n changed by (what earlier parts wrote)/t. With y_i
the output of part i, J_j the derivative of part j, and P that of the norm, the answer gains E(n)/t:

    E(n) = Σ over pairs with i before j of  y_i(n) P J_j(n)

That is linear in the table of who reads whom, but the table is too large to fit. So the writers are
pooled in groups, and each part gets the share that it reads of each group. Parts that read alike
make the next round's groups. Once no group mixes layers, every share is 0 or 1.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.cluster import hierarchy

from jax_extract.methods.replica.activation import index_of, slope
from jax_extract.methods.replica.slopes import turning
from jax_extract.methods.replica.stream import Stream
from jax_extract.methods.replica.unit_fit import Units
from jax_extract.model.attention import Attention
from jax_extract.model.base import Array
from jax_extract.model.mlp import ACTIVATIONS, MLP
from jax_extract.model.stack import Block
from jax_extract.numerics import devices, gauss_newton
from jax_extract.numerics.arithmetic import norms, rms
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN, TINY, Z_USUAL

# The groups of heads in each round, and as many of units. One of each settles a lone block. Later
# there must be more groups than layers, and each new count costs a compilation.
_GROUPS = (1, *[8] * 11, *[16] * 8)
_SAMPLES_AN_UNKNOWN = 4  # At 8 groups. The first rounds leave most of E unexplained, as noise.
_FEWEST_SAMPLES = 256
_CLEAR = 100  # Tokens are at least so many times what is added, so that E is all that shows.
_LARGEST_EPSILON = 1e-4  # Of a real norm. It shows as 1/t², and must not pass for an order.
_PLAIN = 0.01  # Levels that leave less of E are taken at once. Two merged layers have left 4%.
_FLOOR = 0.05  # Of the mean variance of E. No direction weighs as if it had less.
_OPTIONS = gauss_newton.Options(
    steps=1, most_dense=0, cg_tolerance=1e-4, cg_iterations=120, cg_dtype="float32"
)
_NO_STEP = dataclasses.replace(_OPTIONS, steps=0)

# Constants converge slowly. But with the shares held, an iteration takes a fifteenth of the time.
_HELD = dataclasses.replace(_OPTIONS, cg_iterations=500)

# With so many parts an iteration takes half a second, and a brief round sorts them almost as well.
_MANY_PARTS = 2000
_BRIEF = dataclasses.replace(_OPTIONS, cg_iterations=40)


def find_order(
    stream: Stream, heads: Attention, units: Units, rng: np.random.Generator
) -> tuple[Block, ...]:
    """Returns the blocks, in order. The constant of the whole sum is left in the last one."""
    mlp = units.mlp
    parts = heads.heads + mlp.units
    count = max(_SAMPLES_AN_UNKNOWN * 2 * _GROUPS[1] * parts // stream.width, _FEWEST_SAMPLES)
    tokens = stream.draw(rng, count)
    effects, error = _ask_effects(stream.during("order"), units, tokens)
    effect_size = rms(effects)
    nothing_is_read = effect_size < Z_USUAL * error
    plain = min(Z_USUAL * error, _PLAIN * effect_size)

    depths = np.zeros(parts)
    levels = np.zeros(0)
    residual = np.inf
    found = None
    members = np.zeros((parts, 0))
    is_steady = False
    for most in _GROUPS:
        of_heads, of_units = (_clusters(each, most) for each in np.split(depths, [heads.heads]))
        groups = np.append(of_heads, most + of_units)
        earlier_members = members
        members = np.eye(2 * most)[groups]
        objective, strengths = _objective(stream, heads, mlp, tokens, effects, members)
        start = _regrouped(found.point, earlier_members, members) if found else objective.start()
        if is_steady:  # If the levels are right, this leaves only the constants to be found.
            start["shares"] = _shares_of(levels, members)
        is_brief = parts > _MANY_PARTS and most > 1 and not is_steady
        found = gauss_newton.solve(objective, start, _BRIEF if is_brief else _OPTIONS)
        shares = found.point["shares"].clip(0, 1)
        depths = shares @ strengths
        earlier_levels = levels
        earlier_residual = residual
        levels = _levels(shares, strengths, depths, groups)
        residual = objective.rms_of(found)
        stage = f"order: {levels.max() + 1} sub-layers, to {residual / (effect_size + TINY):.0e}"
        stream.view.meter.progress.advance(stage, 0)

        # Free shares can fit well while the levels are still wrong, so the levels are tried too.
        in_order = found.point | {"shares": _shares_of(levels, members)}
        of_levels = objective.rms_of(gauss_newton.solve(objective, in_order, _NO_STEP))
        if of_levels < plain or nothing_is_read:
            break
        is_steady = np.array_equal(levels, earlier_levels)
        has_stalled = is_steady and residual > earlier_residual / 2
        if has_stalled and of_levels < min(NOISE_MARGIN * residual, NOISE_BOUND * error):
            break
        if is_steady and _least_residual(objective, in_order) < plain:
            break
    return assemble(heads, mlp, levels)


def _least_residual(objective: "_Effects", point: dict[str, Any]) -> float:
    """Returns the RMS residual that these shares leave, once all else is fitted."""
    rest = {name: each for name, each in point.items() if name != "shares"}
    held = _WithHeldShares(objective, point["shares"])
    return objective.rms_of(gauss_newton.solve(held, rest, _HELD))


def _clusters(depths: np.ndarray, most: int) -> np.ndarray:
    """Returns a group for each part, such that those of a group read about as much."""
    if len(depths) < 2 or most == 1:
        return np.zeros(len(depths), dtype=int)
    return hierarchy.fcluster(hierarchy.linkage(depths[:, None], "ward"), most, "maxclust") - 1


def _regrouped(point: dict[str, Any], before: Any, members: np.ndarray) -> dict[str, Any]:
    """Returns a start for new groups: each takes the mean of the groups that its parts were in."""
    mixture = _means(members) @ before
    shares = point["shares"].clip(0, 1) @ mixture.T
    return point | {"shares": shares, "constants": mixture @ point["constants"]}


def _shares_of(levels: np.ndarray, members: np.ndarray) -> Float[np.ndarray, "parts groups"]:
    """Returns 1 where a group comes before a part, and 0 elsewhere."""
    return 1.0 * (levels[:, None] > _means(members) @ levels + 1 / 2)


def _means(members: np.ndarray) -> Float[np.ndarray, "groups parts"]:
    """Returns the map that averages over each group's parts."""
    return (members / np.maximum(members.sum(axis=0), 1)).T


def assemble(heads: Attention, mlp: MLP, levels: np.ndarray) -> tuple[Block, ...]:
    """Returns blocks, given the sub-layer of each head and then of each unit."""
    blocks: list[Block] = []
    for level in np.unique(levels):
        of_heads, of_units = np.split(levels == level, [heads.heads])
        constant = mlp.down.bias * (level == levels.max())
        attention = own = None
        if of_heads.any():
            attention = heads.of_heads(of_heads).but(output_bias=constant * (not of_units.any()))
        if of_units.any():
            own = mlp.but(down=mlp.down.but(bias=constant)).of_units(of_units)
        if attention is None and blocks and blocks[-1].mlp is None:
            blocks[-1] = blocks[-1].but(mlp=own)
        else:
            blocks.append(Block(attention, own, parallel=bool(attention and own)))
    return tuple(blocks)


def _ask_effects(stream: Stream, units: Units, tokens: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns E for each token, and the RMS error to expect in it."""
    large = stream.added(tokens)
    # Here the noise, times t, is about as large as the next term, which falls as 1/t.
    balanced = stream.size * math.sqrt(stream.noise / stream.spread)
    size = min(max(balanced, _CLEAR * rms(large)), stream.size / 4)
    effects = (stream.added(tokens, size) - large) / (1 / size - 1 / stream.size)
    if stream.final_norm:  # It also divides by the part that it hides.
        whole = units.mlp.down(units.mlp.hidden(tokens)) + tokens @ units.linear
        effects += large * np.mean(whole * tokens, axis=1, keepdims=True)
    next_terms = rms(effects) * rms(large) + _LARGEST_EPSILON * stream.spread
    return effects, stream.noise * size + next_terms / size


class _Effects(gauss_newton.Objective):
    """E as a linear function of the shares, and of the constants that each group reads.

    Attributes:
        written: What each group writes, less its mean, as the norm passes it on.
        slopes: The derivative of each unit's value in each of its readers' inputs.
        along: The change in each unit's value if the token grows. The norm takes a constant's part
            along the token away again, which is all that tells a constant from a bias.
        heads_along: The same for the output of each group's heads.
        hidden: The unit vector that a final norm hides, or zeros.
        whitening: It makes all directions of E weigh alike. Real writers crowd into a few.
    """

    effects: Float[Array, "count width"]
    tokens: Float[Array, "count width"]
    written: Float[Array, "groups count width"]
    readers: Float[Array, "readers width units"]
    slopes: Float[Array, "readers count units"]
    along: Float[Array, "count units"]
    heads_along: Float[Array, "groups count width"]
    members: Float[Array, "units groups"]
    values: Float[Array, "heads width width"]
    writers: Float[Array, "units width"]
    hidden: Float[Array, "count width"]
    whitening: Float[Array, "width width"]

    def start(self) -> dict[str, np.ndarray]:
        groups, _, width = self.written.shape
        return {
            "shares": np.zeros((len(self.values) + len(self.writers), groups)),
            "biases": np.zeros((len(self.slopes), len(self.writers))),
            "constants": np.zeros((groups, width)),
            "offset": np.zeros(width),
        }

    def rms_of(self, found: gauss_newton.Evaluation) -> float:
        """Returns the RMS residual in the units of E."""
        return rms(np.linalg.solve(self.whitening, found.residuals.T))

    def residuals(self, point: dict[str, Array]) -> Array:
        point = jax.tree.map(lambda leaf: leaf.astype("float32"), point)
        of_heads, of_units = jnp.split(point["shares"], [len(self.values)])
        shrinking = self.tokens @ point["constants"].T
        missed = -self.effects
        # On a CPU, XLA can return stale memory for a product over an empty axis.
        if len(self.writers):
            side_by_side = self.written.swapaxes(0, 1).reshape(len(self.tokens), -1)
            changes = self.along * (shrinking @ self.members.T)
            for reader, slopes, bias in zip(
                self.readers, self.slopes, point["biases"], strict=True
            ):
                reading = (of_units.T[:, None] * reader).reshape(-1, len(self.writers))
                changes += slopes * (side_by_side @ reading + bias)
            missed += changes @ self.writers
        if len(self.values):
            maps = jnp.tensordot(of_heads.T, self.values, axes=1)
            missed += (self.written @ maps + shrinking.T[..., None] * self.heads_along).sum(axis=0)
        missed += point["offset"]
        missed -= jnp.sum(missed * self.hidden, axis=1, keepdims=True) * self.hidden
        return missed @ self.whitening


class _WithHeldShares(gauss_newton.Objective):
    """E as a function of the constants and biases alone."""

    effects: _Effects
    shares: Float[Array, "parts groups"]

    def residuals(self, point: dict[str, Array]) -> Array:
        return self.effects.residuals(point | {"shares": self.shares})


def _objective(
    stream: Stream,
    heads: Attention,
    mlp: MLP,
    tokens: np.ndarray,
    effects: np.ndarray,
    members: Float[np.ndarray, "parts groups"],
) -> tuple[_Effects, np.ndarray]:
    """Returns the regression for these groups, and the size of what each group writes."""
    of_heads, of_units = np.split(members, [heads.heads])
    values = heads.value_factors.dense()
    writers = mlp.down.kernel
    activations = mlp.hidden(tokens)
    by_heads = tokens @ np.tensordot(of_heads.T, values, axes=1)
    written = by_heads + np.stack([activations[:, own] @ writers[own] for own in of_units.T > 0])
    written = (written - written.mean(axis=1, keepdims=True)) @ turning(stream)
    written -= np.mean(written * tokens, axis=2, keepdims=True) * tokens

    readers = [each for each in (mlp.gate, mlp.up) if each]
    slopes = _slopes(mlp, [reader(tokens) for reader in readers])

    kernels = np.stack([reader.kernel for reader in readers])
    variances, axes = np.linalg.eigh(np.cov(effects.T))
    objective = _Effects(
        effects=effects,
        tokens=tokens,
        written=written,
        readers=kernels,
        slopes=slopes,
        along=np.sum(slopes * (tokens @ kernels), axis=0),
        heads_along=by_heads,
        members=of_units,
        values=values,
        writers=writers,
        hidden=stream.hidden_directions(tokens),
        whitening=axes / np.sqrt(variances / (variances.mean() + TINY) + _FLOOR) @ axes.T,
    )
    return gauss_newton.cast(objective, "float32"), norms(written)


def _slopes(mlp: MLP, inputs: list[np.ndarray]) -> Float[np.ndarray, "readers count units"]:
    with devices.full_precision():
        slopes = np.asarray(jax.jit(slope)(index_of(mlp.activation), inputs[0]))
    if not mlp.gate:
        return slopes[None]
    return np.stack([slopes * inputs[1], ACTIVATIONS[mlp.activation](inputs[0])])


def _levels(
    shares: np.ndarray, strengths: np.ndarray, depths: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Returns each part's sub-layer: the cut through the groups that best fits what it reads."""
    ranked = sorted(np.unique(groups), key=lambda group: np.median(depths[groups == group]))
    cuts = np.tri(len(ranked), k=-1)
    costs = (shares[:, None, ranked] - cuts) ** 2 @ strengths[ranked] ** 2
    # The first group of a sub-layer reads all the groups before it.
    own_cuts = [np.median(costs[groups == group], axis=0).argmin() for group in ranked]
    starts = [cut for cut, own in enumerate(own_cuts) if cut in (0, own)]
    return np.unique(costs[:, starts].argmin(axis=1), return_inverse=True)[1]
