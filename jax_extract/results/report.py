"""report.html: one self-contained page about a result, whatever parts its model has."""

import base64
import html
import io
from typing import Any

import numpy as np

from jax_extract.model import canonical, comparison, parts
from jax_extract.model.attention import Attention
from jax_extract.model.stack import Stack
from jax_extract.results import figures, summary
from jax_extract.results.outcome import Outcome
from jax_extract.results.truth import error_against, judged_length

_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>jax-extract: {title}</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }}
h1 {{ margin-bottom: .3em }} h1.ok {{ color: #176b3a }} h1.failed {{ color: #a52a1d }}
th {{ text-align: left; vertical-align: top; padding-right: 2em; font-weight: 600 }}
td {{ overflow-wrap: anywhere }} img {{ max-width: 100% }} footer {{ color: #667; margin-top: 2em }}
</style></head><body><h1 class="{verdict}">{title}</h1>
<table>{rows}</table>
{pictures}
<footer>Seed {seed}; {versions}</footer></body></html>
"""

_MOST_HEADS = 36  # Drawing more would make a page of tens of megabytes.


def render(result: Outcome, truth: Any = None) -> str:
    """Returns the page. With the true model, it gives the error and draws the true heads too."""
    error = error_against(result, truth)
    facts = (map(html.escape, row) for row in summary.facts(result, error))
    pictures = [_image(axes.figure, axes.get_title()) for axes in figures.run_charts(result)]
    mlps = result.model.mlps[:_MOST_HEADS] if isinstance(result.model, Stack) else []
    pictures.append("<h2>Units</h2>" if mlps else "")
    for index, mlp in enumerate(mlps):
        title = f"MLP {index}: {mlp.units:,} units"
        pictures.append(_image(figures.unit_chart(mlp, title).figure, title))
    has_true_heads = error is not None and not isinstance(truth, Stack)
    layers = [canonical.in_floats(layer) for layer in parts.attention_layers(result.model)]
    for index, layer in enumerate(layers[:_MOST_HEADS]):
        if layer.heads:
            found = np.nan_to_num(layer.W[: _MOST_HEADS // len(layers) or 1], posinf=0, neginf=0)
            wanted = _true_matrices(layer, truth) if has_true_heads else None
            charts = figures.layer_charts(layer, found, judged_length(result))
            pictures.append(f"<h2>Attention layer {index}</h2>" if len(layers) > 1 else "")
            pictures += [_image(axes.figure, axes.get_title()) for axes in charts]
            which = "Each head's" if len(found) == layer.heads else f"The first {len(found)} heads'"
            pictures.append(f"<h3>{which} W{' at distance 0' if layer.positions else ''}</h3>")
            pictures.append(_image(figures.heat_maps(found, wanted), "Heat maps of W"))
    return _PAGE.format(
        title=html.escape(summary.headline(result)),
        verdict="ok" if result.ok else "failed",
        rows="".join(f"<tr><th>{label}</th><td>{text}</td></tr>" for label, text in facts),
        pictures="\n".join(pictures),
        seed=result.seed,
        versions=html.escape(", ".join(map(" ".join, result.environment.items()))),
    )


def _true_matrices(layer: Attention, truth: Any) -> np.ndarray | None:
    """Returns the true W in the order of the layer's heads, if there are as many."""
    truth = canonical.in_floats(canonical.as_attention(truth))
    truth = canonical.canonicalise(layer.comparable(truth))
    if truth.heads != layer.heads:
        return None
    matches, _ = comparison.match_heads(layer, truth)
    return truth.W[np.argsort(matches)]


def _image(figure: Any, description: str) -> str:
    """Returns an <img> that holds a Matplotlib figure."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<img alt="{description}" width="{100 * figure.get_figwidth():.0f}" src="{source}">'
