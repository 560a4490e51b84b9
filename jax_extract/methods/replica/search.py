"""The decomposition of the derivatives, with no hint of the number of units.

Its rank grows until some terms stay empty, and more derivatives are asked as it does.
"""

import math

import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.memo import remembered
from jax_extract.methods.replica import slopes as derivatives
from jax_extract.methods.replica.curves import read_curves
from jax_extract.methods.replica.stream import Stream
from jax_extract.model.mlp import MLP, Linear
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.decomposition import Decomposition, Terms, decompose

MOST_TERMS = 16_384  # A sweep costs their cube. A gated unit is two terms.
_GROWTH = 1.5  # Of the rank. The attempts that were too small then cost less than the last.
_UNKNOWNS_AN_ENTRY = 0.3  # Of the derivatives. With many more, the decomposition does not settle.
_FULLEST = 0.6  # Terms for each entry of one derivative. At 1 they would no longer be unique.
_ROUGH_START = 0.05  # Terms that leave less are tried, and the rank grows for the next pass.
_FEWEST_SLOPES = 32  # Tokens. Each unit's curve is fitted to so many points.


class Search:
    """The derivatives that have been asked so far, and the terms that they have given."""

    def __init__(self, stream: Stream, rng: np.random.Generator) -> None:
        self.stream = stream.during("derivatives")
        self.rng = rng
        width, outputs = stream.width, stream.outputs
        self.slopes = derivatives.Slopes(np.zeros((0, width)), np.zeros((0, width, outputs)))
        self.terms = Terms(np.zeros((0, 0)), np.zeros((width, 0)), np.zeros((outputs, 0)))
        self.most_terms = min(int(_FULLEST * width * outputs), MOST_TERMS)
        self.rank = min(math.ceil(_GROWTH * width), self.most_terms)

    def ask(self, tokens: np.ndarray) -> None:
        """Asks the derivative at more tokens."""
        self.slopes = joined([self.slopes, derivatives.ask_slopes(self.stream, tokens, self.rng)])

    def rough_units(self, aim: float) -> MLP:
        """Decomposes the derivatives down to this relative residual, and reads units from that."""
        self._grow(aim)
        if not self.terms.rank:
            return _no_units(self.stream)
        mlp, sound = read_curves(self.terms, self.slopes.tokens)
        self.terms = self.terms.only(sound)
        return mlp

    def _grow(self, aim: float) -> None:
        stream = self.stream
        while True:
            self._ask_enough()
            self.terms, residual, is_full = self._decomposed(aim)
            if not is_full or (residual < _ROUGH_START and self.rank == self.most_terms):
                return
            if self.rank == self.most_terms:
                if stream.noise > _ROUGH_START**2 * stream.spread:  # Derivatives err by its root.
                    raise stream.too_rough("No units explain the derivatives.")
                raise Failure(
                    Status.UNEXPLAINED_RESIDUAL,
                    f"No {self.rank:,} units explain the derivatives, and that is the most that "
                    f"{stream.width} inputs and {stream.outputs} outputs allow. The MLPs have "
                    "more, or more than one hidden layer, or a norm or a router inside.",
                )
            self.rank = min(math.ceil(_GROWTH * self.rank), self.most_terms)
            if residual < _ROUGH_START:  # The last terms may be only errors of the derivatives.
                return

    def _ask_enough(self) -> None:
        """Asks as many more derivatives as the present rank needs."""
        stream = self.stream
        entries = stream.width * stream.outputs
        room = max(_UNKNOWNS_AN_ENTRY * entries - self.rank, entries / 10)
        unknowns = self.rank * (stream.width + stream.outputs)
        count = max(math.ceil(unknowns / room), _FEWEST_SLOPES)
        of_terms = 3 * self.rank * (self.rank + count * stream.width)
        limits.require_memory(8 * (4 * count * entries + of_terms))
        if count > len(self.slopes.tokens):
            self.ask(stream.draw(self.rng, count - len(self.slopes.tokens)))

    def _decomposed(self, aim: float) -> Decomposition:
        meter = self.stream.view.meter
        (rng,) = self.rng.spawn(1)  # Later draws are then the same if this is recalled.

        def report(terms: int, residual: float) -> None:
            meter.progress.advance(f"{terms:,} terms, to {residual:.0e}", 0)

        def compute() -> Decomposition:
            return decompose(
                self.slopes.slices,
                derivatives.hidden_parts(self.stream, self.slopes.tokens),
                self.terms,
                rank=self.rank,
                noise=derivatives.slope_noise(self.stream),
                aim=aim,
                rng=rng,
                report=report,
            )

        inputs = self.slopes, self.terms, self.rank, aim
        return remembered(
            meter.journal, "terms", inputs, compute, Decomposition(self.terms, 0, False)
        )


def _no_units(stream: Stream) -> MLP:
    up = Linear(np.zeros((stream.width, 0)), np.zeros(0))
    return MLP(up, Linear(np.zeros((0, stream.outputs)), np.zeros(stream.outputs)), "relu")
