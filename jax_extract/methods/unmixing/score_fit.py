"""Least squares for scores that are capped, or made of normalised queries and keys.

The data are tables: the logits of some tokens x at some distances, against some last tokens q. A
table of n by m tokens needs only n keys and m queries, so a fit costs little at any width.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jax_extract.methods.stages.algebra import centred, chunks, with_one
from jax_extract.methods.stages.weights import Reader
from jax_extract.model.positions import turned
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.gauss_newton import Evaluation, LinearMap, Objective, inverse_root
from jax_extract.numerics.significance import TINY, Z_USUAL

NEAREST = np.ones((1, 1), dtype=int)  # The distances of a table in which no rotation shows.

# Under this value of (score/cap)², three terms of the series of tanh are exact in float64.
_SERIES = 1e-5

# A direction with less than this share of the mean square is not magnified further.
_WEAKEST = 1e-3


class Table(NamedTuple):
    """Logits, each of which is a score less a constant of its q and its set of distances.

    Attributes:
        x, q: The tokens' features (√d·x, 1).
        distances: The tokens at the distances of one set share a query.
        precisions: One over each logit's variance.
    """

    x: Float[Any, "rows width+1"]
    q: Float[Any, "columns width+1"]
    distances: Float[Any, "sets tokens"]
    logits: Float[Any, "heads sets tokens rows columns"]
    precisions: Float[Any, "heads sets tokens rows columns"]

    @classmethod
    def ask(cls, reader: Reader, x: np.ndarray, q: np.ndarray, distances: np.ndarray) -> Self:
        """Asks every unit token x at every distance before every q."""
        sets, tokens = distances.shape
        reader.sphere.view.require(sets * len(x) * len(q))
        # In the i-th query of a q, the k-th distance holds the token i + k.
        rows, places = np.arange(len(x))[:, None], np.arange(tokens)
        packed = x[(rows + places) % len(x)]
        found = joined(
            [
                reader.scores(np.tile(packed, (len(q[p]), 1, 1)), q[p].repeat(len(x), axis=0), each)
                for each in distances
                for p in chunks(len(q), packed.size)
            ]
        )
        by_query = (each.reshape(sets, len(q), len(x), -1, tokens) for each in found)
        by_token = (each[:, :, (rows - places) % len(x), :, places] for each in by_query)
        logits, variances = (each.transpose(4, 2, 1, 0, 3) for each in by_token)
        # Weights far over the typical one would gain little, and slow conjugate gradients down.
        seen = np.ma.masked_invalid(variances).reshape(*variances.shape[:3], -1)
        typical = np.ma.median(seen, axis=3).filled(0)[..., None, None]
        root = len(reader.sphere.basis) ** 0.5
        features = with_one(root * x), with_one(root * q)
        return cls(*features, distances, logits, 1 / np.maximum(variances, typical))

    def less_constants(self, values: Any) -> Any:
        """Returns values of the logits' shape, less their mean for each q and set of distances."""
        heads, sets, tokens, rows, columns = self.logits.shape
        flat = heads, sets, tokens * rows, columns
        found = centred(values.reshape(flat), self.precisions.reshape(flat), axis=2)
        return found.reshape(self.logits.shape)


class Form(NamedTuple):
    """Which steps the scores have. These are arrays, so that all forms share one compilation.

    Attributes:
        pooling: A head's divisor is the RMS of the heads in its row. With no norms it is zero.
        is_capped: 1 or 0.
        has_epsilons: 1, or 0 to keep them as they are. On a sphere of tokens a norm's other factors
            can nearly stand in for its ε, so a rough fit would let it run away.
    """

    pooling: Float[Any, "heads heads"]
    is_capped: Any
    has_epsilons: Any = 0.0


