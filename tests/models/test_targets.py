import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_extract as jx
from jax_extract_models import FlaxAttention, OneLayerTransformer, PaperAttention


@pytest.mark.parametrize(
    "module",
    [
        PaperAttention(3),
        FlaxAttention(2, 3),
        FlaxAttention(2, 3, use_bias=False),
        FlaxAttention(2, 3, 4, scalar=False),
        OneLayerTransformer(2, 3, 7),
    ],
    ids=lambda module: type(module).__name__,
)
def test_float64_targets_match_their_mpmath_twins_to_float64(module):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5, 4, 5))
    X[0, 1:] = X[0, -1]
    X[1, -1] = X[0, -1]
    shapes = jax.eval_shape(module.init, jax.random.key(0), X[0])
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape) / 2, shapes)
    outputs = None if getattr(module, "scalar", True) else 4
    ours = jx.Oracle.from_jax(module.apply, params=variables, width=5, outputs=outputs)(X)
    twin = jx.Oracle.from_mpmath(module.twin(variables), width=5, digits=40, outputs=outputs)(X)
    np.testing.assert_allclose(ours, twin.astype(float), atol=1e-13, rtol=0)


def test_a_twin_follows_a_change_of_precision():
    module = PaperAttention(1)
    variables = {"params": {"W": np.full((1, 1, 1), 0.3), "v": np.ones((1, 1))}}
    twin, X = module.twin(variables), np.array([[[1.0], [2.0]]])
    rough, fine = (jx.Oracle.from_mpmath(twin, width=1, digits=n)(X)[0] for n in (10, 60))
    assert fine == jx.Oracle.from_mpmath(module.twin(variables), width=1, digits=60)(X)[0] != rough


@pytest.mark.slow
def test_training_beats_guessing():
    script = runpy.run_path(str(Path(__file__).parents[2] / "models" / "train.py"))
    assert script["train"](script["MODELS"]["attention"], steps=400)[1] < 0.6
