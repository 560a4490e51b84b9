"""Black boxes for replicas: random MLPs in NumPy, and random blocks and stacks in Flax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import erf

import jax_extract as jx
from benchmarks import stacks
from benchmarks.measure import FIRST_SEED

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z * (1 + erf(z / 2**0.5)) / 2,
    "gelu_tanh": lambda z: z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2,
    "silu": lambda z: z * (1 + np.tanh(z / 2)) / 2,
}
# An activation, and whether it is gated.
KINDS = [*((name, False) for name in ACTIVATIONS), ("silu", True), ("gelu", True)]
FORMS: dict[str, dict[str, Any]] = {
    "GPT-2": {"norm": "layer", "activation": "gelu_tanh"},
    "Llama": {"norm": "rms", "rotary": True, "activation": "silu", "gated": True},
    "Pythia": {"norm": "layer", "rotary": True, "parallel": True},
}


class Case(NamedTuple):
    """A black box with its true heads and units in each block, and the error to reach."""

    oracle: jx.Oracle
    shape: list[tuple[int, int]]
    goal: float
    seed: int = FIRST_SEED
    inputs: np.ndarray | None = None  # What the run is given.
    tests: np.ndarray | None = None  # What it is judged on, if not Gaussian tokens.
    clean: jx.Oracle | None = None  # The black box without its defences.
    more: Callable[[Any], dict[str, float]] = lambda replica: {}  # Further figures.


def random_mlp(
    width: int,
    units: int,
    seed: int,
    activation: str = "gelu",
    gated: bool = False,
    *,
    norm: str | None = "layer",
    residual: bool = False,
    outputs: int | None = None,
    dtype: str = "float64",
    change: Callable[[dict[str, np.ndarray]], None] = lambda weights: None,
    **limits: Any,
) -> jx.Oracle:
    """An MLP from its definition, with gains and biases. `change` may edit the weights."""
    rng = np.random.default_rng(seed)
    outputs = outputs or width
    shapes = {"up": (width, units), "gate": (width, units), "down": (units, outputs)}
    w = {name: rng.normal(size=shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    w |= {f"{name} bias": 0.3 * rng.normal(size=shape[1]) for name, shape in shapes.items()}
    w |= {"gain": np.exp(0.3 * rng.normal(size=width)), "shift": 0.3 * rng.normal(size=width)}
    change(w)
    w = {name: array.astype(dtype) for name, array in w.items()}

    def mlp(X: np.ndarray) -> np.ndarray:
        x = X[:, -1]
        if norm:
            x = x - x.mean(axis=1, keepdims=True) * (norm == "layer")
            x = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 1e-5) * w["gain"] + w["shift"]
        up, gate = (x @ w[name] + w[f"{name} bias"] for name in ("up", "gate"))
        hidden = ACTIVATIONS[activation](gate) * up if gated else ACTIVATIONS[activation](up)
        return hidden @ w["down"] + w["down bias"] + (X[:, -1] if residual else 0)

    return jx.Oracle.from_batched(mlp, width=width, outputs=outputs, dtype=dtype, **limits)


def random_model(
    width: int, heads: int, layers: int, seed: int, dtype: str = "float64", **form: Any
) -> jx.Oracle:
    """A Flax stack with twice as many units a layer as its width."""
    longest = form.pop("max_length", 24)
    stack, params = stacks.random_stack(width, heads, layers, seed, **form)
    return stacks.as_target(stack, params, dtype, max_length=longest)[0]


def function_error(model: Any, oracle: jx.Oracle, X: np.ndarray | None = None) -> float:
    """The worst RMS error at any of a few lengths, as a share of the spread of the answers."""
    X = np.random.default_rng(1).normal(size=(200, 24, oracle.width)) if X is None else X
    errors = []
    for length in sorted({min(each, oracle.max_length or each, X.shape[1]) for each in (1, 3, 24)}):
        answers = oracle(X[:, :length])
        missed = model(X[:, :length]) - answers
        errors.append(np.sqrt(np.mean(missed**2) / answers.var(axis=0).mean()))
    return float(max(errors))
