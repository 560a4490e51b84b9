"""The survey for a replica: how to see what the layers add to the residual stream.

One token is asked at rising sizes. Behind a norm, what is added settles, until the rounding of the
stream itself takes over. Whichever reading of the answers settles says what surrounds the layers:
a residual connection, a final norm, an unembedding, or nothing.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from jax_extract.common.immutable import Immutable
from jax_extract.common.status import Failure, Status
from jax_extract.engine.view import View
from jax_extract.methods.heads.token_size import magnify, rising_sizes
from jax_extract.methods.stages.algebra import chunks
from jax_extract.model.heads import hidden_direction
from jax_extract.model.mlp import Linear
from jax_extract.model.norm import normalised
from jax_extract.numerics.arithmetic import rms, row_rms
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, TINY
from jax_extract.survey.output_map import read_output_map

_TOKENS = 6  # Every output of each is a measurement, so a few suffice.
_SETTLED = 0.05  # What has no norm in front changes by its whole size from one size to the next.
_LINEAR = 1e-3  # The share of a huge token's answer that an output map may miss.
_STEPS = 10.0 ** np.arange(-12, 0)  # From under any float64 noise up to where curves bend.
_ROUGHEST = 1e-2  # Derivatives err by the root of the noise, which is then a tenth of them.
_PATH = 33  # Points on a path between two tokens. It then crosses several of any router's borders.
_HALVINGS = 10  # Of a stretch of it. A slope's part then falls a thousandfold, and a jump's stays.

_UNREADABLE = f"No units can be read unless they show to {_ROUGHEST:.0e}."


@dataclasses.dataclass(frozen=True)
class Stream(Immutable):
    """What the layers add to one token, and how well that shows.

    Attributes:
        attends: Whether earlier tokens change the answer.
        norm: The kind of norm in front of the layers, or None.
        residual: Whether the token itself is in the answer.
        final_norm: The kind of norm after the layers, or None.
        readout: The linear map from there to the answers, or None for the identity.
        to_stream: The inverse of its kernel.
        size: The RMS of a token's entries at which the layers act most nearly side by side.
        spread: The RMS of what they add.
        rounding: The random error of that, at this size.
        noise: Its whole error, with what is left of the layers' effect on one another.
        slope_size: A smaller size, which suits derivatives: differences magnify only the rounding.
        slope_rounding: The random error at that size.
        is_capped: Whether a cap on tokens, and not rounding, ends the sizes that can be tried.
    """

    view: View
    attends: bool
    norm: str | None = None
    residual: bool = False
    final_norm: str | None = None
    readout: Linear | None = None
    to_stream: Float[np.ndarray, "outputs width"] | None = None
    size: float = 1.0
    spread: float = 1.0
    rounding: float = 0.0
    noise: float = 0.0
    slope_size: float = 1.0
    slope_rounding: float = 0.0
    is_capped: bool = False

    @property
    def width(self) -> int:
        return self.view.width

    @property
    def outputs(self) -> int:
        """The length of what is added."""
        return self.width if self.residual else self.view.box.outputs or 1

    def too_rough(self, outcome: str) -> Failure:
        """Returns a failure that blames an outcome on what limits the view of the layers."""
        share = min(self.noise / (self.spread + TINY), 1)
        shown = f"what the layers add to a token shows only to {share:.0e}"
        if self.is_capped and self.noise > NOISE_BOUND * self.rounding:
            return Failure(
                Status.LIMIT_EXCEEDED,
                f"{outcome} The cap on tokens (max_token_norm={self.view.box.max_token_norm:.3g}) "
                f"keeps the layers from acting side by side, so {shown}.",
            )
        return Failure(
            Status.INSUFFICIENT_PRECISION,
            f"{outcome} There is too little precision: {shown}. Run the black box in higher "
            "precision, with no rounding or added noise.",
        )

    def during(self, stage: str) -> "Stream":
        return self.but(view=self.view.during(stage))

    def directions(self, tokens: np.ndarray) -> np.ndarray:
        """Returns tokens as the layers see them, when they are sent at a large size."""
        return normalised(tokens, self.norm) if self.norm else tokens

    def draw(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count width"]:
        return self.directions(rng.standard_normal((count, self.width)))

    def hidden_directions(self, tokens: np.ndarray) -> Float[np.ndarray, "count outputs"]:
        """Returns the unit vector along which a final norm hides each answer, or zeros."""
        if not self.final_norm:
            return np.zeros((len(tokens), self.outputs))
        return hidden_direction(tokens, self.final_norm)

    def states(self, X: np.ndarray) -> Float[np.ndarray, "batch length outputs"]:
        """Asks sequences, and returns the answer at each position as it was before any readout."""
        parts = chunks(len(X), X.shape[1] * (self.view.box.outputs or 1))
        return np.concatenate([self.before_readout(self.view.ask_prefixes(X[p])) for p in parts])

    def before_readout(self, answers: np.ndarray) -> np.ndarray:
        return (answers - self.readout.bias) @ self.to_stream if self.readout else answers

    def added(self, tokens: np.ndarray, size: float | None = None) -> np.ndarray:
        """Asks single tokens at a size, and returns what the layers add to each."""
        sent = self.view.box.as_received((size or self.size) * tokens)
        return self.added_to(sent, self.states(sent[:, None])[:, 0])

    def added_to(self, sent: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Returns what was added to the tokens. A final norm hides the part along each token."""
        if not self.final_norm:
            return states - sent if self.residual else states
        token = normalised(sent, self.final_norm)
        size = np.mean(sent * token, axis=-1, keepdims=True)
        return size * (states / np.mean(states * token, axis=-1, keepdims=True) - token)


