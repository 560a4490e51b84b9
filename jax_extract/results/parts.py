"""Any composition of parts as JSON and named arrays: the model of format version 3.

A part is an object with its class's name under "part", and one key for each field. An array is
{"array": NAME}, where NAME is its path from the top of the model and its key in the arrays' file.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_extract.model.attention import Attention
from jax_extract.model.base import Part
from jax_extract.model.formula import Factored
from jax_extract.model.heads import Heads
from jax_extract.model.mlp import MLP, Linear
from jax_extract.model.norm import Norm
from jax_extract.model.positions import Positions
from jax_extract.model.stack import Block, Stack
from jax_extract.model.transformer import Transformer

_PARTS: dict[str, Any] = {
    part.__name__: part
    for part in (
        Attention,
        Block,
        Factored,
        Heads,
        Linear,
        MLP,
        Norm,
        Positions,
        Stack,
        Transformer,
    )
}


def encode(value: Any, arrays: dict[str, np.ndarray], path: str = "model") -> Any:
    """Returns the JSON form of a part or of one of its fields, and adds its arrays to `arrays`."""
    if isinstance(value, Part | Factored):
        fields = {
            name: encode(getattr(value, name), arrays, f"{path}.{name}")
            for name in _field_names(type(value))
        }
        return {"part": type(value).__name__, **fields}
    if isinstance(value, tuple):
        return [encode(item, arrays, f"{path}.{k}") for k, item in enumerate(value)]
    if np.ndim(value):
        arrays[path] = np.asarray(value)
        return {"array": path}
    return value


def decode(saved: Any, take: Callable[[str], np.ndarray]) -> Any:
    """Rebuilds what `encode` wrote, checking each part. `take` gives the array of a name."""
    if isinstance(saved, list):
        return tuple(decode(item, take) for item in saved)
    if not isinstance(saved, dict):
        return saved
    if "array" in saved:
        return take(saved["array"])
    if saved["part"] not in _PARTS:
        raise ValueError(f"there is no part called {saved['part']!r}")
    kind = _PARTS[saved["part"]]
    fields = {name: decode(saved[name], take) for name in _field_names(kind)}
    if kind is Factored:
        return Factored(**fields)
    part = kind.from_fields(**fields)
    part.require_valid()
    return part


def array_names(saved: Any) -> set[str]:
    """Returns the names of the arrays to which a model's JSON form refers."""
    if isinstance(saved, dict) and "array" in saved:
        return {saved["array"]}
    children = saved.values() if isinstance(saved, dict) else saved
    return set().union(*map(array_names, children)) if isinstance(saved, dict | list) else set()


def _field_names(kind: Any) -> list[str]:
    return list(kind._fields) if kind is Factored else [f.name for f in dataclasses.fields(kind)]
