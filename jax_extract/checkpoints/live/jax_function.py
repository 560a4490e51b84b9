"""A black box from a user's JAX function, run under the settings that the user has chosen."""

import contextlib
import dataclasses
import functools
import hashlib
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_extract.checkpoints.live.comparison import LENGTH, Probes, spacing
from jax_extract.common.status import Failure
from jax_extract.engine.blackbox import BlackBox, Interface, answer_shape
from jax_extract.engine.jitted import jitted_backend
from jax_extract.numerics.devices import Settings

_ARRAYS = (jax.Array, np.ndarray, np.generic)
_SHORT_NAMES = {"bf16": "bfloat16", "f16": "float16"}


@dataclasses.dataclass(frozen=True)
class OwnCall:
    """The call `fn(params, X)` as the user makes it, on tokens of this `dtype`."""

    fn: Callable[[Any, jax.Array], Any]
    params: Any
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class _Program:
    """A function of the arrays in its parameters alone. Equal programs share their compilations.

    Attributes:
        fixed: Each leaf of the parameters that is not traced, and None for each that is.
        identity: Stands for `fn` and `fixed` when programs are compared.
        fingerprint: A digest of what `fn` does now. The same function object does something else
            once a weight that it closes over has changed, and must then be compiled again.
        dtypes: The 16-bit types in which it computes anything.
        wide_trace: Its trace with x64 on. JAX converts a NumPy array that a function closes over
            once, and reuses that for as long as any trace holds it. While this one lives, a trace
            with x64 off cannot leave float32 weights behind for a float64 oracle.
    """

    fn: Callable[[Any, jax.Array], Any] = dataclasses.field(compare=False)
    fixed: tuple[Any, ...] = dataclasses.field(compare=False)
    structure: Any
    identity: Any
    fingerprint: str = ""
    dtypes: tuple[str, ...] = ()
    wide_trace: Any = dataclasses.field(default=None, compare=False)

    def __call__(self, arrays: list[Any], X: jax.Array) -> Any:
        pairs = zip(arrays, self.fixed, strict=True)
        leaves = [fixed if array is None else array for array, fixed in pairs]
        return self.fn(self.structure.unflatten(leaves), X)


def function_black_box(fn: Callable[..., Any], params: Any, declared: Interface) -> BlackBox:
    """Wraps `fn(X)`, or `fn(params, X)` if there are parameters."""
    with_params = (lambda _, X: fn(X)) if params is None else fn
    own_dtype = jax.dtypes.canonicalize_dtype(np.dtype(declared.dtype))
    return jax_black_box(with_params, params, declared, OwnCall(with_params, params, own_dtype))


def jax_black_box(
    fn: Callable[[Any, jax.Array], Any], params: Any, declared: Interface, own: OwnCall
) -> BlackBox:
    """Wraps `fn(params, X)`, and refuses it if its answers are not those of the `own` call.

    A function that fails by itself, or gives answers of the wrong shape, is wrapped all the same.
    The extraction then reports it.
    """
    dtype = np.dtype(declared.dtype)
    length = min(LENGTH, declared.max_length or LENGTH)
    users = Settings.current()
    settings = users.allowing(dtype)
    program, arrays = _program(fn, params, settings, (length, declared.width), dtype)
    backend = jitted_backend(program, arrays, dtype, answer_shape(declared.outputs), settings)
    box = BlackBox(**vars(declared), _backend=backend)

    try:
        probes, wanted = _own_answers(own, users, declared, length)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"the function cannot be jitted: {_first_line(error)}. Call it on each sequence of a "
            "batch yourself, and pass that to Oracle.from_batched"
        ) from error
    except Exception:  # It may need the x64 that it is about to get. If not, the first query fails.
        return box
    advice = _advice(dtype, own.dtype, turned_x64_on=settings != users)
    try:
        found = backend.answer(probes.tokens)
    except Failure:
        return box
    except Exception as error:
        raise ValueError(
            f"your own call runs, but a batch in {dtype} fails with: {_first_line(error)}. {advice}"
        ) from error
    mismatch = probes.mismatch(wanted, found, spacing(dtype) > spacing(own.dtype))
    if mismatch:
        raise ValueError(f"in {dtype} the answers are {mismatch:.1e} off your own call's. {advice}")
    return box


