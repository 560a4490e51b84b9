"""Any composition of parts as JSON and named arrays: the model of format version 3.

A part is an object with its class's name under "part", and one key for each field. An array is
{"array": NAME}, where NAME is its path from the top of the model and its key in the arrays' file.
What a file may hold at each place follows from the annotations of the parts' fields.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any

import jax
import msgspec
import numpy as np

from jax_extract.common import limits
from jax_extract.model.attention import Attention
from jax_extract.model.base import Model, Part
from jax_extract.model.formula import Factored
from jax_extract.model.heads import Heads
from jax_extract.model.mlp import MLP
from jax_extract.model.stack import Block, Stack
from jax_extract.model.transformer import Transformer
from jax_extract.numerics.arithmetic import is_exact

_ANY_MODEL = Attention | Heads | Transformer | MLP | Block | Stack


class _Array(msgspec.Struct, forbid_unknown_fields=True):
    array: str


def attention_layers(model: Model | None) -> list[Attention]:
    """Returns the attention layers of any model, in the order in which they run."""
    found = jax.tree.leaves(model, is_leaf=lambda part: hasattr(part, "heads"))
    return [part.attention for part in found if hasattr(part, "heads")]


def encode(value: Any, arrays: dict[str, np.ndarray], path: str = "model") -> Any:
    """Returns the JSON form of a part or of one of its fields, and adds its arrays to `arrays`."""
    if isinstance(value, Part | Factored):
        kind = type(value)
        names = [n for n in _fields(kind) if n not in _omitted(kind) or getattr(value, n)]
        fields = {name: encode(getattr(value, name), arrays, f"{path}.{name}") for name in names}
        return {"part": type(value).__name__, **fields}
    if isinstance(value, tuple | list):
        return [encode(item, arrays, f"{path}.{k}") for k, item in enumerate(value)]
    if np.ndim(value):
        arrays[path] = np.asarray(value)
        return {"array": path}
    return np.asarray(value).item()


def decode(saved: Any, take: Callable[[str], np.ndarray]) -> Any:
    """Returns the model that `encode` wrote, or raises a `ValueError` that names what is wrong.

    Args:
        saved: The model's JSON form.
        take: Gives the array of a name.
    """
    record: Any = msgspec.defstruct("Record", [("model", _schema(_ANY_MODEL))])
    return _built(msgspec.convert({"model": saved}, record).model, take, "model")


def _built(saved: Any, take: Callable[[str], np.ndarray], path: str) -> Any:
    """Returns the part, array or plain value that a value of some `_schema` stands for."""
    if isinstance(saved, _Array):
        return take(saved.array)
    if isinstance(saved, tuple):
        return tuple(_built(item, take, f"{path}[{k}]") for k, item in enumerate(saved))
    if not hasattr(saved, "part_class"):
        return saved
    kind = saved.part_class
    fields = {name: _built(getattr(saved, name), take, f"{path}.{name}") for name in _fields(kind)}
    if kind is Factored:
        return Factored(**fields)
    part = kind.from_fields(**fields)
    try:
        if "digits" in fields:
            require_digits(part.digits, part)
        part.require_valid()
    except ValueError as error:
        raise ValueError(f"{error} - at `$.{path}`") from error  # As msgspec words it.
    return part


def require_digits(digits: int | None, arrays: Any) -> None:
    """Checks that a pytree's arrays hold mpmath numbers if `digits` is set, and floats if not."""
    if digits is not None:
        limits.whole_number("digits", digits, most=limits.MAX_DIGITS)
    if any(is_exact(np.asarray(leaf)) != bool(digits) for leaf in jax.tree.leaves(arrays)):
        raise ValueError("digits does not agree with the .exact arrays")


@functools.cache
def _schema(annotation: Any) -> Any:
    """Returns the msgspec type of the JSON form of a field with this annotation.

    That of a part is a struct of its fields, which remembers the part's class as `part_class`.
    """
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is tuple:
        return tuple[_schema(arguments[0]), ...]  # type: ignore[misc]
    if arguments:
        return typing.Union[tuple(map(_schema, arguments))]  # noqa: UP007
    if annotation in (bool, int, float, str, type(None)):
        return annotation
    if not issubclass(annotation, Part | Factored):
        return _Array | None if annotation is Any else _Array  # `Any` is an optional array.
    fields: list[Any] = [(name, _schema(each)) for name, each in _fields(annotation).items()]
    fields = [(*each, None) if each[0] in _omitted(annotation) else each for each in fields]
    options: dict[str, Any] = {"tag_field": "part", "namespace": {"part_class": annotation}}
    options["kw_only"] = True
    return msgspec.defstruct(annotation.__name__, fields, forbid_unknown_fields=True, **options)


def _omitted(kind: Any) -> tuple[str, ...]:
    """Returns the fields of a part that have no key at all while they are None."""
    return ("nonlinear", "sinks", "output_norm") if issubclass(kind, Attention) else ()


def _fields(kind: Any) -> dict[str, Any]:
    """Returns the annotation of each field of a part."""
    if kind is Factored:
        return {"left": np.ndarray | None, "right": np.ndarray}
    return {field.name: field.type for field in dataclasses.fields(kind)}
