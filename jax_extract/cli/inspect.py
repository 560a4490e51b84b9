"""`jax-extract inspect`"""

from typing import Any

from jax_extract.checkpoints.catalogue import catalogue
from jax_extract.checkpoints.layer import Layer
from jax_extract.checkpoints.locate import open_checkpoint
from jax_extract.cli import options, terminal
from jax_extract.recovery.interpolation.schedule import Schedule
from jax_extract.recovery.isolation.method import typical_queries
from jax_extract.recovery.unmixing import method as unmixing

_TOO_SMALL = "positions need unmixing, and that needs three outputs a head and a head size of two"


def inspect(
    path: options.CheckpointPath, step: options.Step = None, as_json: options.AsJson = False
) -> None:
    """List a checkpoint's attention layers, and the queries that each would need."""
    checkpoint = open_checkpoint(path, step)
    found = catalogue(checkpoint)
    layers = [_describe(index, layer) for index, layer in enumerate(found.layers)]
    averaged = [layer.name for layer in found.averaged]
    if as_json:
        location = str(checkpoint.location)
        terminal.show_json(
            {"path": location, "step": checkpoint.step, "layers": layers, "ema_layers": averaged}
        )
        return
    if checkpoint.step is not None:
        terminal.tell(f"Reading step {checkpoint.step}.")
    for layer in layers:
        shape = "width {width}, {heads} heads of size {head_size}, {dtype}, ".format(**layer)
        rows = [("Shape", shape + ("with biases" if layer["biases"] else "no biases"))]
        rows += [("Positions", layer["positions"])] if layer["positions"] else []
        if layer["supported"]:
            counts = (f"{count:,} by {name}" for name, count in layer["queries"].items() if count)
            rows.append(("Can be extracted", "yes, in queries: about " + ", ".join(counts)))
        else:
            rows.append(("Can be extracted", f"no: {layer['reason']}"))
        terminal.show_facts(f"{layer['index']}: {layer['name']}", layer["supported"], rows)
    for assumption in dict.fromkeys(layer.assumption for layer in found.layers if layer.assumption):
        terminal.tell(assumption)
    if averaged:
        terminal.tell(f"Moving averages, used only if named with --layer: {', '.join(averaged)}")


def _describe(index: int, layer: Layer) -> dict[str, Any]:
    shown = ("name", "width", "heads", "head_size", "outputs", "dtype", "biases", "positions")
    shape, bare = (layer.width, layer.heads, layer.head_size), layer.positions is None
    queries = {
        "unmixing": unmixing.typical_queries(*shape, layer.outputs, bool(layer.angles)),
        "isolation": typical_queries(*shape) if bare else None,
        "interpolation": Schedule(*shape[:2], affine=layer.biases).queries if bare else None,
    }
    reason = layer.obstacle or (None if any(queries.values()) else _TOO_SMALL)
    return {"index": index, **{name: getattr(layer, name) for name in shown}} | {
        "supported": reason is None,
        "reason": reason,
        "queries": None if reason else queries,
    }
