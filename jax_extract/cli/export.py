"""`jax-extract export`"""

from typing import Annotated

import jax_extract as jx
from jax_extract.checkpoints.files.assumptions import from_flags
from jax_extract.cli import every_layer, options, terminal
from jax_extract.disk import files


def export(
    folder: options.ResultFolder,
    out: Annotated[str, "The folder to write.", "CHECKPOINT"],
    into: Annotated[str | None, "Copy this checkpoint, with the result in it.", "PATH"] = None,
    layer: Annotated[str | None, "With --into. By default, the layer that was extracted."] = None,
    assume: options.Assume = None,
    force: options.Force = False,
    unconfirmed: Annotated[bool, "Export a model that fits but was not confirmed."] = False,
) -> int:
    """Write a recovered model as an Orbax checkpoint for Flax, or into a copy of your own."""
    layers = every_layer.results_in(files.absolute(folder))
    if layers and into is None:
        raise ValueError(f"{folder} holds a result for each layer; name one, or give --into")
    # With no recovered layer, the unconfirmed ones go on to be refused with the remedy.
    chosen = [each for each in layers if each.ok or unconfirmed] or layers or [jx.load(folder)]
    if files.is_inside(files.absolute(folder), files.absolute(out)):
        raise ValueError(f"--out {out} holds the result itself; choose a folder apart from it")
    written = jx.export(
        chosen if layers else chosen[0],
        out,
        force=force,
        into=into,
        layer=layer,
        assume=from_flags(assume),
        unconfirmed=unconfirmed,
    )
    if layers:
        kept = "neither recovered nor unconfirmed" if unconfirmed else "not recovered"
        terminal.tell(f"Layers that were {kept} stay as they are.")
    if len(chosen) < len(layers):
        terminal.tell("So do unconfirmed layers; give --unconfirmed to replace them too.")

    facts = [("Checkpoint", str(written.folder))]
    if into is None:
        arguments = ", ".join(f"{name}={value!r}" for name, value in written.arguments.items())
        arguments = "the arguments in module.json" if "blocks" in written.arguments else arguments
        facts.append(("Module", f"{written.module}({arguments})"))
    for name, error in written.errors.items():
        facts.append(("Replaced", f"{name}, within {error:.1e} of its result"))
    if written.skip:
        facts.append(("Residual term", f"not in that module: add X @ skip, from {written.skip}"))
    unsure = [each.source.get("layer", "the model") for each in chosen if not each.ok]
    facts += [("Unconfirmed", f"{name} fits the answers, but may be wrong") for name in unsure]
    terminal.show_facts("Exported, but unconfirmed" if unsure else "Exported", True, facts)
    return 0
