"""One extraction's access to an Oracle: it counts every query and enforces the budget."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

import ml_dtypes
import mpmath
import numpy as np

from jax_extract import arithmetic
from jax_extract.arithmetic import Real
from jax_extract.engine.oracle import Oracle, admit
from jax_extract.engine.queries import Batch, Pairs
from jax_extract.status import Failure, Status

_PAIRS_AT_ONCE = 2**15


@dataclasses.dataclass
class Ledger:
    """What an extraction has spent so far. `ceiling` is a cap on tokens that it set for itself."""

    budget: int | None = None
    on_progress: Callable[[str, int], None] = lambda stage, count: None
    by_stage: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    checks: int = 0
    longest: int = 0
    largest_token: float = 0.0
    ceiling: float = math.inf
    stage: str = "recovery"
    checking: bool = False

    @property
    def remaining(self) -> float:
        spent = self.checks + self.by_stage.total()
        return math.inf if self.budget is None else self.budget - spent

    def require(self, count: int) -> None:
        """Stop now if `count` more queries would go over the budget."""
        if count > self.remaining:
            raise Failure(
                Status.BUDGET_SPENT,
                f"The budget of {self.budget:,} queries is too small: {self.remaining:,} are left "
                f"and the next step needs {count:,}. Raise max_queries (--max-queries).",
            )

    def tally(self, count: int, length: int) -> None:
        self.require(count)
        if self.checking:
            self.checks += count
        else:
            self.by_stage[self.stage] += count
            self.longest = max(self.longest, length)
        self.on_progress(self.stage, count)


@dataclasses.dataclass(frozen=True)
class Meter:
    """Asks an oracle, and writes what that costs in a ledger."""

    oracle: Oracle
    ledger: Ledger = dataclasses.field(default_factory=Ledger)

    @property
    def width(self) -> int:
        return self.oracle.width

    @property
    def reach(self) -> float:
        """The largest norm to give a token: a little under the cap, to allow for rounding."""
        return 0.999 * min(self.oracle.max_token_norm or math.inf, self.ledger.ceiling)

    @property
    def epsilon(self) -> Real:
        """The unit roundoff of the oracle's numbers. Its real noise can be far higher."""
        if self.oracle.digits is not None:
            return mpmath.mpf(10) ** -(self.oracle.digits + 1)
        return float(ml_dtypes.finfo(self.oracle.dtype).eps) / 2

    @contextlib.contextmanager
    def stage(self, name: str, *, checking: bool = False) -> Iterator[None]:
        """Count the queries made inside under `name`, or as check queries."""
        ledger = self.ledger
        before = ledger.stage, ledger.checking
        ledger.stage, ledger.checking = name, checking
        try:
            yield
        finally:
            ledger.stage, ledger.checking = before

    def within_reach(self, X: np.ndarray, headroom: float = 1.0) -> np.ndarray:
        """Shrink each sequence whose tokens, grown `headroom` times, would be over the cap."""
        largest = np.linalg.norm(X, axis=2).max(axis=1) * headroom
        return X / np.maximum(1, largest / self.reach)[:, None, None]

    def ask(self, batch: Batch) -> np.ndarray:
        """The answers to a batch. They are finite, or the extraction ends."""
        self.ledger.require(len(batch) * (len(batch.copies) if isinstance(batch, Pairs) else 1))
        starts = range(0, len(batch), _PAIRS_AT_ONCE)
        parts = [self._ask_part(batch[start : start + _PAIRS_AT_ONCE]) for start in starts]
        if parts:
            return np.concatenate(parts)
        return np.zeros((0, len(batch.copies)) if isinstance(batch, Pairs) else 0)

    def _ask_part(self, batch: Batch) -> np.ndarray:
        largest = admit(self.oracle, batch)
        if not math.isfinite(largest):
            raise Failure(
                Status.UNEXPLAINED_RESIDUAL,
                "The answers so far lead to no usable query. Try another seed or more digits.",
            )
        answers = self.oracle._backend(batch, self.ledger.tally)
        self.ledger.largest_token = max(self.ledger.largest_token, largest)
        exact = arithmetic.is_exact(answers)
        if not (all(map(mpmath.isfinite, answers.flat)) if exact else np.isfinite(answers).all()):
            raise Failure(
                Status.NON_FINITE_ANSWER,
                f"The black box returned NaN or infinity, for tokens of norm up to {largest:.3g}. "
                "Check its weights; if it overflows on tokens of this size, set max_token_norm.",
            )
        return answers
