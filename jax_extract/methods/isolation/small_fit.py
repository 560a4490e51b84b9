"""Fits a layer of width 3 or less, with an unknown number of heads, from random starts.

A head is added at a time until only noise is left. Most starts keep the best fit so far, so each
descent has only one head to find.
"""

import itertools
import operator

import numpy as np

from jax_extract.engine.store import Samples
from jax_extract.methods.refine.polish import Fitted, fit_heads
from jax_extract.model import canonical
from jax_extract.model.attention import Attention
from jax_extract.numerics.arithmetic import norm, norms, rms
from jax_extract.numerics.gauss_newton import Options
from jax_extract.numerics.significance import Z_RARE, Z_USUAL

_MOST_HEADS = 8  # Beyond these, a random start hardly ever succeeds.
_STARTS = 6  # For each number of heads.
_GROWN_STARTS = 4  # Those of them that keep the best fit so far.
_MIRRORED_STARTS = 4  # More for a pair (W, −W), after which one fit in forty still misses it.
_COPY_FACTORS = (-1.0, 0.4, 2.5)  # A head of a group is mirrored, weaker or stronger than another.
_FAINT = 0.1  # A new part starts this small, so that it does not undo the fit so far.
_SOFT_SHARE = 0.25  # The samples that lead a mirrored start: four for each of the pair's unknowns.
_SAME = 1.02  # Descents that end this near in misfit have found the same minimum.
_PROGRESS = 0.6  # If two more heads leave this share of the misfit, the residual is not attention.
_LOOSE = 0.01  # Only a head whose own error is over this can be spare.
_NO_WORSE = 1.5  # A fit that misses by less than this factor more without a head did not need it.

# A random start is far from any minimum, so the first step is damped.
_DESCENT = Options(steps=80, damping=1e-2)
_misfit = operator.attrgetter("misfit")


def add_heads(samples: Samples, scale: float, rng: np.random.Generator) -> list[Fitted]:
    """Returns the best fit for each number of heads, even if the last leaves more than noise."""
    width = samples.u.shape[1]

    def random_heads(count: int) -> Attention:
        """Draws heads with scores of about ±1 at the scale, a third of them from the bias."""
        W = rng.normal(0, scale**-2 / width, (count, width, width))
        v = rng.normal(0, rms(samples.answers) / rms(samples.u) / width**0.5, (count, width))
        w = rng.normal(0, 1 / (3 * scale * width**0.5), (count, width))
        return Attention(W, v, w=w, skip=-v.sum(axis=0))

    best = random_heads(0)
    misfits = [rms(samples.answers / samples.noise)]
    series: list[Fitted] = []
    while misfits[-1] >= Z_RARE and best.heads < _MOST_HEADS:
        fits = []
        for k in range(_STARTS):
            grown = _with_one_more(best, random_heads(1), rng if k % 2 else None)
            start = grown if k < _GROWN_STARTS else random_heads(best.heads + 1)
            fits.append(fit_heads(start, samples, _DESCENT))
            fit = min(fits, key=_misfit)
            # A misfit that three starts agree on is the least that so many heads can leave.
            if fit.misfit < Z_RARE or sum(each.misfit < _SAME * fit.misfit for each in fits) > 2:
                break
        for _ in range(_MIRRORED_STARTS):
            redrawn = _with_mirror_redrawn(fit.estimate.model, random_heads(1))
            if fit.misfit < Z_RARE or redrawn is None:
                break
            fit = min(fit, _descend_soft_first(redrawn, samples), key=_misfit)
        series.append(_pruned(fit, samples) if fit.misfit < Z_RARE else fit)
        best = fit.estimate.model
        misfits.append(fit.misfit)
        meaningless = sum(each.estimate.error > 1 for each in series[-2:]) == 2
        if meaningless or (len(misfits) > 3 and not fit.misfit < _PROGRESS * misfits[-3]):
            break
    return series


def _with_one_more(heads: Attention, new: Attention, rng: np.random.Generator | None) -> Attention:
    """Adds a faint head. With `rng`, it is a changed copy of a head that may really be a group."""
    scoring = new.scoring
    if heads.heads and rng:
        factor = rng.choice(_COPY_FACTORS)
        scoring = factor * heads.scoring[rng.integers(heads.heads)] + scoring * _FAINT / 2
    return canonical.joined(heads, Attention(scoring[..., :-1], _FAINT * new.v, w=scoring[..., -1]))


def _with_mirror_redrawn(heads: Attention, new: Attention) -> Attention | None:
    """Gives a pair (W, −W) the faint scores of ±`new`. Returns None if there is no such pair."""
    scoring = heads.scoring.copy()
    for g, h in itertools.combinations(range(heads.heads), 2):
        if Z_USUAL * norm(scoring[g] + scoring[h]) < norm(scoring[g]):
            scoring[[g, h]] = np.multiply.outer([_FAINT, -_FAINT], new.scoring[0])
            return canonical.replace(heads, W=scoring[..., :-1], w=scoring[..., -1])
    return None


def _descend_soft_first(start: Attention, samples: Samples) -> Fitted:
    """Descends on the samples with small scores, and then on all.

    A pair (W, v) and (−W, v) shows only the size of each score. No descent can change the sign of
    a large score, while a small one enters smoothly, by its square.
    """
    squares = (norms(samples.u) * norms(samples.q)) ** 2
    soft = samples._replace(noise=samples.noise * (1 + squares / np.quantile(squares, _SOFT_SHARE)))
    return fit_heads(fit_heads(start, soft, _DESCENT).estimate.model, samples, _DESCENT)


def _pruned(fit: Fitted, samples: Samples) -> Fitted:
    """Drops any head that the fit can do without: it was a copy, or had no value."""
    model = fit.estimate.model
    for h in np.flatnonzero(~(fit.estimate.head_errors < _LOOSE)) if model.heads > 1 else ():
        rest = model.of_heads(np.arange(model.heads) != h)
        smaller = fit_heads(
            canonical.replace(rest, skip=model.skip + model.v[h]), samples, _DESCENT
        )
        if smaller.misfit < _NO_WORSE * fit.misfit:
            return _pruned(smaller, samples)
    return fit
