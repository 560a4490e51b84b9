"""One round of isolation: choose a z, find the steps, and read each head that needs it."""

import dataclasses

import numpy as np

from jax_extract import limits
from jax_extract.arithmetic import norm, rms
from jax_extract.canonical import score_matrices
from jax_extract.recovery.isolation.centre import find_centre
from jax_extract.recovery.isolation.maps import Map, known_map, measure_map, unexplained
from jax_extract.recovery.isolation.steps import sweep
from jax_extract.recovery.isolation.table import amplification, read_head
from jax_extract.recovery.isolation.values import read_values
from jax_extract.recovery.isolation.window import Window, open_window
from jax_extract.recovery.method import Candidate, Problem
from jax_extract.recovery.polish import SAFETY, can_polish
from jax_extract.recovery.residual import Residual, one_head, with_heads
from jax_extract.status import Failure, Status

_SWEEPS = 5
_WEAK = 10
"""A known head this many times weaker is subtracted. Saturating it would cost too many digits."""


@dataclasses.dataclass
class Findings:
    """What isolation knows so far.

    Attributes:
        linear: The headless model of the one-token answers.
        heads: The heads that have been read, each as a model of its own.
        unread: How many steps the last round found and did not read.
        favoured: Value vectors along which the next z should lie, for a larger z·v.
    """

    linear: Candidate
    heads: list[Candidate] = dataclasses.field(default_factory=list)
    unread: int = 0
    favoured: list[np.ndarray] = dataclasses.field(default_factory=list)

    @property
    def candidate(self) -> Candidate:
        return with_heads(self.linear, *self.heads)

    @property
    def likely_rank(self) -> int:
        """A layer's heads tend to share a rank. Starting from it gives fewer and larger batches."""
        ranks = [head.diagnostics["rank"] for head in self.heads if head.diagnostics]
        return int(min(ranks, default=4))

    def rough(self, problem: Problem) -> list[int]:
        """The heads to measure again: those short of the aim, if no polish will follow."""
        if can_polish(len(self.heads) + self.unread, problem.meter.width):
            return []
        short = [h for h, head in enumerate(self.heads) if head.error * SAFETY > problem.aim]
        # A budget goes first to the heads that are unread, and to the final check.
        ledger = problem.meter.ledger
        each = 1.2 * ledger.by_stage.total() / max(len(self.heads), 1)
        return short if (len(short) + self.unread) * each + 1000 < ledger.remaining else []


def run_round(problem: Problem, findings: Findings, number: int) -> None:
    rough = findings.rough(problem)
    z = _choose_z(problem, findings.favoured + [findings.heads[h].model.v[0] for h in rough])
    known = [known_map(head, z) for head in findings.heads]
    with problem.meter.stage("finding heads"):
        new, unmapped = _find_maps(
            problem, Residual(problem.meter, findings.linear.model), z, known
        )
    require_room(len(known) + len(new), len(z))
    findings.unread, findings.favoured = unmapped + len(new), []
    if unmapped and number == 0:
        return  # A head that cannot be masked would spoil the others; another z may map it.
    slots: dict[Map, int] = {own: h for h, own in enumerate(known)}
    every = known + new
    # Weakest first, so that they can be subtracted when far stronger heads are read.
    for own in sorted(new + [known[h] for h in rough], key=lambda each: each.gain):
        weak = [other for other in slots if other.gain * _WEAK < own.gain]
        others = [other for other in every if other is not own and other not in weak]
        subtracted = with_heads(findings.linear, *(findings.heads[slots[other]] for other in weak))
        residual = Residual(problem.meter, subtracted.model)
        head = _read(problem, findings, residual, z, own, others, number)
        if head is None:
            continue
        twin = slots[own] if own in slots else _twin(head, findings.heads)
        if twin is None:
            slots[own] = len(findings.heads)
            findings.heads.append(head)
        else:
            findings.heads[twin] = _average(findings.heads[twin], head)
        findings.unread -= own in new
        problem.best = findings.candidate


def require_room(heads: int, width: int) -> None:
    """The model is copied a few times, and reading a head takes about twenty tables."""
    if heads > limits.MAX_HEADS:
        message = f"The black box shows {heads} heads, over the limit of {limits.MAX_HEADS}."
        raise Failure(Status.LIMIT_EXCEEDED, message)
    limits.require_memory(8 * width**2 * (5 * heads + 20))


