"""The *student*: heads that are fitted to a black box's answers by Gauss–Newton steps.

In the pair [q + u, q, …, q] with m copies of q, head h has the gate g_h = σ(u·b_h(q) − log m),
where b_h(q) = W_h q + w_h. Given the gates, an answer is linear in each head's mean token
q + g_h·u, in the token that a residual connection carries, and in 1.

So only the scores take steps, and the values, the skip and the offset are solved for exactly at
each. That is variable projection. Heads and samples are padded to a few sizes, each of which is
compiled once.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jax_extract.engine.store import Samples
from jax_extract.model.base import Array
from jax_extract.numerics import gauss_newton
from jax_extract.numerics.gauss_newton import Evaluation, LinearMap, inverse_root
from jax_extract.numerics.significance import TINY
from jax_extract.survey.survey import Survey

FEW_HEADS = 4  # What a small layer is taken to have, before its heads are known.

_DESCENT = gauss_newton.Options(
    steps=0,
    damping=1e-2,  # Preconditioned curvatures are about 1, and down to this for soft heads.
    retry_damping=6e-2,  # Less would change nothing, at so rough a tolerance.
    most_dense=0,
    cg_tolerance=0.1,
    cg_iterations=30,
    cg_dtype="float32",
)
# Errors lie in the loosest directions, which conjugate gradients find last.
_ERRORS = dataclasses.replace(_DESCENT, cg_tolerance=1e-4, cg_iterations=400)

_LEAST_GAIN = 0.02  # Of the cost that fitting noise saves. Such a step moves by 1/7 of the error.
_FREE_ENTRIES = 2**16  # Padding with tokens of so many entries costs less than a compilation.
_NULL = 1e-5  # Of the top eigenvalue of a float32 Gram matrix. No token has a weaker direction.


class Design(NamedTuple):
    """Samples whose tokens have entries of about 1, with answers in units of the survey's noise.

    Its formulas run in NumPy and in JAX.

    Attributes:
        u: The first token less the last, both after any norm.
        q: The last token after any norm, followed by a 1 for the bias to act on.
        bypass: The last token before any norm, or zeros if there is no residual connection.
        weights: One over the noise of each answer.
    """

    u: Float[Array, "count width"]
    q: Float[Array, "count width+1"]
    log_copies: Float[Array, "count 1"]
    bypass: Float[Array, "count width"]
    answers: Float[Array, "count outputs"]
    weights: Float[Array, "count 1"]

    @classmethod
    def of(cls, samples: Samples, survey: Survey, searching: bool = False) -> Self:
        """Returns the design of some samples.

        While `searching`, a residual connection round a norm is allowed even if the survey found
        none. Without it, a head of the wrong sign could only be made up for by spurious heads.
        """
        tokens = np.stack([samples.q + samples.u, samples.q])
        x, q = survey.norm(tokens) if survey.norm else tokens / survey.scale
        has_bypass = searching or survey.residual or not survey.norm
        return cls(
            u=x - q,
            q=np.insert(q, q.shape[1], 1, axis=1),
            log_copies=np.log(samples.copies)[:, None],
            bypass=has_bypass * samples.q / survey.scale,
            answers=samples.answers / survey.noise,
            weights=survey.noise / samples.noise[:, None],
        )

    @property
    def size(self) -> int:
        """The number of samples."""
        return len(self.u)

    @property
    def width(self) -> int:
        """The length of a token."""
        return self.u.shape[1]

    def share_fitted(self, heads: int) -> float:
        """Returns the share of pure noise that a fit of so many heads may absorb."""
        # Outputs that share a gate share its rounding too, so only a few count as independent.
        outputs = min(self.answers.shape[1], FEW_HEADS)
        return heads * self.width * ((self.width + 1) / outputs + 1) / self.size

    def rows(self, chosen: Any) -> Self:
        """Returns the samples that an index or a slice picks."""
        return type(self)(*(column[chosen] for column in self))

    def gates(self, scoring: Float[Array, "heads width width+1"]) -> Float[Array, "count heads"]:
        """Returns the weight that each head gives each sample's first token."""
        b = self.q @ scoring.reshape(-1, self.width + 1).T
        scores = (b.reshape(self.size, -1, self.width) * self.u[:, None]).sum(axis=2)
        return (1 + self.u.__array_namespace__().tanh((scores - self.log_copies) / 2)) / 2

    def features(self, scoring: Float[Array, "heads width width+1"]) -> Array:
        """Returns [count, features]: the heads' mean tokens, the bypass and 1, all weighted."""
        means = self.q[:, None, :-1] + self.gates(scoring)[..., None] * self.u[:, None]
        parts = [means.reshape(self.size, -1), self.bypass, self.q[:, -1:]]
        return self.weights * self.u.__array_namespace__().concatenate(parts, axis=1)


class Weights(NamedTuple):
    """A layer's weights, or a change in them, in the units of a `Design`."""

    scoring: Float[np.ndarray, "heads width width+1"]
    values: Float[np.ndarray, "heads width outputs"]
    skip: Float[np.ndarray, "width outputs"]
    offset: Float[np.ndarray, " outputs"]


