"""Paths that the file system allows, and at which Orbax or TensorStore cannot use a checkpoint."""

import os
import re
from pathlib import Path

from jax_extract.checkpoints.files.tree import CheckpointError

_TENSORSTORE_LIMITS = {
    r"\\": "TensorStore takes a backslash for a folder separator",
    r"[\ud800-\udfff]": "TensorStore takes only names that are valid UTF-8",
    r"\.__lock/": "TensorStore keeps names that end in .__lock for its own locks",
}
_ORBAX_LIMITS = {
    r"\*\*": "Orbax takes ** for a pattern that matches other folders",
    r"gs:/": "Orbax takes a name that ends in gs: for the start of a cloud address",
    r"\.orbax-checkpoint-tmp[^/]*/$": "Orbax takes .orbax-checkpoint-tmp for an unfinished save",
}
"""Each pattern is sought in the whole path, written with / between its names and after the last."""


def require_readable(folder: Path) -> None:
    """Refuse a folder in which TensorStore cannot open arrays, once links are followed."""
    _refuse(Path(os.path.realpath(folder)), _TENSORSTORE_LIMITS)


def require_restorable(folder: Path) -> None:
    """Refuse a folder for which Orbax cannot write or restore, by that name or behind its links."""
    for path in (folder, Path(os.path.realpath(folder))):
        _refuse(path, _TENSORSTORE_LIMITS | _ORBAX_LIMITS)


def _refuse(path: Path, limits: dict[str, str]) -> None:
    for pattern, cause in limits.items():
        if re.search(pattern, f"{path.as_posix()}/"):
            raise CheckpointError(
                f"an Orbax checkpoint cannot be used at {path}: {cause}; use another path"
            )
