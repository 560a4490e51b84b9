"""The Oracle: a black box, with every way to make one."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import mpmath
import numpy as np

from jax_extract.checkpoints.live.jax_function import function_black_box
from jax_extract.checkpoints.live.torch_module import declared_shape, torch_black_box
from jax_extract.common import limits
from jax_extract.engine import noise
from jax_extract.engine.blackbox import (
    BlackBox,
    Interface,
    distorted,
    float_type,
    from_batched,
    from_mpmath,
    require_function,
)
from jax_extract.engine.meter import Meter, Request
from jax_extract.model.base import as_sequences
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import Real


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Oracle(BlackBox):
    """A black box that answers sequences of real tokens. Make one with a `from_` method.

    The constructors' arguments set these attributes.

    Attributes:
        width: The length of a token.
        dtype: The type of its tokens: float64, float32, bfloat16 or float16. None for mpmath.
        digits: mpmath's precision while it runs, or None for floating point.
        outputs: The length of its answer, or None if that is one number.
        max_token_norm: The largest token it accepts, or None.
        max_length: The longest sequence it accepts, or None.
        max_batch: The most sequences it accepts in one call, or None.
        retries: How often a call that raises is tried again, after a pause that doubles.
        every_position: Whether it answers at every position of a sequence, as a causal model does.
            The answer at a position must then depend on no later token.
    """

    @classmethod
    def of(cls, box: BlackBox, **changes: Any) -> "Oracle":
        return cls(**vars(box) | changes)

    @classmethod
    def from_jax(
        cls,
        fn: Callable[..., Any],
        *,
        width: int,
        params: Any = None,
        dtype: Any = "float64",
        outputs: int | None = None,
        max_token_norm: float | None = None,
        max_length: int | None = None,
        every_position: bool = False,
    ) -> "Oracle":
        """Wraps `fn(X)`, or `fn(params, X)`, where X is one sequence [length, width].

        It returns one number. With `outputs` or `every_position` it returns more axes, as in
        [length, outputs].

        The function is jitted, batched and sharded over all devices. Another oracle with the
        same function, and parameters of the same shapes, compiles nothing.

        It runs under the mesh and the x64 setting that you have now, except that float64 turns
        x64 on. Ten short sequences are compared with your own call, and a mismatch raises
        `ValueError`.
        """
        name = float_type(dtype).name
        declared = Interface(width, name, None, outputs, max_token_norm, max_length)
        declared = dataclasses.replace(declared, every_position=every_position)
        return cls.of(function_black_box(require_function(fn), params, declared))

    @classmethod
    def from_batched(
        cls,
        fn: Callable[[np.ndarray], Any],
        *,
        width: int,
        dtype: Any = "float64",
        outputs: int | None = None,
        max_token_norm: float | None = None,
        max_length: int | None = None,
        max_batch: int | None = None,
        retries: int = 0,
        every_position: bool = False,
    ) -> "Oracle":
        """Wraps a function, in any framework, from NumPy [batch, length, width] to [batch].

        It runs in the calling process, and is never sent padding. With `outputs` or
        `every_position` it returns more axes, as in [batch, length, outputs].
        """
        box = from_batched(fn, width, dtype, outputs, every_position)
        box = dataclasses.replace(box, max_token_norm=max_token_norm, max_length=max_length)
        return cls.of(box, max_batch=max_batch, retries=retries)

    @classmethod
    def from_mpmath(
        cls,
        fn: Callable[[list[list[Any]]], Any],
        *,
        width: int,
        digits: int,
        outputs: int | None = None,
        max_token_norm: float | None = None,
        max_length: int | None = None,
    ) -> "Oracle":
        """Wraps a function from a list of tokens, each a list of `mpf`, to an `mpf`."""
        box = from_mpmath(fn, width, digits, outputs)
        return cls.of(box, max_token_norm=max_token_norm, max_length=max_length)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        *,
        layer: int | str | None = None,
        step: int | None = None,
        readout: Any = None,
        dtype: Any = "float64",
        digits: int | None = None,
        seed: int = 0,
        max_token_norm: float | None = None,
        max_length: int | None = None,
        scope: str = "attention",
        assume: Mapping[str, Any] | None = None,
    ) -> "Oracle":
        """Runs one attention layer of a checkpoint, in `dtype` or else in mpmath at `digits`.

        `scope` is "attention" for the sub-layer with its positions, or "normed" to add the norm
        in front. "sublayer" adds the residual connection and any norm after it too. "block" adds
        the rest of the layer, and "model" is all the layers up to the last hidden state; those two
        are for `extract_heads`.

        `readout` is a vector, the index of one output, or "all". Without it, a bare layer is read
        through a random unit vector drawn from `seed`, and anything else gives all its outputs.

        `assume` states what the file does not record, as in `{"heads": 3, "rotary": 10_000}`.
        """
        from jax_extract.checkpoints.files.locate import open_checkpoint
        from jax_extract.checkpoints.running.stacks import scope_of  # Flax is slow to import.

        target = scope_of(open_checkpoint(path, step, assume), scope, layer, readout, seed)
        box = target.black_box(dtype, digits)
        longest = box.max_length if max_length is None else max_length
        return cls.of(box, max_token_norm=max_token_norm, max_length=longest)

    @classmethod
    def from_flax(
        cls,
        module: Any,
        variables: Any = None,
        *,
        width: int,
        readout: Any = None,
        dtype: Any = "float64",
        seed: int = 0,
        max_token_norm: float | None = None,
        max_length: int | None = None,
        submodule: str | None = None,
        example: Any = None,
        batched: bool | None = None,
    ) -> "Oracle":
        """Runs a live linen module with its variables, or a live NNX module, in evaluation mode.

        The module gets one sequence [length, width], or [1, length, width] if it is `batched`. By
        default it gets the batch axis if it fails without one, or ignores the earlier tokens. If
        it answers at every position, the last is read. `readout` is as for `from_checkpoint`.

        `submodule` is the path of a part to run alone, such as "blocks_0/attn". A linen model is
        traced to find it: on `example`, if it takes neither embeddings nor token ids.

        Ten short sequences are compared with the module's own call, as in `from_jax`.
        """
        from jax_extract.checkpoints.live.flax_module import flax_black_box, part_of

        name = float_type(dtype).name
        declared = Interface(width, name, max_token_norm=max_token_norm, max_length=max_length)
        if submodule is not None:
            module, variables = part_of(module, variables, submodule, width, example)
        return cls.of(flax_black_box(module, variables, declared, readout, seed, batched))

    @classmethod
    def from_torch(
        cls,
        module: Any,
        *,
        width: int | None = None,
        readout: Any = "all",
        dtype: Any = "float64",
        seed: int = 0,
        max_token_norm: float | None = None,
        max_length: int | None = None,
        max_batch: int | None = None,
    ) -> "Oracle":
        """Runs a copy of a PyTorch module on its own device, in evaluation mode and in `dtype`.

        The order of its axes is found by experiment, and the last position of its first output is
        read. A `transformers` model gets `inputs_embeds`, and one of its layers gets its mask and
        rotary positions. The config gives `width` and `max_length`.

        Ten short sequences are compared with the module's own call, and a mismatch raises
        `ValueError`.
        """
        width, max_length = declared_shape(module, width, max_length)
        name = float_type(dtype).name
        declared = Interface(width, name, None, None, max_token_norm, max_length, max_batch)
        return cls.of(torch_black_box(module, declared, readout, seed))

    def with_noise(
        self,
        size: Real,
        *,
        kind: noise.NoiseKind = "gaussian",
        relative: bool = False,
        seed: int = 0,
    ) -> "Oracle":
        """Returns the same black box with fresh noise on every answer.

        "gaussian" noise has deviation `size`; "bounded" noise is uniform within ±`size`. With
        `relative`, it is multiplied by the size of each answer.
        """
        if not (isinstance(size, mpmath.mpf) and 0 < size < mpmath.inf):
            limits.positive_number("size", size)
        limits.whole_number("seed", seed, least=0)
        return distorted(self, noise.added_noise(size, kind, relative, seed))

    def rounded(
        self, *, digits: int | None = None, bits: int | None = None, decimals: int | None = None
    ) -> "Oracle":
        """Returns the black box with answers rounded to significant digits or bits, or decimals."""
        if [digits, bits, decimals].count(None) != 2:
            raise ValueError("give just one of decimals, digits or bits")
        if decimals is not None:
            decimals = limits.whole_number("decimals", decimals, 0, limits.MAX_DIGITS)
            return distorted(self, noise.rounding_to_decimals(decimals))
        if bits is not None:
            return distorted(self, noise.rounding_to_bits(limits.whole_number("bits", bits)))
        digits = limits.whole_number("digits", digits, most=limits.MAX_DIGITS)
        return distorted(self, noise.rounding_to_digits(digits))

    def __call__(self, X: Any) -> np.ndarray:
        """Answers sequences [batch, length, width] at their last position, outside any run."""
        request = Request(as_sequences(X, self.width), may_overflow=True)
        with arithmetic.precision(self.digits):
            (answers,) = Meter(self).ask([request])
        return answers[:, 0] if self.outputs is None else answers