class Factors(NamedTuple):
    """The unknowns. A score is cap(k·left·R^Δ·rightᵀ·z), with k and z the normalised projections.

    Attributes:
        curvature: 1/cap², in which a high cap's effect is linear.
        epsilons: Of the norms of the keys and of the queries.
    """

    keys: Float[Any, "heads width+1 size"]
    queries: Float[Any, "heads width+1 size"]
    left: Float[Any, "heads size rank"]
    right: Float[Any, "heads size rank"]
    angles: Float[Any, "heads rank/2"]
    curvature: Any
    epsilons: Float[Any, "2 heads"]

    def divisors(self, form: Form, table: Table) -> tuple[Any, Any]:
        """Returns those of a table's x and of its q, as [heads, tokens], or 1 with no norms."""

        def of(vectors: Any, epsilon: Any) -> Any:
            squares = form.pooling @ ((vectors**2).mean(axis=2) + epsilon[:, None])
            return (squares + 1 - form.pooling.sum(axis=1)[:, None]) ** 0.5

        of_keys, of_queries = self.epsilons
        return of(table.x @ self.keys, of_keys), of(table.q @ self.queries, of_queries)

    def projections(self, form: Form, table: Table) -> tuple[Any, Any]:
        """Returns k and z for a table's tokens, as [heads, tokens, size]."""
        of_x, of_q = self.divisors(form, table)
        return table.x @ self.keys / of_x[..., None], table.q @ self.queries / of_q[..., None]

    def scores(self, form: Form, table: Table) -> Any:
        """Returns the scores, shaped like the table's logits."""
        xp = self.keys.__array_namespace__()
        k, z = self.projections(form, table)
        angles = self.angles * (self.angles != 0)  # No gradient starts a pair turning.
        phases = table.distances[..., None, None] * angles[:, None, None, None]
        z = turned((z @ self.right)[:, None, None], phases)
        products = (k @ self.left)[:, None, None] @ z.mT
        squares = form.is_capped * self.curvature * products**2
        roots = xp.sqrt(xp.maximum(squares, _SERIES))
        series = 1 - squares / 3 + 2 * squares**2 / 15
        return products * xp.where(squares > _SERIES, xp.tanh(roots) / roots, series)


class TableMisses(Objective):
    """By how many times their noise some factors miss the logits of some tables."""

    form: Form
    tables: tuple[Table, ...]

    def residuals(self, point: Factors) -> Any:
        def misses(table: Table) -> Any:
            gaps = table.less_constants(point.scores(self.form, table) - table.logits)
            return (gaps * table.precisions**0.5).ravel()

        return point.keys.__array_namespace__().concatenate(
            [misses(table) for table in self.tables]
        )

    def preconditioner(self, at: Evaluation) -> LinearMap:
        """Whitens each factor by what multiplies it, and parts the norms from the products.

        A change of K within its own span is undone in `left`. It then moves only the divisors,
        which feel it far less.
        """
        now: Factors = at.point
        precision = sum(table.precisions.sum(axis=(1, 2, 3, 4)) for table in self.tables)
        unit = jax.lax.rsqrt(precision)[:, None, None]  # Moves a head's residuals by 1.
        core = now.left @ now.right.mT
        size = core.shape[1]
        squares = jnp.sum(core**2, axis=(1, 2), keepdims=True) + TINY  # Of a typical score.
        pooled = self.form.pooling.max()
        of_divisors = jnp.where(pooled > 0, size / (pooled * jnp.sqrt(squares)), 0)
        # Without norms only the cap feels a key bias. So rough a fit cannot trust that very far.
        rough = jnp.sqrt(at.cost / (precision @ squares.ravel()))
        felt = abs(now.curvature) * squares + Z_USUAL * jnp.sqrt(rough)
        turns = jnp.any(now.angles != 0)
        of_bias = jnp.where((pooled > 0) | turns, 1, 1 / felt.clip(max=1))
        bias_row = jnp.arange(now.keys.shape[1])[:, None] == now.keys.shape[1] - 1

        def whitening(gram: Any) -> Any:
            ridge = _WEAKEST * jnp.trace(gram, axis1=1, axis2=2)[:, None, None] / gram.shape[1]
            return jax.lax.map(inverse_root, gram + ridge * jnp.eye(gram.shape[1]))

        of_keys, of_queries = whitening(core @ core.mT), whitening(core.mT @ core)
        of_left, of_right = whitening(now.right.mT @ now.right), whitening(now.left.mT @ now.left)
        pairs = jnp.sum(now.left**2, axis=1) * jnp.sum(now.right**2, axis=1)
        farthest = jnp.stack([table.distances.max() for table in self.tables]).max()
        of_angles = 1 / (farthest * jnp.sqrt(pairs[:, ::2] + pairs[:, 1::2] + TINY))

        def moves(factor: Any, change: Any, whitened: Any) -> tuple[Any, Any]:
            """Returns the factor's move, and its part within the span as a change of basis."""
            within = factor.mT @ change
            stretch = of_divisors * (within + within.mT) / 2
            return (change - factor @ within) @ whitened + factor @ stretch, stretch

        def move(z: Factors) -> Factors:
            keys, of_k = moves(now.keys, unit * z.keys, of_keys)
            queries, of_z = moves(now.queries, unit * z.queries, of_queries)
            return Factors(
                keys + bias_row * (of_bias - 1) * unit * z.keys @ of_keys,
                queries,
                unit * z.left @ of_left - of_k @ now.left,
                unit * z.right @ of_right - of_z @ now.right,
                unit[:, 0] * z.angles * of_angles,
                z.curvature * jax.lax.rsqrt(precision @ squares.ravel() ** 3),
                self.form.has_epsilons * z.epsilons * (unit * size / jnp.sqrt(squares)).ravel(),
            )

        return move
