"""Where and why a black box departs from a model that fits its ordinary inputs."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize

from jax_extract.checking.coverage import Coverage
from jax_extract.checking.judge import Answered, Judge
from jax_extract.checking.probes import SHORT_COUNTS
from jax_extract.common.status import Failure, Status
from jax_extract.engine.domain import Domain
from jax_extract.model import formula
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import norms
from jax_extract.survey.causes import length_effect
from jax_extract.survey.problem import Problem

_BELOW = 2.0  # A limit is put this many times under the smallest token that showed it.
_GRID = 48  # Levels of clipping to try before the best is refined: four an octave.
_SHORT = max(SHORT_COUNTS)


class Clip(NamedTuple):
    """Clipping that explains every miss. `radius` is the norm of the tokens that it spares."""

    radius: float
    words: str


def without_the_unanswered(coverage: Coverage, found: list[Answered]) -> Coverage:
    """No model is wrong where the black box gives no answer, so that only bounds the domain."""
    lost = [each.where(each.unanswered & each.missed) for each in found]
    if any(each.padded.any() for each in lost):
        answered = [each.where(~each.unanswered & ~each.padded) for each in found]
        largest = max(each.norms.max(initial=0) for each in answered)
        if any((each.padded & (each.norms <= largest)).any() for each in lost):
            coverage = dataclasses.replace(coverage, zeros=False)
    sizes = np.concatenate([each.norms[~each.padded] for each in lost])
    ordinary = coverage.usual * found[0].X.shape[2] ** 0.5
    if len(small := sizes[sizes < ordinary / _BELOW]):
        smallest = _BELOW * small.max() * coverage.usual / ordinary
        coverage = dataclasses.replace(coverage, smallest=max(coverage.smallest, smallest))
    if len(large := sizes[sizes >= ordinary / _BELOW]):
        reason = f"The black box overflows on, or refuses, a token of norm {large.min():.3g}."
        coverage = coverage.capped(large.min() / _BELOW, reason)
    return coverage


def narrowed(judge: Judge, coverage: Coverage, found: list[Answered]) -> Coverage | None:
    """A smaller domain without the misses, or None if it would lack ordinary inputs."""
    missed = _misses(found)
    if (shortest := missed[0].length) > LONG:
        holds = max([LONG, *(each.length for each in found if each.length < shortest)])
        # An error in positions grows by degrees, and is there well before it shows.
        holds = LONG if judge.model.positions else holds
        reason = f"The model does not hold on {shortest:,} tokens."
        return coverage.shortened(holds, reason)
    ordinary = coverage.usual * judge.model.width**0.5
    if clip := _clip(judge, found):
        capped = coverage.capped(clip.radius, f"The black box {clip.words}.")
        return capped if capped.is_capped_above_ordinary(judge.model.width) else None
    # A rough model shows a departure only once it is gross, which does not tell where it begins.
    if not judge.is_keen:
        return None
    smallest = min(each.norms.min() for each in missed)
    radius = _safe_norm(smallest, judge.model.width)
    reason = f"The model does not hold for some tokens of norm {smallest:.3g}."
    return coverage.capped(radius, reason) if radius >= ordinary else None


def _safe_norm(smallest: float, width: int) -> float:
    """A cap for a departure of unknown form, which no token under a norm of `smallest` showed.

    Random tokens with entries of size s reach as far along any one direction as a token of norm s
    can. So that norm is safe, whichever direction it is that matters.
    """
    return smallest / width**0.5 / _BELOW


def failure(problem: Problem, judge: Judge, found: list[Answered], error: float) -> Failure:
    """The true cause of misses that no narrower domain avoids."""
    missed = _misses(found)
    exposed = f"A model fits ordinary inputs to about {error:.0e}, so the weights are exposed."
    if all(each.padded.all() for each in missed):
        cause = (
            "But the black box treats zero tokens apart, as a padding mask does. Query it without "
            "the mask to recover it."
        )
    elif all(_has_repeats(each.X).all() for each in missed):
        cause = "But the black box treats repeated tokens apart, as merging or a penalty does."
    elif missed[0].length > _SHORT and not _is_by_size(found):
        holds = max(each.length for each in found if each.length < missed[0].length)
        effect = length_effect(problem.survey, holds, missed[0].length, problem.rng)
        effect.message = f"{exposed} {effect.message}"
        return effect
    else:
        cause = _by_size(judge, found)
    return Failure(Status.NOT_ATTENTION, f"{exposed} {cause}")


def _by_size(judge: Judge, found: list[Answered]) -> str:
    missed, heads = _misses(found), judge.model.attention
    smallest = min(each.norms.min() for each in missed)
    radius = _safe_norm(smallest, heads.width)
    if clip := _clip(judge, found):
        cause, radius = f"But the black box {clip.words}.", clip.radius
    elif missed[0].length > 1 and heads.heads:
        score = min(_largest_scores(judge, each.X).min() for each in missed)
        cause = (
            f"But the black box departs from it where scores differ by {score:.2g} or more, and "
            "never for a single token, as with clipped or capped scores."
        )
    elif not _is_by_size(found):
        return (
            f"But the black box departs from it on some small tokens, of norm {smallest:.2g}, as "
            "when it flushes or masks those."
        )
    else:
        cause = (
            f"But the black box has a nonlinearity that shows on some single tokens, from a norm "
            f"of {smallest:.3g}."
        )
    if heads.norm or not radius > 0:  # A norm undoes any cap on tokens.
        return cause
    return f"{cause} Give the Oracle max_token_norm={radius:.2g} to recover it for smaller tokens."


def _misses(found: list[Answered]) -> list[Answered]:
    """The shortest first."""
    return [each.where(each.missed) for each in found if each.missed.any()]


def _is_by_size(found: list[Answered]) -> bool:
    """Whether all misses are in the larger half of the sequences."""
    middle = np.median(np.concatenate([each.norms for each in found]))
    return all((each.norms >= middle).all() for each in _misses(found))


def _has_repeats(X: np.ndarray) -> np.ndarray:
    return np.array([len(np.unique(sequence, axis=0)) < len(sequence) for sequence in X])


def _largest_scores(judge: Judge, X: np.ndarray) -> np.ndarray:
    """For each sequence, how far apart any head's scores are."""
    heads = judge.model.attention
    scores = formula.scores(heads.score_factors, heads.normalised(X), heads.positions)
    scores = np.where(np.isfinite(scores), scores, 0)
    return np.ptp(scores, axis=2).max(axis=1)


