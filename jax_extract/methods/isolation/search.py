"""Rounds of isolation, until the heads explain the black box or rounds stop gaining.

A round chooses a z, finds the boundaries, and visits every head that is new or too rough. Known
heads give their boundaries for free. The visits run together, and share calls of the black box.

A head is *rough* while its error is short of the aim. A *gap* is the relative distance between two
heads' boundaries, and a small one means that the heads are close.
"""

import dataclasses
import functools
from collections.abc import Generator, Iterator

import numpy as np
import threadpoolctl

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine import together
from jax_extract.methods.isolation import boundaries, leftovers
from jax_extract.methods.isolation.boundaries import NEAR, USABLE_ERROR, Boundary
from jax_extract.methods.isolation.head import Head
from jax_extract.methods.isolation.probes import Residual
from jax_extract.methods.isolation.reading import visit
from jax_extract.methods.isolation.site import find_site
from jax_extract.methods.refine import polish
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import norm, rms
from jax_extract.numerics.significance import NOISE_BOUND, SAFETY
from jax_extract.survey.problem import Problem

_ROUNDS = 8  # Each is a fresh draw that seldom fails where it can succeed.
_IDLE_SEARCHES = 2  # After so many rounds that gain nothing, unread steps are given up.
_IDLE_READINGS = 3  # After so many, rough heads are left as they are.
_WEAK = 10  # A known head this many times weaker is subtracted. Saturating it would cost digits.
_GROUP_ENTRIES = 2**25 // 6  # Heads that are read together take six tables each, in 256 MB.
_POLISHABLE = 0.1  # From this error, a polish is still sure to find its way.
_NEGLIGIBLE = 1e-6  # An error that no longer hinders a fit of other heads.
_BEST_ERROR = 1e3  # In units of the relative noise: about the least that a region gives.
_REVISIT = 1.2  # What a second reading may cost, over the average of the first ones.
_CORRECTION_QUERIES = 300  # A visit that reads no table takes these, and three for each dimension.
_CHANCE_CLOSENESS = 100  # Steps on a line come this many times closer than their boundaries are.

_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


