"""Recovers a one-layer Transformer with the help of any method that finds heads.

ReLU(t) − ReLU(−t) = t, and the scores do not change when every token changes sign. So the odd part
T(X) − T(−X) is plain attention with the Transformer's own W_h.

That needs a ReLU network with no biases, which three identities test. For one token x, T([0]) = 0
and T([x/2]) = T([x])/2. A zero last token makes every score zero, so T([x, 0]) = T([x/2]).
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jax_extract import checking
from jax_extract.common.status import Failure, Status
from jax_extract.engine.view import View
from jax_extract.methods.base import Extension
from jax_extract.methods.transformer.units import HIDDEN_HEAD, read_units
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import rms, to_exact
from jax_extract.numerics.significance import NOISE_BOUND, Z_RARE
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey, survey_odd_part

# Sizes of tokens, as shares of the scale. A smooth activation passes for ReLU on large ones.
_SIZES = np.array([1, 1, 1, 1e-1, 1e-2, 1e-3])


@dataclasses.dataclass(frozen=True)
class WithUnits(Extension):
    """Has the inner method recover the odd part, and then reads the ReLU units."""

    def plan(self, view: View) -> int:
        if view.box.outputs is not None:
            raise ValueError("extract_transformer needs a black box with one output")
        return 2 * self.inner.plan(view)

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        return survey_odd_part(view, rng)

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        for heads in self.inner.recover(problem):
            yield heads.but(partial=True)
        checking.confirm(problem, heads)
        if violation := _violation(problem):
            raise violation
        yield read_units(problem.through(problem.view.but(odd=False)), heads)

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        if failure is None:
            return self.inner.review(problem, estimate, None)
        if estimate is None or estimate.partial:
            return _violation(problem) or self.inner.review(problem, estimate, failure)
        if failure.status is not Status.UNEXPLAINED_RESIDUAL:
            return failure
        return Failure(
            Status.UNEXPLAINED_RESIDUAL,
            "The heads were found, but with the units the model is still wrong on fresh queries. A "
            "unit was missed, or the odd part lacks a head. Try another seed or more digits.",
        )


def _violation(problem: Problem) -> Failure | None:
    """Returns the failure for the first condition that the black box is seen to break, if any."""
    view = problem.view.checks("conditions").but(odd=False)
    x = view.domain.draw(problem.rng, problem.survey.scale, len(_SIZES), 1) * _SIZES[:, None, None]
    x = x if view.box.digits is None else to_exact(x)
    origin, whole, half = view.ask_each(0 * x[:1], x, x / 2)
    # The noise was measured on the odd part, and the even part can be some times larger.
    tolerance = Z_RARE * NOISE_BOUND * (problem.survey.noise + view.box.epsilon * rms(whole))
    if rms(origin) > tolerance:
        return _biases("The answer to a zero token is not zero")
    if rms(whole / 2 - half) > tolerance:
        if rms((whole - view.ask(-x)) / 2 - (half - view.ask(-x / 2))) > tolerance:
            return _biases("Halving a token does not halve the answer or its odd part")
        return Failure(
            Status.NOT_RELU,
            "The odd part is linear, but halving a token does not halve the answer: the activation "
            "is smooth, like GELU or SiLU, and not ReLU. Only the attention part can be recovered.",
        )
    if rms(view.ask(np.concatenate([x, 0 * x], axis=1)) - half) > tolerance:
        return _biases("A zero last token does not give uniform attention")
    if problem.survey.silent and rms(whole) > tolerance:
        return Failure(Status.HIDDEN_HEAD, HIDDEN_HEAD)
    return None


def _biases(seen: str) -> Failure:
    return Failure(
        Status.UNEXPECTED_BIASES,
        f"{seen}, so the model has biases, a residual connection or another activation. "
        "extract_transformer needs a ReLU network, and no bias anywhere.",
    )
