"""Turns a Flax module into a pure function in evaluation mode, leaving the module as it was."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from flax import linen, nnx

Apply: TypeAlias = Callable[[Any, jax.Array], Any]

_EVALUATION = {
    "deterministic": True,
    "use_running_average": True,
    "inference": True,
    "decode": False,
    "train": False,
    "training": False,
    "is_train": False,
    "is_training": False,
    "enable_dropout": False,
}
"""The names that Flax code gives to its mode, each with its value in evaluation."""


class StillTraining(ValueError):
    """An NNX module trains whatever its mode. As a pure function it would repeat its first call."""


def evaluating(module: Any, variables: Any) -> tuple[Apply, Any]:
    """Returns `apply` and `state`, where `apply(state, X)` calls the module for evaluation.

    That means no dropout, no cache for decoding, and a BatchNorm's running averages.
    """
    if isinstance(module, nnx.Module):
        if variables is not None:
            raise ValueError("an NNX module holds its own variables; pass none")
        return _nnx_function(module)
    if not isinstance(module, linen.Module):
        raise TypeError(f"expected a linen or NNX module, not {type(module).__name__}")
    if variables is None:
        raise ValueError("a linen module needs its variables")
    return _linen_function(module), variables if "params" in variables else {"params": variables}


def _nnx_function(module: nnx.Module) -> tuple[Apply, Any]:
    copy = nnx.clone(module)
    copy.eval()
    for _, part in nnx.iter_modules(copy):
        for name, value in _mode_fields(part).items():
            setattr(part, name, value)
        if vars(part).get("decode", False) is None:  # Attention insists on being told.
            part.decode = False  # type: ignore[attr-defined]
    graph, state = nnx.split(copy)

    def apply(state: Any, X: jax.Array) -> Any:
        merged: Any = nnx.merge(graph, state, copy=True)
        before = _training_state(merged)
        output = merged(X, **_mode_arguments(merged, (X,), {}))
        if any(old is not new for old, new in zip(before, _training_state(merged), strict=False)):
            raise StillTraining("it draws random numbers or updates its batch statistics")
        return output

    return apply, state


def _training_state(module: nnx.Module) -> list[Any]:
    """Returns the arrays that a call replaces only in training."""
    return jax.tree.leaves(nnx.state(module, nnx.Any(nnx.RngCount, nnx.BatchStat)))


def _linen_function(module: linen.Module) -> Apply:
    module = module.clone(**_mode_fields(module))

    def with_modes(call: Any, arguments: Any, options: Any, context: Any) -> Any:
        if context.method_name == "__call__":
            options = options | _mode_arguments(context.module, arguments, options)
        return call(*arguments, **options)

    def apply(variables: Any, X: jax.Array) -> Any:
        with linen.intercept_methods(with_modes):
            return module.apply(variables, X)

    return apply


def _mode_fields(module: Any) -> dict[str, Any]:
    """Returns new values for the attributes in which a module holds its mode."""
    held = vars(module)
    return {name: value for name, value in _EVALUATION.items() if isinstance(held.get(name), bool)}


def _mode_arguments(
    module: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> dict[str, bool]:
    """Returns the arguments for the mode that neither the caller nor an attribute has settled."""
    unfilled = list(inspect.signature(module.__call__).parameters)[len(arguments) :]
    settled = {*options, *(_mode_fields(module) if isinstance(module, linen.Module) else ())}
    return {name: _EVALUATION[name] for name in unfilled if name in _EVALUATION.keys() - settled}
