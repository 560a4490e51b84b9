"""Finds by experiment which axes of a PyTorch module are the batch and the sequence.

A class does not tell: a subclass of a length-first layer is length-first, unless it transposes for
itself. But a sequence is the axis along which earlier tokens change the last token's answer.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_extract.checkpoints.live.torch_arguments import Call

_ARRANGEMENTS: dict[str, Callable[[Any], Any]] = {
    "batch, length": lambda X: X.clone(),
    "length, batch": lambda X: X.transpose(0, 1).contiguous().clone(),
    "length": lambda X: X[0].clone(),
}
"""Each makes a new tensor, since a module may work on its input in place."""


@dataclasses.dataclass(frozen=True)
class Axes:
    """How a module takes sequences, and where its output has the last token's answer.

    Attributes:
        inputs: The axes that it takes before the width.
        rank: The number of axes in its output.
        length: The output's axis of positions, or None if it gives one answer for a sequence.
        batch: The output's axis of sequences, or None if it is given one sequence at a time.
    """

    inputs: str
    rank: int
    length: int | None
    batch: int | None = None

    def answers(self, call: Call, X: Any) -> np.ndarray:
        """Returns the answers to sequences [batch, length, width], as [batch, outputs]."""
        output = call(_ARRANGEMENTS[self.inputs](X))
        return _to_numpy(self.last(output).reshape(len(X), -1))

    def last(self, output: Any) -> Any:
        """Returns the part of an output that belongs to the last token, with the batch first."""
        # A module that squeezes its output has no axis of positions for one token.
        if self.length is not None and output.ndim == self.rank:
            output = output.narrow(self.length, -1, 1)
        return output.movedim(self.batch, 0) if self.batch and output.ndim == self.rank else output

    def one_by_one(self, call: Call, X: Any) -> np.ndarray:
        """Returns the same as `answers`, from one call for each sequence."""
        return np.concatenate([self.answers(call, each[None]) for each in X])


def find_axes(call: Call, X: Any, batch_first: bool) -> Axes:
    """Finds how the module takes one sequence.

    Args:
        call: The module's call.
        X: Two or more sequences, as [batch, length, width].
        batch_first: Whether the order of the axes is known already.
    """
    changed = X[:1].clone()
    changed[0, :-1] = X[1, :-1]
    working = []
    errors = []
    for inputs in list(_ARRANGEMENTS)[: 1 if batch_first else None]:
        arranged = _ARRANGEMENTS[inputs]
        try:
            output = call(arranged(X[:1]))
            shorter = call(arranged(X[:1, 1:]))
            axes = Axes(inputs, output.ndim, _changing_axis(output.shape, shorter.shape))
            before = axes.last(output)
            if sum(size > 1 for size in before.shape) > 1:
                raise ValueError(
                    "it must give a number or a vector for each sequence or token, and gave shape "
                    f"{tuple(output.shape)} for one sequence of {X.shape[1]} tokens"
                )
            after = axes.last(call(arranged(changed)))
        except Exception as error:  # Whatever the module raises, the arguments did not suit it.
            errors.append(error)
            continue
        if not np.array_equal(_to_numpy(before), _to_numpy(after), equal_nan=True):
            return axes
        working.append(axes)
    if working:  # No earlier token matters, so the module holds no attention.
        return working[0]
    raise ValueError(
        f"the module does not run on [batch, length, {X.shape[2]}]: {errors[0]}"
    ) from errors[0]


def find_batch_axes(single: Axes, call: Call, X: Any) -> Axes:
    """Finds the axes of the output for a batch of two sequences or more."""
    shape = call(_ARRANGEMENTS[single.inputs](X)).shape
    shorter = call(_ARRANGEMENTS[single.inputs](X[:, 1:])).shape
    length = _changing_axis(shape, shorter)
    fitting = [axis for axis, size in enumerate(shape) if size == len(X) and axis != length]
    if single.inputs == "length" or not fitting:
        raise ValueError(f"a batch of {len(X)} gave shape {tuple(shape)}")
    return Axes(single.inputs, len(shape), length, fitting[0])


def _changing_axis(shape: tuple[int, ...], other: tuple[int, ...]) -> int | None:
    """Returns the axis in which the outputs for two lengths differ, if there is one."""
    changing = [axis for axis, size in enumerate(shape) if other[axis : axis + 1] != (size,)]
    if len(changing) > 1:
        raise ValueError(f"its output has shape {tuple(shape)}, with two axes of positions")
    return changing[0] if changing else None


def _to_numpy(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
