"""A black box as one stage of a run sees it: counted under a name, and in the units that suit it.

A subclass changes what is sent, and how replies become answers, through `_parts` and `_shaped`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

from jax_extract.common.immutable import Immutable
from jax_extract.engine import queries, together
from jax_extract.engine.blackbox import Interface
from jax_extract.engine.domain import Domain
from jax_extract.engine.meter import Meter, Request
from jax_extract.engine.queries import Batch, Pairs
from jax_extract.numerics.arithmetic import matmul


@dataclasses.dataclass(frozen=True)
class View(Immutable):
    """Views are immutable, and all those of a run share its meter.

    Attributes:
        domain: The tokens that may be sent, in the view's own units.
        stage, checking, reserve, may_overflow, fresh: As for a `Request`.
        units: Each coordinate of a token is multiplied by this before it is sent.
        readout: If set, an answer is the one number readout·f. Otherwise it is a vector.
        odd: Whether an answer is f(X) − f(−X), at two queries for one.
    """

    meter: Meter
    domain: Domain
    stage: str = "recovery"
    checking: bool = False
    reserve: int = 0
    may_overflow: bool = False
    fresh: bool = False
    units: Float[np.ndarray, " width"] | None = None
    readout: Float[np.ndarray, " outputs"] | None = None
    odd: bool = False

    @classmethod
    def of(cls, meter: Meter) -> Self:
        """Returns the black box as it is, within its declared limits."""
        return cls(meter, Domain.of(meter.box))

    @property
    def box(self) -> Interface:
        return self.meter.box

    @property
    def width(self) -> int:
        return self.domain.width

    @property
    def remaining(self) -> float:
        """How many more answers the budget allows this view."""
        return (self.meter.remaining - self.reserve) / (1 + self.odd)

    def require(self, count: int) -> None:
        """Stops the run now if the budget does not allow `count` more answers."""
        self.meter.require(count * (1 + self.odd), self.reserve)

    def during(self, stage: str) -> Self:
        """Counts recovery queries under `stage`. All those of an odd view count as one stage."""
        return self.but(stage="odd part" if self.odd else stage, checking=False)

    def checks(self, stage: str) -> Self:
        """Counts queries as checks."""
        return self.but(stage=stage, checking=True)

    def capped(self, radius: float) -> Self:
        """Returns the view whose tokens have at most this norm."""
        return self.but(domain=self.domain.capped(radius))

    def in_working_units(self, radius: float) -> float:
        """Converts a bound on the norm of tokens from the black box's own units."""
        return radius if self.units is None else radius / self.units.max()

    def in_units(self, units: np.ndarray) -> Self:
        """Returns the view whose token x is this one's x·units."""
        domain = dataclasses.replace(self.domain, radius=self.domain.radius / units.max())
        return self.but(units=units if self.units is None else self.units * units, domain=domain)

    def ask(self, batch: Batch) -> np.ndarray:
        """Returns answers [batch, outputs], or [pairs, lengths, outputs] for `Pairs`.

        With a readout there is no last axis.
        """
        return self.ask_each(batch)[0]

    def ask_each(self, *batches: Batch) -> list[np.ndarray]:
        """Returns the answers to several batches, in as few calls as their lengths allow."""
        return together.run(self.meter, self.answers(*batches))

    async def answers(self, *batches: Batch) -> list[np.ndarray]:
        """Does what `ask_each` does, for a job that shares its calls with others."""
        parts = [self._parts(batch) for batch in batches]
        replies = iter(await together.submit([self._request(p) for each in parts for p in each]))
        return [
            self._shaped(batch, [next(replies) for _ in each])
            for batch, each in zip(batches, parts, strict=True)
        ]

    def ask_prefixes(
        self, X: np.ndarray, lengths: Sequence[int] | None = None
    ) -> Float[np.ndarray, "batch prefixes *outputs"]:
        """Returns the answer to each sequence's prefixes of these lengths, or to all of them.

        That takes one query a sequence if the black box gives every position, and otherwise one
        for each prefix.
        """
        prefixes = [X[:, :length] for length in lengths or range(1, X.shape[1] + 1)]
        if not self.box.every_position:
            return np.stack(self.ask_each(*prefixes), axis=1)
        requests = [self._request(part, every_position=True) for part in self._parts(X)]
        by_position = [np.split(reply, X.shape[1], axis=1) for reply in self.meter.ask(requests)]
        answers = [
            self._shaped(prefix, [reply[prefix.shape[1] - 1] for reply in by_position])
            for prefix in prefixes
        ]
        return np.stack(answers, axis=1)

    def ask_unless_refused(self, X: np.ndarray, expected: bool) -> np.ndarray | None:
        """Returns the answers, or None if they are refused; see `Meter.ask_unless_refused`."""
        replies = []
        for part in self._parts(X):
            if (reply := self.meter.ask_unless_refused(self._request(part), expected)) is None:
                return None
            replies.append(reply)
        return self._shaped(X, replies)

    def longest_accepted(self, X: np.ndarray, accepted: int) -> int:
        """Bisects between a length that is accepted and that of X, which was refused."""
        refused = X.shape[1]
        while refused - accepted > 1:
            middle = (accepted + refused) // 2
            answer = self.ask_unless_refused(X[:1, -middle:], expected=True)
            accepted, refused = (accepted, middle) if answer is None else (middle, refused)
        return accepted

    def _request(self, batch: Batch, every_position: bool = False) -> Request:
        handling = self.stage, self.checking, self.reserve, self.may_overflow, self.fresh
        return Request(batch, *handling, every_position)

    def _parts(self, batch: Batch) -> list[Batch]:
        """Returns what is sent. mpmath gets a pair's lengths in a row, to reuse its work."""
        batch = batch if self.units is None else batch * self.units
        parts = [batch]
        if isinstance(batch, Pairs) and self.box.digits is None:
            parts = [dataclasses.replace(batch, copies=(m,)) for m in batch.copies]
        return parts + [-part for part in parts] if self.odd else parts

    def _shaped(self, batch: Batch, replies: list[np.ndarray]) -> np.ndarray:
        """Returns the answers to a batch, from the replies to its `_parts`."""
        if self.odd:
            half = len(replies) // 2
            replies = [a - b for a, b in zip(replies[:half], replies[half:], strict=True)]
        answers = np.stack(replies, axis=1)
        lengths = (queries.lengths_each(batch),) if isinstance(batch, Pairs) else ()
        answers = answers.reshape(len(batch), *lengths, answers.shape[-1])
        if self.readout is None:
            return answers
        return answers[..., 0] if self.box.outputs is None else matmul(answers, self.readout)