def survey_stream(view: View, usual: float, rng: np.random.Generator) -> Stream:
    """Measures a black box in about 500 queries, and one more for each dimension if need be.

    Args:
        usual: The RMS of a token's entries at which to read an MLP that has no norm.
    """
    X = view.domain.draw(rng, usual, _TOKENS, 3)
    whole, alone, again = view.ask_each(X, X[:, -1:], X[::-1, -1:])
    scatter = max(rms(again[::-1] - alone), view.box.epsilon * rms(alone))
    stream = Stream(view, attends=bool(rms(whole - alone) > MISFIT_BOUND * scatter))
    tokens = normalised(rng.standard_normal((_TOKENS, view.width)), "layer")
    sizes = rising_sizes(view)
    stream = stream.but(is_capped=bool(2 * sizes[-1] >= view.domain.room))
    sent = view.box.as_received(np.multiply.outer(sizes, tokens))
    answers = view.but(may_overflow=True).ask(sent.reshape(-1, 1, view.width))
    answers = answers.reshape(len(sizes), _TOKENS, -1)

    for reading in _readings(stream, sizes, answers, rng):
        added = reading.added_to(sent, reading.before_readout(answers))
        spreads = added.std(axis=1).mean(axis=1)
        changes = np.sqrt(np.mean(np.diff(added, axis=0) ** 2, axis=(1, 2))) / spreads[:-1]
        changes = np.where(np.isfinite(changes), changes, np.inf)
        if changes.min() < _SETTLED:
            return _checked(_behind_a_norm(reading, sizes, changes, tokens, rng), rng)
    if stream.attends:
        magnify(view, rng, None)  # It names why heads do not act side by side, if they do not.
        raise stream.but(noise=_SETTLED).too_rough(_UNREADABLE)
    size = min(usual, view.domain.room / 2)
    stream = stream.but(size=size, slope_size=size)
    spread = float(stream.added(tokens).std(axis=0).mean())
    rounding = _rounding(stream, size, rng)
    measured = stream.but(spread=spread, rounding=rounding, noise=rounding, slope_rounding=rounding)
    return _checked(measured, rng)


def _readings(
    stream: Stream, sizes: np.ndarray, answers: np.ndarray, rng: np.random.Generator
) -> Iterator[Stream]:
    """Yields each way in which the answers might hold what is added, the simplest first."""
    view = stream.view
    if answers.shape[2] == view.width:
        yield stream.but(residual=True)
    # Squares that overflow in a norm can also leave answers that are finite, and all alike.
    sound = np.flatnonzero(np.isfinite(answers).all(axis=(1, 2)) & np.ptp(answers, 1).any(axis=1))
    if answers.shape[2] >= view.width and len(sound) > 1:
        is_bounded = rms(answers[sound[-1]]) < 2 * rms(answers[sound[-2]])
        found = read_output_map(view, sizes[sound[-1]], is_bounded, stream.is_capped, rng)
        if found.misfit < _LINEAR:
            after = {"final_norm": found.final_norm, "readout": found.readout}
            yield stream.but(residual=True, to_stream=found.inverse(view.box.epsilon), **after)
    if not stream.attends:
        yield stream


