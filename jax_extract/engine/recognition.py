"""Whether a journal was kept for this black box, found without repeating any query.

The journal keeps a few sequences with their answers, as witnesses. Fresh points on a short line
through a witness predict its answer, to within the noise that they show themselves.
"""

import numpy as np

from jax_extract.engine.blackbox import BlackBox
from jax_extract.engine.domain import Domain
from jax_extract.engine.journal import Journal, another_black_box
from jax_extract.engine.meter import Meter, Request
from jax_extract.engine.queries import largest_token
from jax_extract.numerics.arithmetic import rms, to_float

_WITNESSES = 3  # With six points and a parabola each, they leave nine degrees of freedom.
_PLACES = np.array([-3.0, -2, -1, 1, 2, 3]) / 3  # Along each line. The witness is at 0.
_DEGREE = 2  # Of the curve through them. Over so short a line it errs by about 1e-10.
_STEP = 1e-3  # Half the line, relative to the tokens: enough to change their rounding.
_MOST_GAP = 15  # In units of the noise, which alone exceeds it less than once in ten million.


def require_same_black_box(journal: Journal, box: BlackBox) -> int:
    """Raises `ValueError` unless the black box still gives the journal's answers.

    Returns the queries that this took.
    """
    domain = Domain.of(box)
    short = [each for each in journal.witnesses if len(each.sequence) <= domain.max_length]
    legal = [each for each in short if largest_token(each.sequence) <= domain.radius]
    witnesses = (legal * _WITNESSES)[-_WITNESSES:]  # The latest, repeated if there are too few.
    if not witnesses:
        if journal.witnesses:
            raise another_black_box(journal.path, "its queries are over this one's limits")
        return 0
    # Unseeded, so that no two resumptions ask the same. The run's own queries do not depend on it.
    rng = np.random.default_rng()
    meter = Meter(box)
    step = max(_STEP, 8 * float(box.epsilon))  # Each point must survive rounding to the dtype.
    lines = [
        X * (1 + step * np.multiply.outer(_PLACES, rng.uniform(-1, 1, X.shape)))
        for X, _ in witnesses
    ]
    lines = [Domain(box.width, box.max_token_norm or np.inf).shrink(line) for line in lines]
    answers = to_float(np.concatenate(meter.ask([Request(line) for line in lines]), axis=1))
    recorded = to_float(np.concatenate([witness.answer for witness in witnesses]))

    powers = np.vander(_PLACES, _DEGREE + 1)
    curves = np.linalg.lstsq(powers, answers)[0]
    noise = rms(answers - powers @ curves) * (len(_PLACES) / (len(_PLACES) - _DEGREE - 1)) ** 0.5
    gap = rms(curves[-1] - recorded)
    size = max(rms(recorded), rms(answers))
    if gap > _MOST_GAP * (noise + max(float(box.epsilon), np.finfo(float).eps) * size):
        evidence = f"its answers differ by {gap / size:.0e} of their size"
        raise another_black_box(journal.path, evidence)
    return meter.spent
