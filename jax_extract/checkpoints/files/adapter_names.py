"""Which array of a model each array of a PEFT adapter belongs to.

PEFT names an adapter's arrays after the model as it was in memory. The model's own file may name
them otherwise: without PEFT's wrappers, with or without a head, or as an older version did.
"""

import re

from jax_extract.checkpoints.files.tree import CheckpointError, Key, Tree, split, tree_of

_ADAPTER_PART = re.compile(r"lora(_(embedding_)?[ab]|_magnitude_vector)?", re.IGNORECASE)

# The names of ViT and its kin in a model's file, and in `transformers` 5 and so in an adapter.
_RENAMED = {
    ".encoder.layer.": ".layers.",
    ".attention.attention.query.": ".attention.q_proj.",
    ".attention.attention.key.": ".attention.k_proj.",
    ".attention.attention.value.": ".attention.v_proj.",
    ".attention.output.dense.": ".attention.o_proj.",
    ".intermediate.dense.": ".mlp.fc1.",
    ".output.dense.": ".mlp.fc2.",
}


def adapted_module(key: Key) -> Key:
    """Returns the module that an adapter's array adapts. It is empty for any other array."""
    return next((key[:at] for at, part in enumerate(key) if _ADAPTER_PART.fullmatch(part)), ())


def without_root(key: Key) -> Key:
    """Returns the part of a key after `base_model.model`, where PEFT keeps the adapted model."""
    roots = (at for at in range(len(key)) if key[at : at + 2] == ("base_model", "model"))
    return next((key[at + 2 :] for at in roots), key)


def unwrapped(tree: Tree) -> Tree:
    """Returns each array that a PEFT model uses, under the name that it has without PEFT.

    An adapted module moves down into `base_layer`. One that is trained whole is kept twice: unused
    in `original_module`, and in `modules_to_save` under the adapter's name.
    """
    wrappers = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)(?=\.)")
    used = (key for key in tree if "original_module" not in key[:-1])
    return tree_of((split(wrappers.sub("", "." + ".".join(key))), tree[key]) for key in used)


def placed(adapter: Tree, model: Tree) -> dict[Key, Key]:
    """Returns the adapter's keys, each under the key that its array takes in the model."""
    modules = {_respelled(key[:-1]): key[:-1] for key in model}
    own = {key: without_root(key) for key in adapter}
    adapted = {_respelled(module) for key in own.values() if (module := adapted_module(key))}
    # A head outside the numbered blocks may be new, or tied to the embeddings and so not stored.
    in_blocks = {module for module in adapted if any(map(str.isdecimal, module))}
    dropped, added = _prefix_change(in_blocks or adapted, set(modules))
    places = {}
    for key, name in own.items():
        module = adapted_module(name) or name[:-1]
        moved = _moved(_respelled(module), dropped, added)
        places[modules.get(moved, module) + name[len(module) :]] = key
    return places


def _respelled(module: Key) -> Key:
    """Returns a module's name as `transformers` 5 has it in memory."""
    name = ".".join(("", *module, ""))
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return split(name)


def _moved(module: Key, dropped: Key, added: Key) -> Key:
    """Returns the name with `added` in place of its first parts, if those are `dropped`."""
    return added + module[len(dropped) :] if module[: len(dropped)] == dropped else module


def _prefix_change(adapted: set[Key], modules: set[Key]) -> tuple[Key, Key]:
    """Returns the first parts to drop from the adapter's names, and those to add to them.

    One of the two may have been saved with a head and the other without, so that its names have
    first parts which the other's lack. Those must be the same for all the adapted modules.
    """
    if adapted <= modules:
        return (), ()
    first = min(adapted - modules)
    drops = [(first[:at], ()) for at in range(len(first)) if first[at:] in modules]
    additions = [((), each[: -len(first)]) for each in modules if each[-len(first) :] == first]
    changes: list[tuple[Key, Key]] = [*drops, *additions]
    lost = [{old for old in adapted if _moved(old, *change) not in modules} for change in changes]
    if lost.count(set()) == 1:
        return changes[lost.index(set())]
    if set() in lost:
        raise CheckpointError(f"its adapter's {'.'.join(first)} fits several modules of the model")
    raise CheckpointError(
        f"its adapter has factors for {'.'.join(min(lost[0]) if lost else first)}, which the "
        "model lacks; check that this is the adapter's base model"
    )
