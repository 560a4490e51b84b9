"""report.html: one self-contained page about a result."""

import base64
import html
import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jax_extract.model import canonical, comparison
from jax_extract.results import figures, summary
from jax_extract.results.outcome import Outcome
from jax_extract.results.truth import error_against, judged_length

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: .3em } h1.ok { color: #176b3a } h1.failed { color: #a52a1d }
th { text-align: left; vertical-align: top; padding-right: 2em; font-weight: 600 }
td { overflow-wrap: anywhere } img { max-width: 100% } footer { color: #667; margin-top: 2em }
"""

_MOST_DRAWN = 36
"""Heads. More would make a page of tens of megabytes."""


def render(result: Outcome, truth: Any = None) -> str:
    error = error_against(result, truth)
    truth = None if error is None else truth
    rows = "".join(
        f"<tr><th>{html.escape(label)}</th><td>{html.escape(text)}</td></tr>"
        for label, text in summary.facts(result, error)
    )
    charts = [_image(figures.queries_by_stage(result), "Queries by stage")]
    if "predicted" in result.arrays:
        answers = figures.fresh_answers(result.arrays["predicted"], result.arrays["observed"])
        charts.append(_image(answers, "Predicted against observed answers"))
    if errors := result.source.get("errors_by_layer"):
        charts.append(_image(figures.errors_by_layer(errors), "Error by layer and head"))
    heads = ""
    if result.model is not None and result.model.heads:
        found, wanted = _matched(result.model, truth)
        charts.append(_image(figures.singular_values(found), "Singular values of each head"))
        if positions := result.model.positions:
            drawn = figures.position_charts(result.model.filled_positions, judged_length(result))
            charts += [_image(figure, name) for name, figure in drawn.items()]
        which = (
            "Each head's" if len(found) == result.model.heads else f"The first {len(found)} heads'"
        )
        heads = f"<h2>{which} W{' at distance 0' if positions else ''}</h2>"
        heads += _image(figures.heat_maps(found, wanted), "Heat maps of W")
    title = html.escape(summary.headline(result))
    versions = html.escape(
        ", ".join(f"{name} {value}" for name, value in result.environment.items())
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>jax-extract: {title}</title><style>{_STYLE}</style></head><body>\n"
        f'<h1 class="{"ok" if result.ok else "failed"}">{title}</h1>\n<table>{rows}</table>\n'
        f"<p>{''.join(charts)}</p>\n{heads}\n"
        f"<footer>Seed {result.seed}; {versions}</footer></body></html>\n"
    )


def _matched(model: Any, truth: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The recovered W and, if there are as many, the true W in the same order."""
    found = canonical.in_floats(model.attention)
    matrices = np.nan_to_num(found.W[:_MOST_DRAWN], posinf=0, neginf=0)
    if truth is None:
        return matrices, None
    wanted = canonical.canonicalise(
        found.comparable(canonical.in_floats(canonical.as_attention(truth)))
    )
    if wanted.heads != found.heads:
        return matrices, None
    return matrices, wanted.W[np.argsort(comparison.match_heads(found, wanted)[0])[:_MOST_DRAWN]]


def _image(figure: Figure, description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    data, width = base64.b64encode(buffer.getvalue()).decode(), round(100 * figure.get_figwidth())
    return f'<img alt="{description}" width="{width}" src="data:image/png;base64,{data}">'
