"""LoRA adapters, merged into the matrices that they adapt.

An adapter replaces a matrix W by W + s·B·A, and may add s·b to its bias. DoRA then gives the
weights of each output the length that it stores for them.
"""

import dataclasses
import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files import adapter_names
from jax_extract.checkpoints.files.adapter_config import ADAPTER_CONFIG, AdapterConfig
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.formats import open_file
from jax_extract.checkpoints.files.metadata import resolved
from jax_extract.checkpoints.files.tree import CheckpointError, Key, Leaf, Tree

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER = "adapter_model.bin"

_MATRICES = ("weight", "kernel", "in_proj_weight")
_CONV1D = ("c_attn", "c_proj", "c_fc", "q_attn")
"""GPT-2's projections, which keep their matrices as [inputs, outputs]."""

_ROLES = {
    "lora_a": "A",
    "lora_b": "B",
    "lora_embedding_a": "A",
    "lora_embedding_b": "B",
    "lora_magnitude_vector": "magnitude",
}
_SAME_SCALE = 1e-5  # An assumed scale agrees with the recorded one if typed to six digits.


class Adapted(NamedTuple):
    """`merged` are the arrays that changed. `refusal` holds for every layer."""

    tree: Tree
    merged: frozenset[Key] = frozenset()
    refusal: str | None = None


class _Update(NamedTuple):
    """The adapter of one matrix, as PyTorch lays it out: A is [rank, in] and B is [out, rank].

    `is_transposed` says that the matrix itself is [in, out].
    """

    A: Leaf
    B: Leaf
    magnitude: Leaf | None
    scale: float
    is_transposed: bool


def merge_adapters(
    tree: Tree, folder: Path, assume: Assumptions, model_type: str | None
) -> Adapted:
    """Merge the adapters that lie in the tree or in the folder into the tree's own arrays.

    Factors whose scale is not known stay in the tree, where their layers are refused for them.
    """
    is_ignored = assume.ignores(ADAPTER_CONFIG)
    config = AdapterConfig({}) if is_ignored else AdapterConfig.read(folder, assume)
    try:
        tree = adapter_names.unwrapped(tree)
        config.require_mergeable()
        saved = {} if is_ignored else _saved_adapter(folder, tree, config, assume)
        places = adapter_names.placed(saved, tree) if saved else {}
        whole = tree | {place: saved[key] for key, place in places.items()}
        # The options speak of modules by the adapter's own names for them.
        original = {place: key for key, place in places.items()}
        merged = set(places.values())
        for module, keys in _by_module(whole).items():
            own_key = adapter_names.without_root(original.get(keys[0], keys[0]))
            name = ".".join(adapter_names.adapted_module(own_key))
            if keys[0] in original:
                config.require_targeted(name)
            is_conv1d = _is_conv1d(module, config, model_type)
            if changed := _merged(whole, module, keys, name, config, assume, is_conv1d):
                for key in keys:
                    del whole[key]
                whole |= changed
                merged |= changed.keys()
    except CheckpointError as error:
        return Adapted(tree, refusal=str(error))
    return Adapted(whole, frozenset(merged))


def _saved_adapter(folder: Path, tree: Tree, config: AdapterConfig, assume: Assumptions) -> Tree:
    """Return the arrays of the adapter's own file, which are none if the folder has no adapter."""
    if (folder / ADAPTER_WEIGHTS).is_file():
        return adapter_names.unwrapped(resolved(open_file(folder / ADAPTER_WEIGHTS), assume))
    if _by_module(tree):
        return {}
    advice = f"for the model without it, give --assume ignore={ADAPTER_CONFIG}"
    if (folder / PICKLED_ADAPTER).is_file():
        raise CheckpointError(
            f"its adapter, {PICKLED_ADAPTER}, is a pickle, and pickles are not read; save it as "
            f"{ADAPTER_WEIGHTS}, or {advice}"
        )
    if config.options:
        raise CheckpointError(f"{ADAPTER_CONFIG} is beside it, but not {ADAPTER_WEIGHTS}; {advice}")
    return {}


def _by_module(tree: Tree) -> dict[Key, list[Key]]:
    """Return the keys of the adapters' arrays, by the module that they adapt."""
    found: dict[Key, list[Key]] = {}
    for key in tree:
        if module := adapter_names.adapted_module(key):
            found.setdefault(module, []).append(key)
    return found


def _is_conv1d(module: Key, config: AdapterConfig, model_type: str | None) -> bool:
    """PEFT goes by the module's class and overrules its option, so that is the last resort."""
    if model_type is None:
        return config.switch("fan_in_fan_out")
    return model_type == "gpt2" and module[-1] in _CONV1D


