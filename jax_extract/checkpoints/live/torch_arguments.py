"""Calls a PyTorch module on an array of tokens, with the arguments that its signature asks for."""

import contextlib
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_extract.checkpoints.live import transformers_parts
from jax_extract.checkpoints.live.axes import Call

# With these, `transformers` keeps no keys, and computes logits at the last position alone.
_LAST_ONLY = {"use_cache": False, "logits_to_keep": 1, "num_logits_to_keep": 1}
_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def caller(module: Any, dtype: str, last_only: bool = False) -> Call:
    """Returns the module's call, as a function from a NumPy array to its first output.

    Args:
        module: The model, with any wrappers.
        dtype: The type in which it gets its tokens. That overrules an autocast round the caller.
        last_only: Whether to spare `transformers` work that the last position does not need.
    """
    import torch

    forward = _with_arguments(module, last_only)
    device = device_of(module)

    def call(X: np.ndarray) -> Any:
        # This makes a new tensor, since a module may work on its input in place.
        tokens = torch.from_numpy(X.astype(np.float64, order="C")).to(device, getattr(torch, dtype))
        # Queries come in many shapes, and each would be compiled. Older versions have no switch.
        compiles = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
        eager = torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext()
        with eager, torch.no_grad(), torch.autocast(device.type, enabled=False):
            output = forward(tokens)
        while isinstance(output, Mapping | tuple | list) and output:
            output = next(iter(output.values() if isinstance(output, Mapping) else output))
        if not isinstance(output, torch.Tensor) or output.is_complex():
            found = getattr(output, "dtype", type(output).__name__)
            raise TypeError(f"its first output is {found}, and not a tensor of real numbers")
        return output

    return call


def device_of(module: Any) -> Any:
    """Returns the device for tokens. An offloaded model has none, and moves its inputs itself."""
    import torch

    held = (each.device for each in module.parameters() if not each.is_meta)
    return next(held, torch.device("cpu"))


def unwrapped(module: Any) -> Any:
    """Returns the model inside any wrappers that pass their arguments on.

    Those are PEFT's, and any with one child and no named argument, as for compiling, data
    parallelism and activation checkpointing. The wrapper is still the one that gets called.
    """
    if hasattr(type(module), "get_base_model"):
        return unwrapped(module.get_base_model())
    children = list(module.children())
    return unwrapped(children[0]) if len(children) == 1 and not _arguments(module) else module


def takes_embeddings(module: Any) -> bool:
    """Whether the module takes its tokens as `inputs_embeds`, which has the batch axis first."""
    return "inputs_embeds" in _arguments(unwrapped(module))


def _with_arguments(module: Any, last_only: bool) -> Call:
    """Returns a function of tokens alone, which gives the module whatever else it needs."""
    model = unwrapped(module)
    named = _arguments(model)
    if takes_embeddings(module):
        options = {name: value for name, value in _LAST_ONLY.items() if last_only and name in named}
        return lambda X: module(inputs_embeds=X, **options)
    if transformers_parts.is_layer(model, named):
        others = transformers_parts.layer_arguments(model, named)
        return lambda X: module(X, **others(X))
    initials = [name[0].lower() for name, is_required in named.items() if is_required]
    return (lambda X: module(X, X, X)) if initials == ["q", "k", "v"] else module


def _arguments(module: Any) -> dict[str, bool]:
    """Returns the named arguments of `forward`, each with whether it is required.

    If `forward` was replaced by a patch that passes arguments on, they are those of the class.
    """
    try:
        accepted = list(inspect.signature(module.forward).parameters.values())
        passes_on = [each.kind in _STARRED for each in accepted]
        if any(passes_on) and "forward" in vars(module):
            of_class = inspect.signature(type(module).forward).parameters
            if all(passes_on) or "inputs_embeds" in of_class:
                accepted = list(of_class.values())[1:]
    except (TypeError, ValueError):  # TorchScript shows no signature.
        return {"input": True}
    return {each.name: each.default is each.empty for each in accepted if each.kind not in _STARRED}
