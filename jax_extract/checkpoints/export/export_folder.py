"""The folder of an export: an Orbax checkpoint, and a record of which files in it are ours."""

import hashlib
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_extract.checkpoints.files.formats import reading
from jax_extract.checkpoints.files.orbax_paths import require_restorable
from jax_extract.disk import files
from jax_extract.disk.destination import Destination

ARGUMENTS, SKIP, MANIFEST = "module.json", "skip.npy", "jax-extract.json"

_METADATA_BYTES = 2**14


def write(
    folder: Path,
    params: Any,
    arguments: dict[str, Any],
    skip: np.ndarray | None,
    force: bool,
    confirm: Callable[[], None],
) -> None:
    """Write an export, and keep it only if `confirm` raises nothing once it is in `folder`.

    Under `jax.distributed` each host writes alone, and finding the same export is no error.
    """
    require_restorable(folder)
    arrays = b"".join(np.ascontiguousarray(leaf).data for leaf in jax.tree.leaves((params, skip)))
    content = hashlib.sha256(arrays).hexdigest() if jax.process_count() > 1 else None
    names = ("_METADATA", ARGUMENTS, SKIP, MANIFEST)
    place = Destination(folder, names, force=force, manifest=MANIFEST)
    if jax.process_count() == 1:  # Among hosts, the folder may be half written at this moment.
        place.require_unused()
    with place.writing(confirm, content) as new:
        # TensorStore's threads print tracebacks when a write fails, so the room is tried first.
        new.write_bytes(bytes(len(arrays) + _METADATA_BYTES))
        new.unlink()
        _on_this_host(_save_checkpoint, new, params)
        (new / ARGUMENTS).write_text(files.to_json(arguments))
        if skip is not None:
            np.save(new / SKIP, skip)


def restore(folder: Path) -> Any:
    """Return the variables of an export, as Orbax's own loader reads them."""
    return _on_this_host(_restore_checkpoint, folder)


def _on_this_host(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that uses Orbax, without the other hosts of a `jax.distributed` group.

    Orbax waits for every host, and writes from the first. A new process belongs to no group.
    """
    if jax.process_count() == 1:
        return function(*arguments)
    code = "import pickle, sys; function, arguments = pickle.load(sys.stdin.buffer)"
    code += "; pickle.dump(function(*arguments), sys.stdout.buffer)"
    child = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps((function, arguments)),
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
    )
    if child.returncode:
        said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(said or f"Orbax failed on {arguments[0]}")
    return pickle.loads(child.stdout)


def _save_checkpoint(path: Path, params: Any) -> None:
    import orbax.checkpoint as ocp  # Slow to import, and only needed here.

    # Orbax finishes its usual format by globbing the path, in which [ ] then match nothing. Its
    # format of one folder an array needs no such step, and the same loader reads it.
    handler = ocp.StandardCheckpointHandler(use_ocdbt="[" not in str(path))
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(path, {"params": params})
    except ValueError as error:  # How TensorStore reports a full disk.
        number = re.search(r"(?:OS error |os_error_code=')(\d+)", str(error))
        if number:
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
        raise OSError(f"cannot write {path.parents[1]}: {str(error)[:200]}") from error


def _restore_checkpoint(path: Path) -> Any:
    import orbax.checkpoint as ocp  # Slow to import, and only needed here.

    with reading(path, "Orbax"), jax.enable_x64(True), ocp.StandardCheckpointer() as loader:
        # Without a tree of shapes to restore into, Orbax prints a warning.
        shapes = loader.metadata(path).item_metadata.tree
        empty = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
        return loader.restore(path, empty)