def _choose_z(problem: Problem, favoured: list[np.ndarray]) -> np.ndarray:
    z = problem.rng.standard_normal(problem.meter.width)
    z /= norm(z)
    for v in favoured:
        z += np.copysign(1, z @ v) * v / norm(v) / len(favoured) ** 0.5
    return z / rms(z)


def _find_maps(
    problem: Problem, residual: Residual, z: np.ndarray, known: list[Map]
) -> tuple[list[Map], int]:
    """Sweep until a line shows nothing new. Also return how many steps could not be mapped."""
    new: list[Map] = []
    for attempt in range(_SWEEPS):
        surprises = unexplained(sweep(problem, residual, z), known + new)
        measured = [measure_map(problem, residual, z, step) for step in surprises]
        for found in filter(None, measured):
            same = [found, *filter(found.repeats, new)]
            if not any(map(found.repeats, known)):
                new = [each for each in new if each not in same] + [min(same, key=Map.doubt)]
        if attempt and not surprises:
            break
    return new, measured.count(None)


def _read(
    problem: Problem,
    findings: Findings,
    residual: Residual,
    z: np.ndarray,
    own: Map,
    others: list[Map],
    number: int,
) -> Candidate | None:
    """Read one head, or return None to leave it for a later round."""
    meter = problem.meter
    centre, clearance = find_centre(own, others, problem.rng)
    doubt = max(each.doubt(rms(centre)) for each in [own, *others])
    if not 10 * doubt < clearance or 3 * norm(centre) > meter.reach:
        return None
    sides = centre + np.outer([-0.5, 0.5], own.normal * clearance / own.gain)
    with meter.stage("values"):
        spread = min(0.5, clearance / (24 * rms(sides) + 12 * abs(own.constant) / own.gain))
        values = read_values(problem, residual, z, sides, spread)
    if values is None or not abs(z @ values.rise) > 10 * values.error:
        return None
    with meter.stage("masks"):
        caution = 2.0 ** (number // 2)
        window = open_window(problem, residual, z, own, others, values, centre, clearance, caution)
    if window is None or _deserves_a_better_z(problem, window, own, len(others) + 1, number):
        findings.favoured.append(values.rise)
        return None
    with meter.stage("scores"):
        head = read_head(window, findings.likely_rank, problem.rng)
    return head if head and head.error < 0.1 else None


def _deserves_a_better_z(
    problem: Problem, window: Window, own: Map, heads: int, number: int
) -> bool:
    """Whether a small z·v would spoil the reading. A new z costs less than reading twice."""
    u, v = window.u.centre, window.values.rise
    height = abs(u @ v) / (rms(u) * norm(v))
    expected = 3 * window.noise * amplification(window, len(u)) / own.gain
    if number > 0 or expected > 1:
        return bool(expected > 1)  # Such a reading would be noise, and could not even judge itself.
    shortfall = expected * SAFETY / problem.aim
    if can_polish(heads, len(u)) and shortfall * height**2 > 1:
        return False  # The polish will be needed whatever z is.
    return bool(shortfall > 1 > height)


def _twin(head: Candidate, heads: list[Candidate]) -> int | None:
    """The index of an earlier reading of the same head."""
    for h, other in enumerate(heads):
        gap = norm(score_matrices(head.model) - score_matrices(other.model))
        # Two rough readings of different heads must not pass for one.
        allowed = 10 * (head.errors.scoring[0] + other.errors.scoring[0])
        if gap < min(allowed, norm(score_matrices(head.model)) / 2):
            return h
    return None


def _average(first: Candidate, second: Candidate) -> Candidate:
    """Two readings of one head, each weighted by its precision."""

    def blend(name: str) -> tuple[np.ndarray, float]:
        weights = np.array([getattr(each.errors, name)[0] ** -2 for each in (first, second)])
        arrays = [getattr(each.model, name)[0] for each in (first, second)]
        return np.average(arrays, axis=0, weights=weights), weights.sum() ** -0.5

    (W, W_error), (w, w_error), (v, v_error) = map(blend, "Wwv")
    return one_head(np.column_stack([W, w]), v, (W_error, w_error, v_error))
