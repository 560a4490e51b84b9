"""A black box from a Flax module that is in memory."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_extract.checkpoints.live.comparison import LENGTH, Probes
from jax_extract.checkpoints.live.flax_modes import Apply, StillTraining, evaluating
from jax_extract.checkpoints.live.jax_function import OwnCall, jax_black_box
from jax_extract.checkpoints.running.readout import choose_readout
from jax_extract.engine.blackbox import BlackBox, Interface
from jax_extract.numerics.devices import Settings

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_TRAINING_ERRORS = (
    StillTraining,
    flax.errors.InvalidRngError,
    flax.errors.ModifyScopeVariableError,
)


@dataclasses.dataclass(frozen=True)
class _Reading:
    """One way to give a module a sequence, and to read its output at the last token.

    Attributes:
        batched: Whether the sequence gets a batch axis of 1.
        shapes: The shapes of the output, without that axis, for sequences of 2 and of 3 tokens.
    """

    apply: Apply
    batched: bool
    shapes: tuple[tuple[int, ...], ...] = ()

    def output(self, state: Any, X: jax.Array) -> jax.Array:
        output = self.apply(state, X[None] if self.batched else X)
        return output[0] if self.batched and output.shape[:1] == (1,) else output

    @property
    def every_position(self) -> bool:
        return self.shapes[0] != self.shapes[1]

    @property
    def last_shape(self) -> tuple[int, ...]:
        return self.shapes[0][1:] if self.every_position else self.shapes[0]

    def last(self, state: Any, X: jax.Array) -> jax.Array:
        output = self.output(state, X)
        return (output[-1] if self.every_position else output).ravel()


def flax_black_box(
    module: Any, variables: Any, declared: Interface, readout: Any, seed: int, batched: bool | None
) -> BlackBox:
    """Wraps a module in the declared precision, and compares it with the module as it is."""
    apply, own_state = evaluating(module, variables)
    dtype = np.dtype(declared.dtype)
    stored = _main_dtype(own_state) or dtype
    state = own_state if dtype == stored else _cast(own_state, dtype)
    own_dtype = jax.dtypes.canonicalize_dtype(stored)
    try:
        reading = _find_reading(apply, state, declared, batched)
    except ValueError:
        if dtype == own_dtype:
            raise
        # If only the new precision is at fault, the comparison below says so.
        as_it_is = dataclasses.replace(declared, dtype=own_dtype.name)
        reading = _find_reading(apply, own_state, as_it_is, batched)
    if sum(size > 1 for size in reading.last_shape) > 1:
        raise ValueError(
            "the module must give a number or a vector at the last token, not shape "
            f"{reading.last_shape}"
        )
    outputs = int(np.prod(reading.last_shape))
    vector = choose_readout(readout, outputs, seed)

    def forward(params: Any, X: jax.Array) -> jax.Array:
        answer = reading.last(params[0], X)
        return answer if vector is None else answer @ params[1]

    vector = None if vector is None else vector.astype(dtype)
    declared = dataclasses.replace(declared, outputs=outputs if vector is None else None)
    own = OwnCall(forward, (own_state, vector), own_dtype)
    return jax_black_box(forward, (state, vector), declared, own)


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and str(leaf.dtype) in _FLOATS


def _main_dtype(state: Any) -> np.dtype | None:
    """Returns the floating-point type in which most of the weights are stored."""
    sizes: collections.Counter[np.dtype] = collections.Counter()
    for leaf in filter(_is_float, jax.tree.leaves(_parameters(state))):
        sizes[leaf.dtype] += leaf.size
    return max(sizes, key=sizes.__getitem__, default=None)


def _parameters(state: Any) -> Any:
    return nnx.filter_state(state, nnx.Param) if isinstance(state, nnx.State) else state["params"]


def _cast(state: Mapping[Any, Any], dtype: np.dtype) -> Any:
    """Casts the parameters. Other variables, such as rotary frequencies, never lose digits."""
    parameters = {id(leaf) for leaf in jax.tree.leaves(_parameters(state))}

    def cast(leaf: Any) -> Any:
        if _is_float(leaf) and (id(leaf) in parameters or leaf.dtype.itemsize < dtype.itemsize):
            return np.asarray(leaf).astype(dtype)
        return leaf

    return jax.tree.map(cast, state)


def _find_reading(apply: Apply, state: Any, declared: Interface, batched: bool | None) -> _Reading:
    """Finds by experiment whether the module wants a batch axis, unless `batched` says so."""
    dtype = np.dtype(declared.dtype)
    sequences = [jax.ShapeDtypeStruct((n, declared.width), dtype) for n in (LENGTH - 1, LENGTH)]
    choices = [False, True] if batched is None else [batched]
    working = []
    errors = []
    with Settings.current().allowing(dtype).applied():
        for choice in choices:
            output = functools.partial(_Reading(apply, choice).output, state)
            try:
                shapes = tuple(jax.eval_shape(output, X).shape for X in sequences)
                working.append(_Reading(apply, choice, shapes))
            except Exception as error:  # Whatever the module raises, the arguments did not suit it.
                errors.append(error)
        if len(working) == 2:
            return _better_reading(working[0], working[1], state, declared)
    if working:
        return working[0]
    for failure in errors:
        if isinstance(failure, _TRAINING_ERRORS):
            raise ValueError(
                f"a part of the module is still in training mode: {failure}. Build or call it with "
                "deterministic=True or use_running_average=True, or make the call that you want "
                "in a function for Oracle.from_jax"
            ) from failure
    tried = " or ".join(f"[{'1, ' * choice}length, {declared.width}]" for choice in choices)
    raise ValueError(f"the module does not run on one sequence {tried}: {errors[0]}") from errors[0]


def _better_reading(
    plain: _Reading, batched: _Reading, state: Any, declared: Interface
) -> _Reading:
    """Chooses for a module that runs both without a batch axis and with one."""
    if plain.shapes != batched.shapes:
        # A module that takes [:, -1] of one sequence runs, and gives a column in place of a token.
        gives_column = plain.shapes[0] == (LENGTH - 1,)
        pools_batch = plain.every_position and not batched.every_position
        return batched if gives_column or pools_batch else plain
    dtype = np.dtype(declared.dtype)
    probes = Probes.draw(declared.width, [dtype], declared.max_token_norm)
    X = probes.tokens.astype(dtype)
    X[1, -1] = X[0, -1]  # These two then differ only in their earlier tokens.

    def answers(reading: _Reading) -> np.ndarray:
        return np.asarray(jax.lax.map(functools.partial(reading.last, state), X), np.float64)

    without, with_axis = answers(plain), answers(batched)
    if np.array_equal(with_axis[0], with_axis[1]) or not probes.mismatch(without, with_axis, False):
        return plain
    if np.array_equal(without[0], without[1]):
        return batched
    try:
        together = np.asarray(batched.apply(state, jnp.asarray(X)), np.float64)
        together = together[:, -1] if batched.every_position else together
        if probes.mismatch(with_axis, together.reshape(with_axis.shape), False):
            return plain
    except Exception:  # A module that cannot take a larger batch was not written for one.
        return plain
    raise ValueError(
        f"the module computes one function on [length, {declared.width}] and another on "
        f"[1, length, {declared.width}]. Pass batched=False or batched=True, as you call it"
    )
