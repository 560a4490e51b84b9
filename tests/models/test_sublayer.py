"""The Flax sub-layer, against its mpmath twin, its NumPy definition, its folded form and Flax."""

import jax
import numpy as np
import pytest
from flax import linen

import jax_extract as jx
from benchmarks.shipped_boxes import shipped
from benchmarks.sublayers import PARTS, as_target, random_layer
from jax_extract_models import Buckets
from jax_extract_models.positions import alibi_slopes


@pytest.mark.parametrize("seed", range(6))
def test_four_ways_to_compute_a_random_sublayer_agree(seed):
    case = shipped(np.random.default_rng(seed))
    X = np.random.default_rng(0).normal(size=(1, 21, case.truth.width))
    oracle, truth = as_target(case.layer, case.params)
    twin = case.layer.twin({"params": case.params})
    exact = jx.Oracle.from_mpmath(twin, width=truth.width, outputs=truth.outputs, digits=30)
    wanted = exact(X).astype(float)
    for found in (oracle(X), truth(X), case.function(X)):
        np.testing.assert_allclose(found, wanted, atol=1e-12, rtol=0)


EVERY_PART = {"norm": "layer", "sinks": True, "score_cap": 3.0, "qk_norm": "all"}
EVERY_PART |= {"norm_after": "layer", "residual": True, "positions": "T5's bias"}


@pytest.mark.parametrize("options", [*PARTS.values(), EVERY_PART], ids=[*PARTS, "all"])
def test_further_parts_agree_in_flax_in_mpmath_and_folded(options):
    layer, params = random_layer(8, 4, 0, **{"positions": "rotary", "key_heads": 2, **options})
    X = np.random.default_rng(0).normal(size=(2, 5, 8)) * np.array([1, 1e-3])[:, None, None]
    oracle, truth = as_target(layer, params)
    exact = jx.Oracle.from_mpmath(layer.twin({"params": params}), width=8, outputs=8, digits=30)
    for found in (oracle(X), truth(X)):
        np.testing.assert_allclose(found, exact(X).astype(float), atol=1e-11, rtol=0)


@pytest.mark.parametrize(("kind", "norm"), [("rms", linen.RMSNorm), ("layer", linen.LayerNorm)])
def test_every_position_is_that_of_stock_flax(kind, norm):
    layer, params = random_layer(8, 2, 0, kind)
    X = np.random.default_rng(0).normal(size=(3, 5, 8))
    with jax.enable_x64(True):
        found = jax.jit(layer.clone(last_only=False).apply)({"params": params}, X)
        normed = norm(layer.epsilon).apply({"params": params.pop("norm")}, X)
        stock, mask = linen.MultiHeadDotProductAttention(2), linen.make_causal_mask(X[..., 0])
        wanted = jax.jit(stock.apply)({"params": params}, normed, mask=mask)
    np.testing.assert_allclose(found, wanted, atol=1e-12, rtol=0)


def test_alibis_slopes_are_those_of_its_definition():
    assert np.log2(alibi_slopes(8)).tolist() == [-1, -2, -3, -4, -5, -6, -7, -8]
    assert np.log2(alibi_slopes(6)).tolist() == [-2, -4, -6, -8, -1, -3]


def test_buckets_are_exact_nearby_and_logarithmic_far_away():
    distances = np.array([0, 7, 8, 11, 12, 15, 16, 32, 64, 90, 91, 5000])
    wanted = [0, 7, 8, 8, 9, 9, 10, 12, 14, 14, 15, 15]
    assert Buckets(32, 128, bidirectional=True).of(distances).tolist() == wanted
