"""Whether a norm stands in front of the layer, which one, and its ε.

For a centred token x whose entries have an RMS of 1, the odd part of the one-token answer is

    (f([t·x]) − f([−t·x]))/2 = t·S + t/√(t² + ε)·L

where S comes from a residual connection and L from the heads. With no norm it is proportional to t.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import scipy.optimize

from jax_extract.engine.view import View
from jax_extract.model.norm import Norm
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, Z_USUAL
from jax_extract.survey.noise import HEADROOM, measure_noise

_TOKENS = 3
"""Every output of each gives a curve of its own, so a few suffice."""

_SMALLEST = 2.0**-25
"""Entries of this size show an ε of 1e-15, under the 1e-12 that is the least in common use."""

_CLEAR_OF_EPSILON = 32
"""Tokens this many times √ε feel an error in ε a thousand times less than it is."""


class Front(NamedTuple):
    """`size` is the RMS of a token's entries at which the heads show best."""

    norm: Norm
    residual: bool
    size: float


def find_norm(view: View, rng: np.random.Generator) -> Front | None:
    """None if there is no norm, or if the answers bend in some other way."""
    top = min(1.0, view.domain.room / HEADROOM)
    x = Norm("layer", 0.0)(rng.standard_normal((_TOKENS, 1, view.width)))

    def odd_parts(sizes: np.ndarray, tokens: np.ndarray = x) -> np.ndarray:
        X = np.multiply.outer(sizes, tokens).reshape(-1, 1, view.width)
        plus, minus = view.ask_each(X, -X)
        return (plus - minus).reshape(len(sizes), -1) / 2

    sample = top * Norm("rms", 0.0)(rng.standard_normal((8, 1, view.width)))
    answers = view.ask(sample)
    noise = max(measure_noise(view, sample, answers, rng).size, view.box.epsilon * rms(answers))
    # Entries must stay clear of the dtype's subnormal numbers.
    least = max(_SMALLEST, 16 * float(ml_dtypes.finfo(view.box.dtype).smallest_normal))
    sizes = top / 2.0 ** np.arange(max(int(np.log2(top / least)), 4))
    odd = odd_parts(sizes[:3])
    # This cancels S, and errs by √2.5 times the noise.
    if not rms(bend := 2 * odd[2] - odd[1]) + rms(2 * odd[1] - odd[0]) > NOISE_BOUND * noise:
        return None
    odd = np.concatenate([odd, odd_parts(sizes[3:])])
    epsilon, parts, misfit = _fit_curve(sizes, odd, residual=False)
    with_residual = _fit_curve(sizes, odd, residual=True)
    if residual := bool(misfit > max(Z_USUAL * with_residual[2], noise / Z_USUAL)):
        epsilon, parts, misfit = with_residual
    if not misfit < min(NOISE_BOUND * noise, rms(bend) / NOISE_BOUND):
        return None
    half, quarter = odd_parts(sizes[1:3], x + 1)
    # Under RMSNorm a shift may by chance change a few answers little, but not as little as noise.
    unmoved = rms(2 * quarter - half - bend) < min(rms(bend) / (2 * Z_USUAL), MISFIT_BOUND * noise)
    kind = "layer" if unmoved else "rms"
    # A residual connection adds rounding in proportion to the token, and the heads do not.
    wanted = max(rms(parts[0]) / rms(parts[1]), _CLEAR_OF_EPSILON * epsilon**0.5) if residual else 1
    return Front(Norm(kind, epsilon), residual, min(top, max(wanted, sizes[-1])))


def _fit_curve(
    sizes: np.ndarray, odd: np.ndarray, residual: bool
) -> tuple[float, np.ndarray, float]:
    """ε, the rows L and perhaps S, and the RMS misfit."""

    def fitted(epsilon: float) -> tuple[np.ndarray, np.ndarray]:
        curves = np.stack([sizes / np.sqrt(sizes**2 + epsilon), sizes][: 1 + residual], axis=1)
        parts = np.linalg.lstsq(curves, odd)[0]
        return parts, (curves @ parts - odd).ravel() / rms(odd)

    def misfit(epsilon: float) -> float:
        return rms(fitted(epsilon)[1]) * rms(odd)

    start = min(sizes**2, key=misfit)
    ratio = scipy.optimize.least_squares(
        lambda ratio: fitted(start * abs(ratio[0]))[1], [1.0], method="lm", xtol=1e-15, ftol=1e-15
    ).x[0]
    epsilon = float(start * abs(ratio))
    epsilon = (
        epsilon if Z_USUAL * misfit(epsilon) < misfit(0.0) or epsilon > sizes[-1] ** 2 else 0.0
    )
    return epsilon, fitted(epsilon)[0], misfit(epsilon)
