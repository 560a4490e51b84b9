import ast
from pathlib import Path

import jax_extract as jx
from support import finish, start_python

PACKAGE = Path(jx.__file__).parent
FORBIDDEN = (
    "flax",
    "orbax",
    "jax_extract_models",
    "jax_extract.checkpoints",
    "jax_extract.experiments",
)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_recovery_imports_nothing_that_holds_weights():
    sources = list((PACKAGE / "recovery").rglob("*.py"))
    assert len(sources) > 20
    assert [
        (path.name, name)
        for path in sources
        for name in imports(path)
        if name.startswith(FORBIDDEN)
    ] == []


def test_recovery_reaches_the_black_box_only_through_the_meter():
    assert [
        p.name for p in (PACKAGE / "recovery").rglob("*.py") if "._backend" in p.read_text("utf-8")
    ] == []


def test_importing_and_extracting_change_no_global_state():
    code = """
import logging, sys, jax, mpmath, numpy as np
state = lambda: (jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision, mpmath.mp.prec,
                 logging.root.level, list(logging.root.handlers), np.geterr())
before = state()
import jax_extract as jx
secret = jx.Attention([[[0.7]]], [[2.0]])
box = lambda X: jax.nn.softmax(0.7 * X[:, 0] * X[-1, 0]) @ X[:, 0] * 2
result = jx.extract(jx.Oracle.from_jax(box, width=1), jx.Interpolation(heads=1))
assert jx.compare(result.model, secret) < 1e-12
assert jx.extract(jx.Oracle.from_mpmath(lambda X: secret([X])[0], width=1, digits=15)).ok
assert state() == before
print("flax" in sys.modules)
"""
    assert finish(start_python(code)).strip() == "False"
