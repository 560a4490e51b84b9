"""What all models and their parts share: they are immutable pytrees, with NumPy or JAX leaves.

A formula uses only operations that NumPy and JAX both have. Under `jit`, `grad` or `vmap` it runs
in JAX. Otherwise the same lines run in NumPy's float64, whatever JAX's x64 setting, and a new
shape costs no compilation.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jax_extract.numerics import arithmetic, devices

Array: TypeAlias = Any
"""An array of JAX or of NumPy."""

_ENTRIES_AT_ONCE = 2**22  # A large batch is evaluated in chunks of about 32 MB.
_POSITIONS_AT_ONCE = 32  # Each holds a copy of the tokens, so all at once would take length².


class Part(eqx.Module):
    """A pytree of weights. Like any function, it equals only itself, so `jax.jit` accepts it."""

    __eq__ = object.__eq__  # type: ignore[assignment]
    __hash__ = object.__hash__

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        """Makes a part straight from its fields, without the conversions of its constructor."""
        names = [field.name for field in dataclasses.fields(cls)]
        absent = {field.name: None for field in dataclasses.fields(cls) if field.default is None}
        fields = absent | fields
        if fields.keys() != set(names):
            raise TypeError(f"{cls.__name__} has the fields {', '.join(names)}")
        part = object.__new__(cls)
        vars(part).update(fields)
        return part

    def but(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed."""
        return self.from_fields(**vars(self) | changes)

    def on_host(self) -> Self:
        """Returns this part with NumPy float64 leaves, as an optimiser may have left JAX arrays."""
        return jax.tree.map(_on_host, self)

    def require_valid(self) -> None:
        """Raises `ValueError` unless this part's own fields fit together, as a file's may not."""


class Model(Part):
    """A function from sequences of tokens to an answer at the last token."""

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The length of a token."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Returns the model's shape, in words."""

    @abc.abstractmethod
    def answer(self, X: Float[Array, "batch length width"], at: Any = -1) -> Array:
        """The model's formula: its answer at position `at`, which sees no later token."""

    def __call__(self, X: Any) -> Array:
        """Answers a batch of sequences [batch, length, width] at their last position."""
        if is_traced(self, X):
            return jax.tree.map(jnp.asarray, self).answer(as_sequences(X, self.width, jnp.asarray))
        X = as_sequences(X, self.width)
        model = self.on_host()
        digits = getattr(self, "digits", None)
        convert = arithmetic.to_float if digits is None else arithmetic.to_exact
        entries_each = self.width * (getattr(self, "heads", 0) + X.shape[1])
        step = max(1, _ENTRIES_AT_ONCE // entries_each)
        with arithmetic.precision(digits):
            chunks = (X[start : start + step] for start in range(0, max(len(X), 1), step))
            return np.concatenate([model.answer(convert(chunk)) for chunk in chunks])

    def every_position(self, X: Any) -> Array:
        """Answers every prefix of each sequence, as a causal layer does: [batch, length, ...]."""
        if not is_traced(self, X):
            with devices.full_precision():
                return np.asarray(_every_position(self.on_host(), arithmetic.to_float(X)))
        return _every_position(self, X)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.describe()})"


@jax.jit
def _every_position(model: Model, X: Array) -> Array:
    positions = jnp.arange(as_sequences(X, model.width, jnp.asarray).shape[1])
    answers = jax.lax.map(lambda at: model.answer(X, at), positions, batch_size=_POSITIONS_AT_ONCE)
    return answers.swapaxes(0, 1)


def is_traced(*trees: Any) -> bool:
    """Whether any of these is being traced by a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_sequences(X: Any, width: int, convert: Callable[[Any], Any] = np.asarray) -> Any:
    """Returns X as an array [batch, length, width], or says what is wrong with its shape."""
    X = convert(X)
    if X.ndim != 3 or X.shape[1] == 0 or X.shape[2] != width:
        raise ValueError(f"sequences must have shape [batch, length ≥ 1, {width}], not {X.shape}")
    return X


def read_only(array: Array) -> Array:
    """Returns a view that refuses writes, which a model would otherwise lose or half apply."""
    if not isinstance(array, np.ndarray):
        return array
    view = array.view()
    view.flags.writeable = False
    return view


def require_axes(**arrays: tuple[Array | None, str]) -> dict[str, int]:
    """Checks the shapes of some arrays, and returns the length of each named axis.

    Args:
        arrays: Each array, or None if it is absent, with the names of its axes. Axes of one name
            must have one length.
    """
    lengths: dict[str, int] = {}
    for name, (array, axes) in arrays.items():
        if array is None:
            continue
        shape = np.shape(array)
        expected = tuple(map(lengths.setdefault, axes.split(), shape))
        if len(shape) != len(axes.split()) or shape != expected:
            raise ValueError(f"{name} has shape {shape}, which does not fit the other arrays")
    return lengths


def _on_host(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    return arithmetic.to_float(leaf) if leaf.ndim else float(leaf)
