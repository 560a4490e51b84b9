"""`jax-extract inspect`"""

from typing import Any

from jax_extract.checkpoints.catalogue import catalogue
from jax_extract.checkpoints.layer import Layer
from jax_extract.checkpoints.locate import open_checkpoint
from jax_extract.cli import options, terminal
from jax_extract.recovery.interpolation.schedule import Schedule
from jax_extract.recovery.isolation.method import typical_queries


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
        if layer["supported"]:
            counts = "about {isolation:,} by isolation, {interpolation:,} by interpolation"
            rows.append(
                ("Can be extracted", "yes, in queries: " + counts.format(**layer["queries"]))
            )
        else:
            rows.append(("Can be extracted", f"no: {layer['reason']}"))
        terminal.show_facts(f"{layer['index']}: {layer['name']}", layer["supported"], rows)
    for assumption in dict.fromkeys(layer.assumption for layer in found.layers if layer.assumption):
        terminal.tell(assumption)
    if averaged:
        terminal.tell(f"Moving averages, used only if named with --layer: {', '.join(averaged)}")


def _describe(index: int, layer: Layer) -> dict[str, Any]:
    shown = ("name", "width", "heads", "head_size", "outputs", "dtype", "biases")
    queries = {
        "isolation": typical_queries(layer.width, layer.heads, layer.head_size),
        "interpolation": Schedule(layer.width, layer.heads, affine=layer.biases).queries,
    }
    return {"index": index, **{name: getattr(layer, name) for name in shown}} | {
        "supported": layer.obstacle is None,
        "reason": layer.obstacle,
        "queries": None if layer.obstacle else queries,
    }
