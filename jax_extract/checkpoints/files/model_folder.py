"""Which file of a folder holds the model's weights.

A Hugging Face folder often has several copies, which may differ. The one taken is the one that
`transformers` would load. Where that is not clear, the user is asked to name one.
"""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from jax_extract.checkpoints.files.formats import is_index
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.disk.files import read_json

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER = "adapter_model.bin"

_USUAL_FILES = ("model.safetensors", "flax_model.msgpack")
# The files that are looked for, in order, if the config names none.
WEIGHT_FILES = tuple(name + ending for name in _USUAL_FILES for ending in ("", ".index.json"))
# `transformers` takes these before any safetensors file of another name.
_PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")

SUFFIXES = (".safetensors", ".msgpack", ".npz", ".h5", ".keras")  # The best format comes first.
UNREAD_SUFFIXES = (".eqx", ".bin", ".pt", ".pth", ".pkl")  # Opened only to say why not.

_OPTION = "transformers_weights"  # With this, a config names its own file of weights.


def weights_file(folder: Path) -> Path | None:
    """Returns the file or index that holds the weights, if this is a Hugging Face folder."""
    options = {}
    # A config that is missing names nothing, and a broken one is reported when layers are read.
    with contextlib.suppress(FileNotFoundError, ValueError):
        options = read_json(folder / CONFIG)
    name = named_weights(options)
    if name is None:
        return next((folder / each for each in WEIGHT_FILES if (folder / each).is_file()), None)
    if not (folder / name).is_file():
        raise CheckpointError(f"{folder / CONFIG} gives {_OPTION} as {name!r}, which is missing")
    return folder / name


def named_weights(options: Mapping[str, Any]) -> str | None:
    """Returns the file that a config names in place of the usual ones, relative to the config."""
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


def only_file(folder: Path, names: list[str]) -> Path:
    """Returns the one file that may hold the weights, in a folder that has none of the usual ones.

    Args:
        names: The folder's files, without those that are still being written.
    """
    pickled = [name for name in _PICKLED_WEIGHTS if name in names]
    others = [name for name in names if name not in (ADAPTER_WEIGHTS, *pickled)]
    readable = in_best_format(others, SUFFIXES)
    if readable and pickled and CONFIG in names:
        raise CheckpointError(
            f"transformers would load {folder / pickled[0]}, and pickles are not read; if "
            f"{readable[0]} holds the same model, name that file"
        )
    # A trainer leaves pickles of its own state beside an adapter, and those are no base model.
    if (ADAPTER_WEIGHTS in names or PICKLED_ADAPTER in names) and not (readable or pickled):
        raise lone_adapter(folder, folder / ADAPTER_CONFIG)
    found = readable or pickled[:1] or in_best_format(others, UNREAD_SUFFIXES)
    if not found:
        raise CheckpointError(f"{folder} holds no finished checkpoint")
    require_whole(found[0])
    require_one(folder, found)
    return folder / found[0]


def in_best_format(names: list[str], suffixes: tuple[str, ...]) -> list[str]:
    """Returns the indexes among the names, or else those with the first suffix that any has."""
    kinds = [[name for name in names if is_index(name.lower())]]
    kinds += [[name for name in names if name.lower().endswith(suffix)] for suffix in suffixes]
    return next(filter(None, kinds), [])


def require_one(folder: Path, names: list[str]) -> None:
    """Refuses to choose between several checkpoints in a folder."""
    if len(names) > 1:
        listed = ", ".join(names[:5])
        raise CheckpointError(f"{folder} holds several checkpoints ({listed}); name one of them")


def require_whole(name: str) -> None:
    """Refuses one shard of several, since a layer's biases or norm may lie in the next."""
    if re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\.(safetensors|msgpack)$", name):
        raise CheckpointError(
            f"{name} is one shard of a model; put all the shards and their .index.json in one "
            "folder, and give that"
        )


def lone_adapter(where: object, config: Path) -> CheckpointError:
    """Returns the refusal of an adapter that lacks its base model. `config` may be missing."""
    base = read_json(config).get("base_model_name_or_path") if config.is_file() else None
    named = f" ({str(base)[:100]!r})" if base else ""
    return CheckpointError(
        f"{where} holds only an adapter; put its files and those of its base model{named} in one "
        "folder, as `hf download NAME --local-dir FOLDER` does, and give that folder"
    )
