"""The store of queries and answers from which least squares draws.

Every query is a pair [q + u, q, …, q]. Its m copies of q weigh as one token whose score is higher
by log m, so queries of different lengths share one table.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jax_extract.engine.queries import Pairs
from jax_extract.engine.view import View
from jax_extract.numerics.arithmetic import joined

_COPIES = (1, 2, 5)  # Several lengths tell (W, v) from (−W, −v). Each one costs a compilation.


class Samples(NamedTuple):
    """Pairs with so many `copies` of q, their answers, and the RMS noise to expect in each."""

    u: Float[np.ndarray, "count width"]
    q: Float[np.ndarray, "count width"]
    copies: Float[np.ndarray, " count"]
    answers: Float[np.ndarray, "count *outputs"]
    noise: Float[np.ndarray, " count"]

    @classmethod
    def ask(
        cls, view: View, u: np.ndarray, q: np.ndarray, copies: np.ndarray, noise: np.ndarray
    ) -> Self:
        """Asks the black box these pairs, and returns them with their answers."""
        answers = in_order(view.ask_each(*by_length(u, q, copies)), copies)
        return cls(u, q, copies, answers, noise)

    def extended(self, more: Self) -> Self:
        """Returns these samples followed by some more."""
        return joined([self, more])


def legal_copies(view: View) -> list[int]:
    """Returns the numbers of copies to choose from, within the black box's longest sequence."""
    return [copies for copies in _COPIES if copies < view.domain.max_length]


def by_length(u: np.ndarray, q: np.ndarray, copies: np.ndarray) -> list[Pairs]:
    """Splits pairs into one batch for each length."""
    rows = {int(m): np.flatnonzero(copies == m) for m in np.unique(copies)}
    return [Pairs(u, q, at, at, (m,)) for m, at in rows.items()]


def in_order(answers: list[np.ndarray], copies: np.ndarray) -> np.ndarray:
    """Puts the answers to the batches of `by_length` back in the order of the pairs."""
    return np.concatenate(answers)[np.argsort(np.argsort(copies, kind="stable")), 0]
