"""Random small pre-norm stacks in NumPy, for `extract_heads`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

import jax_extract as jx
from benchmarks.boxes import Case, between
from benchmarks.shipped_boxes import odd_scores
from benchmarks.stacks import in_numpy, random_stack
from jax_extract.checkpoints.running.folding import heads_of
from jax_extract_models import Stack


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackCase(Case):
    """`changes` are made to the last layer's attention. The truth is the heads alone."""

    stack: Stack
    params: dict[str, Any]

    def extract(self, seed: int) -> jx.Result:
        oracle = jx.Oracle.from_batched(
            lambda X: self.spoil(in_numpy(self.stack, self.params, X, **self.changes)),
            width=self.truth.width,
            outputs=self.stack.vocabulary or self.truth.width,
            **self.options,
        )
        return jx.extract_heads(oracle, seed=seed, throw=False)

    def function(self, X: np.ndarray) -> np.ndarray:
        return self.truth(X)


def whole(rng: np.random.Generator) -> StackCase:
    """Width 24 to 32, up to 3 layers of 1 or 2 heads, and any norms, positions and logits."""
    width, heads, layers = (int(rng.integers(*span)) for span in ((24, 33), (1, 3), (1, 4)))
    norm, final = rng.choice(np.array(["rms", "layer", None]), 2, p=[0.4, 0.4, 0.2])
    options = {
        "head_size": int(rng.choice([4, 6, 8])),
        "rotary": bool(rng.random() < 0.3),
        "parallel": bool(rng.random() < 0.3),
        "positions": 6 * int(rng.random() < 0.3),
        "vocabulary": int(rng.integers(width + 8, 100)) if rng.random() < 0.3 else None,
    }
    seed = int(rng.integers(2**31))
    stack, params = random_stack(
        width, heads, layers, seed, norm or "rms", final_norm=final, **options
    )
    rest = {"stack": stack, "params": params, "options": {"max_length": 6}}
    return StackCase(heads_of(stack, params), np.ones(width), "float64", **rest)


def defended(rng: np.random.Generator) -> Case:
    """A cap on tokens, noise, or rounding to decimals."""
    case, level = whole(rng), between(rng, 1e-14, 1e-3)
    changes: list[dict[str, Any]] = [
        {"options": case.options | {"max_token_norm": 10 * level**-0.5}},
        {"spoil": lambda y: y * (1 + level * rng.normal(size=y.shape))},
        {"spoil": lambda y: level * np.round(y / level)},
    ]
    return case.but(**changes[rng.integers(len(changes))])


def odd_layer(rng: np.random.Generator) -> Case:
    """One layer has odd scores, or a norm after its attention."""
    normed = {"answers": lambda y: y / np.sqrt(np.mean(y**2, axis=1, keepdims=True))}
    return whole(rng).but(changes=normed if rng.random() < 0.2 else odd_scores(rng).changes)


KINDS: dict[str, dict[str, Callable[[np.random.Generator], Case]]] = {
    "inside": {"whole models": whole},
    "rough": {"whole models, defended": defended},
    "outside": {"whole models, with an odd layer": odd_layer},
}
