"""A bound on errors that grow with the distance, such as a rotation too slow to have been seen.

Under rough answers no one score shows such an error. But it moves a score by Δ·aᵀG z, with a and z
the coordinates of the two tokens within the head. Each query gives a noisy estimate of G, and the
products of different queries' estimates give ‖G‖² without needing to know the noise.
"""

import math

import numpy as np
from scipy.special import logsumexp

from jax_extract.methods.stages.algebra import centred, chunks, shares
from jax_extract.methods.stages.design import Design
from jax_extract.methods.stages.effort import MOST_GROWTH
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.steering import Target, variety
from jax_extract.model.formula import softmax
from jax_extract.numerics.significance import SAFETY, Z_USUAL

_FIRST_SCORES = 512  # They show how many more the bound needs, to about 5%.


def with_drift(design: Design, scores: Scores) -> Scores:
    """Asks until such an error is shown to be within the tolerance, or claims all it may be."""
    sphere = design.sphere
    tolerance = sphere.problem.tolerance
    # A score errs as one over its token's weight, which is so many times smaller far from q.
    far_noise = design.noise * max(scores.length / (design.tokens + 2), 1)
    if SAFETY * Z_USUAL * 2**0.5 * far_noise <= tolerance:  # Two far scores would have shown it.
        return scores
    # The squared error that each head can still afford.
    room = (tolerance * scores.sizes) ** 2 - scores.errors**2
    tokens = math.isqrt(design.tokens * design.most_tokens)
    allowed = min(sphere.view.meter.spent, sphere.affordable)
    count = _FIRST_SCORES // tokens
    asked = 0
    parts = []
    for _ in range(1 + sphere.sampling.retries):
        sphere.view.require(count)
        # Mostly the longest sequences. Shorter ones serve heads that do not look so far.
        for length in (scores.length, scores.length, math.isqrt(scores.length * (tokens + 1))):
            bounds = np.linspace(1, length, tokens + 1).astype(int)
            for part in chunks(count // 3, length * scores.keys[:, 0].size):
                parts.append(_ask(design, scores, part.stop - part.start, bounds))
        asked += count
        total, squares, weight = map(sum, zip(*parts, strict=True))
        scale = (scores.length / np.where(weight > 0, weight, 1)) ** 2
        # ‖ΣG‖² − Σ‖G‖² keeps only the products of different queries, in which the noise averages 0.
        found = np.maximum(np.sum(total**2, axis=(1, 2)) - squares, 0) * scale
        margin = Z_USUAL * 2**0.5 * squares * scale / np.maximum(scores.ranks, 1)
        margin = np.where(weight > 0, margin, scores.sizes**2)
        if np.all(found + margin <= room) or np.any(found - margin > room) or asked >= allowed:
            break
        growth = np.max(2 * margin / np.maximum(room - found, room / Z_USUAL)).clip(1, MOST_GROWTH)
        count = math.ceil(min(asked * growth, allowed - asked + _FIRST_SCORES))
    claimed = np.where(found + margin <= room, np.maximum(found - margin, 0), found + margin)
    return scores.but(errors=np.sqrt(scores.errors**2 + claimed))


def _ask(design: Design, scores: Scores, count: int, bounds: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the sums of some queries' weighted estimates of G, their squares and their weights.

    Each token fills the stretch between two `bounds`, so that it has weight in any sequence.
    """
    every = np.arange(bounds[-1])
    q = design.sphere.draw(count)
    target = Target.even(scores, q, (bounds[None, :-1] + bounds[1:]) // 2, of_q=every[:1])
    x = target.tokens(q, design.sphere.draw(count, 1, len(bounds) - 1), design.sine)[:, 0]
    places = np.searchsorted(bounds, every[None, ::-1], "right")
    logs = design.reader.logs(design.reader.weights(x, q, places))
    own_share = variety(x)
    x = np.append(x, q[:, None], axis=1)

    # The log weight that the model gives each stretch, and the mean distance within it.
    expected, distances = np.empty((2, *logs.value.shape))
    for k, stretch in enumerate([*np.split(every, bounds)[1:-1], every[:1]]):
        own = scores.at(x[:, k : k + 1], q, stretch[None])
        expected[..., k] = logsumexp(own, axis=2)
        distances[..., k] = softmax(own) @ stretch
    weights = 1 / (logs.variance + own_share * scores.errors[:, None] ** 2)
    pulls = weights * distances * centred(logs.value - expected, weights, axis=2)
    a = (pulls @ x).swapaxes(0, 1) @ _orthonormal(scores.keys) * scores.dimensions**0.5
    z = scores.features(q) @ _orthonormal(scores.queries)
    weight = own_share * np.sum(distances**2 * weights * (1 - shares(weights, 2)), axis=(0, 2))
    return a.mT @ z, np.vecdot(np.vecdot(a, a), np.vecdot(z, z)), weight


def _orthonormal(factors: np.ndarray) -> np.ndarray:
    """Returns orthonormal columns for each head's factor, and zeros beyond its rank."""
    left, strengths, _ = np.linalg.svd(factors, full_matrices=False)
    return left * (strengths > np.finfo(np.float32).eps * strengths[:, :1])[:, None]
