"""A black box from a PyTorch module. PyTorch is imported only when one is given."""

import collections
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from jax_extract.checkpoints.live import transformers_parts
from jax_extract.checkpoints.live.comparison import Probes, spacing
from jax_extract.checkpoints.live.torch_arguments import caller, takes_embeddings, unwrapped
from jax_extract.checkpoints.live.torch_axes import Axes, find_axes, find_batch_axes
from jax_extract.checkpoints.live.torch_copy import borrowed, copied
from jax_extract.checkpoints.running.readout import choose_readout
from jax_extract.engine.blackbox import BlackBox, Interface, from_batched

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_Answers: TypeAlias = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Original:
    """The user's model, with what its own calls have shown.

    Attributes:
        dtype: The type in which most of its weights are stored.
        answers: Its answers to the probes, each from a call of its own.
    """

    module: Any
    dtype: str
    axes: Axes
    probes: Probes
    answers: np.ndarray


def declared_shape(
    module: Any, width: int | None, max_length: int | None
) -> tuple[int, int | None]:
    """Returns the width and the longest sequence, from the config unless they are given."""
    if not any(kind.__module__.startswith("torch.") for kind in type(module).__mro__):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    model = unwrapped(module)
    if width is None:
        width = transformers_parts.token_width(model)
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
    outputs = original.answers.shape[1]
    vector = choose_readout(readout, outputs, seed)
    try:
        answers = _faithful_copy(original, str(declared.dtype), declared.max_batch)
    except ValueError as error:
        raise ValueError(f"{error}. {_advice(original, declared)}") from error

    def answer(X: np.ndarray) -> np.ndarray:
        return answers(X) if vector is None else answers(X) @ vector

    box = from_batched(answer, declared.width, declared.dtype, outputs if vector is None else None)
    accepted: dict[str, Any] = vars(declared) | {"outputs": box.outputs}
    return dataclasses.replace(box, **accepted)


def _observe(module: Any, declared: Interface) -> _Original:
    """Calls the user's own model on the probes, one sequence at a time."""
    sizes = collections.Counter[str]()
    for parameter in module.parameters():
        sizes[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    stored = [name for name in _FLOATS if sizes[name]]
    dtype = max(stored, key=sizes.__getitem__, default="float32")
    # An accelerator may multiply float32 as TF32, which has the digits of float16.
    hardware = [] if _device(module).type == "cpu" else ["float16"]
    dtypes = [dtype, declared.dtype, *stored, *hardware]
    probes = Probes.draw(declared.width, dtypes, declared.max_token_norm)
    call = caller(module)
    errors = []
    # A model with no parameters, or with a cast at its entrance, may want any type of token.
    for name in dict.fromkeys([dtype, *stored, str(declared.dtype)]):
        X = _tensor(probes.tokens, module, name)
        try:
            with borrowed(module), _plain_mode(X.device):
                axes = find_axes(call, X, takes_embeddings(module))
                return _Original(module, name, axes, probes, axes.one_by_one(call, X))
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _faithful_copy(original: _Original, dtype: str, max_batch: int | None) -> _Answers:
    """Returns the first way of running a copy in `dtype` that gives the original's answers.

    Whole batches are tried first. A model that refuses them, or lets their sequences affect each
    other, gets one sequence at a time.
    """
    probes = original.probes
    is_coarser = spacing(dtype) > spacing(original.dtype)
    step = max_batch or len(probes.tokens)
    batches = [probes.tokens[start : start + step] for start in range(0, len(probes.tokens), step)]
    troubles = []
    for dtype_of in _casts(original.dtype, dtype):
        twin = copied(original.module, dtype_of)
        if dtype == "float64":
            transformers_parts.allow_float64(twin)
        for together in (True, False):
            try:
                answers = _runner(twin, original, dtype, together)
                found = np.concatenate([answers(X) for X in batches])
                mismatch = probes.mismatch(original.answers, found, is_coarser)
            except Exception as error:  # Whatever it raises, this way does not suit the module.
                troubles.append(f"fails with: {str(error).rstrip('.')}")
                continue
            if not mismatch:
                return answers
            troubles.append(f"gives answers that are {mismatch:.1e} off the module's own")
        del twin  # The next copy needs the memory.
    raise ValueError(f"a copy of the module in {dtype} {troubles[1]}")


def _casts(stored: str, wanted: str) -> list[Callable[[Any], Any]]:
    """Returns the rules for the type of each tensor in a copy, the most faithful first.

    Parameters take the wanted type. A buffer, such as the frequencies of rotary positions, is often
    kept more precisely than the weights on purpose. So it loses digits only if the model does not
    run otherwise, and a complex one stays complex.
    """
    import torch

    if stored == wanted:
        return [lambda tensor: tensor.dtype]
    target = getattr(torch, wanted)
    floats = [getattr(torch, name) for name in _FLOATS]

    def parameters_only(tensor: Any) -> Any:
        is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.dtype in floats
        return target if is_weight else tensor.dtype

    def widening_buffers(tensor: Any) -> Any:
        if tensor.is_complex():
            return torch.promote_types(tensor.dtype, target)
        is_narrower = tensor.dtype in floats and tensor.dtype.itemsize < target.itemsize
        return target if is_narrower else parameters_only(tensor)

    def buffers_like_weights(tensor: Any) -> Any:
        return target if tensor.dtype == getattr(torch, stored) else parameters_only(tensor)

    return [widening_buffers, buffers_like_weights, parameters_only]


def _runner(twin: Any, original: _Original, dtype: str, together: bool) -> _Answers:
    """Returns a function from NumPy [batch, length, width] to [batch, outputs]."""
    call = caller(twin, economical=together)
    tensor = functools.partial(_tensor, module=twin, dtype=dtype)
    axes = original.axes
    if together:
        transformers_parts.allow_batches(unwrapped(twin))
        pair = tensor(original.probes.tokens[:2])
        with _plain_mode(pair.device):
            batch_axes = find_batch_axes(axes, call, pair)

    def answers(sequences: np.ndarray) -> np.ndarray:
        X = tensor(sequences)
        with _plain_mode(X.device):
            if together and len(X) > 1:
                return batch_axes.answers(call, X)
            return axes.one_by_one(call, X)

    return answers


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


def _device(module: Any) -> Any:
    """Returns the device for tokens. An offloaded model has none, and moves its inputs itself."""
    import torch

    held = (each.device for each in module.parameters() if not each.is_meta)
    return next(held, torch.device("cpu"))


def _tensor(X: np.ndarray, module: Any, dtype: str) -> Any:
    import torch

    return torch.from_numpy(X.astype(np.float64)).to(_device(module), getattr(torch, dtype))


@contextlib.contextmanager
def _plain_mode(device: Any) -> Iterator[None]:
    """Turns off gradients, compiling, and an autocast round the caller, which `dtype` overrules."""
    import torch

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        # Queries come in many shapes, and each would be compiled. Older versions have no switch.
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
