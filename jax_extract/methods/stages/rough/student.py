"""A model of the scores that learns from attention weights, one batch of queries at a time.

A token x at the t-th distance scores (x, 1)·K·T_t·(Qᵀ(q, 1)) + c_t. K and Q are orthonormal, so
each *core* T_t holds the head's strengths and whatever a rotation does at that distance. Nothing
here depends on angles, which rough answers would give wrongly.

The loss is the cross-entropy between the model's weights and those that were read. Its gradient is
linear in the readings, so their noise averages out with no bias, even in weights that it hides.
Each step is a natural-gradient one, with the gain of a Kalman filter. The error then falls
exponentially until it meets the noise, and as 1/√queries from there on.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jax_extract.methods.stages.factors import Scores, or_largest
from jax_extract.model.positions import turned
from jax_extract.numerics import devices
from jax_extract.numerics.arithmetic import norms, to_float

_FAST_GAIN = 0.5  # For the constants, which one batch fixes almost exactly.
_SIZE_GAIN = 0.15  # For a core's size, which one batch gives to about the error of the whole.
_NOISE_ALLOWED = 2.0  # Times the reader's variance. The rest of a misfit is taken for error.
_RESOLUTION = 1e-6  # Of a float32 Gram matrix, as a share of its largest entry.
_TINY = 1e-18  # Stands for zero under a division, in float32.


class Lesson(NamedTuple):
    """A batch of queries, and the weights that each head gave their tokens.

    Attributes:
        x: The tokens' features. For a student whose K is settled, their keys.
        q: The last tokens' features, or likewise their queries.
        variances: Those of the weights.
    """

    x: Float[Any, "batch tokens ..."]
    q: Float[Any, "batch ..."]
    weights: Float[Any, "batch tokens heads"]
    variances: Float[Any, "batch tokens heads"]


class Student(NamedTuple):
    """Each head's scores at some distances.

    Attributes:
        cores: One for each distance, or one for all if scores do not turn.
        errors: The RMS error of a random token's score.
    """

    keys: Float[Any, "heads width+1 rank"]
    queries: Float[Any, "heads width+1 rank"]
    cores: Float[Any, "heads #distances rank rank"]
    constants: Float[Any, "distances heads"]
    errors: Float[Any, " heads"]

    @classmethod
    def of(cls, scores: Scores, distances: np.ndarray, rank: int, rotary: bool) -> Self:
        """Returns the student that starts from these scores, with room for at least this rank."""
        spare = max(rank + rank % 2 - scores.keys.shape[2], 0)
        keys = np.pad(scores.keys / scores.dimensions**0.5, ((0, 0), (0, 1), (0, spare)))
        keys, of_keys = np.linalg.qr(keys)
        queries, of_queries = np.linalg.qr(np.pad(scores.queries, ((0, 0), (0, 0), (0, spare))))
        angles = np.pad(scores.angles, ((0, 0), (0, spare // 2)))
        phases = distances[:, None, None] * angles[:, None, None]
        cores = of_keys[:, None] @ turned(of_queries[:, None], phases).mT
        cores = cores if rotary else cores[:, :1]
        # A first reading may overstate its error, and the first lesson will show it if not.
        errors = np.minimum(scores.errors, scores.sizes / 2)
        return cls(keys, queries, cores, np.zeros((len(distances), len(keys))), errors)

    @property
    def sizes(self) -> np.ndarray:
        """The RMS of a random token's score."""
        return or_largest(norms(self.cores) / self.cores.shape[1] ** 0.5)

    @property
    def unknowns(self) -> int:
        """The number of unknowns in each head."""
        _, rows, rank = self.keys.shape
        return 2 * (rows - rank) * rank + self.cores[0].size

    def projected(self, lesson: Lesson) -> Lesson:
        """Returns the lesson with keys and queries for features. It teaches only the cores."""
        x, q = _projections(self.keys.astype(np.float32), self.queries.astype(np.float32), lesson)
        return lesson._replace(x=np.asarray(x), q=np.asarray(q))

    def taught(self, lesson: Lesson) -> "Student":
        """Returns the student after one step on a lesson that it has not seen."""
        return self._after(_step, lesson, self.unknowns)

    def with_cores_taught(self, lesson: Lesson) -> "Student":
        """Does the same for a `projected` lesson."""
        return self._after(_step_of_cores, lesson, self.cores[0].size)

    def _after(self, step: Any, lesson: Lesson, unknowns: int) -> "Student":
        single = jax.tree.map(lambda each: np.asarray(each, np.float32), (self, lesson))
        with devices.full_precision():
            return jax.tree.map(to_float, step(*single, np.float32(unknowns)))


@jax.jit
def _projections(keys: Any, queries: Any, lesson: Lesson) -> tuple[Any, Any]:
    return jnp.einsum("ntw,hwr->nthr", lesson.x, keys), jnp.einsum("nw,hwr->nhr", lesson.q, queries)


