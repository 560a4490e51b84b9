"""The entries that a file keeps beside its arrays. Each is used, has no effect, or is refused."""

import dataclasses
import functools
import re
from typing import NoReturn

import numpy as np

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.names import with_plain_names
from jax_extract.checkpoints.files.tree import CheckpointError, Contents, Tree, split, tree_of

_NO_EFFECT = re.compile(
    r"""
    # What safetensors, huggingface_hub and transformers write.
    format | total_size | total_parameters | dtype
    # What Keras writes. Its model_config is read as the config.
    | backend | (layer|weight)_names\d* | model_config | training_config
    # Where a model came from.
    | (\w+_)?version | (model_|run_)?name | run | title | author | description | license | date
    | created(_at|_by)? | timestamp | source | url | (git_)?(commit|sha) | sha256
    | modelspec\.(sai_model_spec|title|author|description|license|date|hash_sha256)
    # How far its training had gone.
    | (global_)?steps? | epochs? | (train_|val_|eval_)?(loss|accuracy) | learning_rate | lr | seed
    """,
    re.VERBOSE,
)
_MOST_NAMED = 8  # So many names fit in a message of a few lines.


def resolved(contents: Contents, assume: Assumptions) -> Tree:
    """Return all the arrays that the contents stand for, under their plain names.

    safetensors stores a shared tensor once. Each of its other names is an entry of the metadata,
    whose value is the name under which it is stored.
    """
    aliases = {
        name: value
        for name, value in contents.metadata.items()
        if isinstance(value, str) and split(value) in contents.tree
        if split(name) not in contents.tree and not _NO_EFFECT.fullmatch(name)
    }
    _require_no_effect([name for name in contents.metadata if name not in aliases], assume)
    stored = dict(contents.tree)
    added = []
    for alias, original in aliases.items():
        refuse = functools.partial(_refuse_to_overwrite, alias, original)
        leaf = dataclasses.replace(stored[split(original)], overwrite=refuse)
        stored[split(original)] = leaf
        added.append((split(alias), leaf))
    return with_plain_names(tree_of([*stored.items(), *added]))


def _require_no_effect(names: list[str], assume: Assumptions) -> None:
    unknown = [name for name in names if not (_NO_EFFECT.fullmatch(name) or assume.ignores(name))]
    if not unknown or assume.ignores("metadata"):
        return
    shown = [" ".join(name.split())[:100] for name in sorted(unknown)[:_MOST_NAMED]]
    rest = " and more" if len(unknown) > len(shown) else ""
    raise CheckpointError(
        f"the checkpoint's metadata holds {', '.join(shown)}{rest}, which is not understood and "
        "names no stored array; if that has no effect on the model, give --assume "
        f"ignore={'metadata' if rest else ','.join(shown)}"
    )


def _refuse_to_overwrite(alias: str, original: str, array: np.ndarray) -> NoReturn:
    raise CheckpointError(
        f"{alias} is tied to {original}, so replacing one would change both; save a copy of the "
        "model in which each has its own array, and export into that"
    )
