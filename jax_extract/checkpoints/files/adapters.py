"""Merges LoRA adapters into the matrices that they adapt.

An adapter replaces a matrix W by W + s·B·A, and may add s·b to its bias. DoRA then gives the
weights of each output the length that it stores for them.
"""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files import adapter_names, formats, model_folder
from jax_extract.checkpoints.files.adapter_config import MERGE_FIRST, AdapterConfig
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jax_extract.checkpoints.files.names import plain_tree
from jax_extract.checkpoints.files.tree import CheckpointError, Key, Leaf, Tree
from jax_extract.disk.files import read_json

_MATRICES = ("weight", "kernel", "in_proj_weight")  # What a module may call its matrix.
_CONV1D = ("c_attn", "c_proj", "c_fc", "q_attn")  # GPT-2 keeps their matrices as [inputs, outputs].
_ROLES = {"lora_a": "A", "lora_b": "B", "lora_magnitude_vector": "magnitude"}
_SAME_SCALE = 1e-5  # An assumed scale agrees with the recorded one if typed to six digits.

_Parts = dict[str, Leaf]  # One module's adapter: A, B, and perhaps a bias and a magnitude.


class Adapted(NamedTuple):
    """A model with its adapters merged.

    Attributes:
        tree: All its arrays.
        merged: Those that an adapter changed or added.
        refusal: Why the adapters cannot be merged, if so. That rules out every layer.
    """

    tree: Tree
    merged: frozenset[Key] = frozenset()
    refusal: str | None = None


def merge_adapters(
    tree: Tree, folder: Path, assume: Assumptions, model_type: str | None
) -> Adapted:
    """Merges the adapters that lie in the tree or in the folder into the tree's own arrays.

    Factors whose scale is not known stay in the tree, where their layers are refused for them.
    """
    try:
        tree = adapter_names.unwrapped(tree)
        config, saved = _adapter_in(folder, tree, assume)
        saved_as = adapter_names.placed(saved, tree)
        whole = tree | {key: saved[own] for key, own in saved_as.items()}
        merged = set(saved_as)
        for module, keys in _by_module(whole).items():
            # The options speak of modules by the adapter's own names for them.
            own_key = adapter_names.without_root(saved_as.get(keys[0], keys[0]))
            name = ".".join(adapter_names.adapted_module(own_key))
            if config and keys[0] in saved_as:
                config.require_targeted(name)
            adapter = _Adapter(module, name, keys, config, model_type)
            if changed := adapter.merged(whole, assume.lora_scale):
                for key in keys:
                    del whole[key]
                whole |= changed
                merged |= changed.keys()
    except CheckpointError as error:
        return Adapted(tree, refusal=str(error))
    return Adapted(whole, frozenset(merged))


def _adapter_in(folder: Path, tree: Tree, assume: Assumptions) -> tuple[AdapterConfig | None, Tree]:
    """Returns the adapter's options and the arrays of its own file. It may have neither."""
    if assume.ignores(ADAPTER_CONFIG):
        return None, {}
    options = read_json(folder / ADAPTER_CONFIG) if (folder / ADAPTER_CONFIG).is_file() else {}
    options = {name: each for name, each in options.items() if not assume.ignores(name)}
    config = AdapterConfig.of(options) if options else None
    if (folder / ADAPTER_WEIGHTS).is_file():
        contents = formats.open_file(folder / ADAPTER_WEIGHTS)
        return config, adapter_names.unwrapped(plain_tree(contents, assume))
    if _by_module(tree):  # The factors are among the model's own arrays.
        return config, {}
    advice = f"for the model without it, give --assume ignore={ADAPTER_CONFIG}"
    if (folder / model_folder.PICKLED_ADAPTER).is_file():
        raise CheckpointError(
            f"its adapter, {model_folder.PICKLED_ADAPTER}, is a pickle, and pickles are not read; "
            f"save it as {ADAPTER_WEIGHTS}, or {advice}"
        )
    if config:
        raise CheckpointError(f"{ADAPTER_CONFIG} is beside it, but not {ADAPTER_WEIGHTS}; {advice}")
    return None, {}


def _by_module(tree: Tree) -> dict[Key, list[Key]]:
    """Returns the keys of the adapters' arrays, by the module that they adapt."""
    found: dict[Key, list[Key]] = {}
    for key in tree:
        if module := adapter_names.adapted_module(key):
            found.setdefault(module, []).append(key)
    return found


