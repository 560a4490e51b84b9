"""Opens format versions 1 and 2, which stored a model by its kind and not by its parts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jax_extract.common import limits
from jax_extract.model import parts
from jax_extract.model.attention import Attention
from jax_extract.model.formula import Factored
from jax_extract.model.heads import Heads
from jax_extract.model.norm import Norm
from jax_extract.model.positions import Positions
from jax_extract.model.transformer import Transformer

# The kinds of version 1. Their arrays are the arguments of a constructor.
_VERSION_1 = {
    "attention": (Attention, ("W", "w", "v", "skip", "offset")),
    "transformer": (Transformer, ("W", "a", "b")),
}


def with_later_fields(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns an old record with the fields that its release did not write."""
    later = {"resolution": None, "tokens": 0, "domain": "", "checked_length": 0}
    if saved["model"] and saved["residual"] is not None:
        # The first release checked one token beyond its longest query, and at least this many.
        least = 32 if saved["model"]["kind"] == "transformer" else 16
        longest = limits.whole_number("longest", saved["longest"], least=0)
        later["checked_length"] = max(longest + 1, least)
    return later | saved


def old_model(saved: dict[str, Any], take: Callable[[str], np.ndarray]) -> Any:
    """Returns the model of an old record. `take` gives the array of a name."""
    if saved["kind"] not in (*_VERSION_1, "extended attention", "heads"):
        raise ValueError("model.kind is not a kind of format version 1 or 2")
    if saved["kind"] in _VERSION_1:
        kind, names = _VERSION_1[saved["kind"]]
        arrays = {name: take(name) for name in names}
        parts.require_digits(saved["digits"], arrays)
        return _validated(kind(**arrays, digits=saved["digits"]))
    positions = {name: take(name) for name in ("angles", "key_bias", "table", "slope")}
    layer = Attention.from_fields(
        score_factors=Factored(take("keys"), take("queries")),
        value_factors=Factored(take("values"), take("out")),
        skip_weights=take("skip"),
        output_bias=take("offset"),
        normalisation=saved["norm"] and Norm(saved["norm"], saved["epsilon"]),
        positions=Positions(**positions, window=saved["window"]),
        scalar=saved["scalar"],
        digits=saved["digits"],
    )
    if saved["kind"] == "heads":
        layer = Heads.from_fields(**vars(layer), final_norm=saved["final_norm"])
    layer = _validated(layer)
    return layer.but(positions=layer.positions and layer.positions.pruned())


def _validated(model: Any) -> Any:
    """Returns the model after a trip through version 3, whose reader checks every part."""
    arrays: dict[str, np.ndarray] = {}
    return parts.decode(parts.encode(model, arrays), arrays.pop)
