"""The black box on tokens of one size, which a norm passes unchanged up to a factor.

All of unmixing works with unit vectors, centred under LayerNorm. For a sequence whose last token
is q, and in which head h gives the token x_i a total weight of g_hi, the *shift* is

    f(X) − f([q]) = Σ_h Σ_i g_hi (x_i − q)·M_h

with M_h the head's value map. Offsets, a residual connection and copies of q all drop out.
"""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jax_extract.common.immutable import Immutable
from jax_extract.engine.view import View
from jax_extract.methods.stages.effort import FOR_VECTORS, Plan
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import (
    MISFIT_BOUND,
    NOISE_BOUND,
    NOISE_FREEDOM,
    TINY,
    Z_USUAL,
)
from jax_extract.survey.causes import NotOneLayer
from jax_extract.survey.problem import Problem

_ENTRIES_AT_ONCE = 2**23
"""Tokens are written out 64 MB at a time."""

_OVER_SCALE = 4
"""A bare layer's tokens may be this many times the size at which its sharpest scores are ±1.
Small steps between tokens keep those heads soft, and the others show better."""

_RESIDUAL_GROWTH = 256
"""A residual connection is read at tokens this much larger, where it drowns all rounding but its
own. float16 still holds them."""


class OneToken(NamedTuple):
    """f([q]) = offset + q·slope for unit tokens. `skip` is a norm's bypass, for raw tokens."""

    offset: Float[np.ndarray, " outputs"]
    slope: Float[np.ndarray, "width outputs"]
    skip: Float[np.ndarray, "width outputs"]


@dataclasses.dataclass(frozen=True, eq=False)
class Sphere(Immutable):
    """The tokens that are asked, and what is known of the black box on them.

    Attributes:
        basis: Random orthonormal rows that span the tokens.
        radius, seen: The norm of a token as it is sent, and as the heads see it.
        noise: The error of each output of a shift. Shifts are given in these units.
        colour: How far that noise is from white: its top singular value over that of white noise.
    """

    problem: Problem
    basis: Float[np.ndarray, "dimensions width"]
    radius: float
    seen: float
    one_token: OneToken
    noise: Float[np.ndarray, " outputs"]
    colour: float = 1.0

    shortest: ClassVar[int] = 4
    """The length of the sequences that show the values. Three earlier places give heads that attend
    by position enough ways to differ."""

    plan: ClassVar[Plan] = FOR_VECTORS

    sharing: ClassVar[int] = 1
    """How many directions should be asked with the same last tokens."""

    most_for_aim: ClassVar[float] = np.inf
    """The queries that the polish may spend on scores that are within the tolerance already."""

    @classmethod
    def measure(cls, problem: Problem) -> Self:
        survey, width = problem.survey, problem.width
        size = survey.scale
        size = size if survey.norm else max(size, min(1.0, _OVER_SCALE * size))
        size = min(size, problem.view.domain.room)
        seen = size / (size**2 + survey.norm.epsilon) ** 0.5 if survey.norm else size
        basis = geometry.rotation(problem.rng, width)
        if survey.norm and survey.norm.kind == "layer":
            basis = _with_last_row(basis, np.full(width, width**-0.5))[:-1]
        radius = size * width**0.5
        one_token = _read_one_token(problem, basis, radius)
        sphere = cls(problem, basis, radius, seen * width**0.5, one_token, np.ones(1))
        return sphere._with_noise()

    @property
    def view(self) -> View:
        return self.problem.view

    @property
    def rng(self) -> np.random.Generator:
        return self.problem.rng

    @property
    def outputs(self) -> int:
        return len(self.one_token.offset)

    @property
    def short(self) -> int:
        return int(min(self.shortest, self.view.domain.max_length))

    def during(self, stage: str) -> Self:
        return self.but(problem=self.problem.during(stage))

    def draw(self, *shape: int) -> Float[np.ndarray, "*shape width"]:
        """Random tokens."""
        tokens = self.rng.standard_normal((*shape, self.view.width))
        centred = (norm := self.problem.survey.norm) and norm.kind == "layer"
        return unit(tokens - tokens.mean(axis=-1, keepdims=True) if centred else tokens)

    def shifts(
        self, tokens: Float[np.ndarray, "batch tokens width"], places: Int[np.ndarray, "#batch n"]
    ) -> Float[np.ndarray, "batch outputs"]:
        """The shifts of the sequences tokens[k, places[k]], each of which ends in tokens[k, 0]."""
        places = np.broadcast_to(places, (len(tokens), places.shape[1]))
        answers = np.empty((len(tokens), self.outputs))
        raw = self.view.meter.box.outputs or 1
        dtype = np.float64 if self.view.box.dtype == "float64" else np.float32
        for part in blocks(len(tokens), max(places.shape[1] * self.view.width, raw)):
            sent = (self.radius * tokens[part]).astype(dtype)
            answers[part] = self.view.ask(sent[np.arange(len(sent))[:, None], places[part]])
        answers -= self.one_token.offset + tokens[:, 0] @ self.one_token.slope
        return answers / self.noise

    def noise_edge(self, rows: int) -> float:
        """A singular value of so many shifts that is over this is not noise."""
        return Z_USUAL * self.colour * (rows**0.5 + self.outputs**0.5)

    def blind(self, q: np.ndarray) -> np.ndarray | None:
        """For each last token, a unit vector along which its shifts are hidden, if there is one."""
        return None

    def pure_noise(self, count: int) -> Float[np.ndarray, "count outputs"]:
        """A token repeated has no shift, so what is found there is noise."""
        return self.shifts(self.draw(count, 1), np.zeros((1, self.short), dtype=int))

    def _with_noise(self) -> Self:
        found = self.pure_noise(count := 2 * NOISE_FREEDOM)
        noise = np.sqrt(np.mean(found**2, axis=0))
        survey = self.problem.survey
        expected = survey.noise_at(self.radius / self.view.width**0.5)
        if rms(noise) > MISFIT_BOUND * expected:
            raise NotOneLayer(
                "The answer to one token is not linear in it, or in its norm's output: it misses "
                f"by {rms(noise) / expected:.2g} times the noise. Something nonlinear follows the "
                "attention, such as an MLP, clipping or another norm."
            )
        # An output that is exact for one token, by luck or as a constant, need not be for more.
        rounding = self.view.box.epsilon * np.sqrt(np.mean(self.one_token.slope**2))
        noise = np.maximum(noise, max(np.median(noise) / NOISE_BOUND, rounding, TINY))
        top = np.linalg.norm(found / noise, ord=2) / (count**0.5 + self.outputs**0.5)
        return self.but(noise=noise, colour=max(float(top), 1.0))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.vecdot(vectors, vectors))[..., None]


