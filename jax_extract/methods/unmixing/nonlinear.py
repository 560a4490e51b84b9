"""Scores that are not bilinear, read once the values are known.

1. At the distance 1 no rotation shows. There many tokens x are asked before a few q, and a few x
   before many q. Each form of the scores is fitted to those, and the simplest that fits wins.
2. That fixes every token's normalised key and query. At any other distance the score is bilinear in
   those, once the cap is undone. Regressions give its matrix, and `RotaryHead` the rotation.
3. If that leaves more than noise, all factors are fitted to all the tables.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.algebra import shares, stacked, with_one
from jax_extract.methods.stages.design import Design
from jax_extract.methods.stages.effort import Measured
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.positions.rotary import RotaryHead, best_stride
from jax_extract.methods.stages.weights import Reader
from jax_extract.methods.unmixing.divisors import are_too_few, ask_more, with_divisors
from jax_extract.methods.unmixing.score_fit import NEAREST, Factors, Form, Table, TableMisses
from jax_extract.methods.unmixing.score_start import singular_vectors, start_of
from jax_extract.model.nonlinear import HeadNorm, NonlinearScores
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.gauss_newton import Evaluation, Options, solve
from jax_extract.numerics.regression import regress
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN, TINY

_MANY = 3  # Tokens for each dimension. The start's error is then 0.7 of the divisors' spread.
_FEW = 2  # Tokens for each dimension of a head, so that some may be lost in the noise.
_CANDIDATES = 1.5  # For each q. In random layers, under a tenth hide their tokens.
_TRIAL_TOKENS = 3  # Their median shows whether a q hides them all.
_NEAR_CAP = 1 - 1e-6  # A noisy score may lie beyond the cap, and is taken to be this share of it.
_DESCENT = Options(steps=80, damping=1e-2, least_gain=0.01, most_dense=0, cg_tolerance=1e-2)
_FINISH = Options(steps=12, damping=1e-9, least_gain=0.2, most_dense=0)
# Algebra weighs all scores alike, and so misses by twice what a fit would.
_EXACT = 2 * NOISE_MARGIN
_NEAR = 0.1  # An ε explains no more than this share of the scores.


class _Fit(NamedTuple):
    """A form, its factors, and their RMS miss in units of the noise."""

    form: Form
    factors: Factors
    misfit: float

    @classmethod
    def at(cls, form: Form, factors: Any, tables: tuple[Table, ...]) -> "_Fit":
        return cls(form, factors, rms(TableMisses(form, tables).residuals(factors)))

    @classmethod
    def of(cls, form: Form, found: Evaluation) -> "_Fit":
        return cls(form, found.point, rms(found.residuals))


def read_nonlinear(design: Design, rotary: bool, length: int) -> tuple[Scores, NonlinearScores]:
    """Returns the scores' bilinear part, and the rest as it acts on the tokens that heads see."""
    design = design.during("tables")
    sphere = design.sphere
    size = int(design.reader.ranks.max())
    few = _FEW * size + sphere.sampling.spare
    x = sphere.draw(max(_MANY * len(sphere.basis), few))
    q = _clearest(design.reader, x[:_TRIAL_TOKENS], len(x))
    tall = Table.ask(design.reader, x, q[:few], NEAREST)
    wide = Table.ask(design.reader, x[:few], q, NEAREST)
    fit = _simplest(design.reader, tall, wide)
    errors = fit.misfit * np.mean(tall.precisions.reshape(len(tall.logits), -1), axis=1) ** -0.5
    if rotary:
        design = design.during("distances")
        factors, turning, errors = _with_rotation(design, fit, x[:few], q[:few], length)
        tables = tall, wide, *turning
        fit = _Fit.at(fit.form, factors, tables)
        if fit.misfit > _EXACT:
            objective = TableMisses(fit.form, tables)
            fit = _Fit.of(fit.form, solve(objective, factors, _FINISH, _is_noise))
    return _parts(design, fit, errors, length)


