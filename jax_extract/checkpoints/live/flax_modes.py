"""Turns a Flax module into a pure function in evaluation mode, leaving the module as it was.

Flax has no one switch for that. A module keeps its mode in an attribute or takes it as an
argument, under one of a few usual names, and all of those are set here.
"""

import inspect
from typing import Any

import flax.errors
import jax
from flax import linen, nnx

from jax_extract.checkpoints.live.jax_function import Function

# The names that Flax code gives to its mode, each with its value in evaluation.
_ON = ("deterministic", "use_running_average", "inference")
_OFF = ("decode", "train", "training", "is_train", "is_training", "enable_dropout")
_EVALUATION = dict.fromkeys(_ON, True) | dict.fromkeys(_OFF, False)


def evaluating(module: Any, variables: Any) -> tuple[Function, Any]:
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


def _nnx_function(module: nnx.Module) -> tuple[Function, Any]:
    copy = nnx.clone(module)
    copy.eval()
    for _, part in nnx.iter_modules(copy):
        for name, value in _mode_attributes(part).items():
            setattr(part, name, value)
        if vars(part).get("decode", False) is None:  # Attention insists on being told.
            part.decode = False  # type: ignore[attr-defined]
    graph, state = nnx.split(copy)
    changed_by_training = nnx.Any(nnx.RngCount, nnx.BatchStat)

    def apply(state: Any, X: jax.Array) -> Any:
        merged: Any = nnx.merge(graph, state, copy=True)
        before = jax.tree.leaves(nnx.state(merged, changed_by_training))
        output = merged(X, **_mode_arguments(merged, given=1))
        after = jax.tree.leaves(nnx.state(merged, changed_by_training))
        if any(old is not new for old, new in zip(before, after, strict=False)):
            raise _still_training("it draws random numbers or updates its batch statistics")
        return output

    return apply, state


def _linen_function(module: linen.Module) -> Function:
    module = module.clone(**_mode_attributes(module))

    def with_modes(call: Any, arguments: Any, options: Any, context: Any) -> Any:
        if context.method_name == "__call__":
            modes = _mode_arguments(context.module, given=len(arguments))
            held = _mode_attributes(context.module)  # linen refuses a mode that is given twice.
            options = {name: modes[name] for name in modes.keys() - held.keys()} | options
        return call(*arguments, **options)

    def apply(variables: Any, X: jax.Array) -> Any:
        try:
            with linen.intercept_methods(with_modes):
                return module.apply(variables, X)
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
            raise _still_training(error) from error

    return apply


def _mode_attributes(module: Any) -> dict[str, Any]:
    """Returns new values for the attributes in which a module holds its mode."""
    held = vars(module)
    return {name: value for name, value in _EVALUATION.items() if isinstance(held.get(name), bool)}


def _mode_arguments(module: Any, given: int) -> dict[str, bool]:
    """Returns values for the arguments that set a module's mode, after the first `given`."""
    unfilled = list(inspect.signature(module.__call__).parameters)[given:]
    return {name: _EVALUATION[name] for name in unfilled if name in _EVALUATION}


def _still_training(sign: object) -> ValueError:
    """Returns the refusal of a module that trains whatever its mode, and so is no pure function."""
    return ValueError(
        f"a part of it is still in training mode: {sign}. Build or call it with deterministic=True "
        "or use_running_average=True, or make the call that you want in a function for "
        "Oracle.from_jax"
    )
