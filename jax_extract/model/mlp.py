"""An MLP as a model: f(x) = down(σ(up(norm(x)))), or down(σ(gate(n))·up(n)) if it is gated."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Float

from jax_extract.model.base import Array, Model, Part, require_axes
from jax_extract.model.norm import Norm

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}


class Linear(Part):
    """x·kernel + bias."""

    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __call__(self, x: Array) -> Array:
        return x @ self.kernel + self.bias

    def require_valid(self) -> None:
        require_axes(kernel=(self.kernel, "inputs outputs"), bias=(self.bias, "outputs"))


class MLP(Model):
    """One hidden layer, applied to the token at which the model answers.

    Attributes:
        activation: A name in `ACTIVATIONS`.
    """

    up: Linear
    down: Linear
    activation: str = eqx.field(static=True)
    gate: Linear | None = None
    normalisation: Norm | None = None

    def answer(self, X: Array, at: Any = -1) -> Array:
        x = self.normalisation(X[:, at]) if self.normalisation else X[:, at]
        activation = ACTIVATIONS[self.activation]
        hidden = activation(self.gate(x)) * self.up(x) if self.gate else activation(self.up(x))
        return self.down(hidden)

    @property
    def width(self) -> int:
        return self.up.kernel.shape[-2]

    @property
    def outputs(self) -> int:
        """The length of an answer."""
        return self.down.kernel.shape[-1]

    @property
    def units(self) -> int:
        """The number of hidden units."""
        return self.up.kernel.shape[-1]

    def describe(self) -> str:
        behind = f", behind {self.normalisation.describe()}" if self.normalisation else ""
        return f"{self.units} {'gated ' if self.gate else ''}{self.activation} units{behind}"

    def require_valid(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"there is no activation called {self.activation!r}")
        require_axes(
            up=(self.up.kernel, "width units"),
            gate=(self.gate and self.gate.kernel, "width units"),
            down=(self.down.kernel, "units outputs"),
        )