@jax.jit
def _step(student: Student, lesson: Lesson, unknowns: Any) -> Student:
    """Moves K, Q and the cores against the gradient, each whitened by what multiplies it."""
    k, z = _projections(student.keys, student.queries, lesson)
    moved, pulls, from_queries = _moved_cores(student, lesson._replace(x=k, q=z), unknowns)
    # A direction that is weaker than the error may be a wrong one. It moves as if it were that
    # strong, which makes its steps a power iteration towards whatever the student lacks.
    left, strengths, right = jax.lax.map(jnp.linalg.svd, student.cores.mean(axis=1))
    floors = student.errors[:, None] / strengths.shape[1] ** 0.5
    lift = left * (floors - strengths).clip(0)[:, None] @ right
    cores = student.cores + lift[:, None]
    from_queries += jnp.einsum("hrs,nhs->nhr", lift, z)[:, None]
    from_keys = jnp.einsum("nthr,htrs->nhs", pulls[..., None] * k, _at_each(cores, k.shape[1]))
    of_keys = jnp.einsum("ntw,nthr->hwr", lesson.x, pulls[..., None] * from_queries)
    of_queries = jnp.einsum("nw,nhr->hwr", lesson.q, from_keys)

    def turned_by(factor: Any, gradient: Any, grams: Any) -> tuple[Any, Any]:
        """Returns the orthonormal factor after its step, and what the cores must take over."""
        gram = grams.mean(axis=1)
        ridge = (_RESOLUTION * gram.max(axis=(1, 2), keepdims=True) + _TINY) * jnp.eye(
            gram.shape[1]
        )
        gradient -= factor @ (factor.mT @ gradient)  # The cores' own step covers this part.
        step = gradient @ jax.lax.map(jnp.linalg.inv, gram + ridge)
        return jax.lax.map(jnp.linalg.qr, factor + step)

    keys, of_keys = turned_by(student.keys, of_keys, cores @ cores.mT)
    queries, of_queries = turned_by(student.queries, of_queries, cores.mT @ cores)
    cores = of_keys[:, None] @ moved.cores @ of_queries[:, None].mT
    return moved._replace(keys=keys, queries=queries, cores=cores)


@jax.jit
def _step_of_cores(student: Student, lesson: Lesson, unknowns: Any) -> Student:
    return _moved_cores(student, lesson, unknowns)[0]


def _moved_cores(student: Student, lesson: Lesson, unknowns: Any) -> tuple[Student, Any, Any]:
    """Returns the student with new cores, constants and errors; each score's pull; and T·z."""
    k, z, weights, variances = lesson
    groups, tokens = student.cores.shape[1], k.shape[1]
    from_queries = jnp.einsum("htrs,nhs->nthr", _at_each(student.cores, tokens), z)
    products = (k * from_queries).sum(axis=3)

    # The weight on the copies of q is not modelled, so the tokens share whatever they got in all.
    shares = jax.nn.softmax(products + student.constants, axis=1)
    expected = shares * weights.sum(axis=1, keepdims=True).clip(0)
    misses = weights - expected

    # Each distance's constant takes the mean miss there. Tokens lie round q, so the cores would
    # feel that mean far more strongly than anything else, and overshoot.
    slopes = expected * (1 - shares)
    shifts = misses.sum(axis=0) / (slopes.sum(axis=0) + _TINY)
    misses -= shifts * slopes

    # What the tokens of a query have in common teaches only as far as their cores differ.
    whole = (k**2).mean(axis=(0, 1, 3))
    variety = jnp.var(k, axis=1, ddof=1).mean(axis=(0, 2))
    turning = student.cores.var(axis=1).sum(axis=(1, 2)) * groups
    variety += (whole - variety) * turning / ((student.cores**2).sum(axis=(1, 2, 3)) + _TINY)
    curvature = variety * slopes.sum(axis=(0, 1)) + _TINY
    squares = variety * (slopes * expected).sum(axis=(0, 1)) + _TINY
    samples = curvature**2 / (variety * squares)
    # The misfit and the noise, both as squared errors of a random token's score.
    misfit = (misses**2).sum(axis=(0, 1)) / squares
    noise = variances.sum(axis=(0, 1)) / squares
    squared_error = jnp.clip(student.errors**2, misfit - _NOISE_ALLOWED * noise, misfit)
    gain = samples / (samples + unknowns * misfit / squared_error)

    pulls = misses * gain / curvature
    by_distance = jnp.einsum("nthr,nhs->htrs", pulls[..., None] * k, z)
    if groups > 1:
        step = by_distance * (tokens * variety / whole)[:, None, None, None]
    else:
        step = by_distance.sum(axis=1, keepdims=True)
    growth = _SIZE_GAIN * _growth(products, shares, slopes, misses, groups).clip(-1, 1)
    cores = student.cores * (1 + growth.T)[..., None, None] + step
    constants = student.constants + _FAST_GAIN * shifts.clip(-1, 1)
    errors = jnp.sqrt(squared_error * (1 - gain))
    return student._replace(cores=cores, constants=constants, errors=errors), pulls, from_queries


def _growth(products: Any, shares: Any, slopes: Any, misses: Any, groups: int) -> Any:
    """Returns the share by which each core is too small, as [#distances, heads].

    Steering evens out the scores, which hides most of such an error from the cores' own step.
    """

    def slope_along(feature: Any, axes: Any) -> Any:
        return (misses * feature).sum(axes) / ((slopes * feature**2).sum(axes) + _TINY)

    common = slope_along(products - (shares * products).sum(axis=1, keepdims=True), (0, 1))[None]
    if groups == 1:
        return common
    own = slope_along(products - products.mean(axis=0), 0)
    return common + own - own.mean(axis=0)


def _at_each(cores: Any, tokens: int) -> Any:
    return jnp.broadcast_to(cores, (len(cores), tokens, *cores.shape[2:]))
