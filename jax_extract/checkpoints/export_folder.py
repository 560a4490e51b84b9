"""The folder of an export: an Orbax checkpoint, and a record of which files in it are ours."""

import contextlib
import hashlib
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_extract import files, staging
from jax_extract.checkpoints.formats import open_npy
from jax_extract.checkpoints.orbax_folder import open_orbax
from jax_extract.destination import Destination

ARGUMENTS, SKIP, MANIFEST = "module.json", "skip.npy", "jax-extract.json"

_METADATA_BYTES = 2**14
_SIGNATURE = "jax-extract export"
_ORBAX_FILES = re.compile(r"_METADATA|(ocdbt\.process_0/)?(manifest\.ocdbt|d/[0-9a-f]{32})")
_ORBAX_NOTES = {
    "_CHECKPOINT_METADATA": b'{"item_handlers": "orbax.checkpoint.',
    "commit_success.txt": b"Checkpoint commit was successful to ",
}
_ARGUMENT_NAMES = (
    ["num_heads", "qkv_features", "out_features", "use_bias"],
    ["heads", "head_size", "units", "out_features"],
)


def write(
    folder: Path, params: Any, arguments: dict[str, Any], skip: np.ndarray | None, force: bool
) -> None:
    """Under `jax.distributed` each host writes alone, and finding the same export is no error."""
    arrays = b"".join(np.ascontiguousarray(leaf).data for leaf in jax.tree.leaves((params, skip)))
    weights = hashlib.sha256(arrays).hexdigest()

    def done() -> bool:
        return jax.process_count() > 1 and _manifest(folder).get("weights") == weights

    place = Destination(folder, ("_METADATA", ARGUMENTS, SKIP, MANIFEST), _recognise, force)
    if jax.process_count() == 1:  # Among hosts, the folder may be half written at this moment.
        place.require_unused()
    with place.writing(done) as new:
        # TensorStore's threads print tracebacks when a write fails, so the room is tried first.
        new.write_bytes(bytes(len(arrays) + _METADATA_BYTES))
        new.unlink()
        _save_checkpoint(new, params)
        (new / ARGUMENTS).write_text(files.to_json(arguments))
        if skip is not None:
            np.save(new / SKIP, skip)
        digests = {name: staging.digest(new / name) for name in staging.files_in(new)}
        manifest = {"written_by": _SIGNATURE, "weights": weights, "sha256": digests}
        (new / MANIFEST).write_text(files.to_json(manifest))


def _save_checkpoint(path: Path, params: Any) -> None:
    if jax.process_count() > 1:
        # Orbax waits for every host, and writes from the first. A new process belongs to no group.
        code = f"import pickle, sys, {__name__} as module"
        code += "; module._save_checkpoint(*pickle.load(sys.stdin.buffer))"
        child = subprocess.run(
            [sys.executable, "-c", code],
            input=pickle.dumps((path, params)),
            env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
        )
        if child.returncode:
            said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise OSError(said or f"cannot write {path.parents[1]}")
        return
    import orbax.checkpoint as ocp  # Slow to import, and only needed here.

    try:
        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            checkpointer.save(path, {"params": params})
    except ValueError as error:  # How TensorStore reports a full disk.
        number = re.search(r"(?:OS error |os_error_code=')(\d+)", str(error))
        if number:
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
        raise OSError(f"cannot write {path.parents[1]}: {str(error)[:200]}") from error


def _manifest(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError, OSError):
        found = files.read_json(folder / MANIFEST)
        if found.get("written_by") == _SIGNATURE and isinstance(found.get("sha256"), dict):
            return found
    return {}


def _recognise(folder: Path) -> list[str]:
    """The files of an export that are still as we wrote them."""
    if manifest := _manifest(folder):
        listed = manifest["sha256"]
        present = [name for name in staging.files_in(folder) if listed.get(name)]
        own = [
            MANIFEST,
            *(name for name in present if staging.digest(folder / name) == listed[name]),
        ]
    else:
        own = _recognise_without_manifest(folder)
    return [name for name in own if staging.is_plain(folder / name)]


def _recognise_without_manifest(folder: Path) -> list[str]:
    """Release 0.1.0 wrote none. Its exports have our own module.json, and only float64 params."""
    try:
        arguments = files.read_json(folder / ARGUMENTS)
        ours = list(arguments) in _ARGUMENT_NAMES and (folder / "_METADATA").is_file()
        if not ours or (folder / ARGUMENTS).read_text("utf-8") != files.to_json(arguments):
            return []
        tree = open_orbax(folder)
        if {(key[0], leaf.read().dtype.name) for key, leaf in tree.items()} != {
            ("params", "float64")
        }:
            return []
    except (ValueError, OSError):
        return []
    own = [ARGUMENTS, *filter(_ORBAX_FILES.fullmatch, staging.files_in(folder))]
    for name, start in _ORBAX_NOTES.items():
        with contextlib.suppress(ValueError, OSError):
            own += [name] * files.read_bytes(folder / name).startswith(start)
    with contextlib.suppress(ValueError, OSError, KeyError):
        shape = tree["params", "query", "kernel"].shape[0], arguments["out_features"]
        own += [SKIP] * (open_npy(folder / SKIP).shape == shape)
    return own
