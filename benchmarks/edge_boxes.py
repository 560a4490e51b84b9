"""Random small black boxes that are attention on ordinary inputs, and differ on long, large or
special ones."""

from collections.abc import Callable

import numpy as np

from benchmarks.boxes import Case, between, plain, several_outputs
from benchmarks.shipped_boxes import ShippedCase, shipped


def any_layer(rng: np.random.Generator) -> Case:
    """A bare layer with one output or several, or one with any norm and positions."""
    draws = (lambda rng: plain(rng, narrowest=2)), several_outputs, shipped
    return draws[rng.integers(len(draws))](rng)


def by_length(rng: np.random.Generator) -> Case:
    """Chunks, a temperature for some lengths, or long inputs padded to a bucket."""
    size, factor = int(rng.choice([8, 32, 64, 256])), between(rng, 1.1, 2) ** rng.choice([-1, 1])
    low = int(between(rng, 17, 400))
    high = low * between(rng, 2, 10)

    def in_chunks(X: np.ndarray) -> np.ndarray:
        return X[:, -(X.shape[1] % size or X.shape[1]) :]

    def in_buckets(X: np.ndarray) -> np.ndarray:
        return np.pad(X, ((0, 0), (-X.shape[1] % size * (X.shape[1] > 16), 0), (0, 0)))

    changes = [
        {"tokens": in_chunks},
        {"tokens": in_buckets},
        {"scores": lambda s: s * float(factor) if low <= s.shape[2] <= high else s},
    ]
    return any_layer(rng).but(changes=changes[rng.integers(len(changes))])


def long_window(rng: np.random.Generator) -> Case:
    window = int(between(rng, 256, 1024))
    return any_layer(rng).but(changes={"tokens": lambda X: X[:, -window:]})


def clipped_scores(rng: np.random.Generator) -> Case:
    cap = float(between(rng, 8, 300))
    caps = (lambda s: np.clip(s, -cap, cap)), (lambda s: cap * np.tanh(s / cap))
    case, which = any_layer(rng), rng.integers(2)
    case = case.but(changes={"scores": caps[which]})
    is_readable = which == 1 and isinstance(case, ShippedCase)  # Unmixing reads a cap by tanh.
    return case.as_part({}, score_cap=cap) if is_readable else case


def clipped_nearby(rng: np.random.Generator) -> Case:
    """Entries, norms or answers, at 3 to 300 times their usual size."""
    case, factor = any_layer(rng), float(between(rng, 3, 300))
    entry, answer = factor * float(case.sizes[0]), factor * case.typical_answer()

    def shrunk(X: np.ndarray) -> np.ndarray:
        return X / np.maximum(np.sqrt(np.mean(X**2, axis=2, keepdims=True)) / entry, 1)

    changes = [
        {"tokens": lambda X: np.clip(X, -entry, entry)},
        {"tokens": shrunk},
        {"answers": lambda y: np.clip(y, -answer, answer)},
    ]
    return case.but(changes=changes[rng.integers(len(changes))])


def special_tokens(rng: np.random.Generator) -> Case:
    """Zero tokens masked, repeated ones merged, or the sign flipped beyond a plane."""
    case, seen = any_layer(rng), []
    direction = rng.normal(size=case.truth.width)
    direction /= np.linalg.norm(direction) * case.sizes[0] * between(rng, 3, 30)

    def noted(X: np.ndarray) -> np.ndarray:
        seen[:] = [X]
        return X

    def masked(hidden: Callable[[np.ndarray], np.ndarray]) -> Callable[..., np.ndarray]:
        def scores(found: np.ndarray) -> np.ndarray:
            mask = np.pad(hidden(seen[0]), ((0, 0), (0, 1)))  # The last token sees itself.
            return np.where(mask[:, None], -np.inf, found)

        return scores

    changes = [
        {"scores": masked(lambda X: ~X[:, :-1].any(axis=2))},
        {"scores": masked(lambda X: (X[:, :-1] == X[:, 1:]).all(axis=2))},
        {"answers": lambda y: np.where(seen[0][:, -1] @ direction > 1, -y.T, y.T).T},
    ]
    return case.but(changes={"tokens": noted} | changes[rng.integers(len(changes))])


def behind_noise(rng: np.random.Generator) -> Case:
    """Any of the others, with noise of up to 1e-2."""
    draws = by_length, long_window, clipped_scores, clipped_nearby, special_tokens
    case = draws[rng.integers(len(draws))](rng)
    size = between(rng, 1e-5, 1e-2) * case.typical_answer()
    return case.but(spoil=lambda y: y + size * rng.normal(size=y.shape))


KINDS: dict[str, dict[str, Callable[[np.random.Generator], Case]]] = {
    "inside": {},
    "rough": {},
    "outside": {
        "chunks, buckets or a temperature by length": by_length,
        "a window of 256 or more": long_window,
        "scores clipped far out": clipped_scores,
        "tokens or answers clipped": clipped_nearby,
        "zero, repeated or far tokens treated apart": special_tokens,
        "those five, behind noise": behind_noise,
    },
}
