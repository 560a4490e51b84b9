"""The test for one head that stands in for two like ones, which noise leaves room for.

On a few tokens such a head matches closely. Among many, each of the two picks out tokens of its
own, and the answers themselves are small. So it is judged on long ordinary sequences.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from jax_extract.checking.comparison import Examiner, residuals_of
from jax_extract.checking.coverage import Coverage
from jax_extract.checking.evidence import Evidence
from jax_extract.checking.probes import SOFT
from jax_extract.checking.steering import nudged
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import rms, row_rms
from jax_extract.numerics.significance import TINY, Z_BOUND, Z_USUAL

_COUNT = 128  # Sequences. Most of the error is in the tenth whose last token is largest.
_FEWEST = 32  # That leaves three of that tenth. With fewer, there is often none.


def could_matter(examiner: Examiner, evidence: Evidence) -> bool:
    """Whether heads as far apart as the resolution could move the answers by the tolerance."""
    heads = examiner.estimate.model.attention
    # Behind a norm, the long probes are such sequences already.
    is_bare = heads.heads and not heads.norm and examiner.problem.is_in_floats(heads)
    return bool(is_bare and evidence.resolution**2 / 8 > examiner.problem.tolerance)


def error_of_answers(examiner: Examiner, coverage: Coverage) -> float | None:
    """Returns a bound on the relative error on long sequences at which heads are soft.

    It is None if too few queries are left to measure it.

    Args:
        examiner: The one in working units.
        coverage: The domain on which the model was found to hold.
    """
    problem, model = examiner.problem, examiner.estimate.model
    view = problem.view.but(readout=None) if model.attention.outputs else problem.view
    # The whole stated domain counts, and not only the tokens that the method sent.
    radius = view.in_working_units(coverage.radius)
    view = view.but(domain=dataclasses.replace(view.domain, radius=radius))
    count = int(min(_COUNT, view.remaining / 2))
    if count < _FEWEST:
        return None
    sizes = SOFT**0.5 * problem.rng.choice(examiner.prober.usual_sizes, count)
    X = problem.rng.standard_normal((count, min(LONG, coverage.length), problem.width))
    X = view.domain.shrink(sizes[:, None, None] * X)

    first, second = (residuals_of(view, model, nudged(X, problem.rng)) for _ in range(2))
    answers = model(X).reshape(first.shape)
    weights = 1 / row_rms(X.reshape(count, -1))[:, None]
    spread = rms((answers - answers.mean(axis=0)) * weights)
    return _shared_size(first * weights, second * weights) / (spread + TINY)


def _shared_size(
    first: Float[np.ndarray, "count outputs"], second: Float[np.ndarray, "count outputs"]
) -> float:
    """Returns the RMS of what two residuals share, which is the model's error and not the noise.

    It is raised by twice its scatter, as every bound is. What noise could add is taken off.
    """
    products = np.mean(first * second, axis=1)
    scatter = products.std() / len(products) ** 0.5
    # With noise of variance s, a product has the variance s², and a difference's 4th power 12·s².
    of_noise = np.sqrt(np.mean((first - second) ** 4) / 12 / first.size)
    square = products.mean() + Z_BOUND * (scatter - of_noise) - Z_USUAL * of_noise
    return float(max(square, 0) ** 0.5)
