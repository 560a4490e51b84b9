"""A tree of arrays, indexed by module, so that no layer has to search all of it."""

from collections.abc import Set

from jax_extract.checkpoints.files.tree import Key, Tree


class Modules:
    """Looks up what a module holds, in a time that does not grow with the rest of the tree."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._keys: dict[Key, list[Key]] = {}
        self._names: dict[Key, set[str]] = {}
        for key in tree:
            for end in range(len(key) + 1):
                self._keys.setdefault(key[:end], []).append(key)
                self._names.setdefault(key[:end], set()).update(key[end : end + 1])

    @property
    def prefixes(self) -> Set[Key]:
        """Every module, and every array."""
        return self._keys.keys()

    def arrays(self, prefix: Key) -> Tree:
        """Return the arrays under `prefix`, with it taken off their keys."""
        return {key[len(prefix) :]: self.tree[key] for key in self._keys.get(prefix, ())}

    def names(self, prefix: Key) -> Set[str]:
        """Return the names of the modules and arrays directly under `prefix`."""
        return self._names.get(prefix, frozenset())
