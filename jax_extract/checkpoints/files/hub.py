"""Models on the Hugging Face hub. Only the files that will be read are fetched."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jax_extract.checkpoints.files.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jax_extract.checkpoints.files.addresses import Repository
from jax_extract.checkpoints.files.formats import open_file, safetensors_type, shard_names
from jax_extract.checkpoints.files.tree import CheckpointError, Key, Leaf, Tree, key_of
from jax_extract.checkpoints.layouts.config import type_refusal
from jax_extract.files import read_json

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "flax_model.msgpack",
    "flax_model.msgpack.index.json",
)

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_REASONS = {
    "GatedRepoError": f"it is gated; accept its terms on its page, and {_LOG_IN}",
    "RepositoryNotFoundError": f"no such model; check the name or, if it is private, {_LOG_IN}",
    "RevisionNotFoundError": "it has no such branch, tag or commit",
    "HFValidationError": "that is not a model's name; write hf:ORG/NAME",
    "OfflineModeIsEnabled": "it is not in the cache, and HF_HUB_OFFLINE is set",
}


class _AbsentError(CheckpointError):
    """The hub has the model, and not this file of it."""


def open_repository(repository: Repository) -> tuple[Tree, Path]:
    """A model's arrays, and the folder that holds its config or the file that was named."""
    failures: list[CheckpointError] = []
    folder, _, last = repository.within.rpartition("/")
    if named := last.endswith((".safetensors", ".msgpack", ".npz", ".h5", ".index.json")):
        repository = repository._replace(within=folder)

    def attempt(name: str) -> Path | None:
        try:
            return _fetch(repository, name)
        except CheckpointError as error:
            failures.append(error)
            return None

    config = attempt("config.json")
    at_the_top = not (named or repository.within or repository.revision)
    if config and at_the_top and (refusal := type_refusal(read_json(config))):
        return _remote_tree(repository, refusal), config.parent
    for name in [last] if named else WEIGHT_FILES:
        if path := attempt(name):
            for shard in shard_names(path) if name.endswith(".json") else ():
                _fetch(repository, shard)
            if attempt(ADAPTER_CONFIG):
                _fetch(repository, ADAPTER_WEIGHTS)
            return open_file(path), path if named else path.parent
    where = f" in {repository.within}" if repository.within else ""
    raise next((error for error in failures if not isinstance(error, _AbsentError)), None) or (
        CheckpointError(
            f"{repository} has no safetensors or Flax weights{where}; pickles are not read"
        )
    )


def _remote_tree(repository: Repository, refusal: str) -> Tree:
    """The arrays of a model that its config rules out, from their headers alone.

    That is enough to list its layers. A file is fetched only if an array of it is read after all.
    """

    def read(file: str, key: Key) -> np.ndarray:
        return open_file(_fetch(repository, file))[key].read()

    for name in WEIGHT_FILES[::2]:
        if isinstance(cached := _client().try_to_load_from_cache(repository.name, name), str):
            return open_file(Path(cached))
    try:
        headers = _client().get_safetensors_metadata(repository.name).files_metadata
    except Exception as error:  # Whatever kept the headers from us, the config's reason stands.
        raise CheckpointError(f"{repository} cannot be extracted: {refusal}") from error
    return {
        key_of(name): Leaf(
            tuple(tensor.shape),
            safetensors_type(tensor.dtype),
            functools.partial(read, file, key_of(name)),
        )
        for file, header in headers.items()
        for name, tensor in header.tensors.items()
    }


def _fetch(repository: Repository, name: str) -> Path:
    client, name = _client(), f"{repository.within}/{name}".lstrip("/")
    revision = {"revision": repository.revision} if repository.revision else {}
    try:
        return Path(client.hf_hub_download(repository.name, name, **revision))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        causes = list(_causes(error))
        # By name, since the classes have moved between the client's versions.
        kinds = [kind.__name__ for cause in causes for kind in type(cause).__mro__]
        absent = "EntryNotFoundError" in kinds and "LocalEntryNotFoundError" not in kinds
        said = " ".join(str(causes[-1]).split())[:200] or kinds[0]
        reason = next(
            (_REASONS[kind] for kind in kinds if kind in _REASONS),
            f"{said}; check the name and the connection, or give a local folder",
        )
        failure = _AbsentError if absent else CheckpointError
        raise failure(f"could not download {name} of {repository}: {reason}") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _client() -> Any:
    try:
        import huggingface_hub
    except ImportError:
        raise CheckpointError("hf: paths need huggingface_hub; install the `hf` extra") from None
    return huggingface_hub