def _clearest(reader: Reader, x: np.ndarray, count: int) -> np.ndarray:
    """Returns last tokens that leave these x most in sight, the clearest first.

    A q that some head attends to itself would hide a whole column of a table.
    """
    q = reader.sphere.draw(math.ceil(_CANDIDATES * count))
    precisions = np.median(Table.ask(reader, x, q, NEAREST).precisions[:, 0, 0], axis=1)
    worst = np.min(precisions / (precisions.max(axis=1, keepdims=True) + TINY), axis=0)
    return q[np.argsort(-worst, kind="stable")[:count]]


def _is_noise(misfits: list[float]) -> bool:
    """Whether a descent has reached the noise, and no longer gains fast."""
    return misfits[-1] < NOISE_BOUND and 2 * misfits[-1] > misfits[-2]


def _simplest(reader: Reader, tall: Table, wide: Table) -> _Fit:
    """Returns the first form that fits. Of equally simple ones, the most promising goes first."""
    tables = tall, wide
    heads = len(tall.logits)
    poolings = np.eye(heads), np.full((heads, heads), 1 / heads), np.zeros((heads, heads))
    # A form with no norms is that of a cap.
    forms = [Form(pooling, float(not pooling.any())) for pooling in poolings]
    vectors = singular_vectors(tall, wide, int(reader.ranks.max()))
    starts = [(form, start_of(reader, form, tall, wide, *vectors)) for form in forms]
    single = sorted((_Fit.at(*each, tables) for each in starts if each[1]), key=lambda f: f.misfit)
    double = [e._replace(form=Form(e.form.pooling, 1.0)) for e in single if e.form.pooling.any()]
    least = math.inf
    for start in single + double:
        fit = _descended(start, tables)
        least = min(least, fit.misfit)
        if fit.misfit < NOISE_BOUND and (fit.factors.curvature > 0 or not fit.form.is_capped):
            return fit if fit is start else _for_all_tokens(reader, fit, tall)
    raise Failure(
        Status.NOT_ATTENTION,
        "The heads and their values were found, but their scores are not bilinear in the tokens. "
        "Neither a cap by tanh nor RMSNorm on queries and keys explains them: the best misses by "
        f"{least:.2g} times their noise. Clipped scores and top-k are outside the model.",
    )


def _for_all_tokens(reader: Reader, fit: _Fit, tall: Table) -> _Fit:
    """Returns a fit whose norms hold beyond the tables, where a descent may have left them open."""
    form, factors, _ = fit
    if not are_too_few(form, factors, tall):
        return fit
    of_x, of_q = factors.divisors(form, tall)
    found = with_divisors(form, factors, *ask_more(reader, form, factors, tall, of_x, of_q))
    return fit._replace(factors=found)


def _descended(start: _Fit, tables: tuple[Table, ...]) -> _Fit:
    """Returns the nearest minimum. Each ε is let go only once little else is left."""
    if start.misfit < _EXACT:
        return start
    form = start.form
    factors = start.factors._replace(epsilons=start.factors.epsilons.clip(0))
    fit = _Fit.of(form, solve(TableMisses(form, tables), factors, _DESCENT, _is_noise))
    signal = rms(tables[0].less_constants(tables[0].logits) * tables[0].precisions ** 0.5)
    if not (form.pooling.any() and 1 < fit.misfit < _NEAR * signal):
        return fit
    form = form._replace(has_epsilons=1.0)
    return _Fit.of(form, solve(TableMisses(form, tables), fit.factors, _FINISH, _is_noise))


