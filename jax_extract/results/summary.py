"""A result in plain words, for the terminal and for the report."""

import math
from collections.abc import Iterator

from jax_extract.common.status import Status
from jax_extract.engine.progress import printable
from jax_extract.model.heads import ONLY_HEADS, Heads
from jax_extract.model.stack import Stack
from jax_extract.results.outcome import Outcome

_STABILITY = "error ≤ {stability_constant:.1e} × noise, for noise under {noise_limit:.1e}"


def paper_queries(width: int, heads: int) -> int:
    """Returns the paper's count of queries for a layer without biases."""
    return 4 * heads * width**2 - 2 * heads + 1


def headline(result: Outcome) -> str:
    """Returns the verdict in a few words."""
    if result.status is Status.UNCONFIRMED:
        return "Fits, but unconfirmed: the model may well have been recovered"
    if not result.ok:
        return f"Not recovered: {result.status.replace('_', ' ')}"
    if isinstance(result.model, Stack):
        return "Recovered a replica"
    return "Recovered the attention heads" if isinstance(result.model, Heads) else "Recovered"


def facts(result: Outcome, error: float | None = None) -> list[tuple[str, str]]:
    """Returns rows of a label and its text. `error` is against the true weights, if known."""
    rows = (*_run(result), *_accuracy(result, error), *_remarks(result))
    return [(label, printable(text)) for label, text in rows]


def _run(result: Outcome) -> Iterator[tuple[str, str]]:
    """Yields what was asked, what was found, and at what cost."""
    model = result.model
    if "layer" in result.source:
        yield "Layer", f"{result.source['layer']} of {result.source['path']}"
    if "python" in result.source:
        yield "Function", result.source["python"]
    yield "Method", f"{result.method}, {result.seconds:.1f} s"
    if model is not None:
        label = "Heads" if hasattr(model, "heads") else "Model"
        yield label if result.ok else "Best attempt", model.describe()
    queries = f"{result.queries:,}, and {result.check_queries:,} for checks"
    if getattr(model, "heads", 0) and model.attention.is_bare:
        # Heads behind a ReLU network are read from T(X) − T(−X), which takes two queries.
        paper = paper_queries(model.width, model.heads) * (1 if model.attention is model else 2)
        queries += f" (the paper's count for these heads: {paper:,})"
    yield "Queries", queries
    if result.tokens:
        yield "Tokens", f"{result.tokens:,}, of norm up to {result.largest_token:.3g}"


def _accuracy(result: Outcome, error: float | None) -> Iterator[tuple[str, str]]:
    """Yields how near the model is, and what the check could have missed."""
    if math.isfinite(result.residual):
        yield "Fresh queries", f"off by {result.residual:.1e} of the answers' spread"
        yield "Checked on", result.domain or f"up to {result.checked_length} tokens"
        yield "Estimated error", f"{result.error_estimate:.1e}"
    if error is not None:
        text = f"{error:.1e}" if math.isfinite(error) else "infinite: the numbers of heads differ"
        is_replica = isinstance(result.model, Stack)
        yield "Error of its answers" if is_replica else "Error against the weights", text
    if result.ok and "check_status" in result.source:
        yield "Verdict", result.message
    elif result.ok and isinstance(result.model, Stack):
        yield "Too weak to see", f"any part under {result.detection_floor:.0e} of the answers"
    elif result.ok:
        yield "Too weak to see", f"a head under {result.detection_floor:.0e} of the answers"
        if result.resolution < 1:
            yield "Too close to part", f"heads whose W differ by under {result.resolution:.1e}"


def _remarks(result: Outcome) -> Iterator[tuple[str, str]]:
    if cap := result.diagnostics.get("token_cap"):
        yield "Cap on tokens", f"the model holds up to a norm of {cap:.3g}"
    if replayed := result.diagnostics.get("replayed_queries"):
        yield "From the journal", f"{replayed:,.0f} of those queries"
    if {"stability_constant", "noise_limit"} <= result.diagnostics.keys():
        yield "Stability", _STABILITY.format(**result.diagnostics)
    if result.ok and isinstance(result.model, Heads):
        yield "Not recovered", ONLY_HEADS
    for note in result.source.get("notes", []):
        yield "Note", note
    if not result.ok:
        yield "Next step", result.message
