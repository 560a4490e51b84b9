"""The norms of queries and keys, from the divisors that some tokens were seen to have.

A divisor's square is a quadratic form in the keys of all the heads that share the norm, so a
regression finds it. That form may have more unknowns than the first tables have tokens. More are
then asked, each with only a query or two.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.methods.stages.algebra import shares, with_one
from jax_extract.methods.stages.weights import Reader
from jax_extract.methods.unmixing.score_fit import NEAREST, Factors, Form, Table
from jax_extract.numerics.significance import TINY

_TOKENS_AN_UNKNOWN = 2  # The regression's error is then about that of one divisor.

# Heads that share their keys give equal features, up to errors of 1e-5 in float32. Features that
# truly differ do so by 1e-2 or more.
_DEPENDENT = 3e-4

_FLATTEST = 1e-6  # Noise must not take away all of a direction's share in a divisor.


class Divisors(NamedTuple):
    """Some tokens, and the divisors that each head gives their keys or their queries."""

    features: Float[np.ndarray, "tokens width+1"]
    values: Float[np.ndarray, "heads tokens"]
    precisions: Float[np.ndarray, "heads tokens"]  # Of their logarithms, up to a factor.

    @classmethod
    def even(cls, features: np.ndarray, values: np.ndarray) -> "Divisors":
        """Returns divisors that are all known equally well."""
        return cls(features, values, np.ones(values.shape))


def are_too_few(form: Form, factors: Factors, tall: Table) -> bool:
    """Whether the table's tokens leave the norms open."""
    return _TOKENS_AN_UNKNOWN * _unknowns(form, factors) > len(tall.x)


def ask_more(
    reader: Reader, form: Form, factors: Factors, tall: Table, of_x: np.ndarray, of_q: np.ndarray
) -> tuple[Divisors, Divisors]:
    """Returns the divisors of enough new tokens, given those of the table's own x and q."""
    sphere = reader.sphere
    known_x, known_q = (each[:2, :-1] / len(sphere.basis) ** 0.5 for each in (tall.x, tall.q))
    x, q = sphere.draw(2, _TOKENS_AN_UNKNOWN * _unknowns(form, factors) + len(tall.x))

    def products(table: Table) -> np.ndarray:
        return factors.scores(Form(0 * form.pooling, 0.0), table)

    def from_scores(features: np.ndarray, seen: np.ndarray, *others: np.ndarray) -> Divisors:
        """Takes scores, what they would be undivided, and precisions: [heads, tokens, partners]."""
        undivided, precisions = others
        total = form.pooling @ np.sum(precisions * undivided**2, axis=2) + TINY
        values = total / (form.pooling @ np.sum(precisions * undivided * seen, axis=2) + TINY)
        return Divisors(features, values, (values > 0) * total / values**2)

    # New keys meet known queries, whose constants the table gives.
    over_q = 1 / of_q[:, None, None, None, :2]
    gaps = products(tall)[..., :2] * over_q / of_x[:, None, None, :, None] - tall.logits[..., :2]
    constants = np.sum(shares(tall.precisions[..., :2], 3) * gaps, axis=3, keepdims=True)
    new = Table.ask(reader, x, known_q, NEAREST)
    arrays = new.logits + constants, products(new) * over_q, new.precisions
    of_keys = from_scores(new.x, *(each[:, 0, 0] for each in arrays))

    # New queries meet two known keys, between which the constant cancels.
    new = Table.ask(reader, known_x, q, NEAREST)
    undivided = products(new) / of_x[:, None, None, :2, None]
    arrays = new.less_constants(new.logits), new.less_constants(undivided), new.precisions
    return of_keys, from_scores(new.q, *(each[:, 0, 0].mT for each in arrays))


def with_divisors(form: Form, factors: Factors, of_keys: Divisors, of_queries: Divisors) -> Factors:
    """Returns the factors with the same products, and with norms that give these divisors."""
    on_keys, key_epsilons = _correction(form, factors.keys, of_keys)
    on_queries, query_epsilons = _correction(form, factors.queries, of_queries)
    return factors._replace(
        keys=factors.keys @ on_keys,
        queries=factors.queries @ on_queries,
        left=np.linalg.solve(on_keys, factors.left),
        right=np.linalg.solve(on_queries, factors.right),
        epsilons=np.stack([key_epsilons, query_epsilons]),
    )


def groups_of(form: Form) -> np.ndarray:
    """Returns a mask for each set of heads that share a norm."""
    masks = np.unique(form.pooling > 0, axis=0)
    return masks[masks.any(axis=1)]


def _unknowns(form: Form, factors: Factors) -> int:
    size = factors.keys.shape[2]
    return np.count_nonzero(form.pooling[0]) * size * (size + 1) // 2


def _correction(form: Form, factor: np.ndarray, seen: Divisors) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrix by which to multiply each head's factor, and its ε."""
    heads, _, size = factor.shape
    rows, columns = np.triu_indices(size)
    metrics, epsilons = np.tile(np.eye(size), (heads, 1, 1)), np.zeros(heads)
    for group in groups_of(form):
        own = seen.features @ factor[group]
        squares, precisions = seen.values[group][0] ** 2, seen.precisions[group][0]
        present = np.mean(own**2, axis=(0, 2))
        scale = np.median(squares / present)
        # Of the forms that fit, the nearest to the present one is taken.
        features = with_one(np.hstack(own[..., rows] * own[..., columns])) / (len(own) * size)
        weights = np.minimum(precisions, np.median(precisions)) ** 0.5 / squares
        targets = squares / scale - present
        solution = np.linalg.lstsq(weights[:, None] * features, weights * targets, _DEPENDENT)[0]
        change = np.zeros((len(own), size, size))
        change[:, rows, columns] = solution[:-1].reshape(len(own), -1)
        metrics[group] = scale * (metrics[group] + (change + change.mT) / 2)
        epsilons[group] = scale * solution[-1] / (len(own) * size)
    squares, axes = np.linalg.eigh(metrics)
    squares = np.maximum(squares, _FLATTEST * squares[:, -1:])
    return axes * np.sqrt(squares)[:, None] @ axes.mT, epsilons
