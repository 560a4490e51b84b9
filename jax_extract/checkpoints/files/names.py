"""The names of a model's arrays, without the parts that wrappers add to them.

Compiling a module, checkpointing its activations or spreading it over devices leaves its function
as it was, but puts one more part into the name of each of its arrays.
"""

from jax_extract.checkpoints.files.tree import BOXES, Key, Tree, key_of, tree_of

_WRAPPERS = frozenset(
    {
        "_orig_mod",  # torch.compile
        "_checkpoint_wrapped_module",  # Activation checkpointing and offloading
        "_fsdp_wrapped_module",  # FSDP
        "_fpw_module",  # FSDP in FairScale, in PyTorch/XLA and before PyTorch 1.13
        "_forward_module",  # Lightning's strategies and Fabric
        "_original_module",  # Fabric
    }
)
_ORDINARY_WRAPPERS = frozenset(
    {
        "module",  # DataParallel, DistributedDataParallel and DeepSpeed
        "_module",  # Opacus
    }
)
"""A model may use these names itself. They are a wrapper's only where nothing lies beside them."""


def with_plain_names(tree: Tree) -> Tree:
    """Return the tree without the parts that Flax's boxes and PyTorch's wrappers add to names."""
    return _without_wrappers(_without_boxes(tree))


def unwrapped_name(name: object) -> Key:
    """Return the parts of a layer's name that are the same whether or not it was wrapped."""
    wrappers = _WRAPPERS | _ORDINARY_WRAPPERS
    return tuple(part for part in key_of(name) if part not in wrappers)


def _without_boxes(tree: Tree) -> Tree:
    """Drop the final `value` of NNX variables and partitioned arrays.

    A box holds one array. An array called `value` with others beside it keeps that name.
    """
    members = _members([key for key, leaf in tree.items() if leaf.shape])
    entries = []
    for key, leaf in tree.items():
        is_boxed = len(key) > 1 and key[-1] in BOXES and members.get(key[:-1], set()) <= {key[-1]}
        entries.append((key[:-1] if is_boxed else key, leaf))
    return tree_of(entries)


def _without_wrappers(tree: Tree) -> Tree:
    is_pytorch = any(key[-1:] == ("weight",) for key in tree)
    members = _members(list(tree))

    def is_wrapper(parent: Key, part: str) -> bool:
        is_alone = len(members[parent]) == 1
        return part in _WRAPPERS or (is_pytorch and is_alone and part in _ORDINARY_WRAPPERS)

    entries = []
    for key, leaf in tree.items():
        modules = [part for at, part in enumerate(key[:-1]) if not is_wrapper(key[:at], part)]
        entries.append(((*modules, *key[-1:]), leaf))
    return tree_of(entries)


def _members(keys: list[Key]) -> dict[Key, set[str]]:
    """Return the names that lie directly within each module."""
    members: dict[Key, set[str]] = {}
    for key in keys:
        for at, part in enumerate(key):
            members.setdefault(key[:at], set()).add(part)
    return members
