"""Finds every unit, and fits them all down to the noise.

After each fit a hunt looks for tokens that the units miss. If there are any, derivatives are asked
there too, and the decomposition goes on to weaker terms.
"""

import numpy as np

from jax_extract.checking.hunt import hunt
from jax_extract.methods.replica import pruning, sampling
from jax_extract.methods.replica.search import Search
from jax_extract.methods.replica.signs import oriented
from jax_extract.methods.replica.stream import Stream
from jax_extract.methods.replica.unit_fit import FINEST, Samples, Units, fit_units
from jax_extract.methods.stages.algebra import with_one
from jax_extract.model.mlp import MLP
from jax_extract.numerics.arithmetic import joined, rms, row_rms
from jax_extract.numerics.decomposition import FLOAT32_AIM
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN

_MORE_SLOPES = 16  # Are asked where the units miss most, and as many near there.
_AIM_BELOW = 300  # Times under what the units leave. Terms that nearly cancel need so much.
_FINEST_AIM = 1e-6  # Derivatives are no more exact, even in float64.
_PASSES = 6  # Each finds at least one unit that was missed, or is the last.
_LINEAR_PASSES = 12  # Under a final norm each leaves a few parts in the width of the error.
_WORTH_TRYING = 0.1  # The share of the squared misses that another form must seem to explain.
_OTHER_FORM = {"gelu": "gelu_tanh", "gelu_tanh": "gelu"}  # Slopes hardly tell these apart.


def find_units(
    stream: Stream, heads: np.ndarray, likely: np.ndarray, rng: np.random.Generator
) -> Units:
    """Returns all the units as one MLP with no norm, beside the linear part that is not theirs.

    Args:
        heads: The sum of the heads' values, [width, outputs].
        likely: Tokens of the user's own, on which units may fire that random tokens do not reach.
    """
    fitter = _Fitter(stream, rng)
    search = Search(stream, rng)
    best = None
    aim = FLOAT32_AIM
    for _ in range(_PASSES):
        found = fitter.settled(search.rough_units(aim))
        if best and found.mlp.units <= best.mlp.units and found.residual > best.residual / 2:
            best = min(best, found, key=lambda units: units.residual)
            break
        best = found
        missed = fitter.worst_missed(best, likely)
        worst = max(best.residual, *row_rms(best.visible_misses(stream, missed)))
        if worst <= NOISE_BOUND * fitter.noise:
            break
        search.ask(np.vstack([missed.tokens, _around(stream, missed.tokens, _MORE_SLOPES, rng)]))
        fitter.ask(_around(stream, missed.tokens, sampling.SAMPLES_AN_UNKNOWN * stream.width, rng))
        aim = min(max(best.residual / stream.spread / _AIM_BELOW, _FINEST_AIM), FLOAT32_AIM)
    assert best
    best = oriented(stream, best, heads)
    best = best._replace(residual=rms(best.visible_misses(stream, fitter.samples)))
    if best.residual < stream.noise or not best.mlp.units:
        return best
    return fit_units(stream, fitter.samples, best, free_linear=False)


def _around(stream: Stream, tokens: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns tokens at every distance from these, up to their own size."""
    moves = rng.random((count, 1)) * stream.draw(rng, count)
    return stream.directions(np.resize(tokens, moves.shape) + moves)


class _Fitter:
    """The samples that have been asked so far, and the fits to them."""

    def __init__(self, stream: Stream, rng: np.random.Generator) -> None:
        self.stream = stream.during("units")
        self.rng = rng
        self.noise = max(stream.noise, FINEST * stream.spread)
        self.samples = Samples(np.zeros((0, stream.width)), np.zeros((0, stream.outputs)))

    def ask(self, tokens: np.ndarray) -> None:
        """Adds to the samples."""
        if len(tokens):
            self.samples = joined([self.samples, Samples(tokens, self.stream.added(tokens))])

    def settled(self, rough: MLP) -> Units:
        """Fits rough units, on more samples if they need them, and takes out those to spare."""
        self.ask(sampling.more_tokens(self.stream, rough, self.samples.tokens, self.rng))
        units = self._fitted(Units(rough, np.zeros((rough.width, rough.outputs))))
        if not rough.units:
            return units
        units = self._in_better_form(units)
        while units.mlp.units:
            fewer = pruning.without_suspects(units, self.samples)
            if fewer.mlp.units == units.mlp.units:
                break
            fewer = self._fitted(fewer)
            if fewer.residual > max(NOISE_MARGIN * units.residual, self.noise):
                break
            units = fewer
        return pruning.without_spare(units, self.samples, self.noise) if units.mlp.units else units

    def worst_missed(self, units: Units, likely: np.ndarray) -> Samples:
        """Hunts for the tokens that the units miss most, and returns those, the worst first."""
        asked = []

        def misses(tokens: np.ndarray) -> np.ndarray:
            tokens = self.stream.directions(tokens)
            asked.append(Samples(tokens, self.stream.added(tokens)))
            return row_rms(units.visible_misses(self.stream, asked[-1]))

        hunt(misses, likely, self.rng)
        seen = joined([*asked, self.samples])
        worst = np.argsort(-row_rms(units.visible_misses(self.stream, seen)))[:_MORE_SLOPES]
        return Samples(seen.tokens[worst], seen.added[worst])

    def _in_better_form(self, units: Units) -> Units:
        """Tries the other form of GELU, if the misses lean towards it."""
        mlp = units.mlp
        if mlp.activation not in _OTHER_FORM or units.residual < NOISE_MARGIN * self.noise:
            return units
        other = units._replace(mlp=mlp.but(activation=_OTHER_FORM[mlp.activation]))
        missed = units.visible_misses(self.stream, self.samples)
        change = missed - other.visible_misses(self.stream, self.samples)
        if np.vdot(missed, change) < _WORTH_TRYING * np.vdot(missed, missed):
            return units
        return min(units, self._fitted(other), key=lambda each: each.residual)

    def _fitted(self, units: Units) -> Units:
        if not units.mlp.units:
            return _linear_part_alone(self.stream, units, self.samples)
        return fit_units(self.stream, self.samples, units, free_linear=True)


def _linear_part_alone(stream: Stream, units: Units, samples: Samples) -> Units:
    """Fits the linear part and the constant, where there are no units."""
    for _ in range(_LINEAR_PASSES if stream.final_norm else 1):
        missed = units.visible_misses(stream, samples)
        change = np.linalg.lstsq(with_one(samples.tokens), missed, rcond=FINEST)[0]
        down = units.mlp.down.but(bias=units.mlp.down.bias + change[-1])
        units = Units(units.mlp.but(down=down), units.linear + change[:-1])
    return units._replace(residual=rms(units.visible_misses(stream, samples)))