def _with_rotation(
    design: Design, fit: _Fit, x: np.ndarray, q: np.ndarray, length: int
) -> tuple[Factors, list[Table], np.ndarray]:
    """Returns the factors with their rotation, the tables that show it, and the scores' errors."""
    sampling = design.sphere.sampling
    heads = [RotaryHead(most_rank=each.shape[1]) for each in fit.factors.keys]
    tables = []

    def with_reading(distances: np.ndarray) -> list[RotaryHead]:
        tables.append(Table.ask(design.reader, x, q, _in_sets(distances, design.most_tokens)))
        matrices = _matrices(fit, tables[-1], distances)
        return [head.plus(distances, matrices.at(h)) for h, head in enumerate(heads)]

    heads = with_reading(np.arange(1, min(1 + sampling.near, length)))
    if length > 2 * sampling.near:
        stride = best_stride(heads, max((length - 2) // (sampling.far - 1), 2))
        heads = with_reading(np.arange(1, length, stride)[: sampling.far])
    heads = [head.with_fewest_turning() for head in heads]
    left, right, angles = map(stacked, zip(*(head.rotation for head in heads), strict=True))
    factors = fit.factors._replace(left=left, right=right[:, :-1], angles=angles)
    return factors, tables, np.array([head.error(length) for head in heads])


def _in_sets(distances: np.ndarray, tokens: int) -> np.ndarray:
    """Shares the distances among sets that all start with the first, whose scores are known."""
    others = min(tokens, len(distances)) - 1
    starts = np.arange(1, len(distances), others).clip(max=len(distances) - others)
    return distances[np.pad(starts[:, None] + np.arange(others), ((0, 0), (1, 0)))]


def _matrices(fit: _Fit, table: Table, distances: np.ndarray) -> Measured:
    """Returns the matrix between k and z at each distance, as `RotaryHead` takes them."""
    known = fit.factors.scores(fit.form, table._replace(distances=table.distances[:, :1]))
    gaps = known - table.logits[:, :, :1]
    scores = table.logits + np.sum(shares(table.precisions[:, :, :1], 3) * gaps, 3, keepdims=True)
    precisions = table.precisions
    if fit.form.is_capped:
        cap = fit.factors.curvature**-0.5
        of_cap = (scores / cap).clip(-_NEAR_CAP, _NEAR_CAP)
        scores, precisions = cap * np.arctanh(of_cap), precisions * (1 - of_cap**2) ** 2

    k, z = fit.factors.projections(fit.form, table)
    matrices, variances = [], []
    for distance in distances:
        at = (slice(None), *np.argwhere(table.distances == distance)[0])
        columns = regress(with_one(k)[:, None], scores[at].mT, 1 / precisions[at].mT)
        found = regress(z, columns.solution[..., :-1], columns.variances[..., :-1].sum(axis=2))
        excess = found.misfit.sum(axis=1) / (z.shape[1] - z.shape[2])
        matrices.append(np.pad(found.solution.mT, ((0, 0), (0, 0), (0, 1))))
        variances.append(found.variances.sum(axis=1) * np.maximum(excess, 1) + TINY)
    return Measured(np.stack(matrices, axis=1), np.stack(variances, axis=1))


def _parts(
    design: Design, fit: _Fit, errors: np.ndarray, length: int
) -> tuple[Scores, NonlinearScores]:
    """Splits the factors into the form that the other stages use, and the rest."""
    sphere, factors, pooling = design.sphere, fit.factors, fit.form.pooling
    root = len(sphere.basis) ** 0.5
    # Behind LayerNorm tokens have no mean, so the fit leaves the weights on it to chance.
    onto_sphere = np.pad(sphere.basis.T @ sphere.basis, (0, 1))
    onto_sphere[-1, -1] = 1
    keys, queries = onto_sphere @ factors.keys, onto_sphere @ factors.queries
    turning_keys = keys @ factors.left
    scores = Scores.unbiased(root * turning_keys[:, :-1], queries @ factors.right, errors, length)
    positions = scores.positions.but(angles=factors.angles)
    scores = scores.but(positions=positions, dimensions=len(sphere.basis))

    def norm_of(projection: np.ndarray, epsilons: np.ndarray) -> HeadNorm | None:
        if not pooling.any():
            return None
        if np.all(pooling > 0):
            projection, epsilons = np.hstack([*projection])[None], epsilons.mean(keepdims=True)
        units = np.append(np.full(sphere.view.width, root / sphere.seen_radius), 1)
        return HeadNorm(projection * units[:, None] / projection.shape[2] ** 0.5, epsilons)

    cap = float(factors.curvature**-0.5) if fit.form.is_capped else None
    norms = map(norm_of, (keys, queries), factors.epsilons)
    return scores, NonlinearScores(turning_keys[:, -1], *norms, cap)  # type: ignore[arg-type,call-arg]
