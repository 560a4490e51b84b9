"""The end of an extraction: compare with the true weights, save, report, and give the status."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax_extract as jx
from jax_extract.checkpoints.layouts.norms import norm_in_front
from jax_extract.checkpoints.running.stacks import StackTarget
from jax_extract.checkpoints.running.target import Target
from jax_extract.cli import terminal
from jax_extract.disk import files
from jax_extract.disk.destination import Destination
from jax_extract.engine.journal import NAME as ANSWERS
from jax_extract.model.comparison import errors_by_head
from jax_extract.model.heads import Heads
from jax_extract.results import storage, summary
from jax_extract.results.replica_errors import errors_by_block
from jax_extract.results.truth import error_against, judged, judged_length

NOT_SAVED = 2  # The exit status, as for bad input.

_SCOPE_NOTES = {
    "attention": "The black box is the attention sub-layer alone, without any norm around it.",
    "normed": "The black box is the attention sub-layer behind its norm, whose gain and bias are "
    "folded into the weights.",
    "sublayer": "The black box is the attention sub-layer with its residual connection and the "
    "norms round it.",
    "block": "The black box is the whole block: both norms, attention, the MLP and the residuals.",
    "model": "The black box is the whole model, from embeddings to the last hidden state.",
    "transformer": "The black box is the layer and a ReLU network, with no LayerNorm or residual. "
    "Unless a config names the activation, the checkpoint does not show that it is ReLU.",
}


class Origin(NamedTuple):
    """Where a black box came from."""

    source: dict[str, Any]  # What the result records of it.
    truth: Callable[[Any], Any] | None = None  # Its true model, at so many digits.
    readout: Any = None  # The vector through which its outputs were read, if any.
    layers: int = 1  # How many layers the true model's heads are of.
    true_replica: Callable[[], Any] | None = None  # The whole true model, if it is blocks.

    def judge(self, result: jx.Result) -> tuple[jx.Result, Any]:
        """Returns the result with this origin and the true weights' verdict, and the truth."""
        source = dict(self.source)
        if isinstance(result.model, jx.Stack):
            truth = self.true_replica and self.true_replica()
            if truth and (by_block := errors_by_block(result.model, truth, judged_length(result))):
                source["errors_by_block"] = by_block
        else:
            truth = self.truth(result.model.digits) if self.truth and result.model else None
        if truth and isinstance(result.model, Heads):
            errors = errors_by_head(result.model, truth, judged_length(result))
            source["errors_by_layer"] = errors.reshape(self.layers, -1).tolist()
        readout = {} if self.readout is None else {"readout": self.readout}
        result = dataclasses.replace(result, source=source, arrays=result.arrays | readout)
        return judged(result, truth), truth


def origin_of(target: Target | StackTarget, path: str | None, **details: Any) -> Origin:
    """Returns the origin of part of a checkpoint. The result records `details` too."""
    source = {"path": path, "step": target.checkpoint.step, "layer": target.name, **details}
    if target.checkpoint.assume.given:
        source["assume"] = target.checkpoint.assume.given
    if isinstance(target, StackTarget):
        first = target.layers[0]
        notes = _SCOPE_NOTES[target.scope], first.assumption, norm_in_front(first).assumption
        source |= {"scope": target.scope, "notes": list(filter(None, notes))}
        return Origin(
            source, target.truth, layers=len(target.layers), true_replica=target.true_replica
        )
    source["scope"] = target.scope
    source["transformer"] = target.network is not None
    scope_note = _SCOPE_NOTES["transformer" if target.network else source["scope"]]
    notes = scope_note, target.layer.assumption, target.norm and target.norm.assumption
    return Origin(source | {"notes": list(filter(None, notes))}, target.truth, target.readout)


def claim(out: files.PathLike, force: bool, journal: files.PathLike | None = None) -> Destination:
    """Returns the place for a result, if it can be written and only the journal is in its way."""
    place = storage.destination(out, force)
    place.require_unused(None if journal is None else files.absolute(journal) / ANSWERS)
    place.rehearse()
    return place


def conclude(result: jx.Result, origin: Origin, place: Destination | None, as_json: bool) -> int:
    """Judges, saves and shows a result, and returns the exit status."""
    result, truth = origin.judge(result)
    error = error_against(result, truth)
    saved, trouble = save(result, truth, place) if place else (None, None)
    facts = summary.facts(result, error)
    if saved:
        facts.append(("Saved", f"{saved}; open {storage.REPORT} there"))
    record = storage.record(result) | {"error": error, "saved": saved and str(saved)}
    terminal.show_facts(summary.headline(result), result.ok, facts, record if as_json else None)
    if trouble:
        terminal.tell(f"error: {trouble}")
    return NOT_SAVED if trouble else exit_status([result.status])


def exit_status(statuses: list[str]) -> int:
    """Returns 0 if all were recovered, 3 if the others are unconfirmed, and otherwise 1.

    A model that fits has a status of its own, so that no script takes it for a defence that held.
    """
    if set(statuses) - {jx.Status.RECOVERED, jx.Status.UNCONFIRMED}:
        return 1
    return 3 if jx.Status.UNCONFIRMED in statuses else 0


def save(result: jx.Result, truth: Any, place: Destination) -> tuple[Path | None, str | None]:
    """Returns where the result went, and any message on why that is not `place`.

    A finished run is never dropped: the working and the temporary directory are tried too.
    """
    try:
        storage.save(result, place, truth)
        return place.folder, None
    except OSError as error:
        trouble = f"the result was not saved as asked ({error})"
    for parent in (".", None):  # None is the system's temporary directory.
        with contextlib.suppress(OSError):
            other = Path(tempfile.mkdtemp(prefix="jax-extract-result-", dir=parent)).absolute()
            try:
                result.save(other, truth=truth)
                return other, f"{trouble}; it is in {other} instead"
            except OSError:
                other.rmdir()
    return None, f"{trouble}; no other folder could take it either"
