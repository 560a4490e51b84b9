"""The student that learns a wide layer's scores from 16-bit answers."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.shipped_boxes import sublayer
from benchmarks.sublayers import as_target, random_layer
from jax_extract.checkpoints.running.folding import folded
from jax_extract.methods.stages.factors import Scores, turned_gram


def extracted(positions, tolerance, length):
    """Two heads share their keys, so that steering one hides some errors of the other."""
    layer, params = random_layer(64, 2, 0, "rms", positions, head_size=16, key_heads=1)
    shape = {"width": 64, "outputs": 64, "dtype": "bfloat16", "max_length": length}
    oracle = jx.Oracle.from_batched(lambda X: sublayer(layer, params, X), **shape).rounded(bits=8)
    result = jx.extract(oracle, jx.Unmixing(), tolerance=tolerance)
    assert "lessons" in result.queries_by_stage
    return result, jx.compare(result.model, folded(layer, params), length=length)


def test_the_error_keeps_falling_with_the_queries():
    (few, rough), (many, fine) = (extracted("none", tolerance, 12) for tolerance in (5e-2, 1e-2))
    assert few.queries < many.queries
    assert fine < min(1e-2, rough / 2)
    assert rough < 3e-2


def test_a_rotation_is_found_from_near_and_far_cores():
    result, error = extracted("rotary", 5e-2, 58)
    assert error < result.error_estimate
    assert "rotary" in result.model.describe()


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["none", "rotary", "partial rotary", "window"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 5e-2), ("float16", 1e-2)])
def test_flax_layers_at_every_distance(positions, dtype, tolerance):
    oracle, truth = as_target(*random_layer(128, 4, 0, "layer", positions, key_heads=2), dtype)
    assert jx.compare(jx.extract(oracle, tolerance=tolerance).model, truth) < tolerance


def test_half_a_turn_hides_a_coordinate_from_the_metric_as_from_the_scores():
    scores = Scores.unbiased(np.ones((1, 3, 1)), np.ones((1, 4, 1)), np.zeros(1), length=20)
    angles = np.array([[np.pi]])
    at_one = turned_gram(scores.queries, angles, np.ones(1), np.ones((1, 1)))
    assert np.allclose(scores.metric(scores.queries, angles), at_one)
