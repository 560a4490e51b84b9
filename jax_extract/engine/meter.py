"""The one way to a black box, through which every query is counted.

A `Meter` also enforces the budget and the declared limits, merges small batches and splits large
ones, retries calls that raise, and answers from the journal where it can.
"""

import collections
import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tenacity

from jax_extract.common.status import Failure, Status
from jax_extract.engine import queries
from jax_extract.engine.blackbox import BlackBox
from jax_extract.engine.journal import Journal
from jax_extract.engine.progress import Progress
from jax_extract.engine.queries import Batch, Pairs
from jax_extract.numerics import arithmetic

# Seconds before a retry. A busy service recovers within moments, and a restart takes a minute.
_PAUSES = tenacity.wait_exponential(multiplier=0.1, max=30)

# The stage that opens a run. Its queries are mild, so a resumed run can know the black box by them.
SURVEY = "survey"

_COUNTS = ("by_stage", "checks", "tokens", "longest", "largest_token")


@dataclasses.dataclass(frozen=True)
class Request:
    """A batch of queries, and how to treat it.

    Attributes:
        stage: The name under which the queries are counted.
        checking: Whether they count as check queries, and not as recovery.
        reserve: How much of the budget must be left after them.
        may_overflow: Whether NaN and infinity are answers, and not a failure.
        fresh: Whether the black box itself must answer, even if a journal could.
        every_position: Whether the answers at all positions are wanted, side by side.
    """

    batch: Batch
    stage: str = "recovery"
    checking: bool = False
    reserve: int = 0
    may_overflow: bool = False
    fresh: bool = False
    every_position: bool = False


