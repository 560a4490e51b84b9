"""A result in plain words, for the terminal and for the report."""

import math

from jax_extract.results.result import Result
from jax_extract.transformer import Transformer

_BOUND = "error ≤ {stability_constant:.1e} × noise, for noise under {noise_limit:.1e}"


def paper_queries(width: int, heads: int) -> int:
    """The paper's count for a layer without biases."""
    return 4 * heads * width**2 - 2 * heads + 1


def printable(text: object) -> str:
    """Spell out control characters, so that a checkpoint's names cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def headline(result: Result) -> str:
    return "Recovered" if result.ok else f"Not recovered: {result.status.replace('_', ' ')}"


def facts(result: Result, error: float | None = None) -> list[tuple[str, str]]:
    """Rows of a label and its text. `error` is against the true weights, where they are known."""
    model, rows = result.model, []
    if result.source:
        rows.append(("Layer", f"{result.source['layer']} of {result.source['path']}"))
    rows.append(("Method", f"{result.method}, {result.seconds:.1f} s"))
    queries = f"{result.queries:,}, and {result.check_queries:,} for checks"
    if model is not None:
        is_transformer = isinstance(model, Transformer)
        units = f", and {model.units} ReLU units" if is_transformer else ""
        rows.append(
            (
                "Heads" if result.ok else "Best attempt",
                f"{model.heads} of width {model.width}{units}",
            )
        )
        if model.heads:
            paper = paper_queries(model.width, model.heads) * (1 + is_transformer)
            queries += f" (the paper's count for these heads: {paper:,})"
    rows.append(("Queries", queries))
    if math.isfinite(result.residual):
        rows.append(("Fresh queries", f"off by {result.residual:.1e} of the answers' spread"))
        rows.append(("Estimated error", f"{result.error_estimate:.1e}"))
    if error is not None:
        text = f"{error:.1e}" if math.isfinite(error) else "infinite: the numbers of heads differ"
        rows.append(("Error against the weights", text))
    if result.ok:
        rows.append(
            ("Too weak to see", f"a head under {result.detection_floor:.0e} of the answers")
        )
    if {"stability_constant", "noise_limit"} <= (found := result.diagnostics).keys():
        bound = _BOUND.format(**found)
        rows.append(("Stability", bound))
    rows += [("Note", note) for note in result.source.get("notes", [])]
    if not result.ok:
        rows.append(("Next step", result.message))
    return [(label, printable(text)) for label, text in rows]
