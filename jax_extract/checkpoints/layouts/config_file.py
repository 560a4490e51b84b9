"""The config that lies beside a checkpoint's arrays, or within its Keras archive."""

from typing import Any

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.formats import keras_config
from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.config_values import Config, sections
from jax_extract.disk.files import read_json

_NAME = "config.json"


def read_config(checkpoint: Checkpoint) -> Config:
    """Return all of the checkpoint's config, which is empty if there is none or it is ignored."""
    path = checkpoint.folder / _NAME
    if checkpoint.assume.ignores(_NAME):
        return Config({}, path)
    if isinstance(archived := keras_config(checkpoint.location), dict):
        return Config(_keras_options(archived), path)
    try:
        options = read_json(path) if path.is_file() else {}
    except ValueError as error:
        advice = f"if it is not this model's, give --assume ignore={_NAME}"
        raise CheckpointError(f"{error}; {advice}") from None
    is_keras = {"class_name", "config"} <= options.keys()
    return Config(_keras_options(options) if is_keras else options, path)


def without_ignored(options: Any, assume: Assumptions) -> Any:
    """Return the options without those that the user ignores, at any depth."""
    if isinstance(options, dict):
        kept = (name for name in options if not assume.ignores(name))
        return {name: without_ignored(options[name], assume) for name in kept}
    if isinstance(options, list):
        return [without_ignored(each, assume) for each in options]
    return options


def _keras_options(model: dict[str, Any]) -> dict[str, Any]:
    """Keep the options of the attention layers, the norms and any classes of the user's own.

    The other layers that Keras provides are no part of an attention layer or its norm.
    """
    kept = []
    for entry in sections(model):
        kind = entry.get("class_name")
        own = entry.get("config")
        if not (isinstance(kind, str) and isinstance(own, dict) and "trainable" in own):
            continue
        is_stock = str(entry.get("module")).partition(".")[0] == "keras"
        if is_stock and kind in ("LayerNormalization", "RMSNormalization"):
            rms_scaling = own.get("rms_scaling", False)
            kept.append({"norm_epsilon": own.get("epsilon"), "rms_scaling": rms_scaling})
        elif "Attention" in kind or not (is_stock or "layers" in own):
            inner = [
                name for name, each in own.items() if isinstance(each, dict) and "config" in each
            ]
            kept.append({name: each for name, each in own.items() if name not in inner})
    return {"layers": kept} if kept else {}