def _clip(judge: Judge, found: list[Answered]) -> Clip | None:
    """The clipping, of tokens or of answers, with which the model explains all short sequences."""
    short = [each for each in found if each.length <= _SHORT]
    if not any(each.missed.any() for each in short):
        return None
    width = judge.model.width
    if level := _level(judge, short, lambda X, level: np.clip(X, -level, level)):
        return Clip(level, f"clips the entries of tokens at ±{level:.3g}")
    if level := _level(judge, short, _within_norm):
        return Clip(level, f"shrinks tokens to a norm of {level:.3g}")
    low = min(each.observed.min(initial=math.inf) for each in found)
    high = max(each.observed.max(initial=-math.inf) for each in found)
    for each in short:
        clipped = np.clip(judge.predict(each.X), low, high)
        if not judge.explains(each.X, each.observed, clipped).all():
            return None
    layer = judge.model.attention
    values, skip, offset = layer.value_factors, layer.skip_weights, layer.output_bias
    room = np.minimum(high - offset, offset - low)
    heads = np.linalg.norm(values.dense(), axis=1).sum(axis=0)
    if judge.model.norm:  # The heads see tokens of norm √width, whatever is sent.
        room, heads = room - heads * width**0.5, 0
    radius = np.min(room / (heads + norms(skip.T)))
    return Clip(float(radius), f"clips its answers to between {low:.3g} and {high:.3g}")


def _level(
    judge: Judge, short: list[Answered], clipped: Callable[[np.ndarray, float], np.ndarray]
) -> float | None:
    """The level at which this clipping of the tokens explains the answers, if any does."""
    missed = _misses(short)[0]

    def misfit(level: float) -> float:
        gaps = norms(judge.predict(clipped(missed.X, level)) - missed.observed)
        return float(np.mean(gaps))

    levels = missed.norms.min() * 2.0 ** (-np.arange(-1, _GRID + 1) / 4)
    best = 1 + int(np.argmin([misfit(level) for level in levels[1:-1]]))
    bounds = levels[best + 1], levels[best - 1]
    precision = {"xatol": np.finfo(float).eps * levels[best]}
    level = scipy.optimize.minimize_scalar(misfit, bounds=bounds, options=precision).x
    explained = (judge.explains(clipped(each.X, level), each.observed) for each in short)
    return float(level) if all(each.all() for each in explained) else None


def _within_norm(X: np.ndarray, level: float) -> np.ndarray:
    tokens = X.reshape(-1, 1, X.shape[2])
    return Domain(X.shape[2], level).shrink(tokens).reshape(X.shape)
