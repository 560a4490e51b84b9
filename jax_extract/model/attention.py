"""Multi-head attention as a model, with its norm and its positions if it has any."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

from jax_extract.common import limits
from jax_extract.model import exact, formula
from jax_extract.model.base import Array, Model, is_traced, read_only, require_axes
from jax_extract.model.formula import Factored
from jax_extract.model.nonlinear import HeadNorm, NonlinearScores
from jax_extract.model.norm import Norm, OutputNorm
from jax_extract.model.positions import Positions
from jax_extract.model.sinks import Sinks
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import Real, matmul


class Attention(Model):
    """Multi-head attention, read at the last token q of a sequence X.

        f(X) = offset + skip·q + Σ_h Σ_i softmax_i(x_i·(W_h q + w_h)) (x_i·v_h)

    A model is an immutable pytree, so it works under `jit`, `grad` and `vmap`, and with Optax.
    A recovered one may also have a norm in front of its heads and scores that depend on distance.
    `norm` and `describe()` say so, and `W` and `w` are then those of distance 0. Recovered heads
    of low rank are held as factors, which are the leaves; `W` and `v` multiply them out.

    A layer that is not `is_plain` also has `nonlinear` scores (normalised queries and keys, or a
    cap), `sinks`, or an `output_norm`. Its `W` and `w` are those of keys and queries of usual size,
    before any cap.

    Args:
        W: The score matrices, [heads, width, width].
        v: The values, [heads, width], or [heads, width, outputs] if an answer is a vector.
        w: What the query's bias adds to each head, [heads, width]. Zero by default.
        skip: The residual connection, [width] or [width, outputs]. Zero by default.
        offset: A number, or [outputs]. Zero by default.
        digits: If set, the arrays hold `mpmath.mpf` numbers, and answers have so many digits.
            Otherwise they are float64.

    >>> uniform = Attention(W=[[[0.0]]], v=[[2.0]])
    >>> uniform([[[1.0], [3.0]]])
    array([4.])
    """

    score_factors: Factored  # [W_h | w_h].
    value_factors: Factored  # v_h. This and the next two always end in an axis of outputs.
    skip_weights: Shaped[Array, "width outputs"]
    output_bias: Shaped[Array, " outputs"]
    normalisation: Norm | None
    positions: Positions | None
    scalar: bool = eqx.field(static=True)  # Whether an answer is a number and not a vector.
    digits: int | None = eqx.field(static=True)
    nonlinear: NonlinearScores | None = None
    sinks: Sinks | None = None
    output_norm: OutputNorm | None = None

    def __init__(
        self,
        W: Any,
        v: Any,
        *,
        w: Any = None,
        skip: Any = None,
        offset: Any = None,
        digits: int | None = None,
    ) -> None:
        xp: Any = jnp if is_traced(W, v, w, skip, offset) else np
        W, v = xp.asarray(W), xp.asarray(v)
        if W.ndim != 3 or W.shape[1] != W.shape[2]:
            raise ValueError(f"W must have shape [heads, width, width], not {W.shape}")
        if v.ndim > 3 or v.shape[:2] != W.shape[:2]:
            raise ValueError(f"v must have shape [heads, width] = {W.shape[:2]}, not {v.shape}")
        if digits is None and (arithmetic.is_exact(W) or arithmetic.is_exact(v)):
            digits = exact.digits_held(W, v)

        def converted(name: str, array: Any, shape: tuple[int, ...]) -> Array:
            """Returns a copy that holds the model's kind of number, with one more axis."""
            array = xp.zeros(shape) if array is None else xp.array(array)
            if array.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
            return (arithmetic.to_exact(array) if digits else array.astype(float))[..., None]

        def with_outputs(name: str, array: Any, shape: tuple[int, ...]) -> Array:
            array = converted(name, array, shape)
            return array if v.ndim == 2 else array[..., 0]

        columns = [converted("W", W, W.shape)[..., 0], converted("w", w, W.shape[:2])]
        self.score_factors = Factored(None, xp.concatenate(columns, axis=2))
        self.value_factors = Factored(None, with_outputs("v", v, v.shape))
        self.skip_weights = with_outputs("skip", skip, v.shape[1:])
        self.output_bias = with_outputs("offset", offset, v.shape[2:])
        self.normalisation = None
        self.positions = None
        self.scalar = v.ndim == 2
        self.digits = digits
        self.nonlinear = None
        self.sinks = None
        self.output_norm = None

    @classmethod
    def of(
        cls,
        scoring: Factored,
        values: Factored,
        skip: Array,
        offset: Array,
        norm: Norm | None = None,
        positions: Positions | None = None,
        scalar: bool = False,
    ) -> Self:
        """Makes a float model from its parts. Positions that do nothing are left out."""
        positions = positions and positions.pruned()
        return cls.from_fields(
            score_factors=formula.in_pairs(scoring) if norm or positions else scoring,
            value_factors=values,
            skip_weights=skip,
            output_bias=offset,
            normalisation=norm,
            positions=positions,
            scalar=scalar,
            digits=None,
        )

    def answer(self, X: Array, at: Any = -1, bias: Any = 0.0) -> Array:
        """The formula. `bias` is added to the scores: log m makes a token weigh as m copies."""
        left, right = self.value_factors
        offset = self.output_bias
        if self.nonlinear or self.sinks:
            tokens = self.normalised(X)
            weights, on_sinks = self.weights(tokens, at, bias)
            means = weights @ tokens
            offset = offset + on_sinks @ self.sinks.values if self.sinks else offset
        else:
            means = self.mean_tokens(X, at, bias)
        if left is not None:
            means = (means.swapaxes(0, 1) @ left).swapaxes(0, 1)
        heads, rank, outputs = right.shape
        mixed = matmul(means.reshape(len(X), heads * rank), right.reshape(heads * rank, outputs))
        outputs = offset + matmul(X[:, at], self.skip_weights) + mixed
        outputs = self.output_norm(outputs, X[:, at]) if self.output_norm else outputs
        return self._as_declared(outputs)

    def scores(self, tokens: Array, at: Any = -1) -> Float[Array, "batch heads length"]:
        """Returns the whole score of each token that has passed any norm, or −∞ if it is masked."""
        q = tokens[:, at]
        distances = formula.distances_to(at, tokens.shape[1])
        positions = self.filled_positions.but(key_bias=self.key_bias)
        found = formula.products_at(
            formula.in_pairs(self.score_factors), positions, tokens, q, distances
        )
        found = self.nonlinear(found, tokens, q) if self.nonlinear else found
        found = found + positions.bias(distances).swapaxes(0, 1)
        return formula.masked(found, distances, positions.window)

    def weights(self, tokens: Array, at: Any = -1, bias: Any = 0.0) -> tuple[Array, Array]:
        """Returns each head's weights on such tokens [batch, heads, length], and on its sink."""
        scores = self.scores(tokens, at) + bias
        xp = scores.__array_namespace__()
        of_sinks = xp.full(scores.shape[:2], -xp.inf)
        of_sinks = self.sinks.scores(tokens[:, at]) if self.sinks else of_sinks
        weights = formula.softmax(xp.concatenate([scores, of_sinks[..., None]], axis=2))
        return weights[..., :-1], weights[..., -1]

    def mean_tokens(
        self, X: Array, at: Any = -1, bias: Any = 0.0
    ) -> Shaped[Array, "batch heads width"]:
        """Returns each plain head's attention-weighted mean token. Outputs are linear in these."""
        if self.digits is not None:
            return exact.mean_tokens(self.scoring, X)
        X = self.normalised(X)
        if X.shape[1] == 1:  # A lone token has all the weight, and its scores need no compiling.
            return X.repeat(self.heads, axis=1)
        q = X[:, at, None]
        weights = formula.softmax(formula.scores(self.score_factors, X, self.positions, at) + bias)
        return q + weights @ (X - q)

    def normalised(self, X: Array) -> Array:
        """Returns tokens as the heads see them."""
        return self.normalisation(X) if self.normalisation else X

    @property
    def heads(self) -> int:
        """The number of heads."""
        return self.score_factors.right.shape[-3]

    @property
    def width(self) -> int:
        """The length of a token."""
        return self.skip_weights.shape[-2]

    @property
    def outputs(self) -> int | None:
        """The length of an answer, or None if that is one number."""
        return None if self.scalar else self.output_bias.shape[-1]

    @property
    def norm(self) -> str | None:
        """The norm in front of the heads: None, "rms" or "layer"."""
        return self.normalisation.kind if self.normalisation else None

    @property
    def is_bare(self) -> bool:
        """Whether the layer is plain, and has neither a norm nor positions."""
        return self.is_plain and not (self.normalisation or self.positions)

    @property
    def is_plain(self) -> bool:
        """Whether its scores are bilinear, and it has no sinks and no norm after it."""
        return not (self.nonlinear or self.sinks or self.output_norm)

    @property
    def attention(self) -> Self:
        """This model itself. Every model that has heads offers them under this name."""
        return self

    @property
    def scoring(self) -> Shaped[Array, "heads width width+1"]:
        """[W_h | w_h], multiplied out anew at each use."""
        return read_only(self.score_factors.dense())

    @property
    def W(self) -> Shaped[Array, "heads width width"]:
        """The score matrices, [heads, width, width]."""
        return self.scoring[..., :-1]

    @property
    def w(self) -> Shaped[Array, "heads width"]:
        """The part of each head's scores that does not depend on q, [heads, width]."""
        left, right = self.score_factors
        return read_only(Factored(left, right[..., -1:]).dense()[..., 0])

    @property
    def v(self) -> Shaped[Array, "heads width *outputs"]:
        """The values, [heads, width] or [heads, width, outputs]."""
        return self._as_declared(read_only(self.value_factors.dense()))

    @property
    def skip(self) -> Shaped[Array, "width *outputs"]:
        """The residual connection, which acts on the raw last token."""
        return self._as_declared(read_only(self.skip_weights))

    @property
    def offset(self) -> Real:
        """The constant in every answer."""
        return self._as_declared(read_only(self.output_bias))[()]

    @property
    def filled_positions(self) -> Positions:
        """The positions with zeros for each kind that is absent, for factors `in_pairs`."""
        rank = self.score_factors.right.shape[1]
        return (self.positions or Positions()).filled(self.heads, rank + rank % 2)

    @property
    def key_bias(self) -> Float[Array, "heads rank"]:
        """The bias of the keys where it does not cancel, and otherwise zeros."""
        return self.nonlinear.key_bias if self.nonlinear else self.filled_positions.key_bias

    def describe(self) -> str:
        """Returns the heads, the width, and any norms, positions and other parts, in words."""
        words = [
            f"{self.heads} head{'' if self.heads == 1 else 's'} on tokens of width {self.width}"
        ]
        if self.normalisation:
            words.append(f"behind {self._norm_in_words()}")
        if self.positions:
            words.append(f"with {self.positions.describe()}")
        if self.nonlinear:
            words += [f"with {each}" for each in self.nonlinear.describe()]
        if self.sinks:
            words.append("with a sink in each head")
        if self.output_norm:
            words.append(f"followed by {self.output_norm.describe()}")
        return ", ".join(words)

    def of_heads(self, heads: Any) -> Self:
        """Returns the model with only the heads that an index or a mask picks."""
        return self.but(
            score_factors=self.score_factors.of_heads(heads),
            value_factors=self.value_factors.of_heads(heads),
            positions=self.positions and self.positions.of_heads(heads),
            nonlinear=self.nonlinear and self.nonlinear.of_heads(heads),
            sinks=self.sinks and self.sinks.of_heads(heads),
        )

    def comparable(self, truth: "Attention") -> "Attention":
        """Returns as much of the truth as a model of this kind claims to hold."""
        return truth

    def rescaled(self, units: Float[np.ndarray, " width"]) -> Self:
        """Returns the model that answers X as this one answers X·units."""
        if self.normalisation or (self.output_norm and self.output_norm.residual):
            raise ValueError("units do not pass through a norm")
        with_one = np.append(units, 1)

        def with_scaled_rows(left: Array | None, right: Array) -> Factored:
            if left is None:
                return Factored(None, right * units[:, None])
            return Factored(left * units[:, None], right)

        def scaled(norm: HeadNorm | None) -> HeadNorm | None:
            return norm and norm.but(factors=norm.factors * with_one[:, None])

        keys, queries = self.score_factors
        part = self.nonlinear
        part = part and part.but(key_norm=scaled(part.key_norm), query_norm=scaled(part.query_norm))
        return self.but(
            nonlinear=part,
            sinks=self.sinks and self.sinks.but(scoring=self.sinks.scoring * with_one),
            score_factors=with_scaled_rows(keys, queries * with_one),
            value_factors=with_scaled_rows(*self.value_factors),
            skip_weights=self.skip_weights * units[:, None],
        )

    def slopes(self, X: np.ndarray) -> Float[np.ndarray, "#batch heads width outputs"]:
        """Returns the derivative of each answer in each head's mean token."""
        return arithmetic.to_float(self.value_factors.dense())[None]

    def require_valid(self) -> None:
        keys, queries = self.score_factors
        values, out = self.value_factors
        positions = self.positions or Positions()
        part = self.nonlinear
        key_norm, query_norm = (part.key_norm, part.query_norm) if part else (None, None)
        lengths = require_axes(
            skip=(self.skip_weights, "width outputs"),
            offset=(self.output_bias, "outputs"),
            keys=(keys, "heads width rank"),
            queries=(queries, "heads width columns" if keys is None else "heads rank columns"),
            values=(values, "heads width size"),
            out=(out, "heads width outputs" if values is None else "heads size outputs"),
            key_bias=(positions.key_bias, "heads rank"),
            table=(positions.table, "heads distances"),
            slope=(positions.slope, "heads"),
            nonlinear=(part and part.key_bias, "heads rank"),
            key_norm=(key_norm and key_norm.factors, "groups columns of_keys"),
            query_norm=(query_norm and query_norm.factors, "groups columns of_queries"),
            sink_scores=(self.sinks and self.sinks.scoring, "heads columns"),
            sink_values=(self.sinks and self.sinks.values, "heads outputs"),
            gain=(self.output_norm and self.output_norm.gain, "outputs"),
        )
        limits.whole_number("heads", self.heads, least=0, most=limits.MAX_HEADS)
        limits.whole_number("width", self.width, most=limits.MAX_WIDTH)
        if lengths["columns"] != self.width + 1 or (self.scalar and lengths["outputs"] != 1):
            raise ValueError("the queries or the outputs do not fit the other arrays")
        if self.output_norm and self.output_norm.residual and self.outputs != self.width:
            raise ValueError("a residual connection needs as many outputs as a token has entries")
        if not self.is_bare and (keys is None or self.digits is not None):
            raise ValueError("a layer with a norm or positions is held as float64 factors")

    def _norm_in_words(self) -> str:
        assert self.normalisation
        return self.normalisation.describe()

    def _as_declared(self, array: Array) -> Array:
        return array[..., 0] if self.scalar else array
