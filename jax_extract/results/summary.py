"""A result in plain words, for the terminal and for the report."""

import math

from jax_extract.common.status import Status
from jax_extract.model.heads import ONLY_HEADS, Heads
from jax_extract.model.transformer import Transformer
from jax_extract.results.outcome import Outcome

_BOUND = "error ≤ {stability_constant:.1e} × noise, for noise under {noise_limit:.1e}"


def paper_queries(width: int, heads: int) -> int:
    """The paper's count for a layer without biases."""
    return 4 * heads * width**2 - 2 * heads + 1


def printable(text: object) -> str:
    """Spell out control characters, so that a checkpoint's names cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def headline(result: Outcome) -> str:
    if result.status is Status.UNCONFIRMED:
        return "Fits, but unconfirmed: the model may well have been recovered"
    if not result.ok:
        return f"Not recovered: {result.status.replace('_', ' ')}"
    return "Recovered the attention heads" if isinstance(result.model, Heads) else "Recovered"


def facts(result: Outcome, error: float | None = None) -> list[tuple[str, str]]:
    """Rows of a label and its text. `error` is against the true weights, where they are known."""
    model, rows = result.model, []
    if "layer" in result.source:
        rows.append(("Layer", f"{result.source['layer']} of {result.source['path']}"))
    if "python" in result.source:
        rows.append(("Function", result.source["python"]))
    rows.append(("Method", f"{result.method}, {result.seconds:.1f} s"))
    queries = f"{result.queries:,}, and {result.check_queries:,} for checks"
    if model is not None:
        rows.append(("Heads" if result.ok else "Best attempt", model.describe()))
        if model.heads and model.attention.is_bare:
            paper = paper_queries(model.width, model.heads) * (
                2 if isinstance(model, Transformer) else 1
            )
            queries += f" (the paper's count for these heads: {paper:,})"
    rows.append(("Queries", queries))
    if result.tokens:
        rows.append(("Tokens", f"{result.tokens:,}, of norm up to {result.largest_token:.3g}"))
    if math.isfinite(result.residual):
        rows.append(("Fresh queries", f"off by {result.residual:.1e} of the answers' spread"))
        rows.append(("Checked on", result.domain or f"up to {result.checked_length} tokens"))
        rows.append(("Estimated error", f"{result.error_estimate:.1e}"))
    if error is not None:
        text = f"{error:.1e}" if math.isfinite(error) else "infinite: the numbers of heads differ"
        rows.append(("Error against the weights", text))
    if by_the_weights := result.ok and "check_status" in result.source:
        rows.append(("Verdict", result.message))
    if result.ok and not by_the_weights:
        floor, gap = result.detection_floor, result.resolution
        rows.append(("Too weak to see", f"a head under {floor:.0e} of the answers"))
        if gap < 1:
            rows.append(("Too close to part", f"heads whose W differ by under {gap:.1e}"))
    if cap := result.diagnostics.get("token_cap"):
        rows.append(("Cap on tokens", f"the model holds up to a norm of {cap:.3g}"))
    if replayed := result.diagnostics.get("replayed_queries"):
        rows.append(("From the journal", f"{replayed:,.0f} of those queries"))
    if {"stability_constant", "noise_limit"} <= (found := result.diagnostics).keys():
        bound = _BOUND.format(**found)
        rows.append(("Stability", bound))
    if result.ok and isinstance(model, Heads):
        rows.append(("Not recovered", ONLY_HEADS))
    rows += [("Note", note) for note in result.source.get("notes", [])]
    if not result.ok:
        rows.append(("Next step", result.message))
    return [(label, printable(text)) for label, text in rows]
