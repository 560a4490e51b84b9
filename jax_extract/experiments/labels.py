"""Chooses the label of a sweep's target in its log. Rows under that label are not run again.

A label ends with a checksum of the target: of a checkpoint's content, or of a function's answers.
What a label cannot hold lies in a hidden file beside the log.
"""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_extract.disk import files
from jax_extract.disk.destination import Destination
from jax_extract.experiments import fingerprints
from jax_extract.experiments.settings import Trial
from jax_extract.experiments.targets import CHECKSUM_LENGTH, Subject
from jax_extract.oracle import Oracle

_RECORDS = ".sweep-targets.json"
_FORMAT = "jax-extract sweep targets 1"


def relabelled(
    trials: list[Trial], logged: list[str], folder: Path, tell: Callable[[str], None]
) -> list[Trial]:
    """Gives the trials of one target the label that it already has in the log, or a new one.

    Args:
        trials: What the command asks for.
        logged: The labels in the log.
        folder: The folder of the log.
        tell: Shows the user a notice.
    """
    if not trials or trials[0].target.kind == "random":
        return trials
    target = trials[0].target
    place = Destination(folder, (_RECORDS,), lambda at: [_RECORDS] * bool(_read(at)), force=True)
    place.replaceable()
    records = _read(folder) or {"format": _FORMAT, "checkpoints": {}, "functions": {}}
    before = files.to_json(records)
    if target.kind == "checkpoint":
        label = _of_checkpoint(target, logged, records["checkpoints"])
    else:
        label = _of_function(trials, records["functions"])
    if files.to_json(records) != before:
        with place.writing() as new:
            new.mkdir()
            (new / _RECORDS).write_text(files.to_json(records), encoding="utf-8")
    if label not in logged and any(f"{each} ".startswith(f"{target.name} ") for each in logged):
        tell(
            f"The log's rows for {target.name} are not known to be of this target. They stay, and "
            f"new rows are labelled {label}."
        )
    renamed = dataclasses.replace(target, label=label)
    return [dataclasses.replace(trial, target=renamed) for trial in trials]


def _of_checkpoint(target: Subject, logged: list[str], claimed: dict[str, str]) -> str:
    """Finds the same content under any file name.

    Earlier logs have a checksum of the weights alone. The first content to resume such a label
    claims it, so that a later change of its config shows.
    """
    content = target.label.removeprefix(target.name)
    for label in logged:
        if label.endswith(content):
            return label
    weights = target.earlier_label().removeprefix(target.name)
    for label in logged:
        if label.endswith(weights) and claimed.setdefault(label, content) == content:
            return label
    return target.label


def _of_function(trials: list[Trial], known: dict[str, fingerprints.Fingerprint]) -> str:
    """Finds a function of the same name that gave the same answers, and records these."""
    name = trials[0].target.label
    found = _fingerprint(trials)
    for label, earlier in known.items():
        if label.rpartition(" ")[0] == name and fingerprints.agree(earlier, found):
            known[label] = found | earlier
            return label
    checksum = hashlib.sha256(files.to_json(found).encode()).hexdigest()
    label = f"{name} {checksum[:CHECKSUM_LENGTH]}"
    known[label] = found
    return label


def _fingerprint(trials: list[Trial]) -> fingerprints.Fingerprint:
    """Asks at each width and precision, with no token that every trial would refuse to send."""
    groups = collections.defaultdict(list)
    for trial in trials:
        groups[trial.width, trial.precision].append(trial)
    found: fingerprints.Fingerprint = {}
    for group in groups.values():
        loosest = max(group, key=lambda trial: trial.max_token_norm or math.inf)
        box, _ = loosest.target.build(loosest)
        found |= fingerprints.take(Oracle.of(box, max_token_norm=loosest.max_token_norm))
    return found


def _read(folder: Path) -> dict[str, Any] | None:
    try:
        found = files.read_json(folder / _RECORDS)
    except (OSError, ValueError):
        return None
    whole = all(isinstance(found.get(part), dict) for part in ("checkpoints", "functions"))
    return found if found.get("format") == _FORMAT and whole else None
