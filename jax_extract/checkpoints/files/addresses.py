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
_IN_A_LINK = re.compile(rf"(?P<name>[^/]+/[^/]+)/(?:tree|blob|resolve)/{_REVISION}(?P<rest>/.*)?")
_AFTER_AN_AT = re.compile(rf"(?P<name>[^@]*)@{_REVISION}(?P<rest>/.*)?")
_FETCHERS = {"gs": "gcloud storage cp -r", "s3": "aws s3 cp --recursive"}
_BESIDE_WEIGHTS = ("config.json", "_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt")


class Repository(NamedTuple):
    """`within` is a subfolder or a file, or empty."""

    name: str
    revision: str | None = None
    within: str = ""

    def __str__(self) -> str:
        return f"hf:{self.name}" + f"@{self.revision}" * bool(self.revision)


def address(path: PathLike) -> Path | Repository:
    text = os.fspath(path)
    if hub := _HUB.match(text):
        return _repository(urllib.parse.unquote(text[hub.end() :].partition("?")[0]).strip("/"))
    if link := re.match(r"(\w\w+)://", text):
        if (scheme := link[1].lower()) != "file":
            fetch = f" (`{_FETCHERS[scheme]} {text} .`)" if scheme in _FETCHERS else ""
            raise CheckpointError(f"{text} is remote; copy it here{fetch}, and give that path")
        text = urllib.request.url2pathname(urllib.parse.urlsplit(text).path)
    if text.startswith("demo:") and not Path(text).exists():
        return _demo(text.removeprefix("demo:"))
    location = absolute(text)
    if location.name in _BESIDE_WEIGHTS and location.is_file():
        return location.parent
    if location.exists():
        return location
    # big_vision is given a stem, and keeps the number of its last step beside it.
    if (last := location.with_name(f"{location.name}-LAST")).is_file():
        return last.parent
    named = re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not location.parent.exists()
    advice = f"; for a model on Hugging Face, write hf:{text}" if named else ""
    raise CheckpointError(f"{location} does not exist{advice}")


def _demo(name: str) -> Path:
    folder = Path(str(resources.files("jax_extract_models") / "checkpoints"))
    if name not in (names := sorted(entry.name for entry in folder.iterdir())):
        raise CheckpointError(f"there is no demo:{name}; choose demo:{' or demo:'.join(names)}")
    return folder / name


def _repository(text: str) -> Repository:
    revision = None
    if found := _IN_A_LINK.fullmatch(text) or _AFTER_AN_AT.fullmatch(text):
        text, revision = found["name"] + (found["rest"] or ""), found["revision"]
    parts = text.split("/")
    if ".." in parts:
        raise CheckpointError(f"hf:{text} is not a model's name; write hf:ORG/NAME")
    within = parts[2:-1] if parts[-1] == "config.json" else parts[2:]
    return Repository("/".join(parts[:2]), revision, "/".join(within))
