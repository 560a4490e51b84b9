"""Quick tests of identities that every attention layer obeys, whatever its weights."""

import numpy as np

from jax_extract.arithmetic import rms, to_exact
from jax_extract.engine.meter import Meter
from jax_extract.engine.survey import Survey
from jax_extract.status import Failure, Status

_SAMPLES = 6
_SLACK = 30
"""An identity fails when it is off by this many times the noise of one answer."""


def require_signal(
    meter: Meter, survey: Survey, tolerance: float, rng: np.random.Generator
) -> None:
    """Stop if the answers are too noisy for any model to pass the final check."""
    level = float(survey.relative_noise)
    if survey.relative_noise <= tolerance:
        return
    X = _sequences(meter, survey, 3, rng)
    if level > 0.3 and rms(meter.ask(X) - meter.ask(X)) > survey.noise / 3:
        raise Failure(
            Status.NOT_ATTENTION,
            "The black box is random: the same query gets unrelated answers. "
            "Turn off dropout and sampling.",
        )
    raise Failure(
        Status.INSUFFICIENT_PRECISION,
        f"The answers carry relative noise of {level:.1e}, so no model can be confirmed to "
        f"{tolerance:.1e}. Run the black box in higher precision, or raise the tolerance.",
    )


def require_attention(meter: Meter, survey: Survey, rng: np.random.Generator) -> None:
    """Stop, and say why, if the black box is plainly not an attention layer."""
    a, b = _sequences(meter, survey, 1, rng), _sequences(meter, survey, 1, rng)
    ends, middle = meter.ask(a) + meter.ask(b), meter.ask((a + b) / 2)
    if rms(ends / 2 - middle) > _SLACK * survey.noise:
        raise Failure(
            Status.NOT_ATTENTION,
            "The answer to one token is not linear in it, so the black box is normalised or has "
            "a nonlinearity. Leave LayerNorm out; for attention followed by a ReLU network, use "
            "extract_transformer.",
        )
    X = _sequences(meter, survey, 3, rng)
    answers = meter.ask(X)
    if rms(meter.ask(X[:, [1, 0, 2]]) - answers) > _SLACK * survey.noise:
        raise Failure(
            Status.NOT_ATTENTION,
            "The black box is position-dependent: swapping two earlier tokens changes its answer. "
            "Rotary positions, relative biases and masks are outside the model.",
        )
    if rms(meter.ask(X[:, [1, 2, 1, 2]]) - meter.ask(X[:, 1:])) > _SLACK * survey.noise:
        raise Failure(
            Status.NOT_ATTENTION,
            "Repeating every token changes the answer, so the black box does not take a softmax "
            "average over all tokens. Sinks, masks and unnormalised weights are outside the model.",
        )


def has_biases(meter: Meter, survey: Survey, rng: np.random.Generator) -> bool:
    """Whether there is an offset, a skip or a query bias. Without them f([u]) = 2 f([u, 0])."""
    u = _sequences(meter, survey, 1, rng)
    halved = meter.ask(np.concatenate([u, np.zeros_like(u)], axis=1))
    return bool(rms(meter.ask(u) / 2 - halved) > _SLACK * survey.noise)


def _sequences(meter: Meter, survey: Survey, length: int, rng: np.random.Generator) -> np.ndarray:
    X = meter.within_reach(survey.scale * rng.standard_normal((_SAMPLES, length, meter.width)))
    return X if meter.oracle.digits is None else to_exact(X)
