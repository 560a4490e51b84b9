"""Ways to make a black box's answers approximate: added noise, and rounding."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import mpmath
import numpy as np

from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import Real

# Within a run, its seed and its count of queries, so that a resumed run meets the same noise.
Draw: TypeAlias = tuple[int, int] | None

Distortion: TypeAlias = Callable[[np.ndarray, Draw], np.ndarray]
NoiseKind: TypeAlias = Literal["gaussian", "bounded"]


def added_noise(size: Real, kind: NoiseKind, relative: bool, seed: int) -> Distortion:
    """Adds fresh noise to each answer: normal with deviation `size`, or uniform within ±`size`."""
    if kind not in ("gaussian", "bounded"):
        raise ValueError(f"kind must be 'gaussian' or 'bounded', not {kind!r}")
    outside_runs = np.random.default_rng(seed)

    def distort(answers: np.ndarray, draw: Draw) -> np.ndarray:
        rng = outside_runs if draw is None else np.random.default_rng([seed, *draw, 1])
        shape = answers.shape
        unit = rng.standard_normal(shape) if kind == "gaussian" else rng.uniform(-1, 1, shape)
        noise = arithmetic.like(unit, answers) * arithmetic.like(size, answers)
        return answers + (noise * abs(answers) if relative else noise)

    return distort


def rounding_to_bits(bits: int) -> Distortion:
    """Rounds each answer to the nearest number with so many significant bits."""

    def distort(answers: np.ndarray, draw: Draw) -> np.ndarray:
        if arithmetic.is_exact(answers):
            return arithmetic.each(lambda answer: mpmath.mpf(answer, prec=bits), answers)
        fraction, exponent = np.frexp(answers)
        kept = min(bits, 53)
        return np.ldexp(np.round(np.ldexp(fraction, kept)), exponent - kept)

    return distort


def rounding_to_digits(digits: int) -> Distortion:
    """Rounds each answer to so many significant decimal digits, as printing it would."""

    def distort(answers: np.ndarray, draw: Draw) -> np.ndarray:
        if arithmetic.is_exact(answers):
            return arithmetic.each(lambda answer: mpmath.mpf(mpmath.nstr(answer, digits)), answers)
        return np.char.mod(f"%.{digits - 1}e", answers).astype(np.float64)

    return distort


def rounding_to_decimals(decimals: int) -> Distortion:
    """Rounds each answer to so many places after the point, as printing it would."""

    def distort(answers: np.ndarray, draw: Draw) -> np.ndarray:
        if arithmetic.is_exact(answers):
            scale = mpmath.mpf(10) ** decimals
            return arithmetic.each(lambda answer: mpmath.nint(answer * scale) / scale, answers)
        return np.char.mod(f"%.{decimals}f", answers).astype(np.float64)

    return distort