class Student:
    """Heads whose scores are fitted to some samples, with the linear part that suits them best.

    Args:
        scoring: The matrices [W_h | w_h] to start from.
        design: The samples.
        steps: The most steps to take. With none, the scores stay as they are.

    Attributes:
        misses: Each answer less the student's, in units of the survey's noise.
        cost: The sum of their weighted squares.
        share_fitted: The share of pure noise that this fit may absorb.
    """

    def __init__(self, scoring: np.ndarray, design: Design, steps: int = 0) -> None:
        self.design = design
        self.heads = len(scoring)
        self.share_fitted = design.share_fitted(self.heads) + (design.width + 1) / design.size
        settled = _LEAST_GAIN * self.share_fitted
        options = dataclasses.replace(
            _DESCENT, steps=steps if self.heads else 0, least_gain=settled, least_loss=settled
        )
        objective = _Objective.of(design, self.heads)
        self._found = gauss_newton.solve(objective, _padded(scoring, len(objective.real)), options)
        self.weights = self._unpadded(self._found.point, self._found.linear)
        self.scoring = self.weights.scoring
        self.misses = -self._found.residuals[: design.size] / design.weights
        self.cost = float(self._found.cost)

    def descended(self, steps: int) -> "Student":
        """Returns the student after at most so many more steps."""
        return Student(self.scoring, self.design, steps)

    def typical_error(self, rng: np.random.Generator) -> Weights | None:
        """Returns one draw of the student's error, or None if the samples do not determine it.

        This is the change that the residuals would cause with their signs drawn anew, so it holds
        however the noise varies between samples and is shared between outputs.
        """
        residuals = self._found.residuals
        signs = _padded(rng.choice([1, -1], (self.design.size, 1)), len(residuals))
        noise = signs * residuals / max(1 - self.share_fitted, TINY) ** 0.5
        objective = _Objective.of(self.design, self.heads)
        change = gauss_newton.response(objective, self._found.point, noise, _ERRORS)
        return self._unpadded(change.point, change.linear) if change.converged else None

    def _unpadded(self, scoring: np.ndarray, linear: np.ndarray) -> Weights:
        rows = linear[:-1].reshape(-1, self.design.width, linear.shape[1])
        return Weights(scoring[: self.heads], rows[: self.heads], rows[-1], linear[-1])


class _Objective(gauss_newton.Separable):
    """Padding consists of samples with no weight, and of heads that are not `real`."""

    design: Design
    real: Bool[Array, " heads"]

    @classmethod
    def of(cls, design: Design, heads: int) -> "_Objective":
        """Pads many samples to 2 or 3 times a power of two, and the heads to a multiple of 4."""
        step = max(2 ** (design.size.bit_length() - 2), _FREE_ENTRIES // max(design.width, 8))
        design = Design(*(_padded(column, _rounded_up(design.size, step)) for column in design))
        real = np.arange(_rounded_up(max(heads, 1), FEW_HEADS)) < heads
        return cls(design.answers * design.weights, design, real)

    def features(self, point: Array) -> Array:
        width = self.design.width
        used = jnp.append(self.real.repeat(width), np.ones(width + 1, dtype=bool))
        return used * self.design.features(point)

    def predictions(self, point: Array, linear: Array) -> Array:
        return (self.design.gates(point)[..., None] * self._gate_slopes(linear)).sum(axis=1)

    def preconditioner(self, at: Evaluation) -> LinearMap:
        """Whitens the rows of each head's matrix by its u, and the columns by its q."""
        gates = self.design.gates(at.point)
        curvatures = (gates * (1 - gates)) ** 2 * (self._gate_slopes(at.linear) ** 2).sum(axis=2)
        totals = curvatures.sum(axis=0) + TINY
        shares = (curvatures / totals).T.astype("float32")
        u = jnp.pad(self.design.u, ((0, 0), (0, 1)))  # As wide as q, so that both are one array.
        tokens = jnp.stack([u, self.design.q]).astype("float32")
        grams = jnp.einsum("khni,knj->khij", shares[..., None] * tokens[:, None], tokens)
        whitening = functools.partial(inverse_root, null=_NULL)
        rows, columns = jnp.split(jax.lax.map(whitening, jnp.concatenate(grams).astype(float)), 2)
        rows = rows[:, :-1, :-1] * jax.lax.rsqrt(totals)[:, None, None]
        return lambda move: rows @ move @ columns

    def _gate_slopes(self, linear: Array) -> Float[Array, "count heads outputs"]:
        """Returns the derivative of each weighted answer in each gate."""
        width = self.design.width
        values = linear[: -width - 1].reshape(len(self.real), width, -1) * self.real[:, None, None]
        return jnp.einsum("nd,hdm->nhm", self.design.u * self.design.weights, values)


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _padded(array: np.ndarray, size: int) -> np.ndarray:
    """Returns the array with zeros added along its first axis."""
    return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]))])
