"""A fit's samples as the heads see them, and the features in which their answers are linear.

In the pair [q + u, q, …, q] with m copies of q, head h has the gate g_h = σ(u·b_h(q) − log m),
where b_h(q) = W_h q + w_h. Given the gates, an answer is linear in each head's mean token
q + g_h·u, in the token that a residual connection carries, and in 1. The formulas here run in
NumPy and in JAX.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jax_extract.engine.store import Samples
from jax_extract.model.base import Array
from jax_extract.survey.survey import Survey

FEW_HEADS = 4  # What a small layer is taken to have, before its heads are known.


class Design(NamedTuple):
    """Samples whose tokens have entries of about 1, with answers in units of the survey's noise.

    Attributes:
        u: The first token less the last, both after any norm.
        q: The last token after any norm, followed by a 1 for the bias to act on.
        bypass: The last token before any norm, or zeros if there is no residual connection.
        weights: One over the noise of each answer.
    """

    u: Float[Array, "count width"]
    q: Float[Array, "count width+1"]
    log_copies: Float[Array, "count 1"]
    bypass: Float[Array, "count width"]
    answers: Float[Array, "count outputs"]
    weights: Float[Array, "count 1"]

    @classmethod
    def of(cls, samples: Samples, survey: Survey, searching: bool = False) -> Self:
        """Returns the design of some samples.

        While `searching`, a residual connection round a norm is allowed even if the survey found
        none. Without it, a head of the wrong sign could only be made up for by spurious heads.
        """
        tokens = np.stack([samples.q + samples.u, samples.q])
        x, q = survey.norm(tokens) if survey.norm else tokens / survey.scale
        has_bypass = searching or survey.residual or not survey.norm
        return cls(
            u=x - q,
            q=np.insert(q, q.shape[1], 1, axis=1),
            log_copies=np.log(samples.copies)[:, None],
            bypass=has_bypass * samples.q / survey.scale,
            answers=samples.answers / survey.noise,
            weights=survey.noise / samples.noise[:, None],
        )

    @property
    def size(self) -> int:
        """The number of samples."""
        return len(self.u)

    @property
    def width(self) -> int:
        """The length of a token."""
        return self.u.shape[1]

    def share_fitted(self, heads: int) -> float:
        """Returns the share of pure noise that a fit of so many heads may absorb."""
        # Outputs that share a gate share its rounding too, so only a few count as independent.
        outputs = min(self.answers.shape[1], FEW_HEADS)
        return heads * self.width * ((self.width + 1) / outputs + 1) / self.size

    def rows(self, chosen: Any) -> Self:
        """Returns the samples that an index or a slice picks."""
        return type(self)(*(column[chosen] for column in self))

    def gates(self, scoring: Float[Array, "heads width width+1"]) -> Float[Array, "count heads"]:
        """Returns the weight that each head gives each sample's first token."""
        b = self.q @ scoring.reshape(-1, self.width + 1).T
        scores = (b.reshape(self.size, -1, self.width) * self.u[:, None]).sum(axis=2)
        return (1 + self.u.__array_namespace__().tanh((scores - self.log_copies) / 2)) / 2

    def features(self, scoring: Float[Array, "heads width width+1"]) -> Array:
        """Returns [count, features]: the heads' mean tokens, the bypass and 1, all weighted."""
        means = self.q[:, None, :-1] + self.gates(scoring)[..., None] * self.u[:, None]
        parts = [means.reshape(self.size, -1), self.bypass, self.q[:, -1:]]
        return self.weights * self.u.__array_namespace__().concatenate(parts, axis=1)
