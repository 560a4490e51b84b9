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
_HIDDEN_GAIN = 0.15  # For the few unknowns that steering hides. One batch gives those roughly.
_NOISE_ALLOWED = 1.8  # Times the reader's variance. The rest of a misfit is taken for error.
_EFFICIENCY = 0.65  # A step removes this share of what an exact filter's would, on real layers.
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

    def without_key_bias(self) -> "Student":
        """Returns the student with no bias in its keys, most of which shows in no weight."""
        keys, of_keys = np.linalg.qr(self.keys[:, :-1])
        keys = np.pad(keys, ((0, 0), (0, 1), (0, 0)))
        return self._replace(keys=keys, cores=of_keys[:, None] @ self.cores)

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


class _Misses(NamedTuple):
    """What a lesson says of a student. Arrays are [batch, tokens, heads], but for the first two.

    Attributes:
        student: The same, with the constants and the errors that it has after its step.
        dilution: The share of a token's squared length that teaches K and Q, for each head.
        pulls: The step that each score calls for.
        from_queries: T·z, with a last axis for its coordinates.
        products: k·T·z.
        misses: The weights less those expected.
        slopes: The derivative of each weight in its own score.
    """

    student: Student
    dilution: Any
    pulls: Any
    from_queries: Any
    products: Any
    misses: Any
    slopes: Any


@jax.jit
def _step(student: Student, lesson: Lesson, unknowns: Any) -> Student:
    """Moves K, Q and the cores against the gradient, each whitened by what multiplies it."""
    k, z = _projections(student.keys, student.queries, lesson)
    found = _misses(student, lesson._replace(x=k, q=z), unknowns)
    pulls = found.pulls[..., None]

    # A direction that is weaker than the error may be a wrong one. It moves as if it were that
    # strong, which makes its steps a power iteration towards whatever the student lacks.
    left, strengths, right = jax.lax.map(jnp.linalg.svd, student.cores.mean(axis=1))
    floors = student.errors[:, None] / strengths.shape[1] ** 0.5
    lift = left * (floors - strengths).clip(0)[:, None] @ right
    lifted = student.cores + lift[:, None]
    from_queries = found.from_queries + jnp.einsum("hrs,nhs->nhr", lift, z)[:, None]
    from_keys = jnp.einsum("nthr,htrs->nhs", pulls * k, _at_each(lifted, k.shape[1]))
    of_keys = jnp.einsum("ntw,nthr->hwr", lesson.x, pulls * from_queries)
    of_queries = jnp.einsum("nw,nhr->hwr", lesson.q, from_keys)

    def turned_by(factor: Any, gradient: Any, grams: Any) -> tuple[Any, Any]:
        """Returns the orthonormal factor after its step, and what the cores must take over."""
        gram = grams.mean(axis=1)
        ridge = _RESOLUTION * gram.max(axis=(1, 2), keepdims=True) + _TINY
        inverse = jax.lax.map(jnp.linalg.inv, gram + ridge * jnp.eye(gram.shape[1]))
        gradient -= factor @ (factor.mT @ gradient)  # The cores' own step covers this part.
        return jax.lax.map(jnp.linalg.qr, factor + gradient @ inverse)

    hidden = _hidden_steps(student, found)
    keys, of_keys = turned_by(student.keys, of_keys + hidden[0], lifted @ lifted.mT)
    queries, of_queries = turned_by(student.queries, of_queries + hidden[1], lifted.mT @ lifted)
    cores = _moved_cores(found, k, z) + hidden[2]
    cores = of_keys[:, None] @ cores @ of_queries[:, None].mT
    return found.student._replace(keys=keys, queries=queries, cores=cores)


@jax.jit
def _step_of_cores(student: Student, lesson: Lesson, unknowns: Any) -> Student:
    found = _misses(student, lesson, unknowns)
    return found.student._replace(cores=_moved_cores(found, lesson.x, lesson.q, common=True))


