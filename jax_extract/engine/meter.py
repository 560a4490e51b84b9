"""The one way to a black box. It counts, budgets, merges and splits batches, retries and
journals."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Iterator

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.engine import queries
from jax_extract.engine.blackbox import BlackBox
from jax_extract.engine.journal import Journal
from jax_extract.engine.queries import Batch, Pairs
from jax_extract.numerics import arithmetic

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0
"""Seconds before a retry. The pause doubles each time."""

SURVEY = "survey"
"""The stage that opens a run. Its queries are mild, so a journal keeps some as witnesses."""


@dataclasses.dataclass(frozen=True)
class Request:
    """Attributes:
    stage: The name under which the queries are counted.
    checking: Whether they count as check queries, and not as recovery.
    reserve: How much of the budget must be left after them.
    may_overflow: Whether NaN and infinity are answers, and not a failure.
    fresh: Whether the black box itself must answer, even if a journal could.
    """

    batch: Batch
    stage: str = "recovery"
    checking: bool = False
    reserve: int = 0
    may_overflow: bool = False
    fresh: bool = False


class Meter:
    """One run's access to a black box. Answers have shape [queries, outputs].

    Attributes:
        box: What is declared of the black box.
        by_stage, checks: The queries that were answered, in this run or in its journal.
        tokens: How many tokens those held.
        replayed: How many of those came from the journal.
        retried: Further queries, sent in calls that raised and were tried again.
        raised: The last exception that came from the black box itself.
    """

    def __init__(
        self,
        box: BlackBox,
        budget: int | None = None,
        *,
        seed: int | None = None,
        journal: Journal | None = None,
        on_progress: Callable[[str, int], None] = lambda stage, count: None,
    ) -> None:
        self._box, self._seed, self._journal, self._on_progress = box, seed, journal, on_progress
        self.box, self.budget, self.on_device = box.declared(), budget, box._backend.on_device
        self.by_stage: collections.Counter[str] = collections.Counter()
        self.checks = self.replayed = self.retried = self.longest = self.tokens = 0
        self.largest_token = 0.0
        self.raised: Exception | None = None
        self._completed: collections.Counter[str] = collections.Counter()

    @property
    def spent(self) -> int:
        return self.checks + self.by_stage.total()

    @property
    def remaining(self) -> float:
        return math.inf if self.budget is None else self.budget - self.spent

    def require(self, count: int, reserve: int = 0) -> None:
        """Stop now if `count` more queries would go over the budget."""
        if count + reserve > self.remaining:
            kept = f", beside {reserve:,} for the final check" if reserve else ""
            raise Failure(
                Status.BUDGET_SPENT,
                f"The budget of {self.budget:,} queries is too small: {self.remaining:,} are left "
                f"and the next step needs {count:,}{kept}. Raise max_queries (--max-queries).",
            )

    def ask(self, requests: list[Request]) -> list[np.ndarray]:
        """The answers to each request. Small ones of one length share a call."""
        count = sum(queries.count(request.batch) for request in requests)
        self.require(count, max((request.reserve for request in requests), default=0))
        groups = collections.defaultdict(list)
        for k, request in enumerate(requests):
            shared = self.box.digits is None and queries.is_small(request.batch)
            groups[queries.length(request.batch) if shared else -1 - k].append(k)
        answers: dict[int, np.ndarray] = {}
        for members in groups.values():
            answers |= zip(members, self._ask_group([requests[k] for k in members]), strict=True)
        return [answers[k] for k in range(len(requests))]

    def ask_unless_refused(self, request: Request, expected: bool) -> np.ndarray | None:
        """The answers to long sequences, or None if raising is how the black box states a limit.

        Unless a refusal is `expected`, it must be given twice, with a short sequence answered in
        between. Any other exception is the black box's own trouble, and propagates.
        """
        key, before = self._key(request.batch, request.fresh), self.spent
        if self._journal and key and (spent := self._journal.refusal(key)) is not None:
            self._tally(request, spent)
            return None
        try:
            return self._ask_group([request], retries=0 if expected else None)[0]
        except Failure:
            raise
        except Exception as error:
            if not expected and not self._refuses(request):
                raise error from None
        if self._journal and key:
            self._journal.keep_refusal(key, self.spent - before)
        return None

    def _refuses(self, request: Request) -> bool:
        short = queries.written_out(request.batch)[:1, -1:]
        # It may be the size of the tokens that is refused, so this one has entries under 1.
        mild = short / max(1.0, queries.largest_token(short))
        self.ask([dataclasses.replace(request, batch=mild)])
        try:
            self._ask_group([request], retries=0)
        except Failure:
            raise
        except Exception:
            return True
        return False

    def _ask_group(self, requests: list[Request], retries: int | None = None) -> list[np.ndarray]:
        batch = requests[0].batch
        if len(requests) > 1 or (self.box.digits is None and queries.is_small(batch)):
            batch = np.concatenate([queries.written_out(request.batch) for request in requests])
        self.require(queries.count(batch))
        largest = self._admit(batch)
        self.largest_token = max(self.largest_token, largest)
        owed = collections.deque((request, queries.count(request.batch)) for request in requests)
        key = self._key(batch, any(request.fresh for request in requests))
        parts = self._journal.recall(key) if self._journal and key else []
        done = sum(map(len, parts))
        self.replayed += done
        self._pay(owed, done)
        for piece in self._pieces(batch, done // queries.lengths_each(batch)):
            parts.append(
                self._answer(piece, owed, self.box.retries if retries is None else retries)
            )
            if not (arithmetic.is_finite(parts[-1]) or any(r.may_overflow for r in requests)):
                raise _not_finite(largest)
            if self._journal and key:
                witness = _witness(requests[0], piece) if len(parts) == 1 else None
                self._journal.keep(key, parts[-1], witness)
        if key:
            self._completed[key.partition(":")[0]] += 1
        answers = np.concatenate(parts or [np.zeros((0, self.box.outputs or 1))])
        return np.split(answers, np.cumsum([queries.count(r.batch) for r in requests])[:-1])

    def _pieces(self, batch: Batch, start: int) -> Iterator[Batch]:
        """What is left of a batch, in parts that the black box takes in one call."""
        entries = queries.length(batch) * self.box.width * queries.lengths_each(batch)
        step = max(1, min(self._box._backend.entries // entries, self.box.max_batch or len(batch)))
        return (batch[first : first + step] for first in range(start, len(batch), step))

    def _answer(
        self, piece: Batch, owed: collections.deque[tuple[Request, int]], retries: int
    ) -> np.ndarray:
        draw = None if self._seed is None else (self._seed, self.spent)
        self._pay(owed, queries.count(piece))
        for attempt in range(retries + 1):
            try:
                answers = self._box._backend.answer(piece)
                break
            except Exception as error:
                self.raised = error
                if attempt == retries or isinstance(error, Failure):
                    raise
            self.retried += queries.count(piece)
            time.sleep(min(_FIRST_PAUSE * 2 ** min(attempt, 32), _LONGEST_PAUSE))
        for distort in self._box._distortions:
            answers = distort(answers, draw)
        return answers

    def _pay(self, owed: collections.deque[tuple[Request, int]], count: int) -> None:
        """Count the next queries of a merged batch, each under its own request."""
        while count:
            request, left = owed.popleft()
            self._tally(request, paid := min(left, count))
            count -= paid
            if left > paid:
                owed.appendleft((request, left - paid))

    def _tally(self, request: Request, count: int) -> None:
        self.tokens += (
            count * queries.tokens_each(request.batch) // queries.lengths_each(request.batch)
        )
        if request.checking:
            self.checks += count
        elif count:
            self.by_stage[request.stage] += count
            self.longest = max(self.longest, queries.length(request.batch))
        self._on_progress(request.stage, count)

    def _admit(self, batch: Batch) -> float:
        """Enforce the declared limits, and return the norm of the batch's largest token."""
        largest = queries.largest_token(batch)
        if not math.isfinite(largest) and self._seed is not None:
            raise Failure(
                Status.UNEXPLAINED_RESIDUAL,
                "The answers so far lead to no usable query. Try another seed or more digits.",
            )
        self.box.require_legal(largest, queries.length(batch))
        return largest

    def _key(self, batch: Batch, fresh: bool) -> str | None:
        """Where the journal keeps the answers, if it does.

        A batch that is asked again on purpose gets a key of its own each time.
        """
        if fresh or not self._journal:
            return None
        digest = queries.digest(batch)
        return f"{digest}:{self._completed[digest]}"


def _witness(request: Request, piece: Batch) -> np.ndarray | None:
    """The first sequence, if a black box can be recognised by it. Equal tokens would not show W."""
    if request.stage != SURVEY or request.may_overflow or isinstance(piece, Pairs):
        return None
    return None if arithmetic.is_exact(piece) or not np.ptp(piece[0], axis=0).any() else piece[0]


def _not_finite(largest: float) -> Failure:
    return Failure(
        Status.NON_FINITE_ANSWER,
        f"The black box returned NaN or infinity, for tokens of norm up to {largest:.3g}. "
        "Check its weights; if it overflows on tokens of this size, set max_token_norm.",
    )
