"""Finds the heads: Adam proposes some from random starts, and only the real ones are kept.

Adam trains on what the known heads leave unexplained. Dense heads would memorise so few samples.
These are factored, start small and decay, so they take up only as much rank as they need, and spare
ones fade. They model only what is not linear.

A head is real if it lowers the cost by more than fitting noise would. So students are ranked by an
information criterion: the logarithm of the cost, plus a price for each head. Lower is better.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
from jaxtyping import Array, Float

from jax_extract.methods.fit.student import Design, Student
from jax_extract.numerics import devices
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import TINY, Z_USUAL

# Choosing among heads.
STEPS = 10  # Of a descent from where Adam or the loss of a head left off. Soft heads need most.
_TRIAL_STEPS = 3  # After a head is dropped, to see whether the others can take over.
_LASTING = 0.4  # If those steps leave this share of the rise in cost, the head was real.
_ROUNDING = 2.3e-14  # Relative: a hundred times float64's. The fit's own rounding is under this.
_RIDGE = 1e-11  # Just over a Gram matrix's rounding, so that twin heads can be factorised.
_BLOCK = 512  # The features of so many samples stay in a CPU's cache.

# Adam's training.
HEADS = 8  # In each start. With heads to spare, training is seldom trapped.
_STARTS = 2  # They are trained side by side, and the better one is kept.
_LEAST_RANK = 8  # Otherwise half the width: twice the rank of one of four heads.
_BATCH = 128  # Samples in a step.
_ADAM_STEPS = 250  # For each unit of rank. At width 32, a head emerges after about 1,000.
_START_SIZE = 0.3  # Over √width, as the entries of a fresh layer are.
_LEARNING_RATE = 0.1  # Also over √width.
_DECAY = 2e-4  # Ten times this shrinks real heads, and with none the spare ones stay.

# Keys [width, heads·rank], queries [width + 1, heads·rank] and values [width, heads·outputs].
_Heads = tuple[Array, ...]


def grown(known: Student, rng: np.random.Generator) -> Student:
    """Returns a student with whatever heads a search adds. If it adds none, the same student."""
    design = known.design
    if known.cost < _least_cost(design):
        return known
    # The search has no linear part, so a uniform head first takes up all that is linear.
    unexplained = Student(_with_uniform(known.scoring), design).misses
    new = _trained_heads(design._replace(answers=unexplained), rng)
    found = Student(_selected(np.concatenate([known.scoring, new]), design), design)
    if not _criterion(found) < _criterion(known) - _price(design) / 2:
        return known
    return min(known, _pruned(found.descended(STEPS // 2)), key=_criterion)


def _pruned(student: Student) -> Student:
    """Drops one head after another, and returns the best student on the way.

    Two heads can share the work of one, and neither can then go until the other has moved. Spare
    heads also prop each other up, so this goes on past a loss of up to one head's price.
    """
    best = student = _reselected(student)
    while student.heads > 1:
        allowed = _criterion(best) + _price(student.design)
        start = _without_weakest(student)
        fewer = start.descended(_TRIAL_STEPS)
        is_lasting = fewer.cost - student.cost > _LASTING * (start.cost - student.cost)
        if is_lasting and _criterion(fewer) > allowed:
            break
        fewer = _reselected(fewer)
        if fewer.heads >= student.heads:  # A uniform head came back, and the loop must not circle.
            allowed = _criterion(best)
        if not _criterion(fewer) < allowed:
            break
        best = min(best, fewer, key=_criterion)
        student = fewer
    return best


def _reselected(student: Student) -> Student:
    other = Student(_selected(student.scoring, student.design), student.design, STEPS)
    return min(student, other, key=_criterion)


def _without_weakest(student: Student) -> Student:
    """Drops the head that the others can best stand in for."""
    every = list(range(student.heads))
    subsets = (every[:k] + every[k + 1 :] for k in every)
    kept = min(subsets, key=_subset_criterion(student.scoring, student.design))
    return Student(student.scoring[kept], student.design)


def _selected(scoring: np.ndarray, design: Design) -> np.ndarray:
    """Returns the best choice from these heads, their mirror images −W, and a uniform head.

    A mirror image differs by little more than a uniform head, so a descent often ends at one.
    """
    heads = len(scoring)
    uniform = 2 * heads
    candidates = _with_uniform(np.concatenate([scoring, -scoring]))
    criterion = _subset_criterion(candidates, design)

    def neighbours(chosen: list[int]) -> Iterator[list[int]]:
        """Yields each choice with one head dropped or mirrored."""
        for k, head in enumerate(chosen):
            others = chosen[:k] + chosen[k + 1 :]
            yield others
            if head != uniform:
                yield [*others, (head + heads) % uniform]

    def improved(chosen: list[int]) -> list[int]:
        best = min([chosen, *neighbours(chosen)], key=criterion)
        return chosen if best is chosen else improved(best)

    first = improved([*range(heads), uniform])
    # Beside a uniform head, a wrong sign costs too little to be found out.
    second = improved([head for head in first if head != uniform])
    return candidates[min(first, second, key=criterion)]


def _subset_criterion(scoring: np.ndarray, design: Design) -> Callable[[list[int]], float]:
    """With the scores fixed the fit is linear, so one Gram matrix ranks any subset of the heads."""
    targets = design.answers * design.weights
    total = np.sum(targets**2)
    size = (len(scoring) + 1) * design.width + 1
    gram = np.zeros((size, size))
    products = np.zeros((size, targets.shape[1]))
    for start in range(0, design.size, _BLOCK):
        features = design.rows(slice(start, start + _BLOCK)).features(scoring)
        gram += features.T @ features
        products += features.T @ targets[start : start + _BLOCK]
    gram += np.eye(size) * (_RIDGE * np.mean(np.diag(gram)) + TINY)
    owners = np.arange(size) // design.width  # The bypass and the 1 come after the last head.

    def criterion(chosen: list[int]) -> float:
        used = np.isin(owners, chosen) | (owners >= len(scoring))
        factor = np.linalg.cholesky(gram[np.ix_(used, used)])
        explained = np.sum(scipy.linalg.solve_triangular(factor, products[used], lower=True) ** 2)
        return np.log(max(total - explained, _RIDGE * total, TINY)) + _price(design) * len(chosen)

    return criterion


def _criterion(student: Student) -> float:
    cost = max(student.cost, _least_cost(student.design))
    return np.log(cost) + _price(student.design) * student.heads


def _price(design: Design) -> float:
    """Returns what a head must take off the log of the cost. One that fits noise takes a third."""
    return Z_USUAL * (design.share_fitted(1) + Z_USUAL**2 / design.size)


def _least_cost(design: Design) -> float:
    return float(np.sum((_ROUNDING * design.answers * design.weights) ** 2)) + TINY


def _with_uniform(scoring: np.ndarray) -> np.ndarray:
    return np.concatenate([scoring, np.zeros((1, *scoring.shape[1:]))])


def _trained_heads(
    design: Design, rng: np.random.Generator
) -> Float[np.ndarray, "heads width width+1"]:
    """Returns the scores of the heads that best explain the answers. Many of them will be spare."""
    width = design.width
    rank = max(width // 2, _LEAST_RANK)
    design = design._replace(answers=design.answers / (rms(design.answers) + TINY))
    design = Design(*(column.astype(np.float32) for column in design))
    shapes = (width, rank), (width + 1, rank), (width, design.answers.shape[1])
    starts = (rng.standard_normal((_STARTS, rows, HEADS * columns)) for rows, columns in shapes)
    heads = tuple(np.float32(_START_SIZE / width**0.5 * each) for each in starts)
    zeros = jax.tree.map(np.zeros_like, heads)
    state = optax.ScaleByAdamState(np.zeros(_STARTS, np.int32), zeros, zeros)
    schedule = np.cos(np.linspace(0, np.pi / 2, rank, endpoint=False)) ** 2
    with devices.full_precision():
        for rate in (_LEARNING_RATE / width**0.5 * schedule).astype(np.float32):
            batches = design.rows(rng.integers(design.size, size=(_ADAM_STEPS, _BATCH)))
            (heads, state), losses = _train((heads, state), batches, rate)
    best = np.argmin(np.nan_to_num(np.asarray(losses).mean(axis=1), nan=np.inf))
    keys, queries = (np.asarray(each, float)[best].reshape(-1, HEADS, rank) for each in heads[:2])
    return np.nan_to_num(np.einsum("ihk,jhk->hij", keys, queries)) / rank**0.5


def _loss(heads: _Heads, batch: Design) -> Array:
    keys, queries, values = heads
    rank = keys.shape[1] // HEADS
    sum_by_head = np.eye(HEADS, dtype=np.float32).repeat(rank, axis=0) / rank**0.5
    scores = ((batch.u @ keys) * (batch.q @ queries)) @ sum_by_head
    # Less a uniform head's gate, and with a slope of 1 at a score of 0.
    gates = 4 * (jax.nn.sigmoid(scores - batch.log_copies) - jax.nn.sigmoid(-batch.log_copies))
    outputs = gates[..., None] * (batch.u @ values).reshape(len(gates), HEADS, -1)
    return jnp.mean((outputs.sum(axis=1) - batch.answers) ** 2)


@jax.jit
def _train(starts: tuple, batches: Design, rate: Array) -> tuple[tuple, Array]:
    """Steps each start's heads and Adam state through the batches. Also returns the losses."""
    decays = (_DECAY, _DECAY, _DECAY / batches.answers.shape[-1])

    def step(start: tuple, batch: Design) -> tuple[tuple, Array]:
        heads, state = start
        loss, gradient = jax.value_and_grad(_loss)(heads, batch)
        gradient = jax.tree.map(lambda g, decay, at: g + decay * at, gradient, decays, heads)
        moves, state = optax.scale_by_adam().update(gradient, state)
        return (jax.tree.map(lambda at, move: at - rate * move, heads, moves), state), loss

    return jax.vmap(lambda start: jax.lax.scan(step, start, batches))(starts)
