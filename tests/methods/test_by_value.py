"""One number a query, behind a norm, positions or a cap. All but one black box are NumPy."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.shipped_boxes import sublayer
from benchmarks.sublayers import as_target, random_layer
from jax_extract.checkpoints.running.folding import folded
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View
from jax_extract.methods.stages import core, rotation
from jax_extract.model.canonical import read_out
from jax_extract.model.positions import turned
from jax_extract.survey.norm import find_norm
from jax_extract_models import Rotary
from support import Counted

WIDTH = 20


def target(norm="layer", positions="none", dtype="float64", hooks=(), limits=(), seed=0, **options):
    layer, params = random_layer(WIDTH, options.pop("heads", 2), seed, norm, positions, **options)
    box = Counted(lambda X: sublayer(layer, params, X, **dict(hooks))[:, 0])
    oracle = jx.Oracle.from_batched(box, width=WIDTH, dtype=dtype, **dict(limits))
    return oracle, read_out(folded(layer, params), np.eye(WIDTH)[0]), box


@pytest.mark.parametrize(("dtype", "within"), [("float64", 1e-8), ("float32", 1e-3)])
@pytest.mark.parametrize("positions", ["none", "rotary"])
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_each_norm_with_and_without_rotary_positions(norm, positions, dtype, within):
    oracle, truth, box = target(norm, positions, dtype)
    result = jx.extract(oracle)
    assert (result.method, result.model.norm, result.checked_length) == ("by-value", norm, 1024)
    assert jx.compare(result.model, truth) < min(within, 10 * result.error_estimate)
    assert result.queries + result.check_queries == len(box.lengths)


@pytest.mark.parametrize(
    "options",
    [
        {"positions": "ALiBi"},
        {"positions": "T5's bias"},
        {"positions": "window", "norm": None},
        {"positions": "partial rotary", "norm": None},
        {"residual": True, "epsilon": 0.0},
        {"heads": 1},
        {"heads": 3, "head_size": 4, "key_heads": 1},
    ],
    ids=str,
)
def test_other_layers_need_no_hints(options):
    oracle, truth, _ = target(**options)
    result = jx.extract(oracle)
    assert result.method == "by-value"
    assert jx.compare(result.model, truth) < 1e-8


def test_a_flax_layer():
    oracle, truth = as_target(*random_layer(WIDTH, 2, 1, "rms"), scalar=True, max_length=3)
    assert jx.compare(jx.extract(oracle).model, truth) < 1e-8


def test_a_bare_layer_under_a_cap_gets_natural_tokens():
    cap = 1.06 * WIDTH**0.5
    oracle, truth, box = target(None, dtype="float32", limits={"max_token_norm": cap})
    result = jx.extract(oracle)
    assert (result.method, box.largest <= cap) == ("by-value", True)
    assert jx.compare(result.model, truth) < 1e-3


def test_a_budget_under_a_cap_is_used_to_reach_the_noise():
    oracle, truth, _ = target(None, dtype="float32", limits={"max_token_norm": WIDTH**0.5})
    first, finished = (
        jx.extract(oracle, max_queries=20_000, tolerance=each) for each in (1e-3, None)
    )
    assert (first.method, finished.method) == ("by-value", "fit")
    assert jx.compare(finished.model, truth) < min(1e-6, jx.compare(first.model, truth) / 3)


@pytest.mark.parametrize("seed", range(12))
def test_one_number_tells_the_two_norms_apart(seed):
    for norm in ("rms", "layer"):
        view = View.of(Meter(target(norm, dtype="float32", seed=seed)[0], None, seed=seed))
        kinds = {find_norm(view, np.random.default_rng(each)).norm.kind for each in range(4)}
        assert kinds == {norm}


@pytest.mark.parametrize(
    ("offset", "status"), [(100, "recovered"), (1000, "insufficient_precision")]
)
@pytest.mark.parametrize("seed", range(2))
def test_a_slow_rotation_under_the_noise_is_found_or_claimed_as_an_error(seed, offset, status):
    layer, params = random_layer(WIDTH, 2, seed, "rms", head_size=4, rotary=Rotary((1.2e-4,)))
    params["out"]["bias"] += offset  # It uses up the answers' digits.
    oracle = jx.Oracle.from_batched(
        lambda X: sublayer(layer, params, X)[:, 0], width=WIDTH, dtype="float32"
    )
    result = jx.extract(oracle, jx.IsolationByValue(), throw=False, seed=seed)
    error = jx.compare(result.model, read_out(folded(layer, params), np.eye(WIDTH)[0]))
    assert result.status == status
    assert error < (1e-2 if result.ok else 2 * result.error_estimate)
    assert result.model.positions or not result.ok


def test_too_many_heads_are_named():
    oracle, *_ = target(heads=10)
    result = jx.extract(oracle, jx.IsolationByValue(), throw=False)
    assert result.status is jx.Status.TOO_MANY_HEADS
    assert "no proof that the model is safe" in result.message


def test_capped_scores_are_refused():
    oracle, *_ = target(hooks={"scores": lambda s: 5 * np.tanh(s / 5)})
    assert not jx.extract(oracle, jx.IsolationByValue(), throw=False).ok


@pytest.mark.parametrize(("shape", "why"), [({"outputs": 3}, "number"), ({"width": 4}, "width")])
def test_it_says_what_it_cannot_read(shape, why):
    oracle = jx.Oracle.from_batched(lambda X: X[:, -1, :3], **{"width": WIDTH} | shape)
    with pytest.raises(ValueError, match=why):
        jx.extract(oracle, jx.IsolationByValue())


def test_pairs_that_a_stride_aliases_together_are_parted():
    rng, distances = np.random.default_rng(0), np.array([1, 2, 101])
    angles = np.array([0.3 + 6 * np.pi / 100, 0.3, 1e-3])
    keys, queries = rng.normal(size=(10, 6)), rng.normal(size=(6, 11))
    exact = keys @ turned(queries.T, distances[:, None, None] * angles).swapaxes(1, 2)
    found = distances, exact + 1e-5 * rng.normal(size=exact.shape), np.full(3, 110e-10)
    near, far = (rotation.Matrices(*(a[at] for a in found)) for at in (np.s_[:2], np.s_[2:]))
    head = core._best_fit([near, far], rotation.realised(near))
    np.testing.assert_allclose(np.sort(abs(head.angles)), np.sort(angles), atol=1e-6)
