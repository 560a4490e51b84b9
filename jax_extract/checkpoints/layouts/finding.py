"""Where a tree holds attention layers, and in which layout."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jax_extract.checkpoints.files.tree import Key, Tree
from jax_extract.checkpoints.layouts.axes import Outline, outlines
from jax_extract.checkpoints.layouts.known import Layout
from jax_extract.checkpoints.layouts.modules import Modules

_QUERY = re.compile(
    r"_?(w_?|to_)?q(uery|ueries)?(_?(proj|dense|lin|linear|net|layer)\w*|_w)?", re.I
)
_KEY = re.compile(r"_?(w_?|to_)?k(ey|eys|v)?(_?(proj|dense|lin|linear|net|layer)\w*|_w)?", re.I)
_FUSED = re.compile(r"\w*qkv\w*|query_key_value|c_attn|in_proj_weight", re.I)


class Site(NamedTuple):
    """Attributes:
    layouts: Those whose names are all here. There are none if only a query was recognised.
    readings: Those that the shapes fit too, in each way that they do.
    """

    prefix: Key
    own: Tree
    layouts: list[Layout]
    readings: list[tuple[Layout, Outline]]


def sites(modules: Modules, layouts: list[Layout]) -> list[Site]:
    """Return every module that has the names of a layout, or else those of queries and keys."""
    tree = modules.tree
    ending_in: dict[Key, list[Key]] = {}
    for module in sorted(modules.prefixes):
        ending_in.setdefault(module[-1:], []).append(module)
    names, named = "\n".join("/".join(key) for key in tree), dict[Key, list[Layout]]()
    for layout in layouts:
        if layout.marks is None or re.search(layout.marks, names, re.MULTILINE):
            first = layout.arrays[0].module
            for module in ending_in.get(first[-1:], ()):
                prefix = module[: -len(first)]
                if all(prefix + array.module in modules.prefixes for array in layout.arrays):
                    named.setdefault(prefix, []).append(layout)
    found = []
    for prefix, candidates in named.items():
        own = modules.arrays(prefix)
        fitting = [(layout, each) for layout in candidates for each in outlines(layout, own)]
        # A code base that has left its marks takes precedence over later ones with the same names.
        first_with = {layout.arrays: layout for layout, _ in reversed(fitting)}
        readings = [each for each in fitting if first_with[each[0].arrays] is each[0]]
        if readings or _holds_matrices(own, candidates):
            found.append(Site(prefix, own, candidates, readings))
    taken = {
        site.prefix + array.module
        for site in found
        for layout in site.layouts
        for array in layout.arrays
    }
    return found + [Site(at, modules.arrays(at), [], []) for at in _unknown(tree, taken)]


def _holds_matrices(own: Tree, layouts: list[Layout]) -> bool:
    """The adapters of a layer, in a collection of their own, have its names and are no layer."""
    matrices = [key for key, leaf in own.items() if len(leaf.shape) > 1]
    first = {layout.arrays[0].module for layout in layouts}
    return any(
        key[: len(module)] == module and not re.search(r"lora|/[ab]$", "/".join(key), re.I)
        for key in matrices
        for module in first
    )


def _unknown(tree: Tree, taken: set[Key]) -> Iterator[Key]:
    """Modules with matrices that are named as queries and keys are, outside any known layer."""
    holding: dict[Key, set[str]] = {}
    for key, leaf in tree.items():
        known = any(key[:end] in taken for end in range(len(key) + 1))
        if len(leaf.shape) > 1 and not known and not re.search(r"lora|/[ab]$", "/".join(key), re.I):
            for end in range(max(len(key) - 2 - ("vars" in key), 0), len(key)):
                holding.setdefault(key[:end], set()).add(key[end])
    layers = {module[:end] for module in taken for end in range(len(module))}
    for prefix, names in holding.items():
        apart = any(map(_QUERY.fullmatch, names)) and any(map(_KEY.fullmatch, names))
        if (apart or any(map(_FUSED.fullmatch, names))) and prefix not in layers:
            yield prefix
