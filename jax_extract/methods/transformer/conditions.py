"""Identities that a bias-free ReLU Transformer obeys, and what it means when one fails.

For one token x, T([0]) = 0 and T([x/2]) = T([x])/2. A zero last token makes every score zero, so
T([x, 0]) = T([x/2]).
"""

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.numerics.arithmetic import rms, to_exact
from jax_extract.numerics.significance import NOISE_BOUND, Z_RARE
from jax_extract.survey.problem import Problem

# Sizes of tokens, as shares of the scale. A smooth activation passes for ReLU on large ones.
_SIZES = np.array([1, 1, 1, 1e-1, 1e-2, 1e-3])

HIDDEN_HEAD = (
    "The answer depends on more than the heads that were found, so a head is absent from the "
    "odd part (its Σ_k a_k b_k is zero). Only the attention part can be recovered."
)


def violation(problem: Problem) -> Failure | None:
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
