"""Whether differences have too high a rank because of too many heads, or for another reason.

If x − q lies along one direction u, every difference of softmax heads is a mixture of the H vectors
u·M_h, whatever q is. A norm after the attention, or a sink, also brings in the values of q itself.
So then the differences of new last tokens leave the span of those that came before.
"""

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.engine.magnified import Magnified
from jax_extract.engine.view import View
from jax_extract.methods.stages.algebra import unit
from jax_extract.methods.stages.values.spans import OUTPUTS_A_HEAD
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import MISFIT_BOUND, Z_USUAL
from jax_extract.survey.problem import Problem

_KNOWN_SHARE = 4  # The first last tokens span a quarter of the width, which a final norm hides.
_NEW = 3  # Last tokens from outside that span.
_SAMPLES = 2  # For each dimension, so that noise has no small singular values.
_NEGLIGIBLE = 1e-2  # The share of a difference that may leave the span without counting.


def why_too_many(problem: Problem, view: Magnified) -> Failure:
    """Returns the failure for differences whose rank is over a third of the width."""
    rng = problem.rng
    width = problem.width
    drawn = rng.standard_normal((width, width // _KNOWN_SHARE + 1 + _NEW))
    basis = np.linalg.qr(np.column_stack([np.ones(width), drawn]))[0].T
    # The rows are the mean's direction, u, those that the first q span, and a few new ones.
    _, step, known, new = np.split(basis, [1, 2, -_NEW])
    beside = np.concatenate([rng.standard_normal((_SAMPLES * width, len(known))) @ known, new])

    # x is the mirror image of q, so both have the same norm.
    along = rng.uniform(0.2, 0.8, (len(beside), 1))
    q = along * step + np.sqrt(1 - along**2) * unit(beside)
    x = q - 2 * along * step
    first = np.where(rng.random(along.shape) < 0.5, x, q)
    rows = view.ask(np.stack([first, x, q], axis=1))
    rows -= rows @ basis.T @ basis

    _, strengths, directions = np.linalg.svd(rows[:-_NEW], full_matrices=False)
    noise = problem.survey.noise
    span = directions[strengths > Z_USUAL * noise * (len(rows) ** 0.5 + width**0.5)]
    outside = rms(rows[-_NEW:] - rows[-_NEW:] @ span.T @ span)
    room = width - len(basis)
    if len(span) < room and outside < max(MISFIT_BOUND * noise, _NEGLIGIBLE * rms(rows)):
        return Failure(
            Status.TOO_MANY_HEADS,
            f"There are too many heads: over {width // OUTPUTS_A_HEAD} in all layers, a third of "
            "the width, which is the most that one answer can tell apart. Query fewer layers at a "
            "time. Where heads are much smaller than the width, a norm after them looks the same.",
        )
    causes = "a norm after the attention, as in Gemma 2"
    causes += ", or attention sinks" if _copies_matter(problem, view, q[:_NEW]) else ""
    crowded = f" Only {room} heads or more would look the same." if len(span) >= room else ""
    return Failure(
        Status.NOT_ATTENTION,
        f"What a layer adds is not a mixture of its heads' values. The model has {causes}, which "
        f"extract_heads cannot read. jx.extract reads that in one sub-layer.{crowded}",
    )


def _copies_matter(problem: Problem, view: Magnified, q: np.ndarray) -> bool:
    """Whether copies of a token change its answer. They do with sinks, or learned positions."""
    raw = View(view.meter, view.domain, view.stage, view.checking, fresh=view.fresh)
    X = view.token_size * problem.width**0.5 * q[:, None]
    one, several = raw.ask_each(X, X.repeat(3, axis=1))
    change = (several - one) @ view.to_stream * (view.token_size if view.final_norm else 1)
    return bool(rms(change) > MISFIT_BOUND * problem.survey.noise)
