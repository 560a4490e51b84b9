"""Works out the arguments with which a PyTorch module takes a tensor of tokens."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from jax_extract.checkpoints.live import transformers_parts

Call: TypeAlias = Callable[[Any], Any]

_SAVINGS = {"use_cache": False, "logits_to_keep": 1, "num_logits_to_keep": 1}
"""With these, `transformers` keeps no keys, and computes logits at the last position alone."""

_OPEN_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def unwrapped(module: Any) -> Any:
    """Returns the model inside any wrappers that pass their arguments on.

    Those are PEFT's, and any with one child and no named argument, as for compiling, data
    parallelism and activation checkpointing. The wrapper is still the one that gets called.
    """
    if hasattr(type(module), "get_base_model"):
        return unwrapped(module.get_base_model())
    children = list(module.children())
    if len(children) == 1 and not _named_arguments(module):
        return unwrapped(children[0])
    return module


def takes_embeddings(module: Any) -> bool:
    """Whether the module takes its tokens as `inputs_embeds`, which has the batch axis first."""
    return "inputs_embeds" in _named_arguments(unwrapped(module))


def caller(module: Any, economical: bool = False) -> Call:
    """Returns the module's call, as a function from one tensor to its first output.

    Args:
        module: The model, with any wrappers.
        economical: Whether to spare `transformers` work that the last position does not need.
    """
    model = unwrapped(module)
    named = _named_arguments(model)
    if takes_embeddings(module):
        savings = {name: value for name, value in _SAVINGS.items() if economical and name in named}
        return lambda X: _first_tensor(module(inputs_embeds=X, **savings))
    if transformers_parts.is_layer(model, named):
        surroundings = transformers_parts.layer_arguments(model, named)
        return lambda X: _first_tensor(module(X, **surroundings(X)))
    required = [name for name, each in named.items() if each.default is each.empty]
    if [name[0].lower() for name in required] == ["q", "k", "v"]:
        return lambda X: _first_tensor(module(X, X, X))
    return lambda X: _first_tensor(module(X))


def _named_arguments(module: Any) -> dict[str, inspect.Parameter]:
    """Returns the arguments of `forward`, looking through a patch that passes the rest on."""
    try:
        accepted = dict(inspect.signature(module.forward).parameters)
        passes_on = any(each.kind in _OPEN_KINDS for each in accepted.values())
        if passes_on and "forward" in vars(module):
            of_class = list(inspect.signature(type(module).forward).parameters.items())[1:]
            is_bare = all(each.kind in _OPEN_KINDS for each in accepted.values())
            accepted = dict(of_class) if is_bare or "inputs_embeds" in dict(of_class) else accepted
    except (TypeError, ValueError):  # TorchScript shows no signature.
        return {"input": inspect.Parameter("input", inspect.Parameter.POSITIONAL_ONLY)}
    return {name: each for name, each in accepted.items() if each.kind not in _OPEN_KINDS}


def _first_tensor(output: Any) -> Any:
    import torch

    while isinstance(output, Mapping | tuple | list) and output:
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    if not isinstance(output, torch.Tensor) or output.is_complex():
        found = getattr(output, "dtype", type(output).__name__)
        raise TypeError(f"its first output is {found}, and not a tensor of real numbers")
    return output
