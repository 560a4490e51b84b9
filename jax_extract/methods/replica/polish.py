"""Fits the assembled model to the black box, from large tokens down to natural ones.

Large tokens show only the sum of the layers' constants, and nothing of ε. But the assembled model
has all the higher terms in 1/t, so it can be compared with the black box at any size. The constants
are fitted first, at a size where they still act almost linearly, and then ε, on tokens small enough
to show it. The weights are fitted only if that leaves the model too far off.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.optimize

from jax_extract.methods.replica import descent
from jax_extract.methods.replica.descent import FEW_WEIGHTS, Answered, descend, with_epsilon
from jax_extract.methods.replica.stream import Stream
from jax_extract.model.norm import SMALLEST_SQUARE
from jax_extract.model.stack import Block, Stack
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN

_WALK = (30.0, 3.0)  # Token sizes, as multiples of what the layers add.
_SINGLE_TOKENS = 128  # Each answer is as long as a constant, so this covers dozens of sub-layers.
_EPSILONS = np.logspace(-14, 0, 15)  # A smaller one does not show in the check's domain.
_LENGTH = 8  # Of random sequences. Their scores then differ enough to show every head.
_LONGEST_INPUT = 32  # Of the user's sequences, only so many tokens are fitted.
_SAMPLES_AN_UNKNOWN = 4
_HELD_OUT = 32  # Sequences that say whether a polish is needed, and whether it helped.
_BEYOND = 3.0  # Sizes go this far beyond the usual one, and beyond what the layers add.

# The error that is good enough, for a model with fewer than so many weights. A polish costs the
# square of their number: seconds for the first, a minute for the second, and then far more.
_AIMS = {FEW_WEIGHTS: 1e-12, 100_000: 4e-6, 1_000_000: 3e-5, math.inf: 1e-4}

# Heads are read far less exactly than units, so they are fitted alone first. Biases by distance
# and learned positions are left as they were read, on longer sequences than these.
_HEADS = ("score_factors", "value_factors", "angles", "key_bias")
_ALL = (*_HEADS, "up", "gate", "down")


def fit_constants(stream: Stream, model: Stack, usual: float, rng: np.random.Generator) -> Stack:
    """Returns a model that has no readout, with each sub-layer's constant and with ε."""
    stream = stream.during("constants")
    added = max(rms(stream.added(stream.draw(rng, _HELD_OUT))), usual)

    def single_tokens(sizes: Any) -> Answered:
        """Asks tokens that have these sizes once any first position is added."""
        X = sizes * rng.standard_normal((_SINGLE_TOKENS, 1, stream.width))
        first = 0 if model.position_embeddings is None else model.position_embeddings[0]
        return Answered.ask(stream, X - first)

    if descent.sublayers(model) > 1 or model.position_embeddings is not None:
        for size in _WALK:
            model = descend(stream, model, [single_tokens(size * added)])
    small = single_tokens(np.geomspace(SMALLEST_SQUARE**0.5, added, _SINGLE_TOKENS)[:, None, None])

    def misfit(log_epsilon: float) -> float:
        return float(np.mean(small.misses(with_epsilon(model, math.exp(log_epsilon)))))

    best = min(np.log(_EPSILONS), key=misfit)
    bounds = best - math.log(10), best + math.log(10)
    epsilon = math.exp(scipy.optimize.minimize_scalar(misfit, bounds=bounds).x)
    return descend(stream, with_epsilon(model, epsilon), [small])


def polish(
    stream: Stream,
    model: Stack,
    inputs: Sequence[np.ndarray],
    usual: float,
    tolerance: float,
    rng: np.random.Generator,
) -> Stack:
    """Fits the weights too, if the model misses its aim or has only a few.

    Args:
        inputs: Batches of the user's sequences. The largest is used.
        usual: The RMS of the entries of the user's tokens.
        tolerance: The error at which the check will accept the model.
    """
    stream = stream.during("polish")
    length = int(min(_LENGTH, stream.view.domain.max_length)) if model.layers else 1
    own = [X[:, -length:] if length == 1 else X[:, :_LONGEST_INPUT] for X in inputs]
    own = sorted(own, key=len)[-1:]
    smallest = SMALLEST_SQUARE**0.5 if stream.norm else usual / _BEYOND
    span = math.log(smallest), math.log(_BEYOND * max(usual, stream.spread))

    def ask_at_random(count: int) -> Answered:
        sizes = np.where(rng.random(count) < 1 / 2, usual, np.exp(rng.uniform(*span, count)))
        X = rng.standard_normal((count, length, model.width))
        return Answered.ask(stream, sizes[:, None, None] * X)

    tests = [ask_at_random(_HELD_OUT), *(Answered.ask(stream, X[:_HELD_OUT]) for X in own)]

    def error_of(model: Stack) -> float:
        return max(rms(each.misses(model)) for each in tests) / stream.spread

    weights = descent.count_of(descent.partition(model, _ALL)[0])
    is_small = weights < FEW_WEIGHTS
    aim = next(aim for fewer_than, aim in _AIMS.items() if weights < fewer_than)
    aim = min(max(aim, NOISE_BOUND * stream.view.box.epsilon), tolerance / NOISE_BOUND)
    error = error_of(model)
    # An error in the angle of a slow rotation grows with distance, and can pass for a slope.
    plain = _without_slopes(model)
    if error_of(plain) < NOISE_MARGIN * error:
        model = plain
        error = error_of(plain)
    for fitted in [_ALL] if is_small or not model.layers else [_HEADS, _ALL]:
        unknowns = descent.count_of(descent.partition(model, fitted)[0])
        answers = _SAMPLES_AN_UNKNOWN * unknowns // stream.outputs + _SINGLE_TOKENS
        if error <= aim or stream.view.remaining < 2 * answers:
            break
        batches = [ask_at_random(answers // length)]
        batches += [Answered.ask(stream, X[-max(answers // 4 // X.shape[1], 1) :]) for X in own]
        polished = descend(stream, model, batches, fitted, goal=aim / error)
        if error_of(polished) < error:
            model = polished
            error = error_of(model)
    return model


def _without_slopes(model: Stack) -> Stack:
    """Returns the model with no bias linear in the distance beside its rotary positions."""

    def plain(block: Block) -> Block:
        layer = block.attention
        if not (layer and layer.positions) or layer.positions.angles is None:
            return block
        return block.but(attention=layer.but(positions=layer.positions.but(slope=None)))

    return model.but(blocks=tuple(map(plain, model.blocks)))
