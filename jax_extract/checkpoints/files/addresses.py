"""Paths as people type them: a place on this machine, or a model on the Hugging Face hub."""

import os
import re
import urllib.parse
import urllib.request
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.disk.files import PathLike, absolute

_HUB = re.compile(r"hf:/*|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_REVISION = r"(?P<revision>refs/\w+/[^/]+|[^/]+)"
# The two ways to name a revision: ORG/NAME/tree/REVISION/REST, and ORG/NAME@REVISION/REST.
_IN_A_LINK = re.compile(rf"(?P<name>[^/]+/[^/]+)/(?:tree|blob|resolve)/{_REVISION}(?P<rest>/.*)?")
_AFTER_AN_AT = re.compile(rf"(?P<name>[^@]*)@{_REVISION}(?P<rest>/.*)?")
_COPY_COMMANDS = {"gs": "gcloud storage cp -r", "s3": "aws s3 cp --recursive"}
# A path to one of these files stands for its folder.
_BESIDE_WEIGHTS = ("config.json", "_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt")


class Repository(NamedTuple):
    """A model on the hub: its ORG/NAME, any branch, tag or commit, and any subfolder or file."""

    name: str
    revision: str | None = None
    within: str = ""

    def __str__(self) -> str:
        return f"hf:{self.name}@{self.revision}" if self.revision else f"hf:{self.name}"


def address(path: PathLike) -> Path | Repository:
    """Returns the existing local path, or the model on the hub, that the user's text means."""
    text = os.fspath(path)
    if hub := _HUB.match(text):
        return _repository(urllib.parse.unquote(text[hub.end() :].partition("?")[0]).strip("/"))
    if text.lower().startswith("file://"):
        text = urllib.request.url2pathname(urllib.parse.urlsplit(text).path)
    elif link := re.match(r"(\w\w+)://", text):
        command = _COPY_COMMANDS.get(link[1].lower())
        how = f" (`{command} {text} .`)" if command else ""
        raise CheckpointError(f"{text} is remote; copy it here{how}, and give that path")
    if text.startswith("demo:") and not Path(text).exists():
        return _demo(text.removeprefix("demo:"))
    location = absolute(text)
    if location.name in _BESIDE_WEIGHTS and location.is_file():
        return location.parent
    if location.exists():
        return location
    # big_vision is given a stem, and keeps the number of its last step beside it.
    if location.with_name(f"{location.name}-LAST").is_file():
        return location.parent
    is_like_a_model = re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not location.parent.exists()
    advice = f"; for a model on Hugging Face, write hf:{text}" if is_like_a_model else ""
    raise CheckpointError(f"{location} does not exist{advice}")


def _demo(name: str) -> Path:
    folder = Path(str(resources.files("jax_extract_models") / "checkpoints"))
    names = sorted(os.listdir(folder))
    if name not in names:
        raise CheckpointError(f"there is no demo:{name}; choose demo:{' or demo:'.join(names)}")
    return folder / name


def _repository(text: str) -> Repository:
    found = _IN_A_LINK.fullmatch(text) or _AFTER_AN_AT.fullmatch(text)
    parts = (found.expand(r"\g<name>\g<rest>") if found else text).split("/")
    if ".." in parts:
        raise CheckpointError(f"hf:{text} is not a model's name; write hf:ORG/NAME")
    within = parts[2:-1] if parts[-1] == "config.json" else parts[2:]
    return Repository("/".join(parts[:2]), found["revision"] if found else None, "/".join(within))