class Meter:
    """One run's access to a black box. Answers have shape [queries, outputs].

    Attributes:
        box: What is declared of the black box.
        journal: Where answers are kept, if anywhere.
        by_stage, checks: The queries that were answered, in this run or in its journal.
        tokens: How many tokens those held.
        replayed: How many of those came from the journal.
        retried: Further queries, sent in calls that raised and were tried again.
        longest: The length of the longest recovery query.
        largest_token: The largest norm of any token.
        raised: The last exception that came from the black box itself.
    """

    def __init__(
        self,
        box: BlackBox,
        budget: int | None = None,
        *,
        seed: int | None = None,
        journal: Journal | None = None,
    ) -> None:
        self._box = box
        self._seed = seed
        self.journal = journal
        self._times_asked: collections.Counter[str] = collections.Counter()
        self.box = box.declared()
        self.budget = budget
        self.on_device = box._backend.on_device
        self.progress = Progress()
        self.by_stage: collections.Counter[str] = collections.Counter()
        self.checks = self.tokens = self.replayed = self.retried = self.longest = 0
        self.largest_token = 0.0
        self.raised: Exception | None = None

    @property
    def spent(self) -> int:
        return self.checks + self.by_stage.total()

    @property
    def remaining(self) -> float:
        return math.inf if self.budget is None else self.budget - self.spent

    def counts(self) -> dict[str, Any]:
        """Returns all that has been counted so far."""
        return {name: copy.copy(getattr(self, name)) for name in _COUNTS}

    def skip_to(self, counts: dict[str, Any]) -> None:
        """Takes over the `counts` of an earlier run, whose work up to there is not done again."""
        before = self.spent
        vars(self).update({name: counts[name] for name in _COUNTS})
        self.by_stage = collections.Counter(self.by_stage)
        self.replayed += self.spent - before
        self.progress.advance("resuming", self.spent - before)

    def require(self, count: int, reserve: int = 0) -> None:
        """Stops the run now if `count` more queries would go over the budget."""
        if count + reserve > self.remaining:
            kept = f", beside {reserve:,} for the final check" if reserve else ""
            raise Failure(
                Status.BUDGET_SPENT,
                f"The budget of {self.budget:,} queries is too small: {self.remaining:,} are left "
                f"and the next step needs {count:,}{kept}. Raise max_queries (--max-queries).",
            )

    def ask(self, requests: list[Request]) -> list[np.ndarray]:
        """Returns the answers to each request. Small ones of one length share a call."""
        count = sum(queries.count(request.batch) for request in requests)
        self.require(count, max((request.reserve for request in requests), default=0))
        groups = collections.defaultdict(list)
        for k, request in enumerate(requests):
            shares = self._is_small(request.batch) and not request.every_position
            groups[("length", queries.length(request.batch)) if shares else ("alone", k)].append(k)
        answers: dict[int, np.ndarray] = {}
        for members in groups.values():
            replies = self._ask_together([requests[k] for k in members], self.box.retries)
            answers |= zip(members, replies, strict=True)
        return [answers[k] for k in range(len(requests))]

    def ask_unless_refused(self, request: Request, expected: bool) -> np.ndarray | None:
        """Returns the answers to long sequences, or None if the black box refuses them by raising.

        Unless a refusal is `expected`, it must be given twice, with a short sequence answered in
        between. Any other exception is the black box's own trouble, and propagates.
        """
        key = self._key(request.batch, [request])
        spent_before = self.spent
        if self.journal and key and (spent := self.journal.refusals.get(key)) is not None:
            self._count(request, spent)
            return None
        try:
            return self._ask_together([request], 0 if expected else self.box.retries)[0]
        except Failure:
            raise
        except Exception as error:
            if not expected and not self._refuses_again(request):
                raise error from None
        if self.journal and key:
            self.journal.keep_refusal(key, self.spent - spent_before)
        return None

    def _refuses_again(self, request: Request) -> bool:
        """Whether the black box answers one token, and then raises on the request once more."""
        short = queries.written_out(request.batch)[:1, -1:]
        # It may be the size of the tokens that is refused, so this one has entries under 1.
        mild = short / max(1.0, queries.largest_token(short))
        self.ask([dataclasses.replace(request, batch=mild)])
        try:
            self._ask_together([request], retries=0)
        except Failure:
            raise
        except Exception:
            return True
        return False

    def _ask_together(self, requests: list[Request], retries: int) -> list[np.ndarray]:
        """Answers requests as one batch: first from the journal, then from the black box."""
        batch = requests[0].batch
        if len(requests) > 1 or self._is_small(batch):
            batch = np.concatenate([queries.written_out(request.batch) for request in requests])
        self.require(queries.count(batch))
        largest = self._require_legal(batch)

        key = self._key(batch, requests)
        parts = self.journal.recall(key) if self.journal and key else []
        done = sum(map(len, parts))
        self.replayed += done
        self._count_range(requests, 0, done)
        for piece in self._pieces(batch, done // queries.lengths_each(batch)):
            noise_seed = None if self._seed is None else (self._seed, self.spent)
            self._count_range(requests, done, done + queries.count(piece))
            done += queries.count(piece)
            answers = self._call(piece, requests[0].every_position, retries)
            for distort in self._box._distortions:
                answers = distort(answers, noise_seed)
            if not (arithmetic.is_finite(answers) or any(r.may_overflow for r in requests)):
                raise _not_finite(largest)
            if self.journal and key:
                self.journal.keep(key, answers, None if parts else _witness(requests[0], piece))
            parts.append(answers)
        if key:
            self._times_asked[key.partition(":")[0]] += 1
        answers = np.concatenate(parts or [np.zeros((0, self.box.outputs or 1))])
        return np.split(answers, np.cumsum([queries.count(r.batch) for r in requests])[:-1])

    def _is_small(self, batch: Batch) -> bool:
        return self.box.digits is None and queries.is_small(batch)

    def _pieces(self, batch: Batch, start: int) -> Iterator[Batch]:
        """Yields a batch from `start` on, in pieces that the black box takes in one call."""
        entries = queries.length(batch) * self.box.width * queries.lengths_each(batch)
        step = max(1, min(self._box._backend.entries // entries, self.box.max_batch or len(batch)))
        return (batch[first : first + step] for first in range(start, len(batch), step))

    def _call(self, piece: Batch, every_position: bool, retries: int) -> np.ndarray:
        """Calls the black box, and again after a pause if it raises."""

        def is_worth_retrying(error: BaseException) -> bool:
            if isinstance(error, Exception):
                self.raised = error
            return isinstance(error, Exception) and not isinstance(error, Failure)

        def count_retry(_: tenacity.RetryCallState) -> None:
            self.retried += queries.count(piece)

        retrying = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(retries + 1),
            wait=_PAUSES,
            retry=tenacity.retry_if_exception(is_worth_retrying),
            before_sleep=count_retry,
            reraise=True,
        )
        return retrying(self._box._backend.answer, piece, every_position)

    def _count_range(self, requests: list[Request], start: int, stop: int) -> None:
        """Counts the queries `start` to `stop` of a merged batch, each under its own request."""
        for request in requests:
            size = queries.count(request.batch)
            if (share := min(stop, size) - max(start, 0)) > 0:
                self._count(request, share)
            start, stop = start - size, stop - size

    def _count(self, request: Request, count: int) -> None:
        batch = request.batch
        self.tokens += count * queries.tokens_each(batch) // queries.lengths_each(batch)
        if request.checking:
            self.checks += count
        elif count:
            self.by_stage[request.stage] += count
            self.longest = max(self.longest, queries.length(batch))
        self.progress.advance(request.stage, count)

    def _require_legal(self, batch: Batch) -> float:
        """Enforces the declared limits, and returns the norm of the batch's largest token."""
        largest = queries.largest_token(batch)
        if not math.isfinite(largest) and self._seed is not None:
            raise Failure(
                Status.UNEXPLAINED_RESIDUAL,
                "The answers so far lead to no usable query. Try another seed or more digits.",
            )
        self.box.require_legal(largest, queries.length(batch))
        self.largest_token = max(self.largest_token, largest)
        return largest

    def _key(self, batch: Batch, requests: list[Request]) -> str | None:
        """Returns the name under which the journal keeps the answers, or None if it does not.

        A batch that is asked again on purpose gets a key of its own each time.
        """
        if not self.journal or any(request.fresh for request in requests):
            return None
        digest = queries.digest(batch) + ("-all" if requests[0].every_position else "")
        return f"{digest}:{self._times_asked[digest]}"


def _witness(request: Request, piece: Batch) -> np.ndarray | None:
    """Returns the first sequence, if a resumed run could recognise the black box by its answer."""
    unsuitable = request.may_overflow or request.every_position or request.stage != SURVEY
    if unsuitable or isinstance(piece, Pairs) or arithmetic.is_exact(piece):
        return None
    return piece[0] if np.ptp(piece[0], axis=0).any() else None  # Equal tokens would not show W.


def _not_finite(largest: float) -> Failure:
    return Failure(
        Status.NON_FINITE_ANSWER,
        f"The black box returned NaN or infinity, for tokens of norm up to {largest:.3g}. "
        "Check its weights; if it overflows on tokens of this size, set max_token_norm.",
    )