def tilted(centre: np.ndarray, towards: np.ndarray, sine: np.ndarray | float) -> np.ndarray:
    """The unit vectors that are turned from `centre` by an angle with this sine."""
    sine = np.asarray(sine)[..., None]
    sideways = unit(towards - np.vecdot(towards, centre)[..., None] * centre)
    return np.sqrt(1 - sine**2) * centre + sine * sideways


def blocks(count: int, entries: int, multiple: int = 1) -> Iterator[slice]:
    """Parts of `count` items of so many numbers each, of which one at a time fits in memory."""
    step = -(-count // max(-(-count * entries // _ENTRIES_AT_ONCE), 1))
    step += -step % multiple
    return (slice(start, min(start + step, count)) for start in range(0, count, max(step, 1)))


def _with_last_row(rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Orthonormal rows, reflected so that the last is ±`wanted`."""
    mirror = unit(rows[-1] + np.copysign(1, rows[-1] @ wanted) * wanted)
    return rows - 2 * np.outer(rows @ mirror, mirror)


def _read_one_token(problem: Problem, basis: np.ndarray, radius: float) -> OneToken:
    view, norm, mirrored = problem.view, problem.survey.norm, min(len(basis), NOISE_FREEDOM)
    plus, minus = view.ask_each(radius * basis[:, None], -radius * basis[:mirrored, None])
    offset = (plus[:mirrored] + minus).mean(axis=0) / 2
    slope, skip = basis.T @ (plus - offset), np.zeros((view.width, len(offset)))
    if norm and problem.survey.residual:
        # With a the factor by which the norm enlarges x, (f([x]) − offset)/a changes with the size
        # of x through the residual connection alone.
        large = min(_RESIDUAL_GROWTH * radius, view.domain.radius)
        sizes = np.array([large, min(radius, large / _RESIDUAL_GROWTH)])[:, None, None]
        rows = geometry.rotation(problem.rng, view.width)
        centred = rows - rows.mean(axis=1, keepdims=True) * (norm.kind == "layer")
        shrinking = np.sqrt(np.mean((sizes * centred) ** 2, axis=2, keepdims=True) + norm.epsilon)
        answers = np.stack(view.ask_each(*(sizes * rows)[:, :, None]))
        found = (answers - offset) * shrinking / sizes
        skip = rows.T @ ((found[0] - found[1]) / (shrinking[0] - shrinking[1]))
    return OneToken(offset, slope, skip)
