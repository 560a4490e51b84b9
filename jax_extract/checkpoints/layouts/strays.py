"""Arrays in or near a layer that its layout does not explain. Dropping one would be silent."""

import re
from collections.abc import Iterable, Set

import numpy as np

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError, Key, Leaf, Tree, key_of
from jax_extract.checkpoints.layouts.families import Family
from jax_extract.checkpoints.layouts.known import Layout
from jax_extract.checkpoints.layouts.model_types import QK_NORM

_HARMLESS = re.compile(
    r"(rngs|cache\w*|cached_\w+|masked_bias|IGNORE)(/.*)?|.*(dropout|seed_generator)\w*/.*"
)
_MASKS = (("bias",), ("mask",), ("causal_mask",))
_ROOTS = re.compile(r"(\w+_)?(params|model)|target|default|items|optimizer|state|variables")
_ADAPTER = re.compile(r"lora|adapter|ia3", re.IGNORECASE)
_QK_NORM = re.compile(r"^_?(q|k|qk|query|key)_?(layer_?)?(norm|ln)", re.IGNORECASE)
_POSITIONAL = re.compile(
    r"rel(ative)?_?(pos|att|bias|emb)|(pos(ition)?|att(n|ention))_?bias|distance_emb|alibi|rotary"
    r"|(?<![a-z])rope|inv_freq|sinks?$|att(n|ention)_?(temp|scale|gate)",
    re.IGNORECASE,
)
_WITHIN_A_BLOCK = re.compile(rf"{_QK_NORM.pattern}|lora|^temperature$", re.IGNORECASE)
"""These bear on a layer only if they lie right beside it."""

_RECODINGS = {
    re.compile(
        r"\w*(weight|kernel|input)_(scale|zero_point|packed|format)\w*|qweight|qzeros|qvalue|scales"
        r"|zero_point|g_idx|absmax|quant_(map|state)|SCB|_packed_params"
    ): "its weights are quantised ({}); dequantise them first",
    re.compile(r"\w*(weight|bias)_mask"): (
        "it has pruning masks ({}); apply them with torch.nn.utils.prune.remove, and save it again"
    ),
    re.compile(r"\w*weight_[guv]|parametrizations"): (
        "its weights are reparametrised, as by weight_norm or spectral_norm ({}); remove the "
        "parametrisation, and save it again"
    ),
}
"""The names of arrays that hold a weight in another form, with what to tell the user."""


class Loose:
    """The arrays that lie within no layer, indexed by the layers that they could bear on."""

    def __init__(self, keys: Iterable[Key], prefixes: Set[Key]) -> None:
        layers = set(map(_rootless, prefixes))
        lengths = set(map(len, layers))
        self._repeating: dict[Key, list[Key]] = {}
        self._branching: dict[Key, list[Key]] = {}
        for key in keys:
            if prefixes.isdisjoint(key[:end] for end in range(len(key))):
                runs = {key[start : start + n] for n in lengths for start in range(len(key))}
                for layer in runs & layers:
                    self._repeating.setdefault(layer, []).append(key)
                self._note_branches(key)

    def _note_branches(self, key: Key) -> None:
        path = _rootless(key)
        for depth, name in enumerate(path):
            if _POSITIONAL.search(name) or _WITHIN_A_BLOCK.search(name):
                self._branching.setdefault(path[:depth], []).append(key)

    def bearing_on(self, prefix: Key, layout: Layout) -> list[Key]:
        """Return a layer's arrays in other collections, and its neighbours that change scores."""
        own = _rootless(prefix)
        found = [key for key in self._repeating.get(own, ()) if _is_part_of(key, own, layout)]
        for depth in range(len(own) + 1):
            for key in self._branching.get(own[:depth], ()):
                name = _rootless(key)[depth]
                is_near = _POSITIONAL.search(name) or depth >= len(own) - 1
                if is_near and (name,) != own[depth : depth + 1]:
                    found.append(key)
        return found


def strays_within(own: Tree, layout: Layout, family: Family) -> list[Key]:
    """Return those of a layer's leftover arrays that are not known to have no effect."""
    beside = [key_of(name) for name in layout.beside]
    return sorted(
        key
        for key, leaf in own.items()
        if not _HARMLESS.fullmatch("/".join(key))
        and not any(key[: len(each)] == each for each in beside)
        and not _is_open_mask(key, leaf, family)
    )


def stray_refusal(
    strays: list[Key], prefix: Key, layout: Layout, rotary: bool, assume: Assumptions
) -> str | None:
    """Say why the first of these arrays that the user does not ignore stops the reading."""
    for key in strays:
        below = key[len(prefix) :] if key[: len(prefix)] == prefix else key
        # Old files keep the angles, which the library computes afresh.
        if not (assume.ignores(*below, "/".join(key)) or (rotary and key[-1] == "inv_freq")):
            return recoding_in([below]) or _described(below, layout)
    return None


def require_plain_queries(own: Tree, assume: Assumptions) -> None:
    """Refuse a layer that holds norms for its queries and keys."""
    for key in sorted(own):
        if any(map(_QK_NORM.match, key)) and not assume.ignores(*key):
            raise CheckpointError(f"{QK_NORM} (normalize_qk: {'/'.join(key)})")


def recoding_in(keys: Iterable[Key]) -> str | None:
    """Say so if one of these arrays shows that weights are quantised, pruned or reparametrised."""
    for key in sorted(keys):
        for names, reason in _RECODINGS.items():
            if any(map(names.fullmatch, key)):
                return reason.format("/".join(key))
    return None


def _described(key: Key, layout: Layout) -> str:
    name = "/".join(key)
    if any(map(_QK_NORM.match, key)):
        return f"{QK_NORM} (normalize_qk: {name})"
    if _ADAPTER.search(name):
        return (
            f"it has an adapter, {name}, that could not be merged; if it is LoRA whose scale is "
            "not recorded, give --assume lora_scale=S (alpha ÷ rank), or else merge it first"
        )
    projections = {part for array in layout.arrays for part in array.module}
    own_name = key[-1] if len(key) > 2 or key[0] in projections else key[0]
    word = next(filter(_POSITIONAL.search, key), own_name)
    return (
        f"it has a part, {name}, that plain attention lacks; if that has no effect, give --assume "
        f"ignore={word}"
    )


def _is_open_mask(key: Key, leaf: Leaf, family: Family) -> bool:
    """Return whether this is a buffer that lets the last token see all the others."""
    if key not in _MASKS or len(leaf.shape) < 2:
        return False
    if 0 in leaf.shape:
        return True  # TransformerLens saves an empty one, and makes its mask at each call.
    if family.is_declared and key == ("bias",):
        return True  # The library makes its own mask, and does not load this one.
    mask = leaf.read()
    return bool(np.all(mask[..., -1, :] == 1) and np.isin(mask, (0, 1)).all())


def _is_part_of(key: Key, layer: Key, layout: Layout) -> bool:
    """Return whether a key that repeats a layer's name is an adapter, or in a projection."""
    path = "/".join(("", *key, ""))
    projections = ("/".join(("", *layer, *array.module, "")) for array in layout.arrays)
    return bool(_ADAPTER.search(path)) or any(each in path for each in projections)


def _rootless(key: Key) -> Key:
    return key[next((i for i, part in enumerate(key) if not _ROOTS.fullmatch(part)), len(key)) :]
