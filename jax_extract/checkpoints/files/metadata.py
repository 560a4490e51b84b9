"""The entries that a file keeps beside its arrays. Each is used, has no effect, or is refused.

The ones that are used record tied weights. safetensors stores a shared array once, and makes each
of its other names an entry whose value is the name under which it is stored.
"""

import dataclasses
import functools
import re
from typing import NoReturn

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.names import with_plain_names
from jax_extract.checkpoints.files.tree import CheckpointError, Contents, Tree, split, tree_of

_NO_EFFECT = re.compile(
    # What safetensors, huggingface_hub and transformers write.
    r"format|total_size|total_parameters|dtype"
    # What Keras writes. Its model_config is read as the config.
    r"|backend|(layer|weight)_names\d*|model_config|training_config"
    # Where a model came from.
    r"|(\w+_)?version|(model_|run_)?name|run|title|author|description|license|date"
    r"|created(_at|_by)?|timestamp|source|url|(git_)?(commit|sha)|sha256"
    r"|modelspec\.(sai_model_spec|title|author|description|license|date|hash_sha256)"
    # How far its training had gone.
    r"|(global_)?steps?|epochs?|(train_|val_|eval_)?(loss|accuracy)|learning_rate|lr|seed"
)
_MOST_NAMED = 8  # So many names fit in a message of a few lines.


def resolved(contents: Contents, assume: Assumptions) -> Tree:
    """Returns all the arrays that the contents stand for, tied ones too, under plain names."""
    stored = dict(contents.tree)
    tied = []
    unknown = []
    for name, value in contents.metadata.items():
        if _NO_EFFECT.fullmatch(name):
            continue
        if isinstance(value, str) and split(value) in stored and split(name) not in stored:
            refuse = functools.partial(_refuse_to_overwrite, name, value)
            stored[split(value)] = dataclasses.replace(stored[split(value)], overwrite=refuse)
            tied.append((split(name), stored[split(value)]))
        elif not assume.ignores(name, "metadata"):
            unknown.append(name)
    if unknown:
        shown = [" ".join(name.split())[:100] for name in sorted(unknown)[:_MOST_NAMED]]
        rest = " and more" if len(unknown) > len(shown) else ""
        raise CheckpointError(
            f"the checkpoint's metadata holds {', '.join(shown)}{rest}, which is not understood "
            "and names no stored array; if that has no effect on the model, give --assume "
            f"ignore={'metadata' if rest else ','.join(shown)}"
        )
    return with_plain_names(tree_of([*stored.items(), *tied]))


def _refuse_to_overwrite(alias: str, original: str, array: object) -> NoReturn:
    raise CheckpointError(
        f"{alias} is tied to {original}, so replacing one would change both; save a copy of the "
        "model in which each has its own array, and export into that"
    )
