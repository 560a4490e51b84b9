"""Paths that the file system allows, and at which Orbax or TensorStore cannot use a checkpoint.

Left to them, such a path fails with a message about something else, so it is refused here.
"""

import os
import re
from pathlib import Path

from jax_extract.checkpoints.files.tree import CheckpointError

# Each pattern is sought in the whole path, written with / between its names and after the last.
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


def require_readable(path: Path, limits: dict[str, str] = _TENSORSTORE_LIMITS) -> None:
    """Refuses a path at which TensorStore cannot open arrays, or that breaks other `limits`."""
    for pattern, cause in limits.items():
        if re.search(pattern, f"{path.as_posix()}/"):
            raise CheckpointError(
                f"an Orbax checkpoint cannot be used at {path}: {cause}; use another path"
            )


def require_restorable(folder: Path) -> None:
    """Refuses a folder that Orbax cannot write or restore, by that name or behind its links."""
    for path in (folder, Path(os.path.realpath(folder))):
        require_readable(path, _TENSORSTORE_LIMITS | _ORBAX_LIMITS)