def _behind_a_norm(
    stream: Stream,
    sizes: np.ndarray,
    changes: np.ndarray,
    tokens: np.ndarray,
    rng: np.random.Generator,
) -> Stream:
    """Returns the stream with its norm, sizes and noise, given the change from size to size."""
    best = changes.argmin()
    stream = stream.but(size=math.sqrt(sizes[best] * sizes[best + 1]))
    added = stream.added(tokens)
    spread = float(added.std(axis=0).mean())
    ignores_means = rms(stream.added(tokens + 1) - added) < spread * NOISE_BOUND * changes[best]
    is_layer_norm = stream.final_norm == "layer" or ignores_means
    stream = stream.but(norm="layer" if is_layer_norm else "rms", spread=spread)
    rounding = _rounding(stream, stream.size, rng)
    # A derivative errs by the root of the rounding, which grows with any residual stream.
    roundings = rounding / spread * (sizes[:-1] / stream.size) ** stream.residual
    slope_size = min(sizes[np.argmin(changes + np.sqrt(roundings))], stream.size)
    return stream.but(
        rounding=rounding,
        noise=max(rounding, spread * changes[best] / 2),
        slope_size=slope_size,
        slope_rounding=_rounding(stream, slope_size, rng),
    )


def _rounding(stream: Stream, size: float, rng: np.random.Generator) -> float:
    """Returns the random error of what is added, from second differences along short steps.

    The shortest step is taken that changes the answers clearly, since rounded ones hardly change
    over less.
    """
    centre, along = stream.draw(rng, 2)
    moves = np.multiply.outer(np.multiply.outer(_STEPS, [-1, 0, 1]), along)
    tokens = stream.directions(centre + moves).reshape(-1, stream.width)
    sent = stream.view.box.as_received(size * tokens)
    states = stream.states(sent[:, None])[:, 0]

    def differences(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        before, at, after = array.reshape(len(_STEPS), 3, -1).swapaxes(0, 1)
        return row_rms(after - before), row_rms(before - 2 * at + after) / math.sqrt(6)

    # Both must change. What is added can stay put while the stream moves, and it moves smoothly
    # while rounded answers stay put.
    added = stream.added_to(sent, states)
    changes, errors = differences(added)
    changes_of_states, errors_of_states = differences(states)
    is_clear = changes > MISFIT_BOUND * errors
    is_clear &= changes_of_states > MISFIT_BOUND * errors_of_states
    least = stream.view.box.epsilon * rms(added)
    return max(errors[is_clear.argmax() if is_clear.any() else -1], least, TINY)


def _checked(stream: Stream, rng: np.random.Generator) -> Stream:
    """Returns the stream, unless its units plainly cannot be read."""
    if stream.noise > _ROUGHEST * stream.spread:
        raise stream.too_rough(_UNREADABLE)
    if _jumps(stream, rng):
        raise Failure(
            Status.NOT_ATTENTION,
            "The answers jump as one token moves smoothly. The black box routes its tokens, as a "
            "mixture of experts does, or rounds them inside. A replica has neither.",
        )
    return stream


def _jumps(stream: Stream, rng: np.random.Generator) -> bool:
    """Whether the largest change along a path stays as large when its stretch is made tiny."""
    first, last = stream.draw(rng, 2)

    def added(places: np.ndarray) -> np.ndarray:
        tokens = np.outer(np.cos(places), first) + np.outer(np.sin(places), last)
        return stream.added(stream.directions(tokens))

    places = np.linspace(0, math.pi, _PATH)
    changes = row_rms(np.diff(added(places), axis=0))
    whole = changes.max()
    for _ in range(_HALVINGS):
        steepest = changes.argmax()
        places = np.linspace(places[steepest], places[steepest + 1], 3)
        changes = row_rms(np.diff(added(places), axis=0))
    return bool(changes.max() > max(whole / NOISE_BOUND, MISFIT_BOUND * stream.noise))
