"""Fetches a model from the Hugging Face hub: only the files that will be read.

A model lacks a file only if the hub has said so. Were a failed request taken for that answer, a
model would be read without its config or its adapter, and be silently wrong.
"""

import posixpath
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from jax_extract.checkpoints.files import formats, model_folder
from jax_extract.checkpoints.files.addresses import Repository
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from jax_extract.checkpoints.files.tree import CheckpointError, Contents, Leaf, Tree, split
from jax_extract.checkpoints.layouts.config import type_refusal
from jax_extract.disk.files import read_json

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
# The classes in `huggingface_hub.errors`, each with what it means for the user.
_REASONS = {
    "GatedRepoError": f"it is gated; accept its terms on its page, and {_LOG_IN}",
    "RepositoryNotFoundError": f"no such model; check the name or, if it is private, {_LOG_IN}",
    "RevisionNotFoundError": "it has no such branch, tag or commit",
    "HFValidationError": "that is not a model's name; write hf:ORG/NAME",
    "OfflineModeIsEnabled": "it is not in the cache, and HF_HUB_OFFLINE is set",
}


def open_repository(repository: Repository, assume: Assumptions) -> tuple[Contents, Path]:
    """Returns a model's arrays, and the folder that holds its config or the file that was named."""
    folder, file = posixpath.split(repository.within)
    is_named = file.endswith(model_folder.SUFFIXES) or formats.is_index(file)
    if is_named:
        repository = repository._replace(within=folder)
    config = None if assume.ignores(CONFIG) else _fetch_if_present(repository, CONFIG)
    options = read_json(config) if config else {}
    chosen = file if is_named else model_folder.named_weights(options)

    # Some assumptions lift the config's refusal, and then the arrays themselves are needed.
    may_lift = assume.ignore or assume.layout or assume.out
    is_default = not (chosen or repository.within or repository.revision or may_lift)
    if config and is_default and (refusal := type_refusal(options)):
        return Contents(_listing(repository, refusal)), config.parent

    model_folder.require_whole(chosen or "")
    weights = _fetch(repository, chosen) if chosen else _fetch_usual_weights(repository)
    name = PurePosixPath(chosen or weights.name)
    if name.name == ADAPTER_WEIGHTS:
        raise model_folder.lone_adapter(weights, _fetch(repository, ADAPTER_CONFIG))
    for shard in formats.shard_names(weights) if formats.is_index(name.name) else ():
        _fetch(repository, str(name.with_name(shard)))
    if not assume.ignores(ADAPTER_CONFIG) and _fetch_if_present(repository, ADAPTER_CONFIG):
        _fetch(repository, ADAPTER_WEIGHTS)
    return formats.open_file(weights), weights if is_named else weights.parents[len(name.parts) - 1]


def _fetch_usual_weights(repository: Repository) -> Path:
    """Downloads the first of the usual files. Offline, that is the first in the cache."""
    cached = _cached_weights(repository) if _client().constants.HF_HUB_OFFLINE else []
    for name in cached or model_folder.WEIGHT_FILES:
        if path := _fetch_if_present(repository, name):
            return path
    if adapter := _fetch_if_present(repository, ADAPTER_CONFIG):
        raise model_folder.lone_adapter(repository, adapter)
    where = f" in {repository.within}" if repository.within else ""
    raise CheckpointError(
        f"{repository} has no safetensors or Flax weights{where}; pickles are not read"
    )


def _listing(repository: Repository, refusal: str) -> Tree:
    """Returns the shapes of a model that its config rules out, without downloading its weights."""

    def refuse() -> NoReturn:
        raise CheckpointError(refusal)

    for name in _cached_weights(repository):
        if not formats.is_index(name):  # The cache may have an index without its shards.
            tree = formats.open_file(Path(_cached(repository, name))).tree
            return {key: Leaf(leaf.shape, leaf.dtype, refuse) for key, leaf in tree.items()}
    try:
        headers = _client().get_safetensors_metadata(repository.name).files_metadata
    except Exception as error:  # Whatever kept the headers from us, the config's reason stands.
        raise CheckpointError(f"{repository} cannot be extracted: {refusal}") from error
    tree = {}
    for name, tensor in (each for header in headers.values() for each in header.tensors.items()):
        tree[split(name)] = Leaf(tuple(tensor.shape), formats.numpy_name(tensor.dtype), refuse)
    return tree


def _fetch(repository: Repository, name: str) -> Path:
    """Downloads a file that the model must have."""
    if path := _fetch_if_present(repository, name):
        return path
    raise CheckpointError(f"could not download {name} of {repository}: the model has no such file")


def _fetch_if_present(repository: Repository, name: str) -> Path | None:
    """Downloads a file, or returns None if the hub says, or once said, that there is none."""
    client = _client()
    file = posixpath.join(repository.within, name)
    try:
        return Path(client.hf_hub_download(repository.name, file, revision=repository.revision))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        # This class means that the request failed, and that the cache has no copy either.
        is_uncached = isinstance(error, client.errors.LocalEntryNotFoundError)
        cause = (is_uncached and error.__cause__) or error
        kinds = [kind for kind in _REASONS if isinstance(cause, getattr(client.errors, kind))]
        status = getattr(getattr(cause, "response", None), "status_code", None)
        was_absent = is_uncached and not isinstance(_cached(repository, name), str | None)
        if was_absent or (status == 404 and not kinds):
            return None
        said = " ".join(str(cause).split())[:200] or type(cause).__name__
        reason = f"{said}; check the name and the connection, or give a local folder"
        reason = _REASONS[kinds[0]] if kinds else reason
        if "OfflineModeIsEnabled" in kinds and name in (CONFIG, ADAPTER_CONFIG):
            reason += f"; if the model has no such file, give --assume ignore={name}"
        raise CheckpointError(f"could not download {file} of {repository}: {reason}") from error


def _cached(repository: Repository, name: str) -> Any:
    """Returns a file's path in the cache, None if that knows nothing, or else a mark of absence."""
    file = posixpath.join(repository.within, name)
    return _client().try_to_load_from_cache(repository.name, file, revision=repository.revision)


def _cached_weights(repository: Repository) -> list[str]:
    usual = model_folder.WEIGHT_FILES
    return [name for name in usual if isinstance(_cached(repository, name), str)]


def _client() -> Any:
    try:
        import huggingface_hub.constants
        import huggingface_hub.errors
    except ImportError:
        raise CheckpointError("hf: paths need huggingface_hub; install the `hf` extra") from None
    return huggingface_hub
