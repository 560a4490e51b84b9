"""Names the true cause of a failure, since a model's owner judges a defence by it.

Some causes show in the survey, and stop a run at once. Others are sought only after a failure,
with a few more queries.
"""

import contextlib
import math

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.engine.magnified import Magnified
from jax_extract.model.norm import NORM_NAMES
from jax_extract.numerics.arithmetic import Real, rms, row_rms
from jax_extract.numerics.significance import NOISE_BOUND, Z_USUAL
from jax_extract.survey.cap import find_bend
from jax_extract.survey.identities import Traits, find_window
from jax_extract.survey.noise import WIDE_MARGIN
from jax_extract.survey.survey import Survey

_BEYOND_ROUNDING = 1e-5  # Of the spread. A GPU's float32 varies from call to call by less.
_UNRELATED = 0.3  # Repeats that differ by this share of the spread have next to nothing in common.
_ERRATIC = 1 / WIDE_MARGIN  # Of the spread. A smaller scatter is noise, whatever its cause.
_FLOAT32 = 2.0**-24  # Its unit roundoff.

# The endings that could have several causes.
_VAGUE = (Status.NOT_ATTENTION, Status.INSUFFICIENT_PRECISION, Status.UNEXPLAINED_RESIDUAL)

_READERS = (
    "Unmixing reads that from all of the layer's outputs, and IsolationByValue from one number, in "
    "float32 or better."
)
_AVERAGING = (
    "Averaging more answers can get past that: give a large max_queries, or raise the tolerance."
)

_DROPOUT_QUERIES = 4096  # At a rate of 0.1% on a single output, none is hit once in sixty.
_BADLY = 1e-2  # Of the spread. Drift and rounding change answers by less from call to call.
_MOST_HIT = 0.9  # Where nearly all answers change, dropout cannot be told from added noise.


class _NotAttention(Failure):
    """The black box is outside the model."""

    def __init__(self, message: str) -> None:
        super().__init__(Status.NOT_ATTENTION, message)


class BeyondTheNoise(Failure):
    """A model fits ordinary inputs, and misses others by more than the noise explains."""

    def __init__(self, message: str) -> None:
        super().__init__(Status.UNEXPLAINED_RESIDUAL, message)


class NotOneLayer(_NotAttention):
    """The black box computes more than one attention layer does, and may be a whole model."""


class Ordered(_NotAttention):
    """A method that reads no positions has found some."""


def require_attention(measured: Survey, traits: Traits, rng: np.random.Generator) -> None:
    """Raises a `Failure` that says why, if the black box is plainly not a bare attention layer."""
    if traits.averages and traits.norm:
        raise _NotAttention(
            f"The black box is normalised: as behind {NORM_NAMES[traits.norm]}, the size of a "
            f"token does not reach it. {_READERS} Or query the attention sub-layer alone."
        )
    require_softmax(traits, behind_norm=False)
    if traits.ordered:
        raise _window(measured, 3, rng) or _NotAttention(
            "The black box is position-dependent: swapping two earlier tokens changes its answer, "
            f"as with rotary positions or a relative bias. {_READERS}"
        )


def require_softmax(traits: Traits, behind_norm: bool) -> None:
    """Raises unless answers are averages of something linear in the tokens, or in their norm's."""
    if not traits.averages:
        raise NotOneLayer(
            "Repeating a token changes the answer, so the black box is not just a softmax average. "
            "Unnormalised weights and embeddings of position are outside the model. Attention "
            "sinks are read only by Unmixing, from six outputs a head in float32 or better, and "
            "with no norm after the layer."
        )
    if traits.norm and not behind_norm:
        raise NotOneLayer(
            "The black box is normalised, but not as by LayerNorm or RMSNorm in front of attention "
            "alone. Something nonlinear may follow it, such as an MLP or another norm."
        )
    if not (traits.linear or behind_norm):
        raise NotOneLayer(
            "The answer to one token is not linear in it, so the black box has a nonlinearity, or "
            "clips tokens or answers of ordinary size. For attention followed by a ReLU network, "
            "use extract_transformer."
        )


