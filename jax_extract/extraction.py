"""The public ways to start a run: `extract`, its two variants, and `check`."""

import dataclasses
from typing import Any

from jax_extract.disk.files import PathLike
from jax_extract.engine.blackbox import BlackBox
from jax_extract.methods.base import Method
from jax_extract.methods.given import Given, as_batches
from jax_extract.methods.heads import SideBySide
from jax_extract.methods.refine.values import EveryOutput
from jax_extract.methods.transformer import WithUnits
from jax_extract.methods.unmixing import Unmixing
from jax_extract.model import canonical
from jax_extract.model.heads import ONLY_HEADS, Heads
from jax_extract.model.stack import Block, Stack
from jax_extract.model.transformer import Transformer
from jax_extract.recovery import choice, replica
from jax_extract.recovery.driver import Driver, Ending
from jax_extract.results.result import Result
from jax_extract.run import Run


def extract(
    oracle: BlackBox,
    method: Method | None = None,
    *,
    seed: int = 0,
    throw: bool = True,
    max_queries: int | None = None,
    tolerance: float | None = None,
    progress: bool = False,
    journal: PathLike | None = None,
) -> Result:
    """Recovers the heads of an attention layer from its answers, and checks them.

    Args:
        oracle: The black box.
        method: `Unmixing()`, `Isolation()`, `IsolationByValue()`, `Fit()` or `Interpolation(...)`.
            By default, unmixing for vector answers; for one number, isolation if the layer is bare
            and isolation by value if it has a norm, positions or a cap; a fit for a small layer
            with rough answers; and interpolation in mpmath.
        seed: Fixes every random choice, so the same CPU gives the same result. A GPU may round
            differently from one process to the next.
        throw: Whether a failure raises `ExtractionError`, which holds the result, or is returned.
        max_queries: A limit on `queries + check_queries`, a journal's answers included. Without a
            journal or retries, that sum is exactly the number of sequences sent.
        tolerance: The error to work towards and to accept. By default a model is accepted at an
            estimated 1e-2, and polished towards 1e-9 from float64 noise or 1e-3 from float32 noise.
        progress: Whether to show, on stderr, the queries to expect, the stage and the time left.
        journal: A folder in which every answer is kept before it is used. The same call then
            goes on from wherever an earlier one stopped.

    >>> import jax_extract as jx
    >>> secret = jx.Attention(W=[[[0.5, -1.0], [2.0, 0.3]]], v=[[1.0, -2.0]])
    >>> result = jx.extract(jx.Oracle.from_batched(secret, width=2))
    >>> result.ok, jx.compare(result.model, secret) < 1e-9
    (True, True)
    """
    _require_types(oracle, method)
    run = Run(seed, throw, max_queries, tolerance, progress, journal)
    methods = [
        each if each.reads_vectors or oracle.outputs is None else EveryOutput(each)
        for each in ([method] if method else choice.in_order(oracle))
    ]
    return run.deliver(run.attempt(oracle, methods))


def extract_heads(oracle: BlackBox, method: Method | None = None, **options: Any) -> Result:
    """Recovers every attention head of a pre-norm block or model, from embeddings and outputs.

    With very large tokens all the layers act side by side, and the MLPs drop out. The result's
    model holds the heads alone, in no order. It is no replica: `ok` means that they explain the
    black box on such tokens.

    The arguments are those of `extract`. The only method is `Unmixing()`.
    """
    _require_types(oracle, method)
    if method and not isinstance(method, Unmixing):
        raise ValueError("extract_heads reads vectors and positions; its only method is Unmixing()")
    run = Run(**options)
    result = run.attempt(oracle, [SideBySide(run.tolerance)])
    model = result.model and Heads.from_layer(result.model, result.model.final_norm)
    message = f"{result.message} {ONLY_HEADS}" if result.ok else result.message
    return run.deliver(dataclasses.replace(result, model=model, message=message))


def extract_replica(oracle: BlackBox, inputs: Any = None, **options: Any) -> Result:
    """Recovers an MLP, a pre-norm block or a whole pre-norm model, as a model that runs.

    It needs no hints. The result's model is a `Stack`, whose `blocks` are in the order in which
    they run. `ok` means that it gives the black box's answers, within the tolerance.

    Args:
        oracle: The black box, with all its outputs.
        inputs: Sequences that you care about, such as real embeddings: an array [batch, length,
            width], or a list of sequences or of such batches. The replica is polished on half of
            them, and checked on the rest.

    The other arguments are those of `extract`, but for `method`. A journal also keeps each finished
    stage, so that a run which stops does not compute those again.
    """
    _require_types(oracle, None)
    _require_vectors(oracle)
    batches = [] if inputs is None else as_batches(inputs, oracle)
    run = Run(**options)
    return run.deliver(run.conduct(oracle, replica.replicate, batches))


