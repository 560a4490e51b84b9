"""`jax-extract inspect`"""

from typing import Any

from jax_extract.checkpoints.files.assumptions import from_flags
from jax_extract.checkpoints.files.locate import open_checkpoint
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.layouts.layer import Layer, Unread
from jax_extract.cli import options, terminal
from jax_extract.methods.by_value import method as by_value
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.methods.isolation.method import typical_queries
from jax_extract.methods.unmixing import method as unmixing

_TOO_SMALL = "it has positions, and too few dimensions for the methods that read those"
_SHOWN = ("width", "heads", "head_size", "outputs", "dtype", "biases", "positions", "layout")


def inspect(
    path: options.CheckpointPath,
    step: options.Step = None,
    assume: options.Assume = None,
    json: options.Json = False,
) -> int:
    """List a checkpoint's attention layers, and the queries that each would need."""
    checkpoint = open_checkpoint(path, step, from_flags(assume))
    found = catalogue(checkpoint)
    layers = [_describe(index, layer) for index, layer in enumerate(found.layers)]
    averaged = [layer.name for layer in found.averaged]
    if json:
        record = {"path": str(checkpoint.location), "step": checkpoint.step}
        terminal.show_json(record | {"layers": layers, "ema_layers": averaged})
        return 0
    if checkpoint.step is not None:
        terminal.tell(f"Reading step {checkpoint.step}.")
    for layer in layers:
        terminal.show_facts("{index}: {name}".format(**layer), layer["supported"], _facts(layer))
    notes = (each.assumption for each in found.layers if isinstance(each, Layer))
    for assumption in dict.fromkeys(filter(None, notes)):
        terminal.tell(assumption)
    if averaged:
        terminal.tell(f"Moving averages, used only if named with --layer: {', '.join(averaged)}")
    return 0


def _facts(layer: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns a layer's description as labelled lines."""
    shape = "width {width}, {heads} heads of size {head_size}, {dtype}, ".format(**layer)
    shape += "with biases" if layer["biases"] else "no biases"
    facts = [("Shape", shape), ("Layout", layer["layout"])] if layer["layout"] else []
    if layer["positions"]:
        facts.append(("Positions", layer["positions"]))
    if not layer["supported"]:
        return [*facts, ("Can be extracted", f"no: {layer['reason']}")]
    counts = (f"{name} {count:,}" for name, count in layer["queries"].items() if count)
    return [*facts, ("Can be extracted", "yes"), ("Typical queries", "; ".join(counts))]


def _describe(index: int, layer: Layer | Unread) -> dict[str, Any]:
    """Returns a layer's entry in the JSON output."""
    queries = None if layer.obstacle or isinstance(layer, Unread) else _queries(layer)
    reason = layer.obstacle or (None if queries and any(queries.values()) else _TOO_SMALL)
    return {
        "index": index,
        "name": layer.name,
        **{name: getattr(layer, name, None) for name in _SHOWN},
        "supported": reason is None,
        "reason": reason,
        "queries": None if reason else queries,
    }


def _queries(layer: Layer) -> dict[str, int | None]:
    """Returns the queries that each method would need, or None where it does not apply."""
    shape = layer.width, layer.heads, layer.head_size
    bare = layer.positions is None and layer.is_plain
    return {
        "unmixing": unmixing.typical_queries(*shape, layer.outputs, bool(layer.angles)),
        "by-value": by_value.typical_queries(*shape) if layer.is_plain else None,
        "isolation": typical_queries(*shape) if bare else None,
        "interpolation": Schedule(*shape[:2], affine=layer.biases).queries if bare else None,
    }
