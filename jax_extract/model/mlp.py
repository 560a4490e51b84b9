"""An MLP as a model: f(x) = down(σ(up(norm(x)))), or down(σ(gate(n))·up(n)) if it is gated."""

import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import scipy.special
from jaxtyping import Float

from jax_extract.model.base import Array, Model, Part, require_axes
from jax_extract.model.norm import Norm
from jax_extract.numerics.arithmetic import matmul


def _special(z: Array) -> Any:
    return jax.scipy.special if isinstance(z, jax.Array) else scipy.special


def _tanh_gelu(z: Array) -> Array:
    return z * _special(z).expit(math.sqrt(8 / math.pi) * (z + 0.044715 * z * z * z))


# Each has σ(z) − σ(−z) = z, so turning a unit over changes the MLP only by a linear map.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda z: z * (z > 0),
    "silu": lambda z: z * _special(z).expit(z),
    "gelu": lambda z: z * (1 + _special(z).erf(z / math.sqrt(2))) / 2,
    "gelu_tanh": _tanh_gelu,
}


class Linear(Part):
    """x·kernel + bias."""

    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __call__(self, x: Array) -> Array:
        return matmul(x, self.kernel) + self.bias

    def require_valid(self) -> None:
        require_axes(kernel=(self.kernel, "inputs outputs"), bias=(self.bias, "outputs"))


class MLP(Model):
    """One hidden layer, applied to the token at which the model answers.

    Attributes:
        up, gate, down: Each has a `kernel` and a `bias`. `gate` is None unless the units are gated.
        activation: "relu", "silu", "gelu" or "gelu_tanh".
    """

    up: Linear
    down: Linear
    activation: str = eqx.field(static=True)
    gate: Linear | None = None
    normalisation: Norm | None = None

    def answer(self, X: Array, at: Any = -1) -> Array:
        x = self.normalisation(X[:, at]) if self.normalisation else X[:, at]
        return self.down(self.hidden(x))

    def hidden(self, x: Array) -> Float[Array, "*batch units"]:
        """Returns each unit's value for tokens that have been through the norm."""
        activation = ACTIVATIONS[self.activation]
        return activation(self.gate(x)) * self.up(x) if self.gate else activation(self.up(x))

    def of_units(self, units: Any) -> Self:
        """Returns the MLP with only the units that an index or a mask picks."""

        def reading(linear: Linear) -> Linear:
            return Linear(linear.kernel[:, units], linear.bias[units])

        down = self.down.but(kernel=self.down.kernel[units])
        return self.but(up=reading(self.up), gate=self.gate and reading(self.gate), down=down)

    def beside(self, other: Self) -> Self:
        """Returns this MLP with the units of another, which has the same form, after its own."""

        def joined(own: Array, others: Array) -> Array:
            return own.__array_namespace__().concat([own, others], axis=-1)

        up, gate = jax.tree.map(joined, (self.up, self.gate), (other.up, other.gate))
        down = self.down.but(kernel=joined(self.down.kernel.T, other.down.kernel.T).T)
        return self.but(up=up, gate=gate, down=down)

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
