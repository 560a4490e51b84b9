"""The part of the scores that does not depend on x: a bias by distance, and the key bias.

Tokens are scattered over long sequences. Within one query, their log weights less the known part of
the scores are

    key_bias·(R^Δ − 1)·z + bias(Δ) + a constant

which is linear in the unknowns: the key bias, and then a table with an entry for each distance. A
key bias, a slope or a table is kept only if the samples call for it. Tokens that a bias hides are
steered into sight, and asked again.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.algebra import centred, chunks, tilted
from jax_extract.methods.stages.design import Design
from jax_extract.methods.stages.effort import NEEDED, goal_for, within_allowance
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.steering import BOLD, Target
from jax_extract.methods.stages.weights import places_at
from jax_extract.model.positions import Positions, turned
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.kernels import triangle
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, Z_RARE, Z_USUAL

# A bias that no answer has shown is taken to be that of its neighbours, give or take this. A larger
# jump would leave its weight under float64's rounding.
_JUMP = 30.0

_DRAWS = 16  # From the covariance of the fit. They give the error at each distance to 20%.

_SAMPLES_AN_UNKNOWN = 3  # In the first round, which is all that a layer without biases needs.
_SPOT_CHECKS = 8  # They stand in for the entries of a table, until the samples call for one.
_ROUNDS = 6  # Each shows the tokens that the last could not see. T5's steepest heads take four.
_MOST_GUESS = 3.0  # A token whose bias is uncertain is raised this much more, and hides no other.
_MOST_STEERED = 0.9  # The share of a token that may go to its score. The rest keeps tokens apart.


class _Samples(NamedTuple):
    """Log weights less the known scores, [queries, heads, tokens], and where they were seen."""

    q: np.ndarray
    distances: np.ndarray  # [queries, tokens].
    value: np.ndarray
    variance: np.ndarray


class _Form(NamedTuple):
    """The fit of one form of the biases, for each head."""

    unknowns: np.ndarray  # [heads, rank + distances].
    root: np.ndarray  # Of their covariance, with a column for each free parameter.
    misfit: np.ndarray


class _Equations(NamedTuple):
    """All samples so far, as the R factor of each head's weighted [features | targets].

    Normal equations would lose the prior on jumps in their rounding, and call an unseen bias known.
    """

    scores: Scores
    triangles: np.ndarray
    freedom: np.ndarray

    @classmethod
    def prior(cls, scores: Scores) -> Self:
        """Returns the equations before any sample: a small key bias, and small jumps."""
        heads, _, rank = scores.keys.shape
        every = np.eye(rank + scores.length + 1)[:-1]
        rows = np.vstack([every[:rank], np.diff(every[rank:], axis=0)]) / _JUMP
        return cls(scores, np.tile(rows, (heads, 1, 1)), np.zeros(heads, dtype=int))

    def plus(self, samples: _Samples) -> Self:
        """Returns the equations with more samples."""
        of_table = np.eye(self.scores.length)[samples.distances]
        triangles = []
        for h, z in enumerate(self.scores.project(samples.q)[:, :, None]):
            of_key_bias = turned(z, samples.distances[..., None] * self.scores.angles[h]) - z
            rows = np.concatenate([of_key_bias, of_table, samples.value[:, h, :, None]], axis=2)
            weights = 1 / samples.variance[:, h, :, None]
            rows = np.vstack(np.sqrt(weights) * centred(rows, weights, axis=1))
            triangles.append(triangle(np.vstack([self.triangles[h], rows])[None])[0])
        freedom = np.maximum(np.isfinite(samples.variance).sum(axis=2) - 1, 0).sum(axis=0)
        return self._replace(triangles=np.stack(triangles), freedom=self.freedom + freedom)

    def solve(self, rng: np.random.Generator) -> tuple[Positions, np.ndarray, np.ndarray]:
        """Finds the simplest form that explains the samples as well as the fullest does.

        Returns:
            The positions; the RMS error that they leave in a score, [heads, distances]; and by how
            many times their expected error each head's samples miss.
        """
        heads, _, rank = self.scores.keys.shape
        every = np.eye(rank + self.scores.length)
        key = every[:, : rank if self.scores.angles.any() else 0]
        table = every[:, rank + 1 :]
        line = table @ np.arange(1, self.scores.length)[:, None]
        fullest = self._fit(key, table)
        linear = self._fit(key, line)
        excess = fullest.misfit / np.maximum(self.freedom - fullest.root.shape[2], 1)
        excess = np.maximum(excess, 1 / Z_USUAL)
        # A large key bias magnifies the errors of the queries, and only the misfit shows that.
        own_errors = self.scores.errors * np.maximum(excess, 1) ** 0.5

        def improves(fuller: _Form, simpler: _Form) -> bool:
            """Whether the fuller form explains more than chance would, in any head."""
            # The noise of a long sequence is only inferred, from the few outputs that are to spare.
            more = fuller.root.shape[2] - simpler.root.shape[2]
            by_chance = NOISE_BOUND * excess * (more + Z_RARE**2)
            # The scores' own errors are the same in every query, and can pass for a bias as large.
            change = self._sizes((fuller.unknowns - simpler.unknowns)[..., None]).max(axis=1)
            return any((simpler.misfit - fuller.misfit > by_chance) & (change > own_errors))

        has_table = improves(fullest, linear)
        form = table if has_table else line if improves(linear, self._fit(key)) else line[:, :0]
        keyed = fullest if has_table else self._fit(key, form)
        keyless = self._fit(form)
        key_bias, biases = np.split((keyed if improves(keyed, keyless) else keyless)[0], [rank], 1)
        positions = Positions(self.scores.angles, key_bias).filled(heads, rank)
        positions = positions.but(table=biases) if has_table else positions.but(slope=biases[:, 1])
        # Of a table's many entries, some err by far more than their standard error. And a part that
        # is dropped may still be there, up to its error.
        root = Z_USUAL * fullest.root if has_table else linear.root
        errors = self._sizes(root @ rng.standard_normal((root.shape[2], _DRAWS)))
        return positions, errors * excess[:, None] ** 0.5, excess**0.5

    def _fit(self, *columns: np.ndarray) -> _Form:
        """Returns the least-squares fit with the unknowns in the span of these columns."""
        basis = np.hstack(columns)
        system = np.append(self.triangles[..., :-1] @ basis, self.triangles[..., -1:], axis=2)
        reduced = triangle(system)
        root = basis @ np.linalg.inv(reduced[:, :-1, :-1])
        return _Form((root @ reduced[:, :-1, -1:])[..., 0], root, reduced[:, -1, -1] ** 2)

    def _sizes(self, unknowns: np.ndarray) -> np.ndarray:
        """Returns the RMS score [heads, distances] that columns of unknowns give a random q."""
        queries = self.scores.queries[:, None]
        key_bias, table = np.split(unknowns, [queries.shape[3]], axis=1)
        key_bias = key_bias.mT[:, None]
        phases = np.arange(self.scores.length)[:, None, None] * self.scores.angles[:, None, None]
        moved = turned(key_bias, -phases) - key_bias
        varying = np.vecdot(moved @ (queries[:, :, :-1].mT @ queries[:, :, :-1]), moved)
        constant = np.vecdot(moved, queries[:, :, -1:]) + table
        return np.sqrt(np.mean(varying + constant**2, axis=2))


def read_biases(design: Design, scores: Scores, goal: float | None = None) -> Scores:
    """Returns the scores with the biases that they lacked or had only roughly.

    The `goal` is a relative error. By default it follows from the aim.
    """
    sphere = design.sphere
    heads, _, rank = scores.keys.shape
    queries_an_unknown = _SAMPLES_AN_UNKNOWN / (design.tokens - 1)
    for_a_table = math.ceil(queries_an_unknown * (scores.length + rank))
    count = for_a_table
    steer = scores.has_biases
    if not sphere.sampling.every_distance:  # So few samples must all be in sight.
        count = math.ceil(queries_an_unknown * (_SPOT_CHECKS + rank * scores.angles.any()))
        steer = True
    equations = _Equations.prior(scores)
    positions = scores.positions
    by_distance = np.zeros((heads, scores.length))
    asked = 0
    for done in range(_ROUNDS):
        guesses = np.minimum(by_distance, _MOST_GUESS) if steer else None
        samples = _ask(design, scores.but(positions=positions), count, guesses)
        equations = equations.plus(samples)
        positions, by_distance, excess = equations.solve(sphere.rng)
        # Steered tokens lie along the keys, and feel more of their errors than random ones do.
        in_sight = np.isfinite(samples.variance[..., :-1]).mean(axis=(0, 2))
        steer = steer or in_sight.min() < NEEDED or scores.but(positions=positions).has_biases
        sizes = np.maximum(scores.sizes[:, None], abs(positions.bias(np.arange(scores.length))))
        errors = np.max(by_distance / sizes, axis=1)
        asked += len(samples.q)
        count = max(
            asked if done < sphere.sampling.retries else count, for_a_table * positions.table.any()
        )
        # These queries are fresh, and go everywhere, so they also test the errors claimed so far.
        missed = np.maximum(excess, 1) * scores.errors / scores.sizes
        # Those errors would hide whatever was gained beyond half of them.
        is_enough = errors.max() <= max(goal or goal_for(sphere), missed.max() / 2)
        error = np.hypot(errors, missed).max()
        if is_enough or count > within_allowance(sphere, sphere.affordable, error, scores.length):
            break
    if np.any((excess > MISFIT_BOUND) & (missed > sphere.problem.tolerance)):
        raise Failure(
            Status.NOT_ATTENTION,
            "The heads were found on short sequences, but no bias by distance explains their "
            f"weights on long ones, which miss by {excess.max():.2g} times their noise. The "
            "black box treats long sequences differently, as top-k or sparse attention does. Give "
            "the Oracle a small max_length to recover it for short ones.",
        )
    return scores.but(positions=positions, errors=scores.sizes * np.hypot(errors, missed))


def _ask(design: Design, scores: Scores, count: int, guesses: np.ndarray | None) -> _Samples:
    """Asks mostly long sequences. Short ones, with no copy of q, tie in the distance 0.

    If there are `guesses` at the error of each head's bias by distance, the tokens are steered.
    """
    sphere = design.sphere
    heads, _, rank = scores.keys.shape
    unbiased = scores.but(positions=Positions(scores.angles).filled(heads, rank))
    shortest = design.tokens + 1
    middle = max(math.isqrt(scores.length * design.tokens), shortest)
    parts = []
    for length in sorted({shortest, middle, scores.length}):
        share = count if length == scores.length else math.ceil(count / 4)
        scattered = _scattered(sphere.rng, share, design.tokens, length)
        for part in chunks(share, length * heads * rank):
            distances = scattered[part]
            q = sphere.draw_shared(len(distances))
            x = tilted(q[:, None], sphere.draw(*distances.shape), design.sine)
            if guesses is not None:
                # With no copies it is q itself that may be out of sight, so the others go down.
                extra = guesses if length > shortest else -guesses
                x = _in_sight(scores, q, distances, length, extra).steer(x, step=BOLD)
            weights = design.reader.weights(x, q, places_at(distances, length))
            value, variance = design.reader.logs(weights)
            variance[variance > NOISE_BOUND**-2] = np.inf  # Most far weights may be only noise.
            if length > shortest:  # The copies of q lie at many distances.
                variance[..., -1] = np.inf
            distances = np.pad(distances, ((0, 0), (0, 1)))
            value -= unbiased.at(np.append(x, q[:, None], axis=1), q, distances)
            parts.append(_Samples(q, distances, value, variance + scores.errors[:, None] ** 2))
    return joined(parts)


def _in_sight(
    scores: Scores, q: np.ndarray, distances: np.ndarray, length: int, extra: np.ndarray
) -> Target:
    """Returns a target at which each query's tokens get even weights in one head, plus `extra`."""
    rows = np.arange(len(q))
    heads = rows % len(extra)
    target = Target.even(scores, q, distances, np.arange(length))
    vectors, wanted = (each[rows, 0, :, heads] for each in target)
    wanted = wanted - math.log(distances.shape[1]) + extra[heads[:, None], distances]
    limit = _MOST_STEERED * np.linalg.norm(vectors, axis=2)
    return Target(vectors[:, :, None], wanted.clip(-limit, limit)[..., None])


def _scattered(rng: np.random.Generator, count: int, tokens: int, length: int) -> np.ndarray:
    """Returns rows of different distances, which cover those from 1 to `length` − 1 evenly."""
    every = np.tile(np.arange(1, length), (count * tokens // (length - 1) + 1, 1))
    rows = np.sort(rng.permuted(every, axis=1).ravel()[: count * tokens].reshape(count, tokens))
    # Any that coincide are moved apart.
    steps = np.arange(tokens)
    return np.minimum(np.maximum.accumulate(rows - steps, axis=1), length - tokens) + steps
