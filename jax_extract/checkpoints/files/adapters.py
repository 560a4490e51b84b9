"""LoRA adapters, merged into the matrices that they adapt where their scale is known."""

import functools
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_extract.checkpoints.files.formats import open_file
from jax_extract.checkpoints.files.tree import Key, Leaf, Tree, children
from jax_extract.files import read_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_CHANGING = re.compile(
    r"(rank|alpha)_pattern|layer_replication|alora_.*|use_(?!rslora).*|.*_config"
)
"""Options of PEFT under which an adapter is more than one scaled product."""

_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The other ways to start an adapter change the base model too."""


class Adapted(NamedTuple):
    """`merged` are the arrays that changed. `refusal` holds for every layer."""

    tree: Tree
    merged: frozenset[Key] = frozenset()
    refusal: str | None = None


def with_adapters(tree: Tree, folder: Path, assumed_scale: float | None, gpt2: bool) -> Adapted:
    """Adapters that cannot be merged stay in the tree, where their layers are refused for them."""
    options = read_json(folder / ADAPTER_CONFIG) if (folder / ADAPTER_CONFIG).is_file() else {}
    tree, merged, refusal = _unwrapped(tree), set[Key](), _refusal(options)
    if (folder / ADAPTER_WEIGHTS).is_file():
        for key, leaf in _unwrapped(open_file(folder / ADAPTER_WEIGHTS)).items():
            if (place := _place(key, tree)) is None:
                refusal = refusal or f"the adapter's {'.'.join(key)} belongs to no one module"
            else:
                tree[place] = leaf
                merged.add(place)
    elif options and not any("lora_A" in key for key in tree):
        refusal = f"{ADAPTER_CONFIG} is beside it, but not {ADAPTER_WEIGHTS}; pickles are not read"
    for module in dict.fromkeys(filter(None, map(_adapted_module, tree))):
        own = children(tree, module)
        down, up = ([k for k in own if f"lora_{side}" in map(str.lower, k)] for side in "ab")
        base = ("weight",) if ("weight",) in own else ("kernel",)
        if not (len(down) == len(up) == 1 and base in own):
            continue
        flipped = options.get("fan_in_fan_out") or (gpt2 and module[-1].startswith("c_"))
        leaves = own[base], own[down[0]], own[up[0]]
        if both := _merged(*leaves, base == ("weight",), bool(flipped), options, assumed_scale):
            del tree[module + down[0]], tree[module + up[0]]
            tree[module + base] = both
            merged.add(module + base)
    return Adapted(tree, frozenset(merged), refusal)


def _refusal(options: dict[str, Any]) -> str | None:
    if (kind := options.get("peft_type", "LORA")) != "LORA":
        return f"it has an adapter of the type {str(kind)[:40]}, and only LoRA is merged"
    odd = [name for name, value in options.items() if value and _CHANGING.fullmatch(name)]
    odd += ["init_lora_weights"] * (options.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if odd:
        return f"its adapter uses {odd[0]}; merge it with PEFT's merge_and_unload() first"
    return None


def _unwrapped(tree: Tree) -> Tree:
    """PEFT moves an adapted module's own arrays down into `base_layer`."""
    return {tuple(p for p in key if p != "base_layer"): leaf for key, leaf in tree.items()}


def _adapted_module(key: Key) -> Key:
    at = next((i for i, part in enumerate(key) if part.lower() in ("lora", "lora_a", "lora_b")), 0)
    return key[:at]


def _place(key: Key, tree: Tree) -> Key | None:
    """Where an array of an adapter's file belongs. Either name may lack the other's first parts."""
    key = key[2:] if key[:2] == ("base_model", "model") else key
    module = _adapted_module(key) or key[:-1]
    if not module or any((*module, name) in tree for name in ("weight", "kernel")):
        return key
    modules = {each[:-1] for each in tree if len(each) > 1}
    found = [m for m in modules if m[-len(module) :] == module or module[-len(m) :] == m]
    # A new head, as for classifying, has no module in the base model.
    if not found and not _adapted_module(key):
        return key
    return found[0] + key[len(module) :] if len(found) == 1 else None


def _merged(
    base: Leaf,
    down: Leaf,
    up: Leaf,
    in_torch: bool,
    flipped: bool,
    options: dict[str, Any],
    scale: float | None,
) -> Leaf | None:
    if len(down.shape) != 2 or len(up.shape) != 2 or "float" not in base.dtype:
        return None
    left, right = (up, down) if in_torch else (down, up)
    (rows, rank), (same, columns) = left.shape, right.shape
    if scale is None and rank and isinstance(alpha := options.get("lora_alpha"), int | float):
        scale = alpha / (rank**0.5 if options.get("use_rslora") else rank)
    turned = in_torch and flipped
    cuts = range(1, len(base.shape))
    flat = [(math.prod(base.shape[:cut]), math.prod(base.shape[cut:])) for cut in cuts]
    if scale is None or rank != same or (rows, columns)[:: -1 if turned else 1] not in flat:
        return None
    return Leaf(base.shape, base.dtype, functools.partial(_sum, base, left, right, scale, turned))


def _sum(base: Leaf, left: Leaf, right: Leaf, scale: float, turned: bool) -> np.ndarray:
    whole, a, b = (leaf.read().astype(np.float64) for leaf in (base, left, right))
    return whole + scale * ((a @ b).T if turned else a @ b).reshape(base.shape)
