"""`--layer all`: a result for each layer and a summary, in one folder. The same command resumes."""

import contextlib
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

import jax_extract as jx
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.layer import Layer, Unread
from jax_extract.checkpoints.layouts.reading import CROSS_ATTENTION
from jax_extract.cli import conclusion, terminal
from jax_extract.disk import files
from jax_extract.disk.destination import Destination
from jax_extract.results import storage
from jax_extract.results.truth import error_against, judged

SUMMARY = "summary.json"
_FORMAT = "jax-extract layers 1"

_FORMER_SETTINGS = ("checkpoint", "modified", "assume", "readout")
"""Earlier summaries hold these too. The checksum in each result covers them."""

_ROUNDING = 1e-13
"""How far an error that is measured again may differ, on another machine, in float64."""

_START_AGAIN = "choose another folder, or start again with --force"


class Extraction(NamedTuple):
    """Attributes:
    origin: Its `source` has a `checksum` of the layer's content, which the result keeps.
    run: Recovers the layer, and saves it.
    """

    origin: conclusion.Origin
    run: Callable[[Destination], jx.Result]


def extract_all(
    layers: list[Layer | Unread],
    prepare: Callable[[str], Extraction],
    out: str,
    journal: str | None,
    settings: dict[str, Any],
    force: bool,
    as_json: bool,
) -> None:
    """A layer that is refused or not recovered does not stop the others."""
    folder, rows = files.absolute(out), list[dict[str, Any]]()
    place = Destination(folder, (SUMMARY,), lambda at: [SUMMARY] * bool(_summary(at)), True)
    place.require_unused(None if journal is None else files.absolute(journal))
    settings = json.loads(files.to_json(settings))
    before = None if force else _summary(folder)
    earlier = before["layers"] if before else []
    if earlier and before and _options(before) != settings:
        raise FileExistsError(f"{folder} was started with other options; {_START_AGAIN}")
    done = _finished(folder, earlier, layers, prepare)

    def write() -> dict[str, Any]:
        whole = len(rows) == len(layers)
        summary = {"format": _FORMAT, "settings": settings, "finished": whole, "layers": rows}
        summary["ok"] = whole and all(row["ok"] for row in rows if row["status"] != "skipped")
        with place.writing() as fresh:
            fresh.mkdir()
            (fresh / SUMMARY).write_text(files.to_json(summary), encoding="utf-8")
        return summary

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        for index, layer in enumerate(bar.track(layers, description="layers")):
            name = _folder_name(index, layer)
            row = {"index": index, "name": layer.name}
            if name in done:
                rows.append(row | done[name])
                continue
            try:
                extract = prepare(layer.name).run
            except CheckpointError as error:
                status = "skipped" if layer.obstacle == CROSS_ATTENTION else "refused"
                message = layer.obstacle or str(error)
                rows.append(row | {"ok": False, "status": status, "message": message})
                continue
            if len(rows) >= len(earlier):  # A shorter summary would forget finished layers.
                write()
            rows.append(row | _figures(extract(conclusion.claim(str(folder / name), True)), name))
            if len(rows) >= len(earlier):
                write()
    if not any("folder" in row for row in rows):
        raise CheckpointError(f"no layer can be extracted: {rows[0]['message']}")
    _show(write(), folder, as_json)


def _folder_name(index: int, layer: Layer | Unread) -> str:
    return f"{index:03d}-" + re.sub(r"[^A-Za-z0-9_.-]+", "_", layer.name)[-80:].strip("._")


def _options(summary: dict[str, Any]) -> dict[str, Any] | None:
    settings = summary.get("settings")
    if not isinstance(settings, dict):
        return None
    return {name: value for name, value in settings.items() if name not in _FORMER_SETTINGS}


