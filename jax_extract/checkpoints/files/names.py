"""From what a file stores to the model's own arrays, under their plain names.

Two things stand between them. safetensors stores tied weights once, and makes each of their other
names an entry of its metadata, whose value is the name under which they are stored. And compiling a
module, or spreading it over devices, puts one more part into the name of each of its arrays.
"""

import functools
import re
from typing import NoReturn

from jax_extract.checkpoints.files import tree as trees
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError, Contents, Key, Tree, split, tree_of

# The entries of metadata that have no effect. Any other must record a tied array.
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

# The parts that PyTorch's wrappers add to names.
_WRAPPERS = {
    "_orig_mod",  # torch.compile
    "_checkpoint_wrapped_module",  # Activation checkpointing and offloading
    "_fsdp_wrapped_module",  # FSDP
    "_fpw_module",  # FSDP in FairScale, in PyTorch/XLA and before PyTorch 1.13
    "_forward_module",  # Lightning's strategies and Fabric
    "_original_module",  # Fabric
}
# Those of data parallelism, DeepSpeed and Opacus. A model may use these names for parts of its
# own, so they count as wrappers only in PyTorch, and where nothing lies beside them.
_COMMON_WRAPPERS = {"module", "_module"}


def plain_tree(contents: Contents, assume: Assumptions) -> Tree:
    """Returns all the arrays that the contents stand for, tied ones too, under plain names."""
    stored = dict(contents.tree)
    tied = []
    unknown = []
    for name, value in contents.metadata.items():
        if _NO_EFFECT.fullmatch(name):
            continue
        if isinstance(value, str) and split(value) in stored and split(name) not in stored:
            refuse = functools.partial(_refuse_to_overwrite, name, value)
            stored[split(value)] = stored[split(value)]._replace(overwrite=refuse)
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
    return _without_wrappers(_without_boxes(tree_of([*stored.items(), *tied])))


def unwrapped_name(name: object) -> Key:
    """Returns the parts of a layer's name that are the same whether or not it was wrapped."""
    return tuple(part for part in trees.key_of(name) if part not in _WRAPPERS | _COMMON_WRAPPERS)


def _without_boxes(tree: Tree) -> Tree:
    """Drops the last part of the name of each array that a Flax variable holds, such as `value`.

    A variable holds nothing else, so an array that has others beside it keeps its name.
    """
    modules = trees.modules_of(tree)

    def is_boxed(key: Key) -> bool:
        beside = (name for name, leaf in modules[key[:-1]].items() if leaf.shape)
        return len(key) > 1 and key[-1] in trees.BOXES and all(x[:1] == key[-1:] for x in beside)

    return tree_of((key[:-1] if is_boxed(key) else key, leaf) for key, leaf in tree.items())


def _without_wrappers(tree: Tree) -> Tree:
    """Returns the tree without the parts that PyTorch's wrappers add to names."""
    modules = trees.modules_of(tree)
    is_pytorch = any(key[-1:] == ("weight",) for key in tree)

    def is_wrapper(module: Key) -> bool:
        is_alone = is_pytorch and len(modules[module]) == len(modules[module[:-1]])
        return module[-1] in _WRAPPERS or (is_alone and module[-1] in _COMMON_WRAPPERS)

    def unwrapped(key: Key) -> Key:
        kept = (module[-1] for module in trees.prefixes(key)[1:-1] if not is_wrapper(module))
        return (*kept, *key[-1:])

    return tree_of((unwrapped(key), leaf) for key, leaf in tree.items())


def _refuse_to_overwrite(alias: str, original: str, array: object) -> NoReturn:
    raise CheckpointError(
        f"{alias} is tied to {original}, so replacing one would change both; save a copy of the "
        "model in which each has its own array, and export into that"
    )
