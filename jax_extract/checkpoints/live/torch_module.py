"""A black box from a PyTorch module. PyTorch is imported only when one is given.

The user's own module answers a few probes, one at a time. The oracle is then a copy in the declared
precision. There are several ways to cast and to call a copy, and the first that gives the same
answers is taken.
"""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from jax_extract.checkpoints.live import comparison, torch_arguments, torch_copy, transformers_parts
from jax_extract.checkpoints.live.axes import BATCH_FIRST, ORDERS, Axes, Call, each_that_runs
from jax_extract.checkpoints.running.readout import choose_readout
from jax_extract.engine.blackbox import BlackBox, Interface, from_batched

# What becomes of buffers when the weights are cast, the most faithful rule first. A buffer, such as
# the frequencies of rotary positions, is often more precise than the weights on purpose. So it
# loses digits only if the module does not run otherwise, and a complex one stays complex.
_BUFFER_RULES = ("widen", "like the weights", "unchanged")


class _Original(NamedTuple):
    """The user's module, with what its own calls have shown.

    Attributes:
        dtype: The type of the tokens that it takes.
        answers: Its answers to the probes, each from a call of its own.
    """

    module: Any
    dtype: str
    axes: Axes
    outputs: int
    probes: comparison.Probes
    answers: np.ndarray


def declared_shape(
    module: Any, width: int | None, max_length: int | None
) -> tuple[int, int | None]:
    """Returns the width and the longest sequence, from the config unless they are given."""
    if not any(kind.__module__.startswith("torch.") for kind in type(module).__mro__):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    model = torch_arguments.unwrapped(module)
    width = transformers_parts.token_width(model) if width is None else width
    if width is None:
        raise ValueError("give width, the length of a token")
    if max_length is None:
        max_length = transformers_parts.longest_sequence(module, model)
    return width, max_length


def torch_black_box(module: Any, declared: Interface, readout: Any, seed: int) -> BlackBox:
    """Wraps a copy of a module in the declared precision, if it answers as the module does."""
    import torch

    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        module = module.module  # Its own call would wait for the other processes.
    original = _observe(module, declared)
    vector = choose_readout(readout, original.outputs, seed)
    try:
        answers = _faithful_copy(original, str(declared.dtype), declared.max_batch)
    except ValueError as error:
        raise ValueError(f"{error}. {_advice(original, declared)}") from error
    answer = answers if vector is None else lambda X: answers(X) @ vector
    outputs = original.outputs if vector is None else None
    box = from_batched(answer, declared.width, declared.dtype, outputs)
    return dataclasses.replace(box, **vars(dataclasses.replace(declared, outputs=outputs)))


def _observe(module: Any, declared: Interface) -> _Original:
    """Calls the user's own module, in each order of axes until it sees earlier tokens."""
    stored = comparison.stored_types(module.parameters()) or ["float32"]
    # An accelerator may multiply float32 as TF32, which has the digits of float16.
    hardware = [] if torch_arguments.device_of(module).type == "cpu" else ["float16"]
    probes = comparison.Probes.draw(declared, stored + hardware)
    # A module with no parameters, or with a cast at its entrance, may want any type of token.
    calls = {name: torch_arguments.caller(module, name) for name in (*stored, str(declared.dtype))}
    orders = [BATCH_FIRST] if torch_arguments.takes_embeddings(module) else ORDERS

    def observe(dtype: str, order: str) -> _Original:
        with torch_copy.borrowed(module):
            axes = Axes.find(calls[dtype], probes.tokens[:1], order)
            answers = _answers(axes, calls[dtype], probes.tokens[:, None])
        return _Original(module, dtype, axes, axes.outputs(), probes, answers)

    attempts = {
        f"[{order}, {declared.width}] in {dtype}": functools.partial(observe, dtype, order)
        for dtype in calls
        for order in orders
    }
    without_attention = []
    for original in each_that_runs(attempts):
        if comparison.sees_earlier_tokens(original.answers):
            return original
        without_attention.append(original)
    return without_attention[0]


