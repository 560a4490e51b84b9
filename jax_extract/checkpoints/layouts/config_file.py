"""The config that lies beside a checkpoint's arrays, or within its Keras archive.

Each value is checked for its kind as it is read. An option that is absent has its library's
default. One that is null is refused, unless the library gives null a meaning.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.formats import keras_config
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.disk.files import read_json

_LARGEST_WHOLE = 10**9  # No size comes near, and a larger number could overflow an array's index.
_LARGEST_REAL = 1e38  # Libraries hold these numbers in float32, and their products fit float64.
_LONGEST_SHOWN = 40  # Characters of a value in a message, which is one line.


class Config(NamedTuple):
    """The options of a config, which are empty if there is no file at `path`."""

    options: Mapping[str, Any]
    path: Path

    def given(self, names: str) -> str | None:
        """Returns the first of these names, with spaces between, whose option is not null."""
        return next((name for name in names.split() if self.options.get(name) is not None), None)

    def whole(self, name: str | None, default: int = 0, least: int = 1) -> int:
        """Returns an option that is a whole number."""
        kind = Annotated[int, msgspec.Meta(ge=least, lt=_LARGEST_WHOLE)]
        return self._converted(name, kind, "a whole number") if name in self.options else default

    def number(self, name: str | None, default: float | None = None) -> float:
        """Returns an option that is a positive number. With no default, it must be given."""
        if default is not None and name not in self.options:
            return default
        kind = Annotated[float, msgspec.Meta(gt=1 / _LARGEST_REAL, lt=_LARGEST_REAL)]
        return self._converted(name, kind, "a positive number that float32 holds")

    def switch(self, name: str, default: bool) -> bool:
        """Returns an option that is true or false. Text is refused: Python finds "false" true."""
        if self.options.get(name, default) not in (True, False):
            raise self.error(name, "true or false")
        return bool(self.options.get(name, default))

    def nested(self, name: str) -> dict[str, Any]:
        """Returns an option that holds further options."""
        return self._converted(name, dict, "an object") if self.options.get(name) else {}

    def entry(self, name: str, index: int, choices: tuple[Any, ...]) -> Any:
        """Returns one layer's entry in an option that lists them all."""
        entries = self.options[name]
        if not (isinstance(entries, list) and index < len(entries) and entries[index] in choices):
            wanted = " or ".join(map(shown, choices))
            raise self.error(name, f"a list with {wanted} for layer {index}")
        return entries[index]

    def error(self, name: Any, wanted: str) -> CheckpointError:
        """Returns the error for an option that is missing or of the wrong kind."""
        found = f", not {shown(self.options[name])}" if name in self.options else ""
        return CheckpointError(f"{self.path} must give {name} as {wanted}{found}")

    def _converted(self, name: Any, kind: Any, wanted: str) -> Any:
        try:
            return msgspec.convert(self.options.get(name), kind, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            raise self.error(name, wanted) from None


def read_config(location: Path, folder: Path, assume: Assumptions) -> Config:
    """Returns all of a checkpoint's config. It is empty if there is none, or if it is ignored."""
    path = folder / "config.json"
    if assume.ignores(path.name):
        return Config({}, path)
    if isinstance(archived := keras_config(location), dict):
        return Config(_keras_options(archived), path)
    try:
        options = read_json(path) if path.is_file() else {}
    except ValueError as error:
        advice = f"if it is not this model's, give --assume ignore={path.name}"
        raise CheckpointError(f"{error}; {advice}") from None
    is_keras = {"class_name", "config"} <= options.keys()
    return Config(_keras_options(options) if is_keras else options, path)


def shown(value: Any) -> str:
    """Returns the start of a value, as JSON writes it."""
    text = json.dumps(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"


def objects_in(value: Any) -> Iterator[Mapping[str, Any]]:
    """Yields every JSON object in a value, at any depth, outermost first."""
    waiting = [value]
    for each in waiting:
        if isinstance(each, Mapping):
            yield each
            waiting.extend(each.values())
        elif isinstance(each, list):
            waiting.extend(each)


def _keras_options(model: dict[str, Any]) -> dict[str, Any]:
    """Returns the options of the attention layers, the norms and any classes of the user's own.

    The other layers that Keras provides are no part of an attention layer or its norm.
    """
    kept = []
    for entry in objects_in(model):
        kind = entry.get("class_name")
        own = entry.get("config")
        if not (isinstance(kind, str) and isinstance(own, dict) and "trainable" in own):
            continue
        is_stock = str(entry.get("module")).partition(".")[0] == "keras"
        if is_stock and kind in ("LayerNormalization", "RMSNormalization"):
            rms_scaling = own.get("rms_scaling", False)
            kept.append({"norm_epsilon": own.get("epsilon"), "rms_scaling": rms_scaling})
        elif "Attention" in kind or not (is_stock or "layers" in own):
            # The loop comes to any layers within this one in their turn.
            inner = [name for name in own if isinstance(own[name], dict) and "config" in own[name]]
            kept.append({name: own[name] for name in own if name not in inner})
    return {"layers": kept} if kept else {}
