"""The files of a Hugging Face model, and which of them `transformers` takes the weights from."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.disk.files import read_json

CONFIG = "config.json"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "flax_model.msgpack",
    "flax_model.msgpack.index.json",
)
"""The files that are looked for, in order, if the config names none."""

PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
"""`transformers` takes these before any safetensors file of another name."""

_OPTION = "transformers_weights"
_SHARD = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.(safetensors|msgpack)$")


def require_whole(name: str) -> None:
    """Refuse one shard of several, since a layer's biases or norm may lie in the next."""
    if _SHARD.search(name):
        raise CheckpointError(
            f"{name} is one shard of a model; put all the shards and their .index.json in one "
            "folder, and give that"
        )


def named_weights(options: Mapping[str, Any]) -> str | None:
    """Return the file that a config names in place of the usual ones, relative to the config."""
    name = options.get(_OPTION)
    if name is None:
        return None
    is_safetensors = str(name).endswith((".safetensors", ".safetensors.index.json"))
    path = PurePosixPath(str(name).replace("\\", "/"))
    if not is_safetensors or path.is_absolute() or ".." in path.parts or ":" in name:
        raise CheckpointError(
            f"{CONFIG} gives {_OPTION} as {str(name)[:100]!r}; it must name a safetensors file or "
            "index within the model's folder"
        )
    return str(path)


def weights_file(folder: Path) -> Path | None:
    """Return the file or index that holds a folder's weights, if it is such a model's folder."""
    options: Mapping[str, Any] = {}
    # A config that is missing names nothing, and a broken one is reported when layers are read.
    with contextlib.suppress(FileNotFoundError, ValueError):
        options = read_json(folder / CONFIG)
    name = named_weights(options)
    if name is None:
        return next((folder / each for each in WEIGHT_FILES if (folder / each).is_file()), None)
    if not (folder / name).is_file():
        raise CheckpointError(f"{folder / CONFIG} gives {_OPTION} as {name!r}, which is missing")
    return folder / name