def require_signal(measured: Survey, tolerance: float, averaging: float) -> None:
    """Raises if the answers are too noisy for any model to pass the check."""
    if measured.relative_noise > averaging * tolerance:
        raise Failure(
            Status.INSUFFICIENT_PRECISION,
            f"The answers carry relative noise of {float(measured.relative_noise):.1e}, so no "
            f"model can be confirmed to {tolerance:.1e}. {more_precision(measured)}",
        )


def more_precision(measured: Survey) -> str:
    """Returns advice for answers that are too rough."""
    if hides_float32(measured):
        return (
            "The black box takes float64, but its answers are as rough as float32's. Some part of "
            "it may compute in that, as Llama's norm does in `transformers`. Run that part in "
            "float64, or raise the tolerance."
        )
    return "Run the black box in higher precision, or raise the tolerance."


def hides_float32(measured: Survey) -> bool:
    """Returns whether a black box that takes float64 has about the rounding of float32."""
    view = measured.view
    # A magnified view's answers are small parts of a stream that is as large as its tokens.
    size = view.token_size if isinstance(view, Magnified) else rms(measured.answers)
    alike = _FLOAT32 / WIDE_MARGIN < measured.noise / (size or 1) < _FLOAT32 * WIDE_MARGIN
    return bool(view.box.dtype == "float64" and alike and not measured.rounded)


def length_effect(measured: Survey, holds: int, fails: int, rng: np.random.Generator) -> Failure:
    """Returns the failure of a black box that is attention at one length, and not at a greater."""
    return _window(measured, fails, rng) or _NotAttention(
        f"The black box matches attention on up to {holds} tokens, and not on {fails}. It treats "
        "long sequences differently, as top-k, sparse or chunked attention does, or padding to a "
        f"bucket. Give the Oracle max_length={holds} to recover it for sequences of up to that "
        "length."
    )


def true_cause(measured: Survey, failure: Failure, rng: np.random.Generator) -> Failure:
    """Returns what lies behind a failure that could have several causes, or else the failure."""
    found = None
    with contextlib.suppress(Failure):  # With no budget left, the first account stands.
        if failure.status in _VAGUE:
            found = _unsteadiness(measured, failure, rng)
        if failure.status in _VAGUE and failure.status is not Status.NOT_ATTENTION:
            found = found or _coarseness(measured, failure, rng) or _two_tokens_only(measured)
    return found or failure


def _window(measured: Survey, length: int, rng: np.random.Generator) -> Failure | None:
    # Behind a norm no token is large enough to tell a window from top-k.
    window = None if measured.norm else find_window(measured, length, rng)
    if window is None:
        return None
    return Ordered(
        f"The black box attends only to its last {window} tokens: it has a sliding window. Give "
        f"the Oracle max_length={window} to recover it for sequences of up to that length."
    )


def _unsteadiness(measured: Survey, failure: Failure, rng: np.random.Generator) -> Failure | None:
    """Asks the survey's sample again: twice as it was, and once in a batch with other sequences."""
    view = measured.view
    spread = measured.spread or measured.noise
    half = len(measured.sample) // 2
    second = view.ask(measured.sample)
    third = view.ask(measured.sample)
    others = view.domain.draw(rng, measured.scale, half, 3)
    among_others = view.ask(np.concatenate([others, measured.sample[:half]]))[half:]
    scatter = rms(second - third) / 2**0.5
    drift = _usual_change(second, measured.answers)
    mixing = _usual_change(third[:half], among_others)
    # Each call of a drifting black box moves on a little, and the whole run moved it far.
    if drift > Z_USUAL * max(scatter, measured.noise):
        return _NotAttention(
            f"The black box drifts: the same query is now answered differently, by "
            f"{float(drift / spread):.0e} of the answers' spread. Freeze its weights and its state."
        )
    # Another batch may be rounded differently, so it takes more than the noise to show mixing.
    if mixing > max(NOISE_BOUND * scatter, min(NOISE_BOUND * measured.noise, spread / NOISE_BOUND)):
        return _NotAttention(
            "An answer depends on the rest of its batch. The function must take [batch, length, "
            "width]: in PyTorch, set batch_first=True, and put batch norm in evaluation mode."
        )
    share = float(scatter / spread)
    has_cause = failure.status is Status.NOT_ATTENTION or isinstance(failure, BeyondTheNoise)
    matters = share > _BEYOND_ROUNDING and not has_cause
    if not (matters or scatter > Z_USUAL * measured.noise):
        return None
    # Dropout spares some answers entirely, which added noise never does.
    erratic = share > (_ERRATIC if (second == third).all(axis=1).any() else _UNRELATED)
    return Failure(
        Status.NOT_ATTENTION if erratic else Status.INSUFFICIENT_PRECISION,
        f"The black box is random: the same query gets different answers, by {share:.0e} of their "
        "spread, as with dropout, sampling or added noise. "
        + (_AVERAGING if share < _UNRELATED else "Turn those off to recover it."),
    )


