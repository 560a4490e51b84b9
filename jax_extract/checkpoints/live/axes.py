"""Finds by experiment which axes of a module's output are the positions and the batch.

A class does not tell: a subclass of a length-first layer is length-first, unless it transposes for
itself. But the axis of positions is the one that shrinks when a token is taken away. Only
operations that NumPy, JAX and PyTorch share are used here.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

Call: TypeAlias = Callable[[Any], Any]  # A module, from an array of tokens to its output.

# The ways in which a module may take sequences, named by the axes before the width.
BATCH_FIRST = "batch, length"
UNBATCHED = "length"
ORDERS: dict[str, Call] = {
    BATCH_FIRST: lambda X: X,
    "length, batch": lambda X: X.swapaxes(0, 1),
    UNBATCHED: lambda X: X[0],
}


class Axes(NamedTuple):
    """How a module takes sequences, and where its output has the last token's answer.

    Attributes:
        order: One of `ORDERS`.
        ndim: The number of axes in its output.
        length: The output's axis of positions, or None if it gives one answer for a sequence.
        batch: The output's axis of sequences, or None if it has none.
        answer_shape: The shape of the output at the last token, without axes of length 1.
    """

    order: str
    ndim: int
    length: int | None
    batch: int | None
    answer_shape: tuple[int, ...]

    @classmethod
    def find(cls, call: Call, X: Any, order: str) -> "Axes":
        """Calls a module on sequences [batch, length, width], and on them less one token."""
        shape, shorter = (tuple(call(ORDERS[order](each)).shape) for each in (X, X[:, 1:]))
        changing = [axis for axis, size in enumerate(shape) if shorter[axis : axis + 1] != (size,)]
        if len(changing) > 1:
            raise ValueError(f"its output has shape {shape}, with two axes of positions")
        length = min(changing, default=None)
        fitting = [axis for axis, size in enumerate(shape) if size == len(X) and axis != length]
        if len(X) > 1 and (order == UNBATCHED or not fitting):
            raise ValueError(f"a batch of {len(X)} gave shape {shape}")
        answer = tuple(size for axis, size in enumerate(shape) if size != 1 and axis != length)
        return cls(order, len(shape), length, min(fitting, default=None), answer)

    def outputs(self) -> int:
        """Returns the length of one sequence's answer, which must be a number or a vector."""
        if len(self.answer_shape) > 1:
            raise ValueError(f"an answer must be a number or a vector, not {self.answer_shape}")
        return max(self.answer_shape, default=1)

    def answers(self, call: Call, X: Any) -> Any:
        """Returns the answers to sequences [batch, length, width], as [batch, outputs]."""
        output = call(ORDERS[self.order](X))
        # A module that squeezes its output has no axis of positions for one token.
        if self.length is not None and output.ndim == self.ndim:
            output = output[(slice(None),) * self.length + (slice(-1, None),)]
        if self.batch and output.ndim == self.ndim:
            output = output.swapaxes(0, self.batch)
        return output.reshape(len(X), -1)


def each_that_runs(attempts: Mapping[str, Callable[[], Any]]) -> Iterator[Any]:
    """Yields the result of each attempt that does not raise. If all do, raises their causes.

    Args:
        attempts: Ways to call a module, each under a description of its input.
    """
    errors = []
    causes: dict[str, str] = {}
    for tokens, attempt in attempts.items():
        try:
            yield attempt()
        except Exception as error:  # Whatever the module raises, these tokens did not suit it.
            errors.append(error)
            causes.setdefault(str(error), f"{tokens}: {error}")
    if len(errors) == len(attempts):
        listed = "\nNor on ".join(causes.values())
        raise ValueError(f"the module does not run on {listed}") from errors[0]
