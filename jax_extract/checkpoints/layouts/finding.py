"""Finds things in a tree by their names: attention layers, and their tables of position biases."""

import itertools
import re
from collections import defaultdict
from typing import NamedTuple

from jax_extract.checkpoints.files.tree import Key, Leaf, Tree, prefixes
from jax_extract.checkpoints.layouts.code_bases import Layout
from jax_extract.checkpoints.layouts.families import Table
from jax_extract.checkpoints.layouts.shapes import Match, Stacking, matches

# The names that any code base may give to its projections, such as `wq`, `to_k` or `query_dense`.
_ENDING = r"(_?(proj|dense|lin|linear|net|layer)\w*|_w)?"
_QUERY = re.compile(rf"_?(w_?|to_)?q(uery|ueries)?{_ENDING}", re.IGNORECASE)
_KEY = re.compile(rf"_?(w_?|to_)?k(ey|eys|v)?{_ENDING}", re.IGNORECASE)
_FUSED = re.compile(r"\w*qkv\w*|query_key_value|c_attn|in_proj_weight", re.IGNORECASE)


class Candidate(NamedTuple):
    """A module that looks like an attention layer.

    Attributes:
        own: Its arrays, by their keys below `prefix`.
        layouts: Those whose names are all here. There are none if only a query was recognised.
        matches: Each way in which the shapes fit one of those too.
    """

    prefix: Key
    own: Tree
    layouts: list[Layout]
    matches: list[Match]

    @property
    def name(self) -> str:
        """The prefix, with the separator of the framework that saved it."""
        is_hub = any(layout.name == "transformers" for layout in self.layouts)
        is_torch = any(key[-1] in ("weight", "W_Q") for key in self.own)
        return ("." if is_hub or is_torch else "/").join(self.prefix) or "attention"


def candidates(modules: dict[Key, Tree], layouts: list[Layout]) -> list[Candidate]:
    """Returns every module that has the names of a layout, or else those of queries and keys."""
    keys = "\n".join(map("/".join, modules[()]))
    layouts = [each for each in layouts if re.search(each.signature, keys, re.MULTILINE)]
    starts = {layout.modules[0][:1] for layout in layouts}
    found = []
    taken = set()  # The projections of the layers that were found.
    for prefix in sorted({module[:-1] for module in modules if module[-1:] in starts}):
        own = modules[prefix]
        named = [each for each in layouts if all(prefix + m in modules for m in each.modules)]
        fitting: dict[object, list[Match]] = {}
        for layout in named:  # Of several with the same projections, the first one counts.
            fitting.setdefault(layout.projections, matches(layout, own))
        firsts = [modules[prefix + layout.modules[0]] for layout in named]
        if any(fitting.values()) or any(map(_matrices, firsts)):
            found.append(Candidate(prefix, own, named, list(itertools.chain(*fitting.values()))))
            taken |= {prefix + module for layout in named for module in layout.modules}
    return found + [Candidate(at, modules[at], [], []) for at in _unknown(modules[()], taken)]


def table_key(tree: Tree, prefix: Key, table: Table | None) -> Key | None:
    """Returns the key of a layer's table: the nearest one, where T5's blocks share the first's."""
    at = prefix.index("block") + 1 if "block" in prefix[:-1] else None
    first = (*prefix[:at], "0", *prefix[at + 1 :]) if at else prefix
    modules = [(*each, table.name) for each in (first, *prefixes(prefix)[-2::-1]) if table]
    keys = ((*each, name) for each in modules for name in ("weight", "embedding", "rel_embedding"))
    return next((key for key in keys if key in tree), None)


def table_of(tree: Tree, prefix: Key, table: Table | None, stacking: Stacking) -> Leaf | None:
    """Returns a layer's table as [buckets, heads], if it has one."""
    key = table_key(tree, prefix, table)
    if not (table and key):
        return None
    leaf = stacking.sliced(tree[key]) if len(tree[key].shape) > 2 else tree[key]
    if len(leaf.shape) != 2:
        return None
    return leaf.transposed() if table.heads_first else leaf


def _matrices(tree: Tree) -> list[Key]:
    """Returns the matrices but for adapters, which have a layer's names and are no layer."""
    keys = (key for key, leaf in tree.items() if len(leaf.shape) > 1)
    return [key for key in keys if not re.search(r"lora|/[ab]$", "/".join(("", *key)), re.I)]


def _unknown(tree: Tree, taken: set[Key]) -> list[Key]:
    """Returns the modules, apart from known layers, with matrices named as queries and keys are."""
    children = defaultdict(set)
    for key in filter(lambda key: taken.isdisjoint(prefixes(key)), _matrices(tree)):
        # A projection is named by the array or its module, or in Keras by the module above that.
        for end in range(max(len(key) - 2 - ("vars" in key), 0), len(key)):
            children[key[:end]].add(key[end])
    above_layers = {prefix for module in taken for prefix in prefixes(module[:-1])}
    found = []
    for prefix, names in children.items():
        are_apart = any(map(_QUERY.fullmatch, names)) and any(map(_KEY.fullmatch, names))
        if (are_apart or any(map(_FUSED.fullmatch, names))) and prefix not in above_layers:
            found.append(prefix)
    return found