def _advice(dtype: np.dtype, own_dtype: np.dtype, turned_x64_on: bool) -> str:
    if turned_x64_on:
        return (
            "float64 needs x64, which you have off. With x64 on, a key draws other numbers and "
            f'new arrays have other types. Pass dtype="{own_dtype}" to keep the function as it '
            "is, or turn x64 on yourself if you mean the function that it then becomes"
        )
    if dtype != own_dtype:
        return f'The model depends on the type of its numbers. Pass dtype="{own_dtype}"'
    return (
        "The function changes when it is traced again or batched, as when it keeps state or draws "
        "from NumPy's random numbers. Call it yourself, and pass that to Oracle.from_batched"
    )


def _own_answers(
    own: OwnCall, settings: Settings, declared: Interface, length: int
) -> tuple[Probes, np.ndarray]:
    """Calls the function on one sequence at a time, with nothing cast or moved."""
    with warnings.catch_warnings(action="ignore"):  # JAX warns of each float64 that it rounds.
        shape = length, declared.width
        program, arrays = _program(own.fn, own.params, settings, shape, own.dtype)
        dtypes = own.dtype, declared.dtype, *program.dtypes
        probes = Probes.draw(declared.width, dtypes, declared.max_token_norm, length)
        with settings.applied():
            arrays = jax.tree.map(_as_argument, arrays)
            answers = [_call(program, arrays, X) for X in probes.tokens.astype(own.dtype)]
        return probes, np.array([np.asarray(answer) for answer in answers]).astype(np.float64)


def _as_argument(array: Any) -> Any:
    """Moves a NumPy array to the device once, and not for every call."""
    return jax.device_put(array) if isinstance(array, np.ndarray) else array


@functools.partial(jax.jit, static_argnames="program")
def _call(program: _Program, arrays: list[Any], X: jax.Array) -> Any:
    return program(arrays, X)


def _program(
    fn: Callable[..., Any], params: Any, settings: Settings, shape: tuple[int, int], dtype: np.dtype
) -> tuple[_Program, list[Any]]:
    """Splits the parameters into the arrays that are traced, and the rest.

    Python numbers are traced if the function allows it, so that new ones compile nothing. It does
    not where they are sizes or switches, as in an Equinox module.
    """
    leaves, structure = jax.tree.flatten(params)
    X = np.zeros(shape, dtype)
    for numbers in ((int, float, complex), ()):
        arrays = [leaf if _is_traced(leaf, numbers) else None for leaf in leaves]
        fixed = tuple(None if _is_traced(leaf, numbers) else leaf for leaf in leaves)
        program = _Program(fn, fixed, structure, _identity(fn, fixed))
        wide_trace = _trace(program, arrays, X, dataclasses.replace(settings, x64=True))
        trace = wide_trace if settings.x64 else _trace(program, arrays, X, settings)
        if trace is not None:
            return dataclasses.replace(_described(program, trace), wide_trace=wide_trace), arrays
    return program, arrays


def _is_traced(leaf: Any, numbers: tuple[type, ...]) -> bool:
    return isinstance(leaf, _ARRAYS) or type(leaf) in numbers


def _trace(program: _Program, arrays: list[Any], X: np.ndarray, settings: Settings) -> Any:
    """Returns the program's jaxpr, or None if it raises. Running it then raises the same error."""
    with (
        contextlib.suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        settings.applied(),
    ):
        # JAX remembers the trace of a function that it has seen, so it gets a new one.
        return jax.make_jaxpr(functools.partial(program))(arrays, X)
    return None


def _described(program: _Program, trace: Any) -> _Program:
    """Adds what a trace shows of a program."""
    text = re.sub(r" at 0x\w+", "", str(trace.jaxpr))
    digest = hashlib.sha256(text.encode())
    for constant in trace.consts:
        if not isinstance(constant, jax.Array | np.ndarray) or isinstance(constant, jax.Ref):
            continue
        is_key = jnp.issubdtype(constant.dtype, jax.dtypes.prng_key)
        if getattr(constant, "is_fully_addressable", True):
            digest.update(
                np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes()
            )
    dtypes = tuple(name for short, name in _SHORT_NAMES.items() if f":{short}[" in text)
    return dataclasses.replace(program, fingerprint=digest.hexdigest(), dtypes=dtypes)


def _identity(*parts: Any) -> Any:
    """Returns the parts if they can be a key in a cache, and else a key that is used only once."""
    try:
        hash(parts)
    except TypeError:
        return object()
    return parts


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".:")
