"""The names of a model's arrays, without the parts that wrappers add to them.

Compiling a module, checkpointing its activations or spreading it over devices leaves its function
as it was, but puts one more part into the name of each of its arrays.
"""

import collections
from collections.abc import Iterable

from jax_extract.checkpoints.files.tree import BOXES, Key, Tree, key_of, prefixes, tree_of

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


def with_plain_names(tree: Tree) -> Tree:
    """Returns the tree without the parts that Flax's boxes and PyTorch's wrappers add to names."""
    # A box holds one array. An array called `value` with others beside it keeps that name.
    members = _members(key for key, leaf in tree.items() if leaf.shape)
    boxed = {key for key in tree if key[1:] and key[-1] in BOXES and members[key[:-1]] <= {key[-1]}}
    tree = tree_of((key[:-1] if key in boxed else key, leaf) for key, leaf in tree.items())

    members = _members(tree)
    is_pytorch = any(key[-1:] == ("weight",) for key in tree)

    def is_wrapper(module: Key) -> bool:
        is_alone = is_pytorch and len(members[module[:-1]]) == 1
        return module[-1] in _WRAPPERS or (is_alone and module[-1] in _COMMON_WRAPPERS)

    def unwrapped(key: Key) -> Key:
        return (*(module[-1] for module in prefixes(key[:-1]) if not is_wrapper(module)), *key[-1:])

    return tree_of((unwrapped(key), leaf) for key, leaf in tree.items())


def unwrapped_name(name: object) -> Key:
    """Returns the parts of a layer's name that are the same whether or not it was wrapped."""
    return tuple(part for part in key_of(name) if part not in _WRAPPERS | _COMMON_WRAPPERS)


def _members(keys: Iterable[Key]) -> dict[Key, set[str]]:
    """Returns the names that lie directly within each module."""
    members = collections.defaultdict(set)
    for key in keys:
        for at, part in enumerate(key):
            members[key[:at]].add(part)
    return members
