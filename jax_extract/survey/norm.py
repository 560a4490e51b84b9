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

_TOKENS = 3  # Every output of each gives a curve of its own, so a few suffice.
_SMALLEST = 2.0**-25  # Such entries show an ε of 1e-15. The least in common use is 1e-12.
_CLEAR_OF_EPSILON = 32  # Tokens this many times √ε shrink an error in ε a thousandfold.


class FoundNorm(NamedTuple):
    """A norm, whether a residual goes round it, and the token size at which the heads show best."""

    norm: Norm
    residual: bool
    size: float


def find_norm(view: View, rng: np.random.Generator) -> FoundNorm | None:
    """Returns the norm, or None if there is none or the answers bend in some other way."""
    top = min(1.0, view.domain.room / HEADROOM)
    x = Norm("layer", 0.0)(rng.standard_normal((_TOKENS, 1, view.width)))
    sample = top * Norm("rms", 0.0)(rng.standard_normal((8, 1, view.width)))
    noise, _ = measure_noise(view, sample, view.ask(sample), rng)
    # Entries must stay clear of the dtype's subnormal numbers.
    least = max(_SMALLEST, 16 * float(ml_dtypes.finfo(view.box.dtype).smallest_normal))
    sizes = top / 2.0 ** np.arange(max(int(np.log2(top / least)), 4))

    def odd_parts(sizes: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        X = np.concatenate(np.multiply.outer(sizes, tokens))
        return view.but(odd=True).ask(X).reshape(len(sizes), -1) / 2

    odd = odd_parts(sizes[:3], x)
    bend = 2 * odd[2] - odd[1]  # This cancels S, and errs by √2.5 times the noise.
    if not rms(bend) + rms(2 * odd[1] - odd[0]) > NOISE_BOUND * noise:
        return None
    odd = np.concatenate([odd, odd_parts(sizes[3:], x)])
    without, with_residual = (_fit_curve(sizes, odd, residual) for residual in (False, True))
    residual = bool(without[0] > max(Z_USUAL * with_residual[0], noise / Z_USUAL))
    misfit, epsilon, parts = with_residual if residual else without
    if not misfit < min(NOISE_BOUND * noise, rms(bend) / NOISE_BOUND):
        return None

    # LayerNorm ignores a constant added to every entry. Under RMSNorm that may by chance change a
    # few answers little, but not as little as noise does.
    half, quarter = odd_parts(sizes[1:3], x + 1)
    centred = rms(2 * quarter - half - bend) < min(rms(bend) / (2 * Z_USUAL), MISFIT_BOUND * noise)
    size = top
    if residual:  # It adds rounding in proportion to the token, and the heads do not.
        size = max(rms(parts[0]) / rms(parts[1]), _CLEAR_OF_EPSILON * epsilon**0.5, sizes[-1])
    return FoundNorm(Norm("layer" if centred else "rms", epsilon), residual, min(size, top))


def _fit_curve(
    sizes: np.ndarray, odd: np.ndarray, residual: bool
) -> tuple[float, float, np.ndarray]:
    """Returns the RMS misfit, ε, and the rows L and perhaps S."""

    def fitted(epsilon: float) -> tuple[np.ndarray, np.ndarray]:
        curves = np.stack([sizes / np.sqrt(sizes**2 + epsilon), sizes][: 1 + residual], axis=1)
        parts = np.linalg.lstsq(curves, odd)[0]
        return parts, (curves @ parts - odd).ravel() / rms(odd)

    def misfit(epsilon: float) -> float:
        return rms(fitted(epsilon)[1]) * rms(odd)

    start = min(sizes**2, key=misfit)
    (ratio,) = scipy.optimize.least_squares(
        lambda ratio: fitted(start * abs(ratio[0]))[1], [1.0], method="lm", xtol=1e-15, ftol=1e-15
    ).x
    epsilon = float(start * abs(ratio))
    if epsilon <= sizes[-1] ** 2 and Z_USUAL * misfit(epsilon) >= misfit(0.0):
        epsilon = 0.0  # It is too small to measure.
    return misfit(epsilon), epsilon, fitted(epsilon)[0]
