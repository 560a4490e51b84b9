"""The end of an extraction on the command line: compare, save, report, and set the exit status."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import typer

import jax_extract as jx
from jax_extract.checkpoints.layouts.norms import norm_in_front
from jax_extract.checkpoints.running.stacks import StackTarget
from jax_extract.checkpoints.running.target import Target
from jax_extract.cli import terminal
from jax_extract.disk import files
from jax_extract.disk.destination import Destination
from jax_extract.engine.journal import NAME as JOURNAL
from jax_extract.model.comparison import errors_by_head
from jax_extract.model.heads import Heads
from jax_extract.results import storage, summary
from jax_extract.results.truth import error_against, judged, judged_length

_SCOPES = {
    "attention": "The black box is the attention sub-layer alone, without any norm around it.",
    "normed": "The black box is the attention sub-layer behind its norm, whose gain and shift are "
    "folded into the weights.",
    "block": "The black box is the whole block: both norms, attention, the MLP and the residuals.",
    "model": "The black box is the whole model, from embeddings to the last hidden state.",
}
_TRANSFORMER_SCOPE = "The activation is assumed to be ReLU, with no LayerNorm or residual."


def exit_status(status: jx.Status) -> int:
    """A model that fits has a status of its own, so that no script takes it for a defence."""
    return {jx.Status.RECOVERED: 0, jx.Status.UNCONFIRMED: 3}.get(status, 1)


def claim(out: str, force: bool, journal: str | None = None) -> Destination:
    """The place for a result, if nothing there stands in its way. The journal may lie in it."""
    place = storage.destination(out, force)
    place.require_unused(None if journal is None else files.absolute(journal) / JOURNAL)
    return place


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a black box came from: what to record of it, and what its weights say.

    `truth` is given the digits of the model. It holds the heads of so many `layers`, in order.
    """

    source: dict[str, Any]
    truth: Callable[[Any], Any] | None = None
    readout: np.ndarray | None = None
    layers: int = 1


def of_checkpoint(target: Target | StackTarget, path: str) -> Origin:
    source: dict[str, Any] = {"path": path, "step": target.checkpoint.step, "layer": target.name}
    source |= {"assume": assume} if (assume := target.checkpoint.assume.given) else {}
    if isinstance(target, StackTarget):
        first = target.layers[0]
        guesses = first.assumption, norm_in_front(first).assumption
        source |= {"scope": target.scope, "notes": [_SCOPES[target.scope], *filter(None, guesses)]}
        return Origin(source, target.truth, layers=len(target.layers))
    scope = "normed" if target.norm else "attention"
    extent = _SCOPES[scope] if target.network is None else _TRANSFORMER_SCOPE
    notes = extent, target.layer.assumption, target.norm and target.norm.assumption
    source |= {"transformer": target.network is not None, "scope": scope}
    return Origin(source | {"notes": list(filter(None, notes))}, target.truth, target.readout)


def _compared(
    result: jx.Result, origin: Origin, distortions: dict[str, Any] | None
) -> tuple[jx.Result, Any, float | None]:
    """With its source; the truth; and its error against that."""
    truth = origin.truth(result.model.digits) if origin.truth and result.model else None
    error = error_against(result, truth)
    found: dict[str, Any] = {"distortions": distortions or {}}
    if truth and isinstance(result.model, Heads):
        errors = errors_by_head(result.model, truth, judged_length(result))
        found["errors_by_layer"] = errors.reshape(origin.layers, -1).tolist()
    readout = {} if origin.readout is None else {"readout": origin.readout}
    result = dataclasses.replace(
        result, source=origin.source | found, arrays=result.arrays | readout
    )
    return judged(result, truth), truth, error


def saved_quietly(
    result: jx.Result, origin: Origin, place: Destination, distortions: dict[str, Any]
) -> jx.Result:
    result, truth, _ = _compared(result, origin, distortions)
    saved, trouble = _save(result, place, truth)
    if trouble:
        raise OSError(_unsaved(saved, trouble)) from trouble
    return result


def _unsaved(saved: Path | None, trouble: OSError) -> str:
    outcome = f"it is in {saved} instead" if saved else "no other folder could take it either"
    return f"the result was not saved as asked ({trouble}); {outcome}"


def conclude(
    result: jx.Result,
    origin: Origin,
    place: Destination | None,
    as_json: bool = False,
    distortions: dict[str, Any] | None = None,
) -> None:
    result, truth, error = _compared(result, origin, distortions)
    rows = summary.facts(result, error)
    saved, trouble = _save(result, place, truth) if place else (None, None)
    if saved:
        rows.append(("Saved", f"{saved}; open {storage.REPORT} there"))
    terminal.show_facts(summary.headline(result), result.ok, rows, stderr=as_json)
    if as_json:
        terminal.show_json(storage.record(result) | {"error": error, "saved": saved and str(saved)})
    if trouble:
        terminal.tell(f"error: {_unsaved(saved, trouble)}")
    raise typer.Exit(2 if trouble else exit_status(result.status))


def _save(result: jx.Result, place: Destination, truth: Any) -> tuple[Path | None, OSError | None]:
    """Where the result went, and what kept it from `place`. A finished run is never dropped."""
    try:
        storage.save(result, place, truth)
        return place.folder, None
    except OSError as error:
        trouble = error
    for parent in (".", None):  # None is the system's temporary folder.
        with contextlib.suppress(OSError):
            refuge = Path(tempfile.mkdtemp(prefix="jax-extract-result-", dir=parent)).absolute()
            try:
                result.save(refuge, truth=truth)
                return refuge, trouble
            except OSError:
                refuge.rmdir()
    return None, trouble