def _misses(student: Student, lesson: Lesson, unknowns: Any) -> _Misses:
    """Compares a student with a projected lesson, and sets the gain by what is error and noise."""
    k, z, weights, variances = lesson
    from_queries = jnp.einsum("htrs,nhs->nthr", _at_each(student.cores, k.shape[1]), z)
    products = (k * from_queries).sum(axis=3)
    # The weight on the copies of q is not modelled, so the tokens share whatever they got in all.
    shares = jax.nn.softmax(products + student.constants, axis=1)
    expected = shares * weights.sum(axis=1, keepdims=True).clip(0)
    slopes = expected * (1 - shares)

    # Each distance's constant takes the mean miss there. Tokens lie round q, so the cores would
    # feel that mean far more strongly than anything else, and overshoot.
    shifts = (weights - expected).sum(axis=0) / (slopes.sum(axis=0) + _TINY)
    misses = weights - expected - shifts * slopes

    # What the tokens of a query have in common teaches only as far as their cores differ.
    whole = (k**2).mean(axis=(0, 1, 3))
    own = jnp.var(k, axis=1, ddof=1).mean(axis=(0, 2))
    cores = student.cores
    turning = cores.var(axis=1).sum(axis=(1, 2)) / ((cores**2).mean(axis=1).sum((1, 2)) + _TINY)
    variety = own + (whole - own) * turning
    curvature = variety * slopes.sum(axis=(0, 1)) + _TINY
    squares = variety * (slopes * expected).sum(axis=(0, 1)) + _TINY
    samples = curvature**2 / (variety * squares)  # Uneven weights count for fewer.

    # The misfit and the noise, both as squared errors of a random token's score.
    misfit = (misses**2).sum(axis=(0, 1)) / squares
    noise = variances.sum(axis=(0, 1)) / squares
    squared_error = jnp.clip(student.errors**2, misfit - _NOISE_ALLOWED * noise, misfit)
    gain = samples / (samples + unknowns * misfit / (squared_error + _TINY))
    constants = student.constants + _FAST_GAIN * shifts.clip(-1, 1)
    errors = jnp.sqrt(squared_error * (1 - _EFFICIENCY * gain))
    after = student._replace(constants=constants, errors=errors)
    pulls = misses * gain / curvature
    return _Misses(after, variety / whole, pulls, from_queries, products, misses, slopes)


def _moved_cores(found: _Misses, k: Any, z: Any, common: bool = False) -> Any:
    """Returns the cores after a step along their gradient, and one in each core's own size.

    Args:
        common: Whether to move their common size too, which is otherwise a hidden step.
    """
    cores = found.student.cores
    step = jnp.einsum("nthr,nhs->htrs", found.pulls[..., None] * k, z)
    if cores.shape[1] == 1:
        return cores + step.sum(axis=1, keepdims=True)
    varying = found.products - found.products.mean(axis=0)
    growth = (found.misses * varying).sum(0) / ((found.slopes * varying**2).sum(0) + _TINY)
    growth = _HIDDEN_GAIN * (growth if common else growth - growth.mean(axis=0)).clip(-1, 1)
    step *= k.shape[1] * found.dilution[:, None, None, None]
    return cores * (1 + growth.T)[..., None, None] + step


def _hidden_steps(student: Student, found: _Misses) -> tuple[Any, Any, Any]:
    """Returns the gradients of K and Q, and the cores' step, for errors that steering hides.

    Steering evens out every head's scores. So an error that is a multiple of some head's scores
    hardly shows: a head's own size, or a share of a head with the same keys. A regression on the
    scores' spread finds those multiples, and each head takes as much of them as it can hold.
    """
    spread = found.products - found.products.mean(axis=1, keepdims=True)
    normal = jnp.einsum("nth,ntf,ntg->hfg", found.slopes, spread, spread)
    normal += (_RESOLUTION * normal.max() + _TINY) * jnp.eye(len(normal))
    pull = jnp.einsum("nth,ntg->hg", found.misses, spread)
    multiples = _HIDDEN_GAIN * jax.lax.map(lambda each: jnp.linalg.solve(*each), (normal, pull))
    multiples = multiples.clip(-_HIDDEN_GAIN, _HIDDEN_GAIN)

    keys, queries, cores, _, _ = student

    def of_head(head: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        own_keys, own_queries, own_cores, shares = head
        with_keys = shares[:, None, None] * (own_keys.T @ keys)  # [heads, own rank, rank].
        with_queries = queries.mT @ own_queries
        halfway = cores @ with_queries[:, None]
        for_keys = (halfway @ own_cores.mT).mean(axis=1) * shares[:, None, None]
        for_queries = ((with_keys[:, None] @ cores).mT @ own_cores).mean(axis=1)
        for_cores = (with_keys[:, None] @ halfway).sum(axis=0)
        return (keys @ for_keys).sum(axis=0), (queries @ for_queries).sum(axis=0), for_cores

    return jax.lax.map(of_head, (keys, queries, cores, multiples))


def _at_each(cores: Any, tokens: int) -> Any:
    return jnp.broadcast_to(cores, (len(cores), tokens, *cores.shape[2:]))
