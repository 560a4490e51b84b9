"""The models of format versions 1 and 2, which were stored by kind and not by parts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jax_extract.model.attention import Attention
from jax_extract.model.base import Model
from jax_extract.model.formula import Factored
from jax_extract.model.heads import Heads
from jax_extract.model.norm import Norm
from jax_extract.model.positions import Positions
from jax_extract.model.transformer import Transformer

_POSITIONS = ("angles", "key_bias", "table", "slope")
_FACTORS = ("keys", "queries", "values", "out", "skip", "offset", *_POSITIONS)
ARRAY_NAMES = {
    "attention": ("W", "w", "v", "skip", "offset"),
    "transformer": ("W", "a", "b"),
    "extended attention": _FACTORS,
    "heads": _FACTORS,
}


def old_model(saved: dict[str, Any], take: Callable[[str], np.ndarray]) -> Model:
    """Returns the model of an old record. `take` gives the array of a name."""
    arrays = {name: take(name) for name in ARRAY_NAMES[saved["kind"]]}
    if saved["kind"] in ("attention", "transformer"):
        kind = Attention if saved["kind"] == "attention" else Transformer
        model = kind(**arrays, digits=saved["digits"])
        model.require_valid()
        return model

    norm = saved["norm"] and Norm(saved["norm"], saved["epsilon"])
    positions = Positions(**{name: arrays[name] for name in _POSITIONS}, window=saved["window"])
    positions.require_valid()
    layer = Attention.from_fields(
        score_factors=Factored(arrays["keys"], arrays["queries"]),
        value_factors=Factored(arrays["values"], arrays["out"]),
        skip_weights=arrays["skip"],
        output_bias=arrays["offset"],
        normalisation=norm,
        positions=positions,
        scalar=saved["scalar"],
        digits=saved["digits"],
    )
    layer.require_valid()
    layer = layer.but(positions=positions.pruned())
    if saved["kind"] == "heads":
        layer = Heads.from_fields(**vars(layer), final_norm=saved["final_norm"])
        layer.require_valid()
    return layer
