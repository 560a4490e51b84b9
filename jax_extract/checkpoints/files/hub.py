"""Models on the Hugging Face hub. Only the files that will be read are fetched."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from jax_extract.checkpoints.files.adapter_config import ADAPTER_CONFIG, lone_adapter
from jax_extract.checkpoints.files.adapters import ADAPTER_WEIGHTS
from jax_extract.checkpoints.files.addresses import Repository
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.formats import is_index, open_file, safetensors_type, shard_names
from jax_extract.checkpoints.files.model_folder import (
    CONFIG,
    WEIGHT_FILES,
    named_weights,
    require_whole,
)
from jax_extract.checkpoints.files.tree import CheckpointError, Contents, Leaf, split
from jax_extract.checkpoints.layouts.config import type_refusal
from jax_extract.disk.files import read_json

_SUFFIXES = (".safetensors", ".msgpack", ".npz", ".h5")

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


class _UncachedError(CheckpointError):
    """The user works offline, and the cache does not say whether the model has this file."""


def open_repository(repository: Repository, assume: Assumptions) -> tuple[Contents, Path]:
    """Return a model's arrays, and the folder that holds its config or the file that was named.

    Only the hub's answer that it has no such file means that a model has no config or adapter.
    """
    folder, _, last = repository.within.rpartition("/")
    is_named = last.endswith(_SUFFIXES) or is_index(last)
    if is_named:
        repository = repository._replace(within=folder)
    config = None if assume.ignores(CONFIG) else _fetch_optional(repository, CONFIG)
    options = read_json(config) if config else {}
    chosen = last if is_named else named_weights(options)

    # Some assumptions lift the config's refusal, and then the arrays themselves are needed.
    may_lift = assume.ignore or assume.layout or assume.out
    is_default = not (chosen or repository.within or repository.revision or may_lift)
    refusal = type_refusal(options) if is_default else None
    if config and refusal:
        return _headers(repository, refusal), config.parent

    require_whole(chosen or "")
    weights = _fetch(repository, chosen) if chosen else _fetch_usual_weights(repository)
    within = PurePosixPath(chosen or weights.name)
    if within.name == ADAPTER_WEIGHTS:
        raise lone_adapter(weights, _fetch(repository, ADAPTER_CONFIG))
    for shard in shard_names(weights) if is_index(weights.name) else ():
        _fetch(repository, str(within.with_name(shard)))
    if not assume.ignores(ADAPTER_CONFIG) and _fetch_optional(repository, ADAPTER_CONFIG):
        _fetch(repository, ADAPTER_WEIGHTS)
    return open_file(weights), weights if is_named else weights.parents[len(within.parts) - 1]


def _fetch_usual_weights(repository: Repository) -> Path:
    """Fetch the first of the usual files. Offline, that is the first in the cache."""
    uncached = None
    for name in WEIGHT_FILES:
        try:
            return _fetch(repository, name)
        except _AbsentError:
            continue
        except _UncachedError as error:
            uncached = uncached or error
    if uncached:
        raise uncached
    if adapter := _fetch_optional(repository, ADAPTER_CONFIG):
        raise lone_adapter(repository, adapter)
    where = f" in {repository.within}" if repository.within else ""
    raise CheckpointError(
        f"{repository} has no safetensors or Flax weights{where}; pickles are not read"
    )


def _headers(repository: Repository, refusal: str) -> Contents:
    """Return the arrays of a model that its config rules out, to be listed and never read."""

    def refuse() -> NoReturn:
        raise CheckpointError(refusal)

    for name in WEIGHT_FILES[::2]:
        if isinstance(cached := _client().try_to_load_from_cache(repository.name, name), str):
            tree = open_file(Path(cached)).tree
            return Contents({key: Leaf(a.shape, a.dtype, refuse) for key, a in tree.items()})
    try:
        headers = _client().get_safetensors_metadata(repository.name).files_metadata
    except Exception as error:  # Whatever kept the headers from us, the config's reason stands.
        raise CheckpointError(f"{repository} cannot be extracted: {refusal}") from error
    return Contents(
        {
            split(name): Leaf(tuple(tensor.shape), safetensors_type(tensor.dtype), refuse)
            for header in headers.values()
            for name, tensor in header.tensors.items()
        }
    )


def _fetch_optional(repository: Repository, name: str) -> Path | None:
    """Fetch a file, or return None if the model is known not to have it."""
    try:
        return _fetch(repository, name)
    except _AbsentError:
        return None
    except _UncachedError as error:
        advice = f"if the model has no such file, give --assume ignore={name}"
        raise CheckpointError(f"{error}; {advice}") from error


def _fetch(repository: Repository, name: str) -> Path:
    client = _client()
    name = f"{repository.within}/{name}".lstrip("/")
    revision = {"revision": repository.revision} if repository.revision else {}
    try:
        return Path(client.hf_hub_download(repository.name, name, **revision))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        causes = list(_causes(error))
        # By name, since the classes have moved between the client's versions.
        kinds = [kind.__name__ for cause in causes for kind in type(cause).__mro__]
        said = " ".join(str(causes[-1]).split())[:200] or kinds[0]
        reason = next((_REASONS[kind] for kind in kinds if kind in _REASONS), None)
        failure = CheckpointError
        if reason is None and _says_not_found(causes, kinds):
            failure, reason = _AbsentError, "the model has no such file"
        elif "LocalEntryNotFoundError" in kinds and _is_known_absent(repository, name):
            failure, reason = _AbsentError, "the model had no such file when it was cached"
        elif "OfflineModeIsEnabled" in kinds:
            failure = _UncachedError
        reason = reason or f"{said}; check the name and the connection, or give a local folder"
        raise failure(f"could not download {name} of {repository}: {reason}") from error


def _says_not_found(causes: list[BaseException], kinds: list[str]) -> bool:
    """The hub names the error, and a mirror of it may answer with a bare 404."""
    responses = [getattr(cause, "response", None) for cause in causes]
    if any(getattr(response, "status_code", None) == 404 for response in responses):
        return True
    return "EntryNotFoundError" in kinds and "LocalEntryNotFoundError" not in kinds


def _is_known_absent(repository: Repository, name: str) -> bool:
    """The cache keeps the hub's answers that a file does not exist, as a marker and not a path."""
    revision = {"revision": repository.revision} if repository.revision else {}
    cached = _client().try_to_load_from_cache(repository.name, name, **revision)
    return cached is not None and not isinstance(cached, str)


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
