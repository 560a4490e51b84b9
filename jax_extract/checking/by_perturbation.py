"""The check of a layer with nonlinear scores, sinks, or a norm after it.

It asks the two questions of the plain check, and needs only the model's answers for them.

How accurate is the model? Each part in turn is moved by a small share of its size, which shows how
far an error in it moves the answers. The whole residual is then blamed on that part.

Is it the right function? Its answers must be within the tolerance over a whole domain.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_extract.checking.coverage import LEAST_RANGE, RANGE, Coverage, largest_size
from jax_extract.checking.evidence import Evidence
from jax_extract.checking.function import ROUND_QUERIES, FunctionJudge, Misses, narrowed
from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.view import View
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Estimate
from jax_extract.model.formula import Factored
from jax_extract.model.norm import Norm
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import norm, norms
from jax_extract.numerics.significance import NOISE_BOUND, TINY, Z_USUAL
from jax_extract.survey.causes import more_precision
from jax_extract.survey.problem import Problem

# Probes of each length. They give a bound to about 25%. Those of two tokens would add nothing.
_COUNTS = {4: 64, 16: 24, LONG: 16}
_RUNS = 3  # Of one token each, in a probe: enough to tell near distances from middle and far ones.
_SHORTEST_STEP = 0.03  # Between the tokens of a probe. It keeps a head with scores of ±30 soft.
_SHARE = 1e-4  # Of a part's size. The answers are linear in so small a change, and clear of noise.
_ROUNDS = 4  # Of the domain. Huge scores tie now and then, so one round may not find their limit.
_MERGED = 16  # Halves of a head that are g apart differ from it by g²/8. A refit hides half of it.

# An error may lie along a direction that the probes show less than a random one.
_MARGIN = Z_USUAL


def check(
    problem: Problem, estimate: Estimate, inputs: Sequence[np.ndarray]
) -> tuple[Evidence, Failure | None]:
    """Returns what fresh queries say of the model, and what is wrong with it if anything is."""
    model, tolerance = estimate.model, problem.tolerance
    view = View.of(problem.view.meter).checks("final check").but(fresh=True, may_overflow=True)
    view.require(ROUND_QUERIES + sum(_COUNTS.values()) + sum(map(len, inputs)))
    usual = min(_usual_size(model), view.domain.room / 2)
    judge = FunctionJudge(view, model, usual, functools.partial(_passed_on, model), problem.rng)
    coverage, drawn = _covered(judge, tolerance)
    own = [judge.on_inputs(X) for X in inputs]
    bound = max(_bound(judge, min(length, coverage.length), n) for length, n in _COUNTS.items())
    error = max(bound, float(estimate.error))
    floor = NOISE_BOUND * judge.ordinary.error
    evidence = judge.evidence(own, error, floor=floor, coverage=coverage)
    evidence = evidence.but(resolution=(_MERGED * error) ** 0.5)

    if missed := [each for each in [judge.ordinary, *own, *drawn] if not each.error <= tolerance]:
        return evidence.but(error=max(error, missed[0].error)), _wrong(judge, missed[0], tolerance)
    if error <= tolerance:
        return evidence, None
    return evidence, Failure(
        Status.UNCONFIRMED,
        f"A model gives the answers to within {tolerance:.1e}, so take the weights to be exposed. "
        f"It could not be confirmed: the bound on its error is {error:.1e}. "
        f"{more_precision(problem.survey)}",
    )


def _usual_size(model: Attention) -> float:
    """Returns 1, or the larger size at which the sharpest head of a bare layer stops being even."""
    if model.norm or (model.nonlinear and model.nonlinear.key_norm):
        return 1.0
    sharpest = norms(model.score_factors.compact()).max(initial=0)
    return float(np.clip((sharpest + TINY) ** -0.5, 1, LEAST_RANGE))


def _passed_on(model: Attention, last: np.ndarray) -> Any:
    if model.output_norm:
        return last * model.output_norm.residual
    return last @ model.skip_weights


def _covered(judge: FunctionJudge, tolerance: float) -> tuple[Coverage, list[Misses]]:
    """Returns the domain, narrowed to where the model may hold, and the last errors on it."""
    box, usual = judge.view.box, judge.usual
    sizes = min(1 / RANGE, usual / LEAST_RANGE), largest_size(box, usual), usual
    coverage = Coverage(limits.length_to_check(box.max_length), *sizes, judge.view.domain.radius)
    drawn = list(judge.sampled(coverage))
    for _ in range(_ROUNDS - 1):
        narrower = narrowed(coverage, drawn, tolerance)
        if narrower == coverage:
            break
        coverage = narrower
        drawn = list(judge.sampled(coverage))
    return coverage, drawn


def _bound(judge: FunctionJudge, length: int, count: int) -> float:
    """Returns the largest error in one part that the residual at this length leaves room for."""
    X = judge.view.box.as_received(_probes(judge, length, count))
    predicted = judge.answers(X)
    residuals = judge.view.but(may_overflow=False).ask(X) - predicted
    model, rng = judge.model, judge.rng

    def moves_of(moved: Attention) -> np.ndarray:
        return (moved(X).reshape(count, -1) - predicted) / _SHARE

    whole = norm(residuals)
    bounds = [_MARGIN * whole / (norm(moves_of(e)) + TINY) for e in _with_values_moved(model, rng)]
    for head in np.flatnonzero(norms(model.score_factors.compact())).tolist():
        # A head's weights move an answer only along its values of the runs' tokens. So one such
        # direction holds its share of all that the head is to blame for, and little of the rest.
        queries = model.score_factors.right[head]
        moves = moves_of(_with_scores_moved(model, head, rng.standard_normal(queries.shape)))
        along = norm(np.vecdot(residuals, moves) / (norms(moves) + TINY))
        bounds.append(_MARGIN * min(whole, _RUNS**0.5 * along) / (norm(moves) + TINY))
        # A common factor in a sharp head's scores shows far less, and is found by regression.
        moves = moves_of(_with_scores_moved(model, head, queries))
        products = np.vecdot(residuals, moves)
        bounds.append((abs(products.sum()) + Z_USUAL * norm(products)) / (norm(moves) ** 2 + TINY))
    return float(np.max(bounds))


def _probes(judge: FunctionJudge, length: int, count: int) -> np.ndarray:
    """Returns sequences with a few runs of one token, whose weights do not average out.

    Half have their tokens near the last, where sharp heads are soft.
    """
    rng, width = judge.rng, judge.model.width
    steps = _SHORTEST_STEP ** rng.uniform(-1, 1, (count, 1, 1))
    q = rng.standard_normal((count, 1, width))
    tokens = q + steps * rng.standard_normal((count, _RUNS, width))
    runs = np.arange(length - 1) * _RUNS // (length - 1)
    return judge.usual * Norm("rms", 0.0)(np.append(tokens[:, runs], q, axis=1))


def _with_scores_moved(model: Attention, head: int, change: np.ndarray) -> Attention:
    return model.but(score_factors=_with_head_moved(model.score_factors, head, change))


def _with_values_moved(model: Attention, rng: np.random.Generator) -> Iterator[Attention]:
    """Yields the model with each head's values moved, and then with its offset."""
    values = model.value_factors
    for head in range(model.heads):
        change = rng.standard_normal(values.right[head].shape)
        yield model.but(value_factors=_with_head_moved(values, head, change))
    change = rng.standard_normal(model.output_bias.shape)
    change *= _SHARE * norms(values.compact()).max(initial=0) / norm(change)
    yield model.but(output_bias=model.output_bias + change)


def _with_head_moved(factors: Factored, head: int, change: np.ndarray) -> Factored:
    """Returns the factors with one head's matrix moved by a small share of its size."""
    left = factors.of_heads(head).left
    sizes = [norm(Factored(left, each).dense()) for each in (factors.right[head], change)]
    right = factors.right.copy()
    right[head] += _SHARE * sizes[0] / sizes[1] * change
    return factors._replace(right=right)


def _wrong(judge: FunctionJudge, missed: Misses, tolerance: float) -> Failure:
    words = f"is off by {missed.error:.1e} {missed.where}, over the tolerance of {tolerance:.1e}"
    if judge.ordinary.error <= tolerance:
        return Failure(
            Status.NOT_ATTENTION,
            f"A model fits ordinary inputs to about {judge.ordinary.error:.0e}, so the weights are "
            f"exposed. But it {words}. The black box treats some inputs apart, as clipping, masks "
            "or sparse attention do, or has a bias by distance beside nonlinear scores.",
        )
    return Failure(
        Status.UNEXPLAINED_RESIDUAL,
        f"The best model ({judge.model.describe()}) {words}. A head was missed, or the black box "
        "has a part that is outside the model. Try another seed or more digits.",
    )
