"""A black box from a PyTorch module. PyTorch is imported only when one is given."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_extract.checkpoints.running.readout import choose_readout
from jax_extract.engine.blackbox import BlackBox, from_batched

_PROBES = (2, 3), (2, 5)
"""Batches and lengths that tell the axes of an answer apart."""

_LIBRARY_OPTIONS = {"use_cache": False, "logits_to_keep": 1}


def torch_black_box(
    module: Any, width: int | None, readout: Any, dtype: np.dtype, seed: int
) -> BlackBox:
    if not any(kind.__module__.startswith("torch.") for kind in type(module).__mro__):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    import torch

    if (width := width or getattr(getattr(module, "config", None), "hidden_size", None)) is None:
        raise ValueError("give width, the length of a token")
    kind = getattr(torch, dtype.name)
    module = copy.deepcopy(module).to(kind).eval()
    device, call = next((each.device for each in module.parameters()), "cpu"), _caller(module)

    def run(X: np.ndarray) -> Any:
        with torch.inference_mode():
            return call(torch.from_numpy(X.astype(np.float64)).to(device, kind))

    try:
        shapes = [tuple(run(np.ones((*shape, width))).shape) for shape in _PROBES]
    except Exception as error:  # Whatever the module raises, the arguments did not suit it.
        raise ValueError(f"the module does not run on [batch, length, {width}]: {error}") from error
    every_position = shapes[0] != shapes[1]
    last = shapes[0][1 + every_position :]
    if (
        shapes[0][: 1 + every_position] != _PROBES[0][: 1 + every_position]
        or sum(n > 1 for n in last) > 1
    ):
        raise ValueError(
            "the module must give a number or a vector for each sequence or token, and gave shape "
            f"{shapes[0]} for {(*_PROBES[0], width)}"
        )
    outputs = int(np.prod(last))
    vector = choose_readout(readout, outputs, seed)

    def answer(X: np.ndarray) -> np.ndarray:
        found = run(X)[:, -1] if every_position else run(X)
        found = found.reshape(len(X), -1).to("cpu", torch.float64).numpy()
        return found if vector is None else found @ vector

    return from_batched(answer, width, dtype, outputs if vector is None else None)


def longest_sequence(module: Any) -> int | None:
    """What the config of a `transformers` model allows."""
    return getattr(getattr(module, "config", None), "max_position_embeddings", None)


def _caller(module: Any) -> Callable[[Any], Any]:
    """The module as a function from [batch, length, width] to one tensor, with its batch first."""
    import torch

    accepted = inspect.signature(module.forward).parameters
    length_first = not next((m.batch_first for m in module.modules() if _is_stock(m)), True)
    # A module of the user's own may turn its inputs round itself, for the stock layers inside it.
    length_first &= type(module).__module__.startswith("torch.")

    def call(X: Any) -> Any:
        if "inputs_embeds" in accepted:
            options = {name: value for name, value in _LIBRARY_OPTIONS.items() if name in accepted}
            return module(inputs_embeds=X, **options)[0]
        X = X.transpose(0, 1) if length_first else X
        found = module(X, X, X) if isinstance(module, torch.nn.MultiheadAttention) else module(X)
        found = found if isinstance(found, torch.Tensor) else found[0]
        return found.transpose(0, 1) if length_first else found

    return call


def _is_stock(module: Any) -> bool:
    return type(module).__module__.startswith("torch.") and hasattr(module, "batch_first")
