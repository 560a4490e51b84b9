"""The search for every unit, with no hint of their number.

The rank of the decomposition grows until some of its terms stay empty. The units that it gives are
polished, and then a hunt looks for tokens that they miss. If there are any, derivatives are asked
there too, and the decomposition goes on to weaker terms.
"""

import math

import numpy as np

from jax_extract.checking.hunt import hunt
from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.methods.replica import slopes as derivatives
from jax_extract.methods.replica.curves import read_curves
from jax_extract.methods.replica.stream import Stream
from jax_extract.methods.replica.unit_fit import FINEST, Samples, Units, fit_units
from jax_extract.methods.stages.algebra import unit, with_one
from jax_extract.model.mlp import MLP, Linear
from jax_extract.numerics.arithmetic import joined, rms, row_rms
from jax_extract.numerics.decomposition import FLOAT32_AIM, Terms, decompose
from jax_extract.numerics.regression import least_squares
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN, TINY, Z_RARE

MOST_TERMS = 16_384  # A sweep costs their cube. A gated unit is two terms.
_GROWTH = 1.5  # Of the rank. The attempts that were too small then cost less than the last.
_UNKNOWNS_AN_ENTRY = 0.3  # Of the derivatives. With many more, the decomposition does not settle.
_FULLEST = 0.6  # Terms for each entry of one derivative. At 1 they would no longer be unique.
_ROUGH_START = 0.05  # Terms that leave less are tried, and the rank grows for the next pass.
_FEWEST_SLOPES = 32  # Tokens. Each unit's curve is fitted to so many points.
_MORE_SLOPES = 16  # Are added where the units miss most.
_SAMPLES_AN_UNKNOWN = 4  # Conjugate gradients then gain a factor of 2 or 3 with each iteration.
_SIZES_AN_OCTAVE = 8  # The counts of samples that are used,
_LEAST_STEP = 512  # which are at least so far apart.
_AIM_BELOW = 300  # Times under what the units leave. Terms that nearly cancel need so much.
_FINEST_AIM = 1e-6  # Derivatives are no more exact, even in float64.
_PASSES = 6  # Each finds at least one unit that was missed, or is the last.
_SHARP = 3.0  # A smooth unit with a longer reader is as good as silent a deviation from its kink.
_ROOM_A_KINK = 32  # Dimensions. A token leans to one kink for each so many, and keeps its length.
_LINEAR_PASSES = 12  # Under a final norm each leaves a few parts in the width of the error.
_BETWEEN_FORMS = 2e-3  # Of the spread. The wrong form of GELU leaves less than this.
_COPY = 0.98  # The cosine at which two units may be copies of one.
_OTHER_FORM = {"gelu": "gelu_tanh", "gelu_tanh": "gelu"}  # Slopes hardly tell these apart.


def find_units(
    stream: Stream, heads: np.ndarray, likely: np.ndarray, rng: np.random.Generator
) -> Units:
    """Returns all the units as one MLP with no norm, beside the linear part that is not theirs.

    Args:
        heads: The sum of the heads' values, [width, outputs].
        likely: Tokens of the user's own, on which units may fire that random tokens do not reach.
    """
    search = _Search(stream, rng)
    floor = NOISE_BOUND * max(stream.noise, FINEST * stream.spread)
    best = None
    aim = FLOAT32_AIM
    for _ in range(_PASSES):
        found = search.units(aim)
        if best and found.mlp.units <= best.mlp.units and found.residual > best.residual / 2:
            break
        best = found
        missed = search.worst_missed(found, likely)
        if max(found.residual, *row_rms(found.visible_misses(stream, missed))) <= floor:
            break
        search.look_closer_at(missed)
        aim = min(max(found.residual / stream.spread / _AIM_BELOW, _FINEST_AIM), FLOAT32_AIM)
    assert best
    oriented = _oriented(stream, best, heads)
    if not oriented.mlp.units:
        return oriented
    return fit_units(stream, search.samples, oriented, free_linear=False)


