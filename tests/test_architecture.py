import ast
import graphlib
import re
from pathlib import Path

import jax_extract as jx
from support import finish, start_python

PACKAGE = Path(jx.__file__).parent


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


SOURCES = {module_name(path): path for path in PACKAGE.rglob("*.py")}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in SOURCES.items()}
RECOVERY = [
    name for name in SOURCES if re.match(r"jax_extract.(recovery|methods|survey|checking)", name)
]


def imports(module):
    """The dotted names that a module imports, at its top or inside a function."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_modules(module):
    owners = (name if name in SOURCES else name.rpartition(".")[0] for name in imports(module))
    return {owner for owner in owners if owner in SOURCES}


def package(module):
    """The folder or the file directly under jax_extract."""
    return ".".join(module.split(".")[:2])


LAYERS = [
    *("common", "disk", "numerics", "model", "engine", "survey", "checking", "methods"),
    *("recovery", "results", "checkpoints", "oracle", "run", "extraction", "verification"),
    *("experiments", "cli", "__main__"),
]


def test_imports_run_one_way_and_in_the_documented_order():
    modules = {module: imported_modules(module) for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(modules).static_order())) == len(modules)
    rank = {f"jax_extract.{name}": k for k, name in enumerate(LAYERS)} | {"jax_extract": -1}
    backwards = [
        (module, needed)
        for module, needs in modules.items()
        for needed in needs
        if rank[package(needed)] > rank[package(module)]
    ]
    assert backwards == []


def test_no_private_name_crosses_a_package():
    private = re.compile(r"_[^_]")
    own_library_names = {"_replace", "_make", "_fields", "_mpf_", "_exit"}
    defined = {}
    for module, tree in TREES.items():
        names = (
            getattr(node, "name", None) or getattr(node, "id", None) for node in ast.walk(tree)
        )
        stored = (
            node.attr
            for node in ast.walk(tree)
            if isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Attribute)
        )
        defined.setdefault(SOURCES[module].parent, set()).update(names, stored)
    for module, tree in TREES.items():
        assert [name for name in imports(module) if private.match(name.rpartition(".")[2])] == []
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        assert (
            set(filter(private.match, used)) - own_library_names <= defined[SOURCES[module].parent]
        ), module


def test_recovery_imports_nothing_that_holds_weights_or_answers_uncounted():
    forbidden = (
        "flax",
        "orbax",
        "jax_extract_models",
        "jax_extract.checkpoints",
        "jax_extract.oracle",
    )
    forbidden += ("jax_extract.experiments", "jax_extract.engine.blackbox.BlackBox")
    forbidden += ("jax_extract.engine.blackbox.from_", "jax_extract.engine.jitted")
    assert len(RECOVERY) > 20
    assert [
        name for module in RECOVERY for name in imports(module) if name.startswith(forbidden)
    ] == []


def test_nothing_public_that_a_method_is_given_leads_to_the_black_box():
    """With the test of private names, this leaves the meter as the only way to an answer."""
    secret, seen = jx.Attention([[[0.7]]], [[2.0]]), []

    def walk(value):
        if not any(value is other for other in seen):
            seen.append(value)
            for name, inner in getattr(value, "__dict__", {}).items():
                name.startswith("_") or walk(inner)

    class Prying(jx.Isolation):
        def recover(self, problem):
            walk(problem)
            return super().recover(problem)

    oracle = jx.Oracle.from_batched(secret, width=1, max_length=3)
    jx.extract(oracle, Prying())
    assert "Meter" in [type(value).__name__ for value in seen]
    assert [value for value in seen if callable(value) or isinstance(value, jx.Oracle)] == []


def test_importing_and_extracting_change_no_global_state():
    code = """
import logging, sys, jax, mpmath, numpy as np
state = lambda: (jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision, mpmath.mp.prec,
                 logging.root.level, list(logging.root.handlers), np.geterr())
before = state()
import jax_extract as jx
secret = jx.Attention([[[0.7]]], [[2.0]])
box = lambda X: jax.nn.softmax(0.7 * X[:, 0] * X[-1, 0]) @ X[:, 0] * 2
result = jx.extract(jx.Oracle.from_jax(box, width=1, max_length=3), jx.Interpolation(heads=1))
assert jx.compare(result.model, secret) < 1e-12
exact = jx.Oracle.from_mpmath(lambda X: secret([X])[0], width=1, digits=15, max_length=9)
assert jx.extract(exact).ok
assert state() == before
print("flax" in sys.modules)
"""
    assert finish(start_python(code)).strip() == "False"
