"""`extract --layer all`: a result for each layer, and a summary of them, in one folder.

The same command resumes. Each result keeps a checksum of its layer, and the summary keeps the
options, so that nothing is reused from other weights or other options.
"""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

import jax_extract as jx
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.layouts.reading import CROSS_ATTENTION
from jax_extract.cli import conclusion, terminal
from jax_extract.cli.job import Distortions, Job
from jax_extract.disk import files
from jax_extract.disk.destination import Destination
from jax_extract.results import storage

SUMMARY = "summary.json"
_FORMAT = "jax-extract layers 1"
_START_AGAIN = "choose another folder, or start again with --force"
_ROUNDING = 1e-13  # How far an error in float64 may differ when another machine measures it.


def extract_all(job: Job) -> int:
    """Extracts every layer and returns the exit status. One that fails does not stop the others."""
    if job.source.scope == "model":
        raise ValueError("--scope model is all the layers at once; leave --layer out")
    run = _AllLayers(job)
    if not job.force:
        run.resume()
    for name in run.layers:
        if name not in run.outcomes:
            run.extract(name)
    if not any("folder" in outcome for outcome in run.outcomes.values()):
        reason = next(iter(run.outcomes.values()))["message"]
        raise CheckpointError(f"no layer can be extracted: {reason}")
    return _show(run.write_summary(), run.out, job.json)


class _AllLayers:
    """A checkpoint's `layers` and their `outcomes` so far, both by the names of their folders."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.checkpoint = job.source.open_checkpoint(job.out, job.journal)
        self.out = files.absolute(job.out)
        self.place = Destination(self.out, (SUMMARY,), _own_files, force=True)
        self.place.require_unused(None if job.journal is None else files.absolute(job.journal))
        layers = catalogue(self.checkpoint).layers
        self.layers = {_folder_name(index, each.name): each for index, each in enumerate(layers)}
        self.outcomes: dict[str, dict[str, Any]] = {}

    def resume(self) -> None:
        """Takes up the results in the folder, or refuses if any is of other options or weights."""
        earlier = _read_summary(self.out)
        if not (earlier and earlier["layers"]):
            return
        # Summaries of earlier releases leave out the distortions that are off.
        settings = vars(Distortions()) | earlier["settings"]
        if not _settings(self.job).items() <= settings.items():
            raise FileExistsError(f"{self.out} was started with other options; {_START_AGAIN}")
        for name in (Path(row["folder"]).name for row in earlier["layers"] if "folder" in row):
            if (self.out / name / storage.RECORD).is_file():
                result = jx.load(self.out / name)
                if self._is_current(result, name):
                    self.outcomes[name] = _outcome(result, name)

    def _is_current(self, result: jx.Result, name: str) -> bool:
        """Tells whether a saved result stands, or its layer must run again.

        A result of an earlier release has no checksum. It must be as close to the weights as it
        was. If it is a failure, nothing shows which weights it is from.
        """
        if not (result.ok or "checksum" in result.source):
            return False
        with contextlib.suppress(CheckpointError, KeyError):  # The layer is unreadable, or gone.
            _, origin = self.job.open_layer(self.checkpoint, self.layers[name].name)
            if "checksum" in result.source:
                if result.source["checksum"] == origin.source["checksum"]:
                    return True
            elif np.array_equal(result.readout, origin.readout):  # type: ignore[arg-type]
                now, _ = origin.judge(result)
                errors = np.array([now.source["error"], result.source.get("error")], float)
                if np.ptp(errors) <= _ROUNDING:
                    return now.ok
        raise FileExistsError(f"{self.out / name} is of other options or weights; {_START_AGAIN}")

    def extract(self, name: str) -> None:
        """Extracts one layer and saves its result, or notes why it cannot be read."""
        job = self.job
        layer = self.layers[name]
        try:
            box, origin = job.open_layer(self.checkpoint, layer.name)
        except CheckpointError as error:
            status = "skipped" if layer.obstacle == CROSS_ATTENTION else "refused"
            message = layer.obstacle or str(error)
            self.outcomes[name] = {"ok": False, "status": status, "message": message}
            return
        self.write_summary()  # The folder is then known as ours, even if this is interrupted.
        place = conclusion.claim(self.out / name, force=True)
        if not job.running.quiet:
            terminal.tell(f"{layer.name}: {len(self.outcomes)} of {len(self.layers)} layers done.")
        result, truth = origin.judge(job.run(box, job.journal and f"{job.journal}/{name}"))
        _, trouble = conclusion.save(result, truth, place)
        if trouble:
            raise OSError(trouble)
        self.outcomes[name] = _outcome(result, name)
        self.write_summary()

    def write_summary(self) -> dict[str, Any]:
        """Writes summary.json, and returns its content."""
        rows = [
            {"index": index, "name": layer.name} | self.outcomes[name]
            for index, (name, layer) in enumerate(self.layers.items())
            if name in self.outcomes
        ]
        finished = len(rows) == len(self.layers)
        ok = finished and all(row["ok"] for row in rows if row["status"] != "skipped")
        summary: dict[str, Any] = {"format": _FORMAT, "settings": _settings(self.job)}
        summary |= {"finished": finished, "ok": ok, "layers": rows}
        with self.place.writing() as new:
            new.mkdir()
            (new / SUMMARY).write_text(files.to_json(summary), encoding="utf-8")
        return summary


def results_in(folder: Path) -> list[jx.Result]:
    """Loads the recovered and the unconfirmed layers of a `--layer all` folder, if this is one."""
    summary = _read_summary(folder)
    wanted = (jx.Status.RECOVERED, jx.Status.UNCONFIRMED)
    rows = [row for row in summary["layers"] if row.get("status") in wanted] if summary else []
    return [jx.load(folder / Path(row["folder"]).name) for row in rows]


def _folder_name(index: int, layer: str) -> str:
    return f"{index:03d}-" + re.sub(r"[^A-Za-z0-9_.-]+", "_", layer)[-80:].strip("._")


def _settings(job: Job) -> dict[str, Any]:
    """Returns the options that a resumed run must share. Checksums cover the checkpoint's."""
    limits = "max_token_norm", "max_length", "max_batch"
    return {
        "function": job.extractor.__name__,
        "method": repr(job.chosen_method()),
        "scope": job.source.scope,
        "precision": job.source.dtype or job.source.digits,
        **{name: getattr(job, name) for name in ("seed", "max_queries", "tolerance")},
        **{name: getattr(job.source, name) for name in limits},
        **vars(job.distortions),
    }