class _Adapter(NamedTuple):
    """The adapter of one module.

    Attributes:
        name: The module's name in the adapter's options, and in messages.
        keys: Where the adapter's arrays are in the tree.
        model_type: As the model's config gives it.
    """

    module: Key
    name: str
    keys: list[Key]
    config: AdapterConfig | None
    model_type: str | None

    def merged(self, tree: Tree, assumed_scale: float | None) -> Tree:
        """Returns the module's arrays with the adapter in them, or none to leave it in the tree."""
        key = next((key for each in _MATRICES if (key := (*self.module, each)) in tree), None)
        if key is None or "float" not in tree[key].dtype:
            return {}
        base = tree[key]
        is_flax = key[-1] == "kernel"
        is_convolution = not is_flax and len(base.shape) != 2  # No black box holds one.
        if is_convolution or not (parts := self._parts(tree)):
            return {}
        if is_flax:  # PyTorch's order is used from here on: A is [rank, in] and B is [out, rank].
            parts |= {"A": parts["A"].transposed(), "B": parts["B"].transposed()}
        inputs_first = is_flax or self._is_table() or self._is_conv1d()
        self._require_fit(base, parts, inputs_first)
        scale = self._scale(parts["A"].shape[0], assumed_scale)
        if scale is None:
            return {}
        load = functools.partial(_merged_matrix, base, parts, scale, inputs_first)
        changed = {key: Leaf(base.shape, base.dtype, load)}
        if added := parts.get("bias"):
            changed[*self.module, "bias"] = self._merged_bias(tree, added, scale)
        return changed

    def _merged_bias(self, tree: Tree, added: Leaf, scale: float) -> Leaf:
        """Returns the module's bias plus the adapter's. PEFT adds it even where there was none."""
        own = tree.get((*self.module, "bias")) or Leaf.of(np.zeros(added.shape, added.dtype))
        if own.shape != added.shape:
            raise CheckpointError(f"the lora_bias of {self.name} does not fit its bias {own.shape}")
        return Leaf(own.shape, own.dtype, lambda: _float64(own) + scale * _float64(added))

    def _parts(self, tree: Tree) -> _Parts:
        """Returns the arrays by what they are, or none if they are not those of LoRA."""
        parts = {}
        for key in self.keys:
            names = (part.lower().replace("_embedding", "") for part in key[len(self.module) :])
            role = next((_ROLES[name] for name in names if name in _ROLES), None)
            if role is None or (role == "A" and key[-1] == "bias"):
                return {}
            role = "bias" if key[-1] == "bias" else role
            if role in parts:
                raise CheckpointError(
                    f"{self.name} has several adapters, and which are active is not recorded; "
                    "save one with PEFT's save_pretrained(), or merge them with merge_and_unload()"
                )
            parts[role] = tree[key]
        if not {"A", "B"} <= parts.keys():
            raise CheckpointError(f"the adapter of {self.name} lacks lora_A or lora_B")
        if self._is_table() and "magnitude" in parts:
            raise CheckpointError(
                f"its adapter has use_dora on a table, {self.name}; {MERGE_FIRST}"
            )
        for role, option in (("magnitude", "use_dora"), ("bias", "lora_bias")):
            is_on = bool(getattr(self.config, option, None))
            if self.config and not self._is_table() and is_on != (role in parts):
                raise CheckpointError(
                    f"{ADAPTER_CONFIG} has {option} {'on' if is_on else 'off'}, and the adapter of "
                    f"{self.name} has {'no' if is_on else 'a'} {role}"
                )
        return parts

    def _is_table(self) -> bool:
        """Whether the module is a table of embeddings, which is [inputs, outputs]."""
        return any("lora_embedding_A" in key for key in self.keys)

    def _is_conv1d(self) -> bool:
        """Whether the module is a Conv1D of GPT-2, whose matrix is [inputs, outputs].

        PEFT tells that by the module's class, whatever `fan_in_fan_out` says. So the option counts
        only if the model's type is not known.
        """
        if self.model_type is None:
            return bool(self.config and self.config.fan_in_fan_out)
        return self.model_type == "gpt2" and self.module[-1] in _CONV1D

    def _require_fit(self, base: Leaf, parts: _Parts, inputs_first: bool) -> None:
        """Refuses arrays whose shapes or types do not allow adding B·A to the matrix."""
        A, B = parts["A"].shape, parts["B"].shape
        # Flax's kernels may have several axes of inputs or outputs, which the factors have flat.
        shape = base.shape if inputs_first else base.shape[::-1]
        flat = [(math.prod(shape[:cut]), math.prod(shape[cut:])) for cut in range(1, len(shape))]
        fits = len(A) == len(B) == 2 and A[0] == B[1] > 0 and (A[1], B[0]) in flat
        if not fits or any(parts[role].shape != B[:1] for role in parts.keys() - {"A", "B"}):
            raise CheckpointError(
                f"the adapter of {self.name}, with factors {B} and {A}, does not fit its matrix "
                f"{base.shape}"
            )
        if not all("float" in leaf.dtype for leaf in parts.values()):
            raise CheckpointError(f"the adapter of {self.name} is not stored in floating point")

    def _scale(self, rank: int, assumed: float | None) -> float | None:
        """Returns s as it is recorded, or else as it is assumed, or None if it is neither."""
        recorded = self.config.scale(self.name, rank) if self.config else None
        if recorded is None:
            return assumed
        if assumed is not None and not math.isclose(recorded, assumed, rel_tol=_SAME_SCALE):
            raise CheckpointError(
                f"{ADAPTER_CONFIG} records the scale {recorded:g}, and not the lora_scale "
                f"{assumed:g} assumed; leave that out, or add --assume ignore=lora_alpha"
            )
        return recorded


@np.errstate(all="ignore")  # Weights that come out infinite or NaN are refused when they are read.
def _merged_matrix(base: Leaf, parts: _Parts, scale: float, inputs_first: bool) -> np.ndarray:
    """Returns W + s·B·A in W's own shape, with DoRA's lengths if the adapter has them."""
    product = scale * _float64(parts["B"]) @ _float64(parts["A"])
    matrix = _float64(base).reshape(product.T.shape).T if inputs_first else _float64(base)
    matrix += product
    if "magnitude" in parts:
        matrix *= (_float64(parts["magnitude"]) / np.linalg.norm(matrix, axis=1))[:, None]
    return (matrix.T if inputs_first else matrix).reshape(base.shape)


def _float64(leaf: Leaf) -> np.ndarray:
    return leaf.read().astype(np.float64)