def _finished(
    folder: Path,
    rows: list[dict[str, Any]],
    layers: list[Layer | Unread],
    prepare: Callable[[str], Extraction],
) -> dict[str, dict[str, Any]]:
    """Gives the figures of the saved results by their folders, or refuses if any is out of date."""
    present = {_folder_name(index, layer): layer for index, layer in enumerate(layers)}
    names = [Path(row["folder"]).name for row in rows if "folder" in row]
    done = {}
    for name in names:
        if not (folder / name / storage.RECORD).is_file():
            continue
        result = jx.load(folder / name)
        if not (result.ok or "checksum" in result.source):
            continue  # Nothing shows which weights this failure is from, so the layer runs again.
        origin = None
        if name in present:
            with contextlib.suppress(CheckpointError):
                origin = prepare(present[name].name).origin
        if origin is None or not _is_from(result, origin):
            raise FileExistsError(
                f"{folder / name} was extracted with other options or weights; {_START_AGAIN}"
            )
        if "checksum" in result.source or judged(result, _truth(result, origin)).ok:
            done[name] = _figures(result, name)
    return done


def _is_from(result: jx.Result, origin: conclusion.Origin) -> bool:
    """Tells whether a saved result is of this layer as it is now.

    A result of an earlier release has no checksum. It must be as close to the weights as it was.
    """
    if "checksum" in result.source:
        return result.source["checksum"] == origin.source["checksum"]
    if not np.array_equal(result.readout, origin.readout):  # type: ignore[arg-type]
        return False
    error = error_against(result, _truth(result, origin))
    recorded = result.source.get("error")
    if error is None or recorded is None:
        return False
    return math.isclose(error, recorded, abs_tol=_ROUNDING)


def _truth(result: jx.Result, origin: conclusion.Origin) -> Any:
    return origin.truth and origin.truth(result.model.digits)


def results_in(folder: Path, *, unconfirmed: bool = False) -> list[jx.Result]:
    """Loads the recovered layers of a `--layer all` folder. Any other folder gives none.

    With `unconfirmed`, layers that fit the answers but could not be confirmed are loaded too.
    """
    summary = _summary(folder)
    if summary is None:
        return []
    return [
        jx.load(folder / Path(row["folder"]).name)
        for row in summary["layers"]
        if row.get("ok") or (unconfirmed and row.get("status") == jx.Status.UNCONFIRMED)
    ]


def _summary(folder: Path) -> dict[str, Any] | None:
    try:
        found = files.read_json(folder / SUMMARY)
    except (OSError, ValueError):
        return None
    rows = found.get("layers")
    whole = isinstance(rows, list) and all(isinstance(row, dict) for row in rows)
    return found if found.get("format") == _FORMAT and whole else None


def _figures(result: jx.Result, name: str) -> dict[str, Any]:
    return {
        "folder": name,
        **{key: getattr(result, key) for key in ("ok", "status", "message", "method", "seconds")},
        "queries": result.queries + result.check_queries,
        "error_estimate": result.error_estimate,
        "error": result.source.get("error"),
    }


def _show(summary: dict[str, Any], folder: Path, as_json: bool) -> None:
    def described(row: dict[str, Any]) -> str:
        if row["status"] == jx.Status.UNCONFIRMED:
            return f"{row['name']}: fits, but unconfirmed: {row['message']}"
        if not row["ok"]:
            return f"{row['name']}: {row['status'].replace('_', ' ')}: {row['message']}"
        error = row["error_estimate"] if row["error"] is None else row["error"]
        return f"{row['name']}: error {error:.1e}, {row['queries']:,} queries"

    rows = summary["layers"]
    statuses = [row["status"] for row in rows if row["status"] != "skipped"]
    recovered = statuses.count(jx.Status.RECOVERED)
    unconfirmed = statuses.count(jx.Status.UNCONFIRMED)
    facts = [(f"Layer {row['index']}", described(row)) for row in rows]
    facts.append(("Saved", f"{folder}, with {SUMMARY}"))
    headline = f"Recovered {recovered} of {len(statuses)} layers"
    if unconfirmed:
        headline += f"; {unconfirmed} more may well have been, but could not be confirmed"
    terminal.show_facts(headline, summary["ok"], facts, stderr=as_json)
    if as_json:
        terminal.show_json(summary)
    if recovered + unconfirmed < len(statuses):
        raise typer.Exit(1)
    worst = jx.Status.UNCONFIRMED if unconfirmed else jx.Status.RECOVERED
    raise typer.Exit(conclusion.exit_status(worst))
