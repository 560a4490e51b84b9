"""A black box from a user's JAX function, run under the settings that the user has chosen.

Compilations are shared between oracles, but a Python function is no key for them: it does
something else once a weight that it closes over has changed. So its trace is a part of the key.
"""

import contextlib
import dataclasses
import functools
import hashlib
import re
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np

from jax_extract.checkpoints.live.comparison import LENGTH, Probes, spacing
from jax_extract.common.status import Failure
from jax_extract.engine.blackbox import BlackBox, Interface, answer_shape
from jax_extract.engine.jitted import jitted_backend
from jax_extract.numerics.devices import Settings

Function: TypeAlias = Callable[[Any, jax.Array], Any]  # From parameters and one sequence.

_SHORT_FLOATS = {":bf16[": "bfloat16", ":f16[": "float16"}  # As a printed trace shows them.
# With x64 off, JAX warns of each float64 that it rounds.
_quietly = functools.partial(warnings.catch_warnings, action="ignore")


def function_black_box(fn: Callable[..., Any], params: Any, declared: Interface) -> BlackBox:
    """Wraps `fn(X)`, or `fn(params, X)` if there are parameters."""
    with_params = (lambda _, X: fn(X)) if params is None else fn
    return jax_black_box(with_params, params, declared, params, declared.dtype)


def jax_black_box(
    fn: Function, params: Any, declared: Interface, own_params: Any, own_dtype: Any
) -> BlackBox:
    """Wraps `fn(params, X)`, and refuses it if its answers are not those of the user's own call.

    A function that fails by itself, or gives answers of the wrong shape, is wrapped all the same.
    The extraction then reports it.

    Args:
        own_params: The parameters as the user has them, before any cast.
        own_dtype: The type of the user's own tokens. With x64 off, float64 means float32.
    """
    dtype = np.dtype(declared.dtype)
    own_dtype = jax.dtypes.canonicalize_dtype(np.dtype(own_dtype))
    own_settings = Settings.current()
    settings = own_settings.allowing(dtype)
    example = np.zeros((min(LENGTH, declared.max_length or LENGTH), declared.width))
    program, arrays = _program(fn, params, example.astype(dtype), settings)
    shape = answer_shape(declared.outputs)
    backend = jitted_backend(program, arrays, dtype, shape, settings, declared.every_position)
    box = BlackBox(**vars(declared), _backend=backend)

    try:
        probes, wanted = _own_answers(fn, own_params, example.astype(own_dtype), declared)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"the function cannot be jitted: {_first_line(error)}. Call it on each sequence of a "
            "batch yourself, and pass that to Oracle.from_batched"
        ) from error
    except Exception:  # It may need the x64 that it is about to get. If not, the first query fails.
        return box
    advice = _advice(dtype, own_dtype, turned_x64_on=settings != own_settings)
    try:
        found = backend.answer(probes.tokens, declared.every_position)
    except Failure:
        return box
    except Exception as error:
        raise ValueError(
            f"your own call runs, but a batch in {dtype} fails with: {_first_line(error)}. {advice}"
        ) from error
    if mismatch := probes.mismatch(wanted, found, spacing(dtype) > spacing(own_dtype)):
        raise ValueError(f"in {dtype} the answers are {mismatch:.1e} off your own call's. {advice}")
    return box


def _advice(dtype: np.dtype, own_dtype: np.dtype, turned_x64_on: bool) -> str:
    """Returns the likeliest cause of a difference from the user's own call, and its remedy."""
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
    fn: Function, params: Any, example: np.ndarray, declared: Interface
) -> tuple[Probes, np.ndarray]:
    """Calls the function as the user would, on one probe at a time of the example's type."""
    settings = Settings.current()
    program, arrays = _program(fn, params, example, settings)
    inner_dtypes = [name for text, name in _SHORT_FLOATS.items() if text in program.text]
    probes = Probes.draw(declared, [example.dtype, *inner_dtypes], len(example))
    with settings.applied(), _quietly():
        # NumPy's arrays move to the device once, and not for every call.
        arrays = [jax.device_put(each) if isinstance(each, np.ndarray) else each for each in arrays]
        answers = [_jitted_call(program, arrays, X) for X in probes.tokens.astype(example.dtype)]
    return probes, np.array([np.asarray(answer) for answer in answers]).astype(np.float64)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A function of the arrays in its parameters alone. Equal programs share their compilations.

    Attributes:
        identity: The user's function, and all of its parameters that is not traced.
        text: Its trace, printed, and a digest of the arrays that it closes over.
        x64_trace: Its trace with x64 on. JAX converts a NumPy array that a function closes over
            once, and reuses that for as long as any trace holds it. While this one lives, a trace
            with x64 off cannot leave float32 weights behind for a float64 oracle.
    """

    function: Function = dataclasses.field(compare=False)
    identity: Any
    text: str
    x64_trace: Any = dataclasses.field(compare=False)

    def __call__(self, arrays: list[Any], X: jax.Array) -> Any:
        return self.function(arrays, X)


_jitted_call = jax.jit(_Program.__call__, static_argnums=0)


def _program(
    fn: Function, params: Any, X: np.ndarray, settings: Settings, trace_numbers: bool = True
) -> tuple[_Program, list[Any]]:
    """Splits the parameters into a program and the arrays that it takes.

    Python numbers are traced if the function allows it, so that new ones compile nothing. It does
    not where they are sizes or switches, as in an Equinox module.
    """
    leaves, structure = jax.tree.flatten(params)
    numbers = (int, float, complex) if trace_numbers else ()
    arrays, fixed = eqx.partition(leaves, lambda leaf: eqx.is_array(leaf) or type(leaf) in numbers)

    def function(arrays: list[Any], X: jax.Array) -> Any:
        return fn(jax.tree.unflatten(structure, eqx.combine(arrays, fixed)), X)

    def trace_under(settings: Settings) -> Any:
        """Returns None if the function raises. Running it then raises the same error."""
        with contextlib.suppress(Exception), _quietly(), settings.applied():
            # JAX remembers the trace of a function that it has seen, so it gets a new one.
            return jax.make_jaxpr(functools.partial(function))(arrays, X)

    x64_trace = trace_under(dataclasses.replace(settings, x64=True))
    trace = x64_trace if settings.x64 else trace_under(settings)
    if trace is None and trace_numbers:
        return _program(fn, params, X, settings, trace_numbers=False)
    identity: Any = (fn, structure, *fixed)
    try:
        hash(identity)
    except TypeError:
        identity = object()  # This program then equals no other.
    return _Program(function, identity, _printed(trace) if trace else "", x64_trace), arrays


def _printed(trace: Any) -> str:
    """Returns a trace as text without addresses, and then a digest of its constants."""
    digest = hashlib.sha256()
    for each in trace.consts:
        is_array = isinstance(each, jax.Array | np.ndarray) and not isinstance(each, jax.Ref)
        if is_array and getattr(each, "is_fully_addressable", True):
            is_key = jax.dtypes.issubdtype(each.dtype, jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(each) if is_key else each).tobytes())
    return re.sub(r" at 0x\w+", "", str(trace.jaxpr)) + digest.hexdigest()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".:")