def extract_transformer(oracle: BlackBox, method: Method | None = None, **options: Any) -> Result:
    """Recovers attention followed by a bias-free ReLU network with one output.

    ReLU(t) − ReLU(−t) = t, so T(X) − T(−X) is a plain attention layer, which `method` recovers
    at two queries for one. The units, whose number is unknown, are then read from the kinks of T.
    The result's model is a `Transformer` that computes the same function. If a condition of the
    model fails, it is the attention part alone, where that could be found.

    The arguments are those of `extract`.
    """
    _require_types(oracle, method)
    if method and method.reads_vectors:
        raise ValueError(
            "a Transformer has one output and kinks; use Isolation() or Interpolation(...)"
        )
    run = Run(**options)
    return run.deliver(run.attempt(oracle, [WithUnits(method or choice.for_one_number(oracle))]))


def check(
    model: Any,
    oracle: BlackBox,
    inputs: Any = None,
    *,
    seed: int = 0,
    throw: bool = False,
    max_queries: int | None = None,
    tolerance: float | None = None,
) -> Result:
    """Puts anyone's model through the final check. `ok` means what it does after `extract`.

    Args:
        model: An `Attention`, a `Transformer`, a replica, or anything with arrays `W` and `v`.
        oracle: The black box that it should match.
        inputs: Sequences of your own on which it must match too: an array [batch, length, width],
            or a list of sequences or of such batches.

    The other arguments are those of `extract`. A failure is returned, unless `throw` is set.

    >>> import jax_extract as jx
    >>> secret = jx.Attention(W=[[[0.5, -1.0], [2.0, 0.3]]], v=[[1.0, -2.0]])
    >>> oracle = jx.Oracle.from_batched(secret, width=2)
    >>> jx.check(secret, oracle).ok, jx.check(jx.Attention(1.1 * secret.W, secret.v), oracle).ok
    (True, False)
    """
    _require_types(oracle, None)
    model = Stack((model,)) if isinstance(model, Block) else model
    is_whole = isinstance(model, Transformer | Stack)
    model = model.on_host() if is_whole else canonical.as_attention(model)
    outputs = getattr(model, "attention", model).outputs
    shapes = (model.width, outputs), (oracle.width, oracle.outputs)
    if shapes[0] != shapes[1]:
        raise ValueError("the model has (width, outputs) {} and the oracle {}".format(*shapes))
    if isinstance(model, Heads):
        raise ValueError(f"these heads cannot be checked as a whole function. {ONLY_HEADS}")
    if oracle.digits is not None and (
        isinstance(model, Stack) or model.norm or not model.attention.is_plain
    ):
        raise ValueError(
            "a replica, or a model with a norm or further parts, needs a floating-point black box"
        )
    batches = [] if inputs is None else as_batches(inputs, oracle)
    run = Run(seed, throw, max_queries, tolerance)

    def examine(driver: Driver) -> Ending:
        is_replica = isinstance(model, Stack)
        return replica.examine(driver, model) if is_replica else driver.run(Given(model))

    result = run.conduct(oracle, examine, batches, purpose=b"check")
    return run.deliver(dataclasses.replace(result, model=model))


def _require_types(oracle: object, method: object) -> None:
    if not isinstance(oracle, BlackBox):
        raise TypeError(f"expected an Oracle, not {type(oracle).__name__}; see Oracle.from_jax")
    if not isinstance(method, Method | None):
        raise TypeError(
            "method must be Interpolation(...), Isolation(), IsolationByValue(), Unmixing(), Fit() "
            f"or None, not {method!r}"
        )


def _require_vectors(oracle: BlackBox) -> None:
    if oracle.digits is not None:
        raise ValueError("extract_replica is for floating-point black boxes")
    if (oracle.outputs or 1) < replica.FEWEST_OUTPUTS:
        raise ValueError(
            f"extract_replica needs at least {replica.FEWEST_OUTPUTS} outputs; give the Oracle all "
            "of them (readout='all', or outputs=). For attention and a ReLU network with one "
            "output, use extract_transformer"
        )