class _Search:
    """What has been asked so far, and the terms that it has given."""

    def __init__(self, stream: Stream, rng: np.random.Generator) -> None:
        self.stream = stream
        self.rng = rng
        width, outputs = stream.width, stream.outputs
        self.slopes = derivatives.Slopes(np.zeros((0, width)), np.zeros((0, width, outputs)))
        self.samples = Samples(np.zeros((0, width)), np.zeros((0, outputs)))
        self.terms = Terms(np.zeros((0, 0)), np.zeros((width, 0)), np.zeros((outputs, 0)))
        self.most_terms = min(int(_FULLEST * width * outputs), MOST_TERMS)
        self.rank = min(math.ceil(_GROWTH * width), self.most_terms)

    def units(self, aim: float) -> Units:
        """Decomposes the derivatives, and returns the polished units."""
        stream = self.stream
        self._decompose(aim)
        no_linear = np.zeros((stream.width, stream.outputs))
        mlp = _no_units(stream)
        if self.terms.rank:
            mlp, sound = read_curves(self.terms, self.slopes.tokens)
            self.terms = self.terms.only(sound)
        self._ask_enough_for(mlp)
        units = self._fitted(Units(mlp, no_linear))
        explained = NOISE_MARGIN * max(stream.noise, FINEST * stream.spread)
        is_nearly_right = explained < units.residual < _BETWEEN_FORMS * stream.spread
        if is_nearly_right and mlp.activation in _OTHER_FORM:
            other = units.mlp.but(activation=_OTHER_FORM[mlp.activation])
            units = min(units, self._fitted(units._replace(mlp=other)), key=lambda u: u.residual)
        if (merged := _merged(units.mlp)).units < units.mlp.units:
            fewer = self._fitted(units._replace(mlp=merged))
            units = fewer if fewer.residual < NOISE_MARGIN * units.residual else units
        needed = _needed(units, self.samples)
        if needed.all():
            return units
        return self._fitted(units._replace(mlp=units.mlp.of_units(needed)))

    def worst_missed(self, units: Units, likely: np.ndarray) -> Samples:
        """Hunts for the tokens that the units miss most, and returns those, the worst first."""
        asked = []

        def misses(tokens: np.ndarray) -> np.ndarray:
            asked.append(self._ask(self.stream.directions(tokens)))
            return row_rms(units.visible_misses(self.stream, asked[-1]))

        hunt(misses, likely, self.rng)
        seen = joined([*asked, self.samples])
        worst = np.argsort(-row_rms(units.visible_misses(self.stream, seen)))[:_MORE_SLOPES]
        return Samples(seen.tokens[worst], seen.added[worst])

    def look_closer_at(self, missed: Samples) -> None:
        """Asks derivatives and samples at and around some tokens, where a missed unit may fire."""
        stream = self.stream

        def around(count: int) -> np.ndarray:
            moves = self.rng.random((count, 1)) * stream.draw(self.rng, count)
            return stream.directions(np.resize(missed.tokens, moves.shape) + moves)

        self._ask_slopes(np.vstack([missed.tokens, around(_MORE_SLOPES)]))
        self.samples = joined([self.samples, self._ask(around(_SAMPLES_AN_UNKNOWN * stream.width))])

    def _decompose(self, aim: float) -> None:
        stream = self.stream
        while True:
            entries = stream.width * stream.outputs
            room = max(_UNKNOWNS_AN_ENTRY * entries - self.rank, entries / 10)
            unknowns = self.rank * (stream.width + stream.outputs)
            count = max(math.ceil(unknowns / room), _FEWEST_SLOPES)
            of_terms = 3 * self.rank * (self.rank + count * stream.width)
            limits.require_memory(8 * (4 * count * entries + of_terms))
            if count > len(self.slopes.tokens):
                self._ask_slopes(stream.draw(self.rng, count - len(self.slopes.tokens)))
            self.terms, residual, is_full = decompose(
                self.slopes.slices,
                derivatives.hidden_parts(stream, self.slopes.tokens),
                self.terms,
                rank=self.rank,
                noise=derivatives.slope_noise(stream),
                aim=aim,
                rng=self.rng,
                report=self._report,
            )
            if not is_full or (residual < _ROUGH_START and self.rank == self.most_terms):
                return
            if self.rank == self.most_terms:
                raise Failure(
                    Status.UNEXPLAINED_RESIDUAL,
                    f"No {self.rank:,} units explain the derivatives, and that is the most that "
                    f"{stream.width} inputs and {stream.outputs} outputs allow. The MLPs have "
                    "more, or more than one hidden layer, or a norm or a router inside.",
                )
            self.rank = min(math.ceil(_GROWTH * self.rank), self.most_terms)
            if residual < _ROUGH_START:  # The last terms may be only errors of the derivatives.
                return

    def _ask_enough_for(self, mlp: MLP) -> None:
        """Asks what a fit of these units needs, and more up to a round number, to compile less."""
        stream = self.stream
        unknowns = mlp.units * (stream.width * (2 if mlp.gate else 1) + stream.outputs)
        wanted = _SAMPLES_AN_UNKNOWN * (unknowns // stream.outputs + stream.width + 1)
        tokens = self.samples.tokens
        tokens = np.vstack([tokens, stream.draw(self.rng, max(wanted - len(tokens), 0))])
        tokens = np.vstack([tokens, _at_rare_kinks(stream, mlp, tokens, self.rng)])
        step = max(2 ** len(tokens).bit_length() // _SIZES_AN_OCTAVE // 2, _LEAST_STEP)
        tokens = np.vstack([tokens, stream.draw(self.rng, -len(tokens) % step)])
        if len(tokens) > len(self.samples.tokens):
            self.samples = joined([self.samples, self._ask(tokens[len(self.samples.tokens) :])])

    def _report(self, terms: int, residual: float) -> None:
        self.stream.view.meter.progress.advance(f"{terms:,} terms, to {residual:.0e}", 0)

    def _ask_slopes(self, tokens: np.ndarray) -> None:
        more = derivatives.ask_slopes(self.stream.during("derivatives"), tokens, self.rng)
        self.slopes = joined([self.slopes, more])

    def _ask(self, tokens: np.ndarray) -> Samples:
        return Samples(tokens, self.stream.during("units").added(tokens))

    def _fitted(self, units: Units) -> Units:
        if not units.mlp.units:
            return _linear_part_alone(self.stream, units, self.samples)
        return fit_units(self.stream, self.samples, units, free_linear=True)


def _at_rare_kinks(
    stream: Stream, mlp: MLP, tokens: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns tokens near the kinks of the sharp units that these tokens seldom cross.

    A unit's reader shows only in the samples on which it fires, one number in each.
    """
    reader = mlp.gate or mlp.up
    lengths = np.linalg.norm(reader.kernel, axis=0)
    firing = np.sum(reader(tokens) > 0, axis=0)
    lacking = _SAMPLES_AN_UNKNOWN * stream.width - np.minimum(firing, len(tokens) - firing)
    is_sharp = (lengths > _SHARP) | (mlp.activation == "relu")
    units = rng.permutation(np.repeat(np.arange(mlp.units), is_sharp * lacking.clip(0)))
    together = max(stream.width // _ROOM_A_KINK, 1)
    leaning = stream.draw(rng, len(units) // together)
    for each in units[: len(leaning) * together].reshape(together, len(leaning)):
        directions = (reader.kernel / lengths).T[each]
        wanted = rng.standard_normal(len(each)) - (reader.bias / lengths)[each]
        leaning += (wanted - np.vecdot(leaning, directions))[:, None] * directions
    return stream.directions(leaning)


def _no_units(stream: Stream) -> MLP:
    up = Linear(np.zeros((stream.width, 0)), np.zeros(0))
    return MLP(up, Linear(np.zeros((0, stream.outputs)), np.zeros(stream.outputs)), "relu")


def _linear_part_alone(stream: Stream, units: Units, samples: Samples) -> Units:
    """Fits the linear part and the constant, where there are no units."""
    for _ in range(_LINEAR_PASSES if stream.final_norm else 1):
        missed = units.visible_misses(stream, samples)
        change = np.linalg.lstsq(with_one(samples.tokens), missed, rcond=FINEST)[0]
        down = units.mlp.down.but(bias=units.mlp.down.bias + change[-1])
        units = Units(units.mlp.but(down=down), units.linear + change[:-1])
    return units._replace(residual=rms(units.visible_misses(stream, samples)))


def _merged(mlp: MLP) -> MLP:
    """Returns the MLP without the lesser of any two units that read and write almost alike."""
    readers = (mlp.gate or mlp.up).kernel.T
    writers = mlp.down.kernel
    # Opposite writers are no copies. Trained MLPs use such pairs to pass a direction on.
    are_alike = abs(unit(readers) @ unit(readers).T) > _COPY
    are_alike &= unit(writers) @ unit(writers).T > _COPY
    sizes = row_rms(readers) * row_rms(writers)
    return mlp.of_units(~np.any(are_alike & (sizes > sizes[:, None]), axis=1))


def _needed(units: Units, samples: Samples) -> np.ndarray:
    """Returns which units cannot be taken out at a cost that noise would explain.

    They go one at a time, since of two copies of a unit either is spare, but not both.
    """
    count = units.mlp.units
    features = np.hstack([units.mlp.hidden(samples.tokens), with_one(samples.tokens)])
    covariance = least_squares(features, samples.added[:, :1])[1][:count, :count]
    writers = units.mlp.down.kernel.copy()
    # A spare unit takes up about as much noise as it has weights.
    bound = (Z_RARE * units.residual) ** 2 * (2 * units.mlp.width + units.mlp.outputs)
    needed = np.ones(count, dtype=bool)
    while needed.any():
        costs = np.sum(writers**2, axis=1) / (abs(np.diag(covariance)) + TINY)
        spare = np.where(needed, costs, np.inf).argmin()
        if costs[spare] > bound:
            break
        shares = covariance[:, spare] / covariance[spare, spare]
        writers -= np.outer(shares, writers[spare])
        covariance = covariance - np.outer(shares, covariance[spare])
        needed[spare] = False
    return needed


def _oriented(stream: Stream, units: Units, heads: np.ndarray) -> Units:
    """Turns each plain unit the right way up, so that no linear part is left to the MLP.

    σ(z) = σ(−z) + z. So what the heads leave of the linear part is Σ u_j o_jᵀ over the units that
    are upside down, and a multiple of the identity if there may be a residual connection.
    """
    mlp = units.mlp
    may_pass = stream.final_norm or not (stream.norm or stream.outputs != stream.width)
    identity = derivatives.turning(stream) if may_pass else np.zeros_like(heads)
    left = units.linear - heads
    readers, writers = mlp.up.kernel.T, mlp.down.kernel
    if mlp.gate:
        readers, writers = readers[:0], writers[:0]
    crossed = np.vecdot(readers @ identity, writers)
    between = (readers @ readers.T) * (writers @ writers.T)
    gram = np.block([[between, crossed[:, None]], [crossed, np.sum(identity**2) or 1]])
    products = np.append(np.vecdot(readers @ left, writers), np.sum(left * identity))
    shares = np.linalg.solve(gram, products)
    if not mlp.gate:
        is_turned = shares[:-1] < -1 / 2
        signs = np.where(is_turned, -1, 1)
        down = mlp.down.but(bias=mlp.down.bias + (is_turned * mlp.up.bias) @ writers)
        mlp = mlp.but(up=Linear(mlp.up.kernel * signs, mlp.up.bias * signs), down=down)
    # Without a norm, a residual connection passes the token on at the size at which it was sent.
    passed = shares[-1] if stream.final_norm else stream.size * (shares[-1] > stream.size / 2)
    return Units(mlp, heads + passed * identity)
