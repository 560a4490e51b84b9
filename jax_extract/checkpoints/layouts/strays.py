"""Arrays in or near a layer that its layout does not explain. Dropping one would be silent."""

import re

import numpy as np

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import Key, Leaf, Tree, key_of
from jax_extract.checkpoints.layouts.known import Layout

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


def stray_refusal(
    own: Tree, loose: list[Key], prefix: Key, layout: Layout, rotary: bool, assume: Assumptions
) -> str | None:
    """`own` is what is left within the layer, and `loose` what lies within no layer."""
    beside = [key_of(name) for name in layout.beside]
    strays = [
        prefix + key
        for key, leaf in own.items()
        if not (_HARMLESS.fullmatch("/".join(key)) or _is_open_mask(key, leaf))
        and not any(key[: len(each)] == each for each in beside)
    ]
    for key in sorted(strays) + [key for key in loose if _bears_on(key, prefix, layout)]:
        below = key[len(prefix) :] if key[: len(prefix)] == prefix else key
        # Old files keep the angles, which the library computes afresh.
        if not (assume.ignores(*below, "/".join(key)) or (rotary and key[-1] == "inv_freq")):
            return _described(below)
    return None


def _described(key: Key) -> str:
    name = "/".join(key)
    if any(map(_QK_NORM.match, key)):
        return "it normalises queries and keys (normalize_qk), so its scores are not bilinear"
    if _ADAPTER.search(name):
        return (
            f"it has an adapter, {name}, that could not be merged; if it is LoRA whose scale is "
            "not recorded, give --assume lora_scale=S (alpha ÷ rank), or else merge it first"
        )
    word = next(filter(_POSITIONAL.search, key), key[-1] if len(key) > 2 else key[0])
    return (
        f"it has a part, {name}, that plain attention lacks; if that has no effect, give --assume "
        f"ignore={word}"
    )


def _is_open_mask(key: Key, leaf: Leaf) -> bool:
    """A buffer that lets the last token see all the others."""
    if key not in _MASKS or len(leaf.shape) < 2 or 0 in leaf.shape:
        return False
    mask = leaf.read()
    return bool(np.all(mask[..., -1, :] == 1) and np.isin(mask, (0, 1)).all())


def _bears_on(key: Key, prefix: Key, layout: Layout) -> bool:
    """Whether an array is this layer's in another collection, or a sibling that changes scores."""
    own, theirs = _rootless(prefix), _rootless(key)
    for array in layout.arrays:
        if "/".join(("", *own, *array.module, "")) in "/".join(("", *key, "")):
            return True
    shared = next(
        (i for i, pair in enumerate(zip(own, theirs, strict=False)) if len(set(pair)) > 1), len(own)
    )
    name = "".join(theirs[shared : shared + 1])
    if _ADAPTER.search("/".join(key)) and "/".join(("", *own, "")) in "/".join(("", *key, "")):
        return True
    beside = shared >= len(own) - 1
    return bool(
        _POSITIONAL.search(name)
        or (beside and _QK_NORM.match(name))
        or (beside and re.search("lora", name, re.I))
    )


def _rootless(key: Key) -> Key:
    return key[next((i for i, part in enumerate(key) if not _ROOTS.fullmatch(part)), len(key)) :]
