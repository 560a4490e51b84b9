"""One round of isolation: choose a z, find the steps, and read together all heads that need it."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jax_extract.common import limits
from jax_extract.common.immutable import Immutable
from jax_extract.common.status import Failure, Status
from jax_extract.engine import together
from jax_extract.methods.isolation.head import Head
from jax_extract.methods.isolation.maps import (
    ASTRAY,
    CLOSE,
    MASKABLE,
    Found,
    Map,
    closest,
    find_maps,
    known_map,
)
from jax_extract.methods.isolation.reading import Visit, read
from jax_extract.methods.isolation.residual import Residual
from jax_extract.methods.refine import polish
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import norm, rms
from jax_extract.numerics.significance import NOISE_BOUND, SAFETY
from jax_extract.survey.problem import Problem

_WEAK = 10
"""A known head this many times weaker is subtracted. Saturating it would cost too many digits."""

_TABLES, _TABLE_BYTES = 6, 2**28
"""A head that is being read holds six arrays of width², and those read together share 256 MB."""

_POLISHABLE = 0.1
"""The error from which a descent is still sure to find its way."""

_MENDED = 2**0.5
"""What mending leaves, over what an anchor at the best distance would. A real one lies nearer."""

_FOR_LEFTOVERS = 1e-6
"""An error that no longer hinders a fit of other heads. A mask reaches some 1,000 times
the noise."""

_RETRIED = 1.2
"""What a second reading may cost, over the average of the first ones."""

_VISIT = 300
"""The queries of a visit that reads no table, apart from some three for each dimension."""


@dataclasses.dataclass(frozen=True)
class Findings(Immutable):
    """What isolation knows so far.

    Attributes:
        linear: The headless model of the one-token answers.
        heads: The heads that have been read.
        rounds: How many rounds have ended.
        unread: How many steps the last round found and did not read.
        favoured: Value vectors along which the next z should lie, for a larger z·v.
        doubted: Whether these heads failed to explain the black box while some were rough.
        hiding: Whether the black box is known to hold more than these heads.
        gap: The closest gap between steps that a round's sweeps agreed on, and no maps disproved.
    """

    linear: Estimate
    heads: tuple[Head, ...] = ()
    rounds: int = 0
    unread: int = 0
    favoured: tuple[np.ndarray, ...] = ()
    doubted: bool = False
    hiding: bool = False
    gap: float = 1.0

    @property
    def estimate(self) -> Estimate:
        return self.linear.with_heads(*(head.estimate() for head in self.heads))

    @property
    def close(self) -> bool:
        """Whether two heads seem to be close."""
        return self.gap < NOISE_BOUND * CLOSE

    def rough(self, problem: Problem) -> list[int]:
        """The heads to visit again: those short of the aim, unless a polish would serve better."""
        # Close heads must also be known to well within their gap, which no polish achieves.
        aim = min(problem.aim, self.gap / NOISE_BOUND) if self.close else problem.aim
        if self.hiding:  # What is hidden will be sought in the residual, where errors are noise.
            aim = min(aim, max(_FOR_LEFTOVERS, NOISE_BOUND**3 * problem.survey.relative_noise))
        # A model that can be polished reads no table twice, so only mending is worth a visit.
        cheap = polish.is_cheap(len(self.heads) + self.unread, problem.width)
        short = [
            h
            for h, head in enumerate(self.heads)
            if head.needs_mending(aim) or (not cheap and head.needs_a_table(aim))
        ]
        if cheap and not (self.close or self.hiding) and self._prefers_polish(problem, short):
            passable = MASKABLE if self.doubted else _POLISHABLE
            short = [h for h in short if self.heads[h].estimate().error > passable]
        # A budget goes first to the heads that are unread.
        each = _RETRIED * problem.view.meter.by_stage.total() / max(len(self.heads), 1)
        return short if (len(short) + self.unread) * each < problem.view.remaining else []

    def _prefers_polish(self, problem: Problem, short: list[int]) -> bool:
        """Whether mending these heads would cost more than a polish, or not spare one."""
        heads, width = len(self.heads) + self.unread, problem.width
        left = (
            _MENDED * head.estimate(blind=False).error if h in short else head.estimate().error
            for h, head in enumerate(self.heads)
        )
        if max(left, default=0) * SAFETY > problem.aim:
            return True
        # A polish also takes seconds to compile, which is worth as many queries again.
        return len(short) * (_VISIT + 3 * width) > 2 * polish.first_cost(heads, width)


def run_round(problem: Problem, findings: Findings, search: bool) -> Iterator[Findings]:
    """Yield the findings after each group of heads. Without `search`, no new head is sought."""
    rough, number, heads = findings.rough(problem), findings.rounds, findings.heads
    z = _choose_z(problem, [*findings.favoured, *(heads[h].v for h in rough)])
    slots, found = _trusted_maps(findings, z), Found([], gap=findings.gap)
    if search or len(slots) < len(heads):
        residual = Residual(problem.view.during("finding heads"), findings.linear.model)
        # Heads that gave no clean step in two rounds may be hiding a close neighbour.
        fine = number > 1 and findings.unread > 0
        found = together.run(problem.view.meter, find_maps(problem, residual, z, list(slots), fine))
    slots, new = _matched(found.maps, slots, heads, z)
    require_room(len(heads) + len(new), len(z))
    every, unread = [*slots, *new], found.unmapped + len(new)
    # Among many heads, two steps are close by chance. Maps of them all show whether they are.
    mapped = not found.unmapped and len(every) >= len(heads) + findings.unread
    gap = min(found.gap, closest(every) if mapped and findings.gap > CLOSE else findings.gap)
    yield (findings := findings.but(rounds=number + 1, unread=unread, favoured=(), gap=gap))
    if found.unmapped and number == 0:
        return  # A head that cannot be masked would spoil the others; another z may map it.

    for group in _groups(new + [own for own, h in slots.items() if h in rough], len(z)):
        if number == 0 and any(m.gain * _WEAK < group[0].gain for m in new if m not in slots):
            return  # These are read far better once the weak head that was left is subtracted.
        jobs = []
        for own in group:
            known = {other: findings.heads[h] for other, h in slots.items()}
            weak = [
                m
                for m, head in known.items()
                if m.gain * _WEAK < own.gain and head.W_error < MASKABLE * m.gain
            ]
            rest = findings.linear.with_heads(*(known[each].estimate() for each in weak))
            others = [other for other in every if other is not own and other not in weak]
            visit = Visit(z, own, others, known.get(own), number)
            jobs.append(read(problem, Residual(problem.view, rest.model), visit))
        for own, (head, favoured) in zip(
            group, together.run(problem.view.meter, together.gather(jobs)), strict=True
        ):
            if favoured is not None:
                findings = findings.but(favoured=(*findings.favoured, favoured))
            if head is not None:
                h, heads = slots.setdefault(own, len(findings.heads)), findings.heads
                findings = findings.but(
                    heads=(*heads[:h], head, *heads[h + 1 :]), unread=findings.unread - (own in new)
                )
        yield findings


def _trusted_maps(findings: Findings, z: np.ndarray) -> dict[Map, int]:
    """The maps that readings give well enough to mask by. Other heads are sought again."""
    maps = [known_map(head, z) for head in findings.heads]
    normals = np.array([each.normal / each.gain for each in maps]).reshape(len(maps), len(z))
    sines = np.sqrt(abs(1 - (normals @ normals.T) ** 2)) + np.eye(len(maps)) + (len(z) == 1)
    # Close heads leave less margin. Steps on a line are some hundred times closer by chance.
    room = np.minimum(SAFETY * sines.min(axis=1, initial=1), min(1, NOISE_BOUND**2 * findings.gap))
    return {own: h for h, own in enumerate(maps) if own.error < MASKABLE * room[h]}


def _matched(
    found: list[Map], slots: dict[Map, int], heads: tuple[Head, ...], z: np.ndarray
) -> tuple[dict[Map, int], list[Map]]:
    """Give each known head the measured map that fits it best, if any does. The rest are new."""
    strays = [
        (head.strays(z, np.append(own.normal, own.constant), own.error, own.origin), h, k)
        for h, head in enumerate(heads)
        for k, own in enumerate(found)
    ]
    taken: dict[Map, int] = {}
    for miss, h, k in sorted(strays):
        if miss < 2 * ASTRAY and found[k] not in taken and h not in taken.values():
            taken[found[k]] = h
    kept = {own: h for own, h in slots.items() if h not in taken.values()}
    return kept | taken, [own for own in found if own not in taken]


def require_room(heads: int, width: int) -> None:
    """The model is copied some five times, and the heads being read take twenty arrays or more."""
    if heads > limits.MAX_HEADS:
        message = f"The black box shows {heads} heads, over the limit of {limits.MAX_HEADS}."
        raise Failure(Status.LIMIT_EXCEEDED, message)
    limits.require_memory(8 * width**2 * (5 * heads + 20))


def _choose_z(problem: Problem, favoured: list[np.ndarray]) -> np.ndarray:
    z = problem.rng.standard_normal(problem.width)
    z /= norm(z)
    for v in favoured:
        z += np.copysign(1, z @ v) * v / norm(v) / len(favoured) ** 0.5
    return z / rms(z)


def _groups(maps: list[Map], width: int) -> Iterator[list[Map]]:
    """Heads to read together. Far weaker ones come first, so that they can then be subtracted."""
    most, waiting = (
        max(1, _TABLE_BYTES // (_TABLES * 8 * width**2)),
        sorted(maps, key=lambda each: each.gain),
    )
    while waiting:
        group = [each for each in waiting[:most] if each.gain <= _WEAK * waiting[0].gain]
        yield group
        waiting = waiting[len(group) :]
