"""What every kind of model offers, so that checking, storing and reporting need not ask which."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Float, Shaped

from jax_extract.model.norm import Norm
from jax_extract.model.positions import Positions
from jax_extract.numerics import arithmetic

_ENTRIES_AT_ONCE = 2**22
"""Batches are evaluated in parts of about 32 MB."""


class Model(abc.ABC):
    """An immutable pytree. A subclass keeps its arrays in `_leaves`, and the rest in `_static`."""

    kind: ClassVar[str]
    array_names: ClassVar[tuple[str, ...]]
    """The arrays that a saved result holds, as the constructor names them."""
    setting_names: ClassVar[tuple[str, ...]] = ()
    """What else the constructor needs, apart from `digits`."""
    format_version: ClassVar[int] = 1
    """The first version of the result format that can hold this kind."""

    _leaves: Any
    _static: Any
    attention: Any
    """The heads, as an `Attention`."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(
            cls,
            lambda model: ((model._leaves,), model._static),
            lambda static, leaves: cls._assemble(*leaves, static),
        )

    @classmethod
    def _assemble(cls, leaves: Any, static: Any) -> Self:
        model = object.__new__(cls)
        vars(model).update(_leaves=leaves, _static=static)
        return model

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"a model is immutable; make one with another {name}")

    @property
    def heads(self) -> int:
        return len(self.attention.parameters.scoring.right)

    @property
    def width(self) -> int:
        return len(self.attention.parameters.skip)

    @property
    def normalisation(self) -> Norm | None:
        """The norm in front, with its ε."""
        return None

    @property
    def norm(self) -> str | None:
        """None, "rms" or "layer"."""
        return self.normalisation.kind if self.normalisation else None

    @property
    def positions(self) -> Positions | None:
        """How scores depend on distance, if they do."""
        return None

    def normalised(self, X: Any) -> Any:
        """Tokens as the heads see them."""
        return self.normalisation(X) if self.normalisation else X

    @property
    @abc.abstractmethod
    def digits(self) -> int | None:
        """The precision of the `mpf` that the arrays hold, or None for float64."""

    @abc.abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays under `array_names`."""

    def settings(self) -> dict[str, Any]:
        """The values under `setting_names`."""
        return {}

    @abc.abstractmethod
    def describe(self) -> str:
        """The model's shape, in words."""

    @abc.abstractmethod
    def rescaled(self, units: Float[np.ndarray, " width"]) -> Self:
        """The model that answers X as this one answers X·units."""

    @abc.abstractmethod
    def slopes(self, X: np.ndarray) -> Float[np.ndarray, "#batch heads width outputs"]:
        """The derivative of each answer in each head's mean token."""

    @abc.abstractmethod
    def _evaluate(self, X: Any) -> Any:
        """Answers to sequences that hold the model's own kind of number."""

    def __call__(self, X: Any) -> Shaped[np.ndarray, "batch *outputs"]:
        """Answer a batch of sequences [batch, length, width]. This works under `jit` too."""
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((self, X))):
            return self._evaluate(as_sequences(X, self.width, jax.numpy.asarray))
        X = as_sequences(X, self.width)
        convert = arithmetic.to_float if self.digits is None else arithmetic.to_exact
        step = max(1, _ENTRIES_AT_ONCE // (self.width * (self.heads + X.shape[1])))
        with arithmetic.precision(self.digits):
            parts = (X[start : start + step] for start in range(0, max(len(X), 1), step))
            return np.concatenate([self._evaluate(convert(part)) for part in parts])


def as_sequences(X: Any, width: int, convert: Callable[[Any], Any] = np.asarray) -> Any:
    """Return X as an array [batch, length, width], or say what is wrong with its shape."""
    X = convert(X)
    if X.ndim != 3 or X.shape[1] == 0 or X.shape[2] != width:
        raise ValueError(f"sequences must have shape [batch, length ≥ 1, {width}], not {X.shape}")
    return X


def read_only(array: Any) -> np.ndarray:
    """A view that refuses writes, which a model would otherwise lose or half apply."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view