@dataclasses.dataclass
class Search:
    """What isolation knows so far."""

    problem: Problem
    linear: Estimate  # The model of the one-token answers, with no heads.
    heads: list[Head] = dataclasses.field(default_factory=list)
    rounds: int = 0
    unread: int = 0  # How many steps the last round found and did not read.
    waiting_values: tuple[np.ndarray, ...] = ()  # The v of heads that need a larger z·v.
    too_rough: bool = False  # Whether the heads failed to explain the black box, while rough.
    incomplete: bool = False  # Whether the black box is known to hold more than these heads.
    gap: float = 1.0  # The least gap between heads that sweeps showed, and boundaries left open.

    @property
    def estimate(self) -> Estimate:
        return self.linear.with_heads(*(head.estimate() for head in self.heads))

    def run(self) -> Generator[Estimate, None, Estimate | None]:
        """Yields ever better estimates. Returns one that explains the black box, if any does."""
        idle = 0
        sweep = True
        while self.rounds < _ROUNDS:
            before = list(self.heads)
            # Idle BLAS threads spin, and would take cores from a jitted black box.
            threads = 1 if self.problem.view.meter.on_device else None
            with _thread_pools().limit(limits=threads, user_api="blas"):
                yield from self._round(sweep)
            idle = 0 if self._gained_on(before) else idle + 1
            if len(self.heads) > len(before):  # That may be all that was missing.
                self.incomplete = False
            sweep = bool(self.unread or idle >= _IDLE_READINGS or not self._rough_heads())
            if self.unread:
                self.incomplete |= idle > 0
                # Many unread steps are not a group that a fit could take, but bad luck with z.
                unlucky = (self.unread > 2) + bool(self.waiting_values and self.rounds <= 2)
                if idle >= _IDLE_SEARCHES + unlucky:
                    break
            elif sweep or self.rounds == _ROUNDS:
                whole = leftovers.complete(self.problem, self.estimate)
                if whole or self.incomplete:
                    return whole
                # A rough head may understate its error. Correcting it costs least, so comes first.
                if self.estimate.error > USABLE_ERROR and not self.too_rough:
                    self.too_rough = True
                else:
                    self.incomplete = True
        return leftovers.complete(self.problem, self.estimate)

    def _gained_on(self, before: list[Head]) -> bool:
        """Whether there is a new head, or one whose error was halved to some purpose."""
        # An unread head gains from the correction of others only if their boundaries were unusable.
        least = USABLE_ERROR if self.unread and self.gap >= NEAR else 0
        pairs = zip(before, self.heads, strict=False)
        halved = any(2 * b.W_error < a.W_error and a.estimate().error > least for a, b in pairs)
        return halved or len(self.heads) > len(before)

    def _rough_heads(self) -> list[int]:
        """Returns the heads to visit again: those short of the aim, unless a polish is better."""
        problem = self.problem
        aim = problem.aim
        if self.gap < NEAR:  # Close heads must be known to well within their gap.
            aim = min(aim, self.gap / NOISE_BOUND)
        if self.incomplete:  # The rest will be sought in the residual, where errors are noise.
            aim = min(aim, max(_NEGLIGIBLE, _BEST_ERROR * problem.survey.relative_noise))
        rough = [h for h, head in enumerate(self.heads) if head.needs_correction(aim)]
        if not polish.is_cheap(len(self.heads) + self.unread, problem.width):
            rough = [h for h, head in enumerate(self.heads) if h in rough or head.needs_table(aim)]
        elif self.gap >= NEAR and not self.incomplete and self._prefers_polish(rough):
            passable = USABLE_ERROR if self.too_rough else _POLISHABLE
            rough = [h for h in rough if self.heads[h].estimate().error > passable]
        # A budget goes first to the heads that are unread.
        each = _REVISIT * problem.view.meter.by_stage.total() / max(len(self.heads), 1)
        return rough if (len(rough) + self.unread) * each < problem.view.remaining else []

    def _prefers_polish(self, rough: list[int]) -> bool:
        """Whether correcting these heads would not spare a polish, or would cost more than one."""
        for h, head in enumerate(self.heads):
            # A real centre lies nearer than the best distance, and leaves √2 times as much.
            left = head.estimate(corrected=h in rough).error * (2**0.5 if h in rough else 1)
            if left * SAFETY > self.problem.aim:
                return True
        # A polish also takes seconds to compile, which is worth as many queries again.
        cost = 2 * polish.first_cost(len(self.heads) + self.unread, self.problem.width)
        return len(rough) * (_CORRECTION_QUERIES + 3 * self.problem.width) > cost

    def _round(self, sweep: bool) -> Iterator[Estimate]:
        """Yields the estimate after each group of heads. Without `sweep`, none new is sought."""
        rough = self._rough_heads()
        favoured = [*self.waiting_values, *(self.heads[h].centre.v for h in rough)]
        z = choose_z(self.problem, favoured)
        known, new = self._find_boundaries(z, sweep)
        first_round = self.rounds == 0
        self.rounds += 1
        self.waiting_values = ()
        yield self.estimate
        if first_round and self.unread > len(new):
            return  # A step with no boundary would spoil the others. Another z may give it one.
        every = [*known, *new]

        async def read(own: Boundary) -> tuple[Head | None, np.ndarray | None]:
            heads = {boundary: self.heads[h] for boundary, h in known.items()}
            weak = [b for b in heads if b.gain * _WEAK < own.gain]
            weak = [b for b in weak if heads[b].W_error < USABLE_ERROR * b.gain]
            subtracted = self.linear.with_heads(*(heads[b].estimate() for b in weak))
            residual = Residual(self.problem.view, subtracted.model)
            others = [b for b in every if b is not own and b not in weak]
            earlier = heads.get(own)
            site = find_site(z, own, others, self.problem.rng, earlier.read_on if earlier else None)
            return await visit(self.problem, residual, site, earlier, self.rounds - 1)

        # Far weaker heads come first, so that they can then be subtracted.
        waiting = sorted(new + [b for b in known if known[b] in rough], key=lambda b: b.gain)
        while waiting:
            weakest = waiting[0].gain
            if first_round and any(b.gain * _WEAK < weakest for b in new if b not in known):
                return  # These are read far better once the weak head that was left is subtracted.
            most = max(1, _GROUP_ENTRIES // len(z) ** 2)
            group = [b for b in waiting[:most] if b.gain <= _WEAK * weakest]
            del waiting[: len(group)]
            outcomes = together.run(self.problem.view.meter, together.gather(map(read, group)))
            self.waiting_values += tuple(v for _, v in outcomes if v is not None)
            for own, (head, _) in zip(group, outcomes, strict=True):
                if head and own in known:
                    self.heads[known[own]] = head
                elif head:
                    known[own] = len(self.heads)
                    self.heads.append(head)
                    self.unread -= 1
            yield self.estimate

    def _find_boundaries(
        self, z: np.ndarray, sweep: bool
    ) -> tuple[dict[Boundary, int], list[Boundary]]:
        """Returns the boundaries of known heads with their numbers, and the new boundaries."""
        problem = self.problem
        known = self._usable_boundaries(z)
        found: list[Boundary] = []
        unmeasured = 0
        gap = self.gap
        if sweep or len(known) < len(self.heads):
            residual = Residual(problem.view.during("finding heads"), self.linear.model)
            # Steps that gave no head in two rounds may be hiding a close neighbour.
            fine = self.rounds > 1 and self.unread > 0
            job = boundaries.find_boundaries(problem, residual, z, list(known), fine)
            found, unmeasured, gap = together.run(problem.view.meter, job)

        # Each known head takes the measured boundary that fits it best, if any does.
        misses = [(head.miss(z, b), h, b) for h, head in enumerate(self.heads) for b in found]
        taken: dict[Boundary, int] = {}
        for miss, h, boundary in sorted(misses, key=lambda each: each[0]):
            if miss < 2 * boundaries.ERROR_SLACK and not (boundary in taken or h in taken.values()):
                taken[boundary] = h
        known = {b: h for b, h in known.items() if h not in taken.values()} | taken
        new = [b for b in found if b not in taken]
        require_room(len(self.heads) + len(new), len(z))

        # Among many heads, two steps are close by chance. Their boundaries show whether heads are.
        all_seen = not unmeasured and len(known) + len(new) >= len(self.heads) + self.unread
        if all_seen and self.gap > boundaries.CLOSE:
            self.gap = boundaries.least_gap([*known, *new])
        self.gap = min(self.gap, gap)
        self.unread = unmeasured + len(new)
        return known, new

    def _usable_boundaries(self, z: np.ndarray) -> dict[Boundary, int]:
        """Returns those that the readings give well enough. Other heads are sought again."""
        every = [head.boundary(z) for head in self.heads]
        normals = np.reshape([b.normal / b.gain for b in every], (-1, len(z)))
        sines = np.sqrt(abs(1 - (normals @ normals.T) ** 2)) + np.eye(len(every)) + (len(z) == 1)
        # Close heads leave less margin.
        room = SAFETY * sines.min(axis=1, initial=1)
        room = np.minimum(room, min(1, _CHANCE_CLOSENESS * self.gap))
        return {b: h for h, b in enumerate(every) if b.error < USABLE_ERROR * room[h]}


def choose_z(problem: Problem, values: list[np.ndarray]) -> np.ndarray:
    """Draws a z with entries of RMS 1, and a large product with each of these vectors."""
    z = problem.rng.standard_normal(problem.width)
    z /= norm(z)
    for v in values:
        z += np.copysign(1, z @ v) * v / norm(v) / len(values) ** 0.5
    return z / rms(z)


def require_room(heads: int, width: int) -> None:
    """Stops a run whose heads are too many, or would not fit in memory."""
    if heads > limits.MAX_HEADS:
        message = f"The black box shows {heads} heads, over the limit of {limits.MAX_HEADS}."
        raise Failure(Status.LIMIT_EXCEEDED, message)
    # The model is copied some five times, and the heads being read take twenty arrays or more.
    limits.require_memory(8 * width**2 * (5 * heads + 20))
