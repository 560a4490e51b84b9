"""`jax-extract verify`"""

from typing import Annotated

import jax_extract as jx
from jax_extract.checkpoints.files.assumptions import from_flags
from jax_extract.checkpoints.files.locate import checkpoint_of
from jax_extract.cli import options, terminal
from jax_extract.verification import verify_result


def verify(
    folder: options.ResultFolder,
    path: options.CheckpointPath,
    digits: Annotated[int | None, "For mpmath. By default, 20 more than the result's."] = None,
    layer: Annotated[str | None, "By default, the layer that was extracted."] = None,
    step: Annotated[int | None, "By default, the step that was extracted."] = None,
    assume: options.Assume = None,
    json: options.Json = False,
) -> int:
    """Compare a result with its checkpoint, on fresh queries in mpmath and weight by weight."""
    result = jx.load(folder)
    checkpoint = checkpoint_of(result.source, path, step, from_flags(assume))
    found = verify_result(result, checkpoint, layer, digits)
    label = "Worst error" if isinstance(result.model, jx.Stack) else "Error against the weights"
    facts = [
        ("Fresh queries", f"{found.queries} at {found.digits} digits, off by {found.residual:.1e}"),
        (label, f"{found.error:.1e}"),
        ("Allowed", f"{found.allowed:.1e}"),
    ]
    headline = f"The result {'agrees' if found.ok else 'does not agree'} with the checkpoint"
    terminal.show_facts(headline, found.ok, facts, vars(found) if json else None)
    return 0 if found.ok else 1
