"""Arrays in or near a layer that its layout does not explain.

Dropping one would misread the model silently, so each stops the reading unless it is known to have
no effect, or the user says that it has none.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set

import numpy as np

from jax_extract.checkpoints.files.tree import CheckpointError, Key, Leaf, prefixes
from jax_extract.checkpoints.layouts.finding import table_key
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.options import ONLY_IF_DECLARED, QK_NORM

# Random keys, caches and constants that a layer may hold.
_NO_EFFECT = r"(rngs|cache\w*|cached_\w+|masked_bias|IGNORE)(/.*)?|.*(dropout|seed_generator)\w*/.*"
# Where a layer may keep its causal mask.
_MASKS = (("bias",), ("mask",), ("causal_mask",))
# The first parts of a key that only say what its tree is for.
_ROOTS = re.compile(r"(\w+_)?(params|model)|target|default|items|optimizer|state|variables")
_ADAPTER = r"(?is:.*(lora|adapter|ia3).*)"
_QK_NORM = r"(?is:_?(q|k|qk|query|key)_?(layer_?)?(norm|ln).*)"
# Such a module bears on every layer below its parent.
_POSITIONAL = re.compile(
    r"rel(ative)?_?(pos|att|bias|emb)|(pos(ition)?|att(n|ention))_?bias|distance_emb|alibi|rotary"
    r"|(?<![a-z])rope|inv_freq|sinks?$|att(n|ention)_?(temp|scale|gate)",
    re.IGNORECASE,
)
# Such a module bears on a layer only if it lies right beside it.
_IN_A_BLOCK = re.compile(rf"^{_QK_NORM}|lora|^temperature$", re.IGNORECASE)

# Names of arrays whose meaning is known, with what to tell the user.
RECODINGS = {
    r"\w*(weight|kernel|input)_(scale|zero_point|packed|format)\w*|qweight|qzeros|qvalue|scales"
    r"|zero_point|g_idx|absmax|quant_(map|state)|SCB"
    r"|_packed_params": "its weights are quantised ({}); dequantise them first",
    r"\w*(weight|bias)_mask": "it has pruning masks ({}); apply them with "
    "torch.nn.utils.prune.remove, and save it again",
    r"\w*weight_[guv]|parametrizations": "its weights are reparametrised, as by weight_norm or "
    "spectral_norm ({}); remove the parametrisation, and save it again",
}
QK_NORMS = {_QK_NORM: f"{QK_NORM} (normalize_qk: {{}}), {ONLY_IF_DECLARED}"}
_ADAPTERS = {
    _ADAPTER: "it has an adapter, {}, that could not be merged; if it is LoRA whose scale is not "
    "recorded, give --assume lora_scale=S (alpha ÷ rank), or else merge it first"
}


class Outside:
    """The arrays that lie within no layer, indexed by the layers that they could affect.

    There are two kinds. One repeats a layer's name in another tree, as an adapter or the scales of
    quantised weights do. The other has a name such as `rotary`, and lies beside or above the layer.
    """

    def __init__(self, keys: Iterable[Key], layers: Set[Key]) -> None:
        names = set(map(_without_root, layers))
        lengths = set(map(len, names))
        self._repeating = defaultdict(list)  # By the name of a layer that their keys contain.
        self._suspect = defaultdict(list)  # By the parent of a module with a suspect name.
        for key in filter(lambda key: layers.isdisjoint(prefixes(key[:-1])), keys):
            runs = {key[start : start + n] for n in lengths for start in range(len(key))}
            for name in runs & names:
                self._repeating[name].append(key)
            path = _without_root(key)
            for depth, part in enumerate(path):
                if _POSITIONAL.search(part) or _IN_A_BLOCK.search(part):
                    self._suspect[path[:depth]].append((part, key))

    def bearing_on(self, layer: Layer) -> list[Key]:
        """Returns a layer's arrays in other collections, and its neighbours that change scores."""
        name = _without_root(layer.prefix)
        projections = ("/".join(name + module) for module in layer.storage.layout.modules)
        own = rf"^{_ADAPTER}|(^|/)({'|'.join(map(re.escape, projections))})(/|$)"
        found = [key for key in self._repeating[name] if re.search(own, "/".join(key))]
        for depth, parent in enumerate(prefixes(name)):
            for part, key in self._suspect[parent]:
                is_near = _POSITIONAL.search(part) or depth >= len(name) - 1
                if is_near and (part,) != name[depth : depth + 1]:
                    found.append(key)
        return found


def known_cause(keys: Iterable[Key], causes: Mapping[str, str]) -> str | None:
    """Returns what to tell the user, if a part of one of these keys has the name of a cause."""
    for key in sorted(keys):
        for pattern, cause in causes.items():
            if any(re.fullmatch(pattern, part) for part in key):
                return cause.format("/".join(key))
    return None


def require_no_leftovers(layer: Layer, outside: Outside) -> None:
    """Refuses a layer for the first array in or near it that may have an effect and is not read."""
    prefix = layer.prefix
    table = layer.family.table
    own = layer.modules[prefix]
    within = [prefix + key for key in sorted(own) if not _is_explained(key, own[key], layer)]
    # All the layers of a stack may have tables of one name, and each takes the nearest.
    near = [key for key in outside.bearing_on(layer) if not (table and table.name in key)]
    for whole in within + near:
        key = whole[len(prefix) :] if prefix in prefixes(whole) else whole
        is_table = whole == table_key(layer.modules[()], prefix, table)
        is_angles = layer.angles and key[-1] == "inv_freq"  # The library computes them afresh.
        if is_table or is_angles or layer.assume.ignores(*key, "/".join(whole)):
            continue
        is_in_projection = any(key[0] in module for module in layer.storage.layout.modules)
        name = key[-1] if len(key) > 2 or is_in_projection else key[0]
        raise CheckpointError(
            known_cause([key], RECODINGS | QK_NORMS | _ADAPTERS)
            or f"it has a part, {'/'.join(key)}, that plain attention lacks; if that has no "
            f"effect, give --assume ignore={next(filter(_POSITIONAL.search, key), name)}"
        )


def _is_explained(key: Key, leaf: Leaf, layer: Layer) -> bool:
    """Whether one of a layer's own arrays is a weight, or is known to have no effect."""
    if key in layer.storage.arrays or layer.storage.layout.unrelated in prefixes(key):
        return True
    if key in layer.family.further_arrays:
        return True
    if key not in _MASKS or len(leaf.shape) < 2:
        return bool(re.fullmatch(_NO_EFFECT, "/".join(key)))
    # TransformerLens saves an empty mask, and `transformers` does not load the one that it saves.
    if 0 in leaf.shape or (layer.family.is_declared and key == ("bias",)):
        return True
    mask = leaf.read()  # It must let the last token see all the others.
    return bool(np.all(mask[..., -1, :] == 1) and np.isin(mask, (0, 1)).all())


def _without_root(key: Key) -> Key:
    """Returns a key without the names, such as `params`, that only say what a tree is for."""
    return tuple(itertools.dropwhile(_ROOTS.fullmatch, key))
