"""Which array of a model each array of a PEFT adapter belongs to."""

import re

from jax_extract.checkpoints.files.tree import CheckpointError, Key, Tree, tree_of

_PEFT_ROOT = ("base_model", "model")
_ADAPTER_PART = re.compile(r"lora(_(embedding_)?[ab]|_magnitude_vector)?", re.IGNORECASE)

_RENAMED = (
    (".encoder.layer.", ".layers."),
    (".attention.attention.query.", ".attention.q_proj."),
    (".attention.attention.key.", ".attention.k_proj."),
    (".attention.attention.value.", ".attention.v_proj."),
    (".attention.output.dense.", ".attention.o_proj."),
    (".intermediate.dense.", ".mlp.fc1."),
    (".output.dense.", ".mlp.fc2."),
)
"""The names of ViT and its kin in a model's file, and in `transformers` 5 and so in an adapter."""


def adapted_module(key: Key) -> Key:
    """Return the module that an adapter's array adapts. It is empty for any other array."""
    return next((key[:at] for at, part in enumerate(key) if _ADAPTER_PART.fullmatch(part)), ())


def without_root(key: Key) -> Key:
    """Return a key as the adapted model has it, without all that PEFT's own wrapper is under."""
    for at in range(len(key)):
        if key[at : at + 2] == _PEFT_ROOT:
            return key[at + 2 :]
    return key


def unwrapped(tree: Tree) -> Tree:
    """Return each array that a PEFT model uses, under the name that it has without PEFT.

    An adapted module moves down into `base_layer`. One that is trained whole is kept twice: unused
    in `original_module`, and in `modules_to_save` under the adapter's name.
    """
    entries = []
    for key, leaf in tree.items():
        if "original_module" in key[:-1]:
            continue
        if "modules_to_save" in key[:-2]:
            at = key.index("modules_to_save")
            key = key[:at] + key[at + 2 :]
        entries.append((tuple(part for part in key if part != "base_layer"), leaf))
    return tree_of(entries)


def placed(adapter: Tree, model: Tree) -> dict[Key, Key]:
    """Return the key in the model for each key of the adapter.

    One may have been saved with a head and the other without, so the names of either may have
    first parts that the other's lack. Those are the same for all the arrays.
    """
    modules = {_respelled(key[:-1]): key[:-1] for key in model}
    own = {key: without_root(key) for key in adapter}
    adapted = {_respelled(module) for key in own.values() if (module := adapted_module(key))}
    # A head outside the numbered blocks may be new, or tied to the embeddings and so not stored.
    in_blocks = {module for module in adapted if any(map(str.isdecimal, module))}
    dropped, added = _difference(in_blocks or adapted, set(modules))
    places = {}
    for key, name in own.items():
        module = adapted_module(name) or name[:-1]
        moved = _moved(_respelled(module), dropped, added)
        places[key] = modules.get(moved, module) + name[len(module) :]
    return places


def _respelled(module: Key) -> Key:
    name = ".".join(("", *module, ""))
    for old, new in _RENAMED:
        name = name.replace(old, new)
    return tuple(filter(None, name.split(".")))


def _moved(module: Key, dropped: Key, added: Key) -> Key:
    return added + module[len(dropped) :] if module[: len(dropped)] == dropped else module


def _difference(adapted: set[Key], modules: set[Key]) -> tuple[Key, Key]:
    """Return the first parts to drop from the adapter's names, and those to add to them."""
    if adapted <= modules:
        return (), ()
    first = min(adapted - modules)
    choices: list[tuple[Key, Key]] = [
        (first[:at], ()) for at in range(len(first)) if first[at:] in modules
    ]
    choices += [((), each[: -len(first)]) for each in modules if each[-len(first) :] == first]
    fitting = [each for each in choices if all(_moved(m, *each) in modules for m in adapted)]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise CheckpointError(f"its adapter's {'.'.join(first)} fits several modules of the model")
    choice = choices[0] if choices else ((), ())
    lost = min(module for module in adapted if _moved(module, *choice) not in modules)
    raise CheckpointError(
        f"its adapter has factors for {'.'.join(lost)}, which the model lacks; check that this is "
        "the adapter's base model"
    )
