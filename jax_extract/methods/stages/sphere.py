"""The black box on tokens of one size, which a norm passes unchanged up to a factor.

All stages work with unit vectors, centred under LayerNorm. If a sequence ends in q, and head h
gives its token x_i a total weight of g_hi, then its difference is

    f(X) − f([q]) = Σ_h Σ_i g_hi (x_i − q)·M_h

with M_h the head's value map. Offsets, a residual connection and copies of q all drop out.

A sequence is described by its distinct tokens, q first, and by its `places`: the index of the token
at each position. So [x, q, q] has the tokens (q, x) and the places (1, 0, 0).
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from jax_extract.common.immutable import Immutable
from jax_extract.engine.view import View
from jax_extract.methods.stages.algebra import chunks, unit
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, NOISE_FREEDOM, TINY
from jax_extract.survey.causes import NotOneLayer
from jax_extract.survey.problem import Problem

# A bare layer's tokens may be this many times the size at which its sharpest scores are ±1. Small
# steps between tokens keep those heads soft, and the others show better.
_OVER_SCALE = 4

# A residual connection is read at tokens this much larger, where it drowns all rounding but its
# own. float16 still holds them.
_RESIDUAL_GROWTH = 256


class Sampling(NamedTuple):
    """How many samples a first reading takes. The defaults suit vector answers.

    Fewer samples would save few queries and lose much accuracy. On SmolLM2's heads, 8 far distances
    left rotary pairs mixed up, and 12 were enough. 15 still fit in one query.
    """

    oversampling: float = 1.3  # Samples for each unknown.
    waste: float = 1  # Variance goes as 1/(samples − waste·unknowns). Orthogonal samples waste 0.
    spare: int = 4  # Samples and dimensions beyond the multiples, for tiny problems.
    room: float = 1.5  # The subspace's size over the rank. Errors grow as rank/(size − rank).
    near: int = 8  # Consecutive distances that show a rotation.
    far: int = 15  # Evenly spaced distances that show its slow pairs.
    fits_generator: bool = True  # Whether a regression may stand in for matrices at those.
    every_distance: bool = True  # Whether to try each distance before any sign of biases is seen.
    retries: int = 3  # Readings after the first. Each is sized from those before it.

    def samples(self, unknowns: int, effort: float = 1.0) -> int:
        """Returns how many samples to take for a regression with so many unknowns."""
        return math.ceil(self.oversampling * effort * unknowns) + self.spare

    def subspace(self, rank: int) -> int:
        """Returns the dimensions of the subspace on which to read heads of this rank."""
        return math.ceil(self.room * rank) + self.spare


@dataclasses.dataclass(frozen=True, eq=False)
class Sphere(Immutable):
    """The tokens that are asked, and what is known of the black box on them."""

    problem: Problem
    basis: np.ndarray  # Random orthonormal rows that span the tokens.
    radius: float  # The norm of a token as it is sent.
    offset: np.ndarray  # f([q]) = offset + q·slope, for unit tokens.
    slope: np.ndarray
    skip: np.ndarray  # The residual connection round a norm, for raw tokens.
    noise: np.ndarray  # The error of each output. Differences are given in these units.
    correlation: float = 1.0  # The noise's top singular value, over that of white noise.
    sampling: Sampling = Sampling()  # noqa: RUF009  It is immutable.
    is_subspace: bool = False  # Whether the basis spans only some of the tokens that may be sent.

    # Three earlier places give heads that attend by position enough ways to differ.
    short_length: ClassVar[int] = 4
    queries_a_q: ClassVar[int] = 1  # How many should share a last token.
    most_for_aim: ClassVar[float] = np.inf  # Queries for a polish that has met the tolerance.

    @classmethod
    def measure(cls, problem: Problem) -> Self:
        """Chooses the size of the tokens, and reads the answers to one token and the noise."""
        norm = problem.survey.norm
        size = problem.survey.scale
        if not norm:
            size = max(size, min(1.0, _OVER_SCALE * size))
        radius = min(size, problem.view.domain.room) * problem.width**0.5
        basis = token_basis(problem)
        tokens = radius * basis[:, None]
        plus, minus = problem.view.ask_each(tokens, -tokens[:NOISE_FREEDOM])
        offset = (plus[: len(minus)] + minus).mean(axis=0) / 2
        slope = basis.T @ (plus - offset)
        skip = _read_skip(problem, radius, offset)
        return cls(problem, basis, radius, offset, slope, skip, np.ones(1)).with_noise()

    @property
    def view(self) -> View:
        return self.problem.view

    @property
    def rng(self) -> np.random.Generator:
        return self.problem.rng

    @property
    def outputs(self) -> int:
        return len(self.offset)

    @property
    def dtype(self) -> type:
        """The type in which to compute. float32 reads a difference as well as float32 gave it."""
        return np.float64 if self.view.box.dtype == "float64" else np.float32

    @property
    def short(self) -> int:
        """The length of the sequences that show the values."""
        return int(min(self.short_length, self.view.domain.max_length))

    @property
    def reads_prefixes(self) -> bool:
        """Whether `observe_twice` costs only one query."""
        return self.view.box.every_position and 2 * self.short <= self.view.domain.max_length

    @property
    def affordable(self) -> float:
        """The most queries that one optional request may take: half of those that are left."""
        return self.view.remaining / 2

    @property
    def seen_radius(self) -> float:
        """The norm of a token as the heads see it."""
        norm = self.problem.survey.norm
        squared_size = self.radius**2 / self.view.width
        return self.radius / (squared_size + norm.epsilon) ** 0.5 if norm else self.radius

    @property
    def most_patterns(self) -> float:
        """The limit on one request. Its blind directions must leave half of the outputs."""
        return math.inf if self.blind(self.basis[0]) is None else self.outputs // 2

    @property
    def total_values(self) -> np.ndarray:
        """Σ_h M_h, if there is a norm. Without one it includes the residual connection."""
        return self.slope - self.radius * self.skip

    def during(self, stage: str) -> Self:
        """Returns the same sphere, with its queries counted under this stage."""
        return self.but(problem=self.problem.during(stage))

    def within(self, dimensions: int) -> Self:
        """Returns the sphere of the first so many rows of the basis."""
        return self.but(basis=self.basis[:dimensions], is_subspace=True)

    def draw(self, *shape: int) -> np.ndarray:
        """Returns random tokens [*shape, width]."""
        if self.is_subspace:
            return unit(self.rng.standard_normal((*shape, len(self.basis)))) @ self.basis
        tokens = self.rng.standard_normal((*shape, self.view.width))
        norm = self.problem.survey.norm
        if norm and norm.kind == "layer":
            tokens -= tokens.mean(axis=-1, keepdims=True)
        return unit(tokens)

    def draw_last(self, *shape: int) -> np.ndarray:
        """Returns tokens to end the sequences that show the values."""
        return self.draw(*shape)

    def draw_shared(self, count: int) -> np.ndarray:
        """Returns last tokens for so many queries. Where a new one is costly, several share it."""
        return self.draw(math.ceil(count / self.queries_a_q)).repeat(self.queries_a_q, 0)[:count]

    def differences(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Returns the differences of the sequences that `answers` asks."""
        return self.observe(x, q, places)[0]

    def observe(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> tuple[Any, Any]:
        """Returns those differences, and their blind directions or None."""
        return self._differences(self.answers(x, q, places), q), self.blind(q)

    def observe_twice(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> tuple[Any, Any]:
        """Observes each sequence, and then the same with as many copies of q again behind it.

        One query gives both, if the sphere `reads_prefixes`. The rows alternate between the two.
        """
        length = places.shape[1]
        sent = self._sequences(x, q, np.pad(places, ((0, 0), (0, length))))
        answers = np.vstack([self.view.ask_prefixes(X, (length, 2 * length)) for X in sent])
        q = q.repeat(2, axis=0)
        return self._differences(answers.reshape(len(q), -1), q), self.blind(q)

    def _differences(self, answers: np.ndarray, q: np.ndarray) -> np.ndarray:
        return (answers - self.offset - q @ self.slope) / self.noise

    def answers(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Asks a batch of sequences, and returns their answers [batch, outputs].

        Args:
            x: The tokens other than q, [batch, tokens, width].
            q: The last tokens, [batch, width].
            places: [#batch, length], with 0 for q and i + 1 for x_i.
        """
        answers = [self.view.ask(X) for X in self._sequences(x, q, places)]
        return np.concatenate(answers, dtype=float) if answers else np.empty((0, self.outputs))

    def _sequences(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the sequences as they are sent, in batches that fit in memory."""
        count, tokens, width = x.shape
        places = np.broadcast_to(places, (count, places.shape[1]))
        for part in chunks(count, max(places.shape[1] * width, self.view.meter.box.outputs or 1)):
            # Scaling straight into the black box's type rounds once, and makes no float64 copy.
            sent = np.empty((len(q[part]), 1 + tokens, width), self.dtype)
            np.multiply(q[part], self.radius, out=sent[:, 0])
            np.multiply(x[part], self.radius, out=sent[:, 1:])
            yield sent[np.arange(len(sent))[:, None], places[part]]

    def blind(self, q: np.ndarray) -> np.ndarray | None:
        """Returns each q's *blind direction*, along which a final norm hides its differences.

        Only whole models have a final norm, so by default there is none.
        """
        return None

    def pure_noise(self, count: int) -> np.ndarray:
        """Returns samples of the noise: the differences of a repeated token, which should be 0."""
        q = self.draw(count)
        return self.differences(q[:, None], q, np.zeros((1, self.short), dtype=int))

    def with_noise(self) -> Self:
        """Measures each output's noise, and fails if it is far more than the survey found."""
        found = self.pure_noise(2 * NOISE_FREEDOM)
        noise = np.sqrt(np.mean(found**2, axis=0))
        expected = self.problem.survey.noise_at(self.radius / self.view.width**0.5)
        if rms(noise) > MISFIT_BOUND * expected:
            raise NotOneLayer(
                "The answer to one token is not linear in it, or in its norm's output: it misses "
                f"by {rms(noise) / expected:.2g} times the noise. Something nonlinear follows the "
                "attention, such as an MLP, clipping or another norm."
            )
        # An output that is exact for one token, by luck or as a constant, need not be for more.
        rounding = self.view.box.epsilon * rms(self.slope)
        noise = np.maximum(noise, max(np.median(noise) / NOISE_BOUND, rounding, TINY))
        top = np.linalg.norm(found / noise, ord=2) / (len(found) ** 0.5 + self.outputs**0.5)
        return self.but(noise=noise, correlation=max(float(top), 1.0))


def token_basis(problem: Problem) -> np.ndarray:
    """Returns random orthonormal rows that span the tokens which any norm in front lets through."""
    basis = geometry.rotation(problem.rng, problem.width)
    norm = problem.survey.norm
    if not (norm and norm.kind == "layer"):
        return basis
    # A reflection makes the last row the direction of the mean, which is then left out.
    mirror = basis[-1] + np.copysign(problem.width**-0.5, basis[-1].sum())
    return geometry.squeezed(basis, mirror, -1)[:-1]


def _read_skip(problem: Problem, radius: float, offset: np.ndarray) -> np.ndarray:
    """Returns the residual connection round a norm, or zeros.

    If the norm divides x by s, then s·(f([x]) − offset)/|x| changes with the size of x through the
    residual connection alone.
    """
    view = problem.view
    norm = problem.survey.norm
    if not (norm and problem.survey.residual):
        return np.zeros((view.width, len(offset)))
    large = min(_RESIDUAL_GROWTH * radius, view.domain.radius)
    sizes = np.array([large, min(radius, large / _RESIDUAL_GROWTH)])[:, None, None]
    rows = geometry.rotation(problem.rng, view.width)
    centred = rows - rows.mean(axis=1, keepdims=True) * (norm.kind == "layer")
    divisors = np.sqrt(np.mean((sizes * centred) ** 2, axis=2, keepdims=True) + norm.epsilon)
    answers = np.stack(view.ask_each(*(sizes * rows)[:, :, None]))
    found = (answers - offset) * divisors / sizes
    return rows.T @ ((found[0] - found[1]) / (divisors[0] - divisors[1]))