def _read_summary(folder: Path) -> dict[str, Any] | None:
    """Returns the content of the folder's summary.json, if that is one of ours."""
    with contextlib.suppress(OSError, ValueError):
        match found := files.read_json(folder / SUMMARY):
            case {"format": name, "settings": {}, "layers": [*rows]} if name == _FORMAT:
                return found if all(isinstance(row, dict) for row in rows) else None
    return None


def _own_files(folder: Path) -> list[str]:
    return [SUMMARY] if _read_summary(folder) else []


def _outcome(result: jx.Result, folder: str) -> dict[str, Any]:
    """Returns what the summary says of a layer that ran."""
    names = "ok", "status", "message", "method", "seconds", "error_estimate"
    outcome = {"folder": folder} | {name: getattr(result, name) for name in names}
    queries = result.queries + result.check_queries
    return outcome | {"queries": queries, "error": result.source.get("error")}


def _show(summary: dict[str, Any], out: Path, as_json: bool) -> int:
    """Prints the summary, and returns the exit status."""
    statuses = [row["status"] for row in summary["layers"] if row["status"] != "skipped"]
    headline = f"Recovered {statuses.count(jx.Status.RECOVERED)} of {len(statuses)} layers"
    if unconfirmed := statuses.count(jx.Status.UNCONFIRMED):
        headline += f"; {unconfirmed} more may well have been, but could not be confirmed"
    facts = [(f"Layer {row['index']}", _in_words(row)) for row in summary["layers"]]
    facts.append(("Saved", f"{out}, with {SUMMARY}"))
    terminal.show_facts(headline, summary["ok"], facts, summary if as_json else None)
    return conclusion.exit_status(statuses)


def _in_words(row: dict[str, Any]) -> str:
    if row["ok"]:
        error = row["error_estimate"] if row["error"] is None else row["error"]
        return f"{row['name']}: error {error:.1e}, {row['queries']:,} queries"
    status = row["status"].replace("_", " ").replace("unconfirmed", "fits, but unconfirmed")
    return f"{row['name']}: {status}: {row['message']}"
