"""Writes a recovered model as an Orbax checkpoint of its own, and keeps it only if it is right."""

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
import orbax.checkpoint as ocp

from jax_extract.checkpoints.export.modules import FlaxModel, in_flax
from jax_extract.checkpoints.export.read_back import require_same_answers
from jax_extract.checkpoints.files.formats import reading
from jax_extract.checkpoints.files.orbax_folder import require_restorable
from jax_extract.disk import files
from jax_extract.disk.destination import Destination
from jax_extract.results.result import Result

SKIP = "skip.npy"
_ARGUMENTS = "module.json"
_MANIFEST = "jax-extract.json"
_METADATA_BYTES = 2**14  # More than Orbax writes beside the arrays.

# The largest share of any weights that is dropped as noise, however rough the result. A rough
# result is often much better than its estimate says.
_MOST_DROPPED = 1e-3

# What a new process runs to call the function that it is sent.
_CALL = (
    "import pickle as p, sys; f, *a = p.load(sys.stdin.buffer); p.dump(f(*a), sys.stdout.buffer)"
)


def write(result: Result, folder: Path, force: bool) -> FlaxModel:
    """Exports a float64 result to a folder, and returns what was written.

    Under `jax.distributed` each host writes alone, and finding the same export is no error.
    """
    rounding = 1e-15 * result.model.width**0.5
    noise = max(rounding, min(_MOST_DROPPED, result.known_error))
    flax = in_flax(result.model, noise)
    params, skip = jax.tree.map(np.ascontiguousarray, (flax.params, flax.skip))
    data = b"".join(jax.tree.leaves((params, skip)))

    def confirm() -> None:
        arguments = files.read_json(folder / _ARGUMENTS)
        variables = _on_this_host(_restore, folder)
        found_skip = None if skip is None else np.load(folder / SKIP)
        found = FlaxModel(flax.module, arguments, variables["params"], found_skip)
        require_same_answers(found, result.model, noise)

    require_restorable(folder)
    place = Destination(folder, ("_METADATA", _ARGUMENTS, SKIP), force=force, manifest=_MANIFEST)
    alone = jax.process_count() == 1
    if alone:  # Among hosts, the folder may be half written at this moment.
        place.require_unused()
    with place.writing(confirm, None if alone else hashlib.sha256(data).hexdigest()) as new:
        # TensorStore's threads print tracebacks when a write fails, so the room is tried first.
        new.write_bytes(bytes(len(data) + _METADATA_BYTES))
        new.unlink()
        _on_this_host(_save, new, params)
        (new / _ARGUMENTS).write_text(files.to_json(flax.arguments))
        if skip is not None:
            np.save(new / SKIP, skip)
    return flax


def _on_this_host(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that uses Orbax, without the other hosts of a `jax.distributed` group.

    Orbax waits for every host, and writes from the first. A new process belongs to no group.
    """
    if jax.process_count() == 1:
        return function(*arguments)
    call = pickle.dumps((function, *arguments))
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run([sys.executable, "-c", _CALL], input=call, env=env, capture_output=True)
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(last_line or f"Orbax failed on {arguments[0]}")
    return pickle.loads(child.stdout)


def _save(path: Path, params: Any) -> None:
    # Orbax finishes its usual format by globbing the path, in which [ ] then match nothing. Its
    # format of one folder an array needs no such step, and the same loader reads it.
    handler = ocp.StandardCheckpointHandler(use_ocdbt="[" not in str(path))
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(path, {"params": params})
    except ValueError as error:  # How TensorStore reports a full disk.
        if number := re.search(r"(?:OS error |os_error_code=')(\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
        raise OSError(f"cannot write {path.parents[1]}: {str(error)[:200]}") from error


def _restore(path: Path) -> Any:
    """Returns the variables of an export, as Orbax's own loader reads them."""
    with reading(path, "Orbax"), jax.enable_x64(True), ocp.StandardCheckpointer() as loader:
        # Without a tree of shapes to restore into, Orbax prints a warning.
        shapes = loader.metadata(path).item_metadata.tree
        empty = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
        return loader.restore(path, empty)