def _merged(
    tree: Tree,
    module: Key,
    keys: list[Key],
    name: str,
    config: AdapterConfig,
    assume: Assumptions,
    is_conv1d: bool,
) -> Tree:
    """Return a module's arrays with its adapter in them, or none if that is left to its layer."""
    matrix = next((key for each in _MATRICES if (key := (*module, each)) in tree), None)
    if matrix is None or "float" not in tree[matrix].dtype:
        return {}
    base = tree[matrix]
    is_flax = matrix[-1] == "kernel"
    if not is_flax and len(base.shape) != 2:  # A convolution, which no black box holds.
        return {}
    parts = _parts({key[len(module) :]: tree[key] for key in keys}, name, config)
    if not parts:
        return {}
    A, B = (_transposed(parts[role]) if is_flax else parts[role] for role in "AB")
    is_table = any("lora_embedding_A" in key for key in keys)
    is_transposed = is_flax or is_table or is_conv1d
    update = _Update(A, B, parts.get("magnitude"), 1.0, is_transposed)
    _require_fit(base, update, parts.get("bias"), name)
    scale = _scale(config.scale(name, rank=A.shape[0]), assume.lora_scale)
    if scale is None:
        return {}
    read = functools.partial(_adapted_matrix, base, update._replace(scale=scale))
    changed = {matrix: Leaf(base.shape, base.dtype, read)}
    if "bias" in parts:
        key = (*module, "bias")
        changed[key] = _adapted_bias(tree.get(key), parts["bias"], scale, name)
    return changed


def _parts(own: Tree, name: str, config: AdapterConfig) -> dict[str, Leaf]:
    """Return an adapter's arrays by their roles, or none if they are not those of LoRA."""
    parts = {}
    for key, leaf in own.items():
        role = next((_ROLES[part] for part in map(str.lower, key) if part in _ROLES), None)
        if role is None or (role == "A" and key[-1] == "bias"):
            return {}
        role = "bias" if key[-1] == "bias" else role
        if role in parts:
            raise CheckpointError(
                f"{name} has several adapters, and which are active is not recorded; save one "
                "with PEFT's save_pretrained(), or merge them with merge_and_unload()"
            )
        parts[role] = leaf
    if not {"A", "B"} <= parts.keys():
        raise CheckpointError(f"the adapter of {name} lacks lora_A or lora_B")
    is_table = any("lora_embedding_A" in key for key in own)
    if is_table and "magnitude" in parts:
        raise CheckpointError(
            f"its adapter applies use_dora to the table {name}; merge it with PEFT's "
            "merge_and_unload() first"
        )
    for role, option in (("magnitude", "use_dora"), ("bias", "lora_bias")):
        if config.options and not is_table and config.switch(option) != (role in parts):
            state, has = ("off", "a") if role in parts else ("on", "no")
            raise CheckpointError(
                f"{ADAPTER_CONFIG} has {option} {state}, and the adapter of {name} has {has} {role}"
            )
    return parts


def _require_fit(base: Leaf, update: _Update, bias: Leaf | None, name: str) -> None:
    """Flax's kernels may have several axes of inputs or outputs, which the factors have flat."""
    A, B = update.A.shape, update.B.shape
    fits = len(A) == len(B) == 2 and A[0] == B[1] > 0
    if fits:
        product = (A[1], B[0]) if update.is_transposed else (B[0], A[1])
        cuts = range(1, len(base.shape))
        fits = product in [(math.prod(base.shape[:c]), math.prod(base.shape[c:])) for c in cuts]
    if not fits or any(leaf and leaf.shape != B[:1] for leaf in (update.magnitude, bias)):
        raise CheckpointError(
            f"the adapter of {name}, with factors {B} and {A}, does not fit its matrix {base.shape}"
        )
    if not all("float" in leaf.dtype for leaf in (update.A, update.B)):
        raise CheckpointError(f"the adapter of {name} is not stored in floating point")


def _scale(recorded: float | None, assumed: float | None) -> float | None:
    if recorded is None:
        return assumed
    if assumed is not None and not math.isclose(recorded, assumed, rel_tol=_SAME_SCALE):
        raise CheckpointError(
            f"{ADAPTER_CONFIG} records the scale {recorded:g}, and not the lora_scale "
            f"{assumed:g} assumed; leave that out, or add --assume ignore=lora_alpha"
        )
    return recorded


def _transposed(leaf: Leaf) -> Leaf:
    return dataclasses.replace(leaf, shape=leaf.shape[::-1], load=lambda: leaf.read().T)


def _widened(leaf: Leaf) -> np.ndarray:
    return leaf.read().astype(np.float64)


@np.errstate(all="ignore")  # Weights that come out infinite or NaN are refused when they are read.
def _adapted_matrix(base: Leaf, update: _Update) -> np.ndarray:
    product = update.scale * _widened(update.B) @ _widened(update.A)
    if update.is_transposed:
        matrix = _widened(base).reshape(product.shape[::-1]).T + product
    else:
        matrix = _widened(base) + product
    if update.magnitude:
        matrix *= (_widened(update.magnitude) / np.linalg.norm(matrix, axis=1))[:, None]
    return (matrix.T if update.is_transposed else matrix).reshape(base.shape)


def _adapted_bias(base: Leaf | None, added: Leaf, scale: float, name: str) -> Leaf:
    """PEFT adds the adapter's bias even to a projection that has none of its own."""
    if base is None:
        return Leaf(added.shape, added.dtype, lambda: scale * _widened(added))
    if base.shape != added.shape:
        raise CheckpointError(f"the lora_bias of {name} does not fit its bias {base.shape}")
    return Leaf(base.shape, base.dtype, lambda: _widened(base) + scale * _widened(added))