def _usual_change(first: np.ndarray, second: np.ndarray) -> Real:
    """Returns the median error of one answer, which a rare glitch of the noise does not move."""
    return np.median(row_rms(first - second)) / 2**0.5


def _coarseness(measured: Survey, failure: Failure, rng: np.random.Generator) -> Failure | None:
    """Names rounding or clipping."""
    if measured.rounded:
        return Failure(
            Status.INSUFFICIENT_PRECISION,
            f"The answers are rounded, or the tokens are: they move in steps of about "
            f"{float(measured.noise) * 12**0.5:.0e}, which is noise of "
            f"{float(measured.relative_noise or 1):.0e} of their spread. {failure.message}",
        )
    if measured.cap < math.inf and (bend := find_bend(measured, rng)) < math.inf:
        return Failure(
            failure.status,
            f"The answer to one token stops being linear in it from a norm of about {bend:.2g}, as "
            "when the black box clips or overflows. Give the Oracle "
            f"max_token_norm={bend / 2:.2g} to recover it for smaller tokens.",
        )
    return None


def _two_tokens_only(measured: Survey) -> Failure | None:
    """Names a window of two tokens, under which every method's first steps give nonsense."""
    three, two, one = measured.view.ask_each(*(measured.sample[:, -n:] for n in (3, 2, 1)))
    # Noise can hide the third token too, but then it nearly hides the second.
    if not rms(three - two) <= NOISE_BOUND * measured.noise < rms(two - one) / NOISE_BOUND:
        return None
    return Ordered(
        "The black box attends only to its last 2 tokens: it has a sliding window. So few do not "
        "determine the heads."
    )


def find_dropout(measured: Survey) -> Failure | None:
    """Makes one large call twice, within the budget. Returns a failure if that shows dropout.

    At a low rate, dropout spoils a few answers badly and leaves all the others exact. The survey's
    few hundred queries may well miss it, and a method then fails in any number of misleading ways.
    """
    view = measured.view
    count = int(min(_DROPOUT_QUERIES, view.remaining) // 2)
    if view.box.digits is not None or count < len(measured.sample):
        return None
    X = np.resize(measured.sample, (count, *measured.sample.shape[1:]))
    first = view.ask(X)
    changes = abs(first - view.ask(X)).max(axis=1)
    rounding = NOISE_BOUND * view.box.epsilon * abs(first).max()
    rounding += _BEYOND_ROUNDING * measured.spread
    share_hit = np.mean(changes > rounding)
    # Noise under the step of rounded answers also changes only some of them, by that one step.
    step = min(np.diff(np.unique(first)), default=0) if measured.rounded else 0
    spoiled = changes.max() > max(rounding, NOISE_BOUND * step, _BADLY * measured.spread)
    if not spoiled or share_hit > _MOST_HIT:
        return None
    return _NotAttention(
        f"The black box has dropout, or something like it: the same query gets different answers "
        f"in {share_hit:.1%} of repeats, and exactly the same in the rest. Put the model in "
        "evaluation mode."
    )
