"""`--layer all`: a result for each layer and a summary, in one folder. The same command resumes."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

import jax_extract as jx
from jax_extract import files
from jax_extract.checkpoints.layer import Layer, Unread
from jax_extract.checkpoints.locate import Checkpoint
from jax_extract.checkpoints.reading import CROSS_ATTENTION
from jax_extract.checkpoints.tree import CheckpointError
from jax_extract.cli import conclusion, terminal
from jax_extract.destination import Destination
from jax_extract.results import storage

SUMMARY = "summary.json"
_FORMAT = "jax-extract layers 1"

Extraction = Callable[[Destination], jx.Result]
"""Recovers one layer, and saves it."""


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
    if (before := _summary(folder)) and not force and before.get("settings") != settings:
        raise FileExistsError(
            f"{folder} was started with other options or weights; choose another folder, or start "
            "again with --force"
        )
    earlier = before["layers"] if before and not force else []
    done = {row.get("folder") for row in earlier}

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
            name = f"{index:03d}-" + re.sub(r"[^A-Za-z0-9_.-]+", "_", layer.name)[-80:].strip("._")
            row = {"index": index, "name": layer.name}
            if name in done and (folder / name / storage.RECORD).is_file():
                rows.append(row | _figures(jx.load(folder / name), name))
                continue
            try:
                extract = prepare(layer.name)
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


def identity(checkpoint: Checkpoint) -> dict[str, Any]:
    """What tells this checkpoint from another, or from itself once it is saved again."""
    location = checkpoint.location
    inside = [entry for entry in (location, *location.rglob("*")) if entry.is_file()]
    return {
        "checkpoint": str(location),
        "modified": max((entry.stat().st_mtime for entry in inside), default=0),
        "assume": checkpoint.assume.given,
    }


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
        if not row["ok"]:
            return f"{row['name']}: {row['status'].replace('_', ' ')}: {row['message']}"
        error = row["error_estimate"] if row["error"] is None else row["error"]
        return f"{row['name']}: error {error:.1e}, {row['queries']:,} queries"

    rows = summary["layers"]
    due = [row["ok"] for row in rows if row["status"] != "skipped"]
    facts = [(f"Layer {row['index']}", described(row)) for row in rows]
    facts.append(("Saved", f"{folder}, with {SUMMARY}"))
    headline = f"Recovered {sum(due)} of {len(due)} layers"
    terminal.show_facts(headline, summary["ok"], facts, stderr=as_json)
    if as_json:
        terminal.show_json(summary)
    raise typer.Exit(0 if summary["ok"] else 1)