def _faithful_copy(original: _Original, dtype: str, max_batch: int | None) -> Call:
    """Returns the first way of running a copy in `dtype` that gives the original's answers.

    Whole batches are tried first. A module that refuses them, or lets their sequences affect each
    other, gets one sequence at a time.
    """
    probes = original.probes.tokens
    batches = np.split(probes, range(max_batch, len(probes), max_batch)) if max_batch else [probes]
    is_coarser = comparison.spacing(dtype) > comparison.spacing(original.dtype)
    troubles = []
    # The rules differ only if the type changes.
    for buffers in _BUFFER_RULES[:1] if dtype == original.dtype else _BUFFER_RULES:
        dtype_of = functools.partial(_type_in_copy, original.dtype, dtype, buffers)
        copy = torch_copy.copied(original.module, dtype_of)
        transformers_parts.adjust_copy(copy, dtype)
        for in_batches in (True, False):
            try:
                answers = _runner(copy, original, dtype, in_batches)
                found = np.concatenate([answers(X) for X in batches])
                if not (mismatch := original.probes.mismatch(original.answers, found, is_coarser)):
                    return answers
                troubles.append(f"gives answers that are {mismatch:.1e} off the module's own")
            except Exception as error:  # Whatever it raises, this way does not suit the module.
                troubles.append(f"fails with: {str(error).rstrip('.')}")
        copy = answers = None  # type: ignore[assignment]  # The next copy needs the memory.
    # The second way is the one nearest to the user's own call.
    raise ValueError(f"a copy of the module in {dtype} {troubles[1]}")


def _type_in_copy(stored: str, wanted: str, buffers: str, tensor: Any) -> Any:
    """Returns the type of a tensor in a copy whose weights go from `stored` to `wanted`.

    Args:
        buffers: One of `_BUFFER_RULES`.
    """
    import torch

    if stored == wanted:
        return tensor.dtype
    target = getattr(torch, wanted)
    name = comparison.float_name(tensor)
    if buffers == "widen" and tensor.is_complex():
        return torch.promote_types(tensor.dtype, target)
    is_weight = isinstance(tensor, torch.nn.Parameter)
    is_widened = buffers == "widen" and tensor.dtype.itemsize < target.itemsize
    is_like_weights = buffers == "like the weights" and name == stored
    return target if name and (is_weight or is_widened or is_like_weights) else tensor.dtype


def _runner(copy: Any, original: _Original, dtype: str, in_batches: bool) -> Call:
    """Returns a function from NumPy [batch, length, width] to [batch, outputs]."""
    call = torch_arguments.caller(copy, dtype, last_only=in_batches)
    single = original.axes
    if not in_batches:
        return lambda X: _answers(single, call, X[:, None])
    # A module that squeezes its output has other axes for a batch than for one sequence.
    several = Axes.find(call, original.probes.tokens[:2], single.order)
    return lambda X: _answers(several if len(X) > 1 else single, call, [X])


def _answers(axes: Axes, call: Call, batches: Any) -> np.ndarray:
    """Returns the answers to all the sequences of these batches, from one call for each batch."""
    return np.concatenate([axes.answers(call, X).detach().cpu().double().numpy() for X in batches])


def _advice(original: _Original, declared: Interface) -> str:
    """Tells by experiment whether the precision or the copying is at fault."""
    if declared.dtype != original.dtype:
        with contextlib.suppress(ValueError):
            _faithful_copy(original, original.dtype, declared.max_batch)
            return (
                "The module depends on the type of its numbers, as through an autocast or a fixed "
                f'dtype inside it. Pass dtype="{original.dtype}", in which a copy does agree'
            )
    return (
        "The module keeps state between calls or outside itself, or has an eval() of its own that "
        "has not been called. Call it yourself, and pass that function to Oracle.from_batched"
    )
