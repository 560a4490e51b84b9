"""Replicas of lone MLPs. They share one shape, and so their compilations."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.replica_boxes import function_error, random_mlp
from jax_extract.methods.replica import pruning, search, unit_fit, units
from jax_extract.model.mlp import Linear
from support import Counted

WIDTH, UNITS = 16, 24
SLOW = pytest.mark.slow


def mlp(*kind, seed=0, **form):
    return random_mlp(WIDTH, UNITS, seed, *kind, max_length=3, **form)


def wrapping(function):
    return jx.Oracle.from_batched(function, width=WIDTH, outputs=WIDTH, max_length=3)


@pytest.mark.parametrize(
    ("activation", "gated", "norm", "residual", "dtype"),
    [
        ("gelu", False, "layer", False, "float64"),
        pytest.param("gelu_tanh", False, "layer", False, "float32", marks=SLOW),
        pytest.param("relu", False, "layer", False, "float64", marks=SLOW),
        ("silu", False, None, True, "float64"),
        ("silu", True, "layer", False, "float64"),
        pytest.param("gelu", False, "rms", True, "float64", marks=SLOW),
        pytest.param("relu", False, None, False, "float32", marks=SLOW),
        pytest.param("relu", True, "rms", True, "float64", marks=SLOW),
        pytest.param("gelu_tanh", True, None, False, "float64", marks=SLOW),
    ],
)
def test_every_kind_is_found_with_no_hints(activation, gated, norm, residual, dtype):
    oracle = mlp(activation, gated, norm=norm, residual=residual, dtype=dtype)
    model = jx.extract_replica(oracle).model
    (block,) = model.blocks
    assert (block.attention, block.residual) == (None, residual)
    assert (block.mlp.units, block.mlp.activation, bool(block.mlp.gate)) == (
        UNITS,
        activation,
        gated,
    )
    assert function_error(model, oracle) < (1e-9 if dtype == "float64" else 1e-5)
    found = block.mlp.normalisation
    assert (found and (found.kind, found.epsilon)) == (norm and (norm, pytest.approx(1e-5, 1e-3)))


def seldom_firing(bias):
    def change(weights):
        weights["gain"][:], weights["shift"][:] = 1, 0
        reader = weights["up"][:, 0] - weights["up"][:, 0].mean()
        weights["up"][:, 0] = 4 * reader / np.linalg.norm(reader)
        weights["up bias"][0] = 4 * bias
        weights["down"][0] *= 4

    return change


@pytest.mark.parametrize(
    ("activation", "bias"), [("gelu", -3.4), pytest.param("relu", -2.5, marks=SLOW)]
)
def test_a_unit_that_seldom_fires_is_found_and_its_lack_is_seen(activation, bias):
    """The GELU unit fires on one token in 100,000, and the ReLU unit on one in 250."""
    oracle = mlp(activation, change=seldom_firing(bias))
    model = jx.extract_replica(oracle).model
    (block,) = model.blocks
    assert block.mlp.units == UNITS

    depth = block.mlp.up.bias / np.linalg.norm(block.mlp.up.kernel, axis=0)
    lacking = block.but(mlp=block.mlp.of_units(depth > depth.min()))
    verdict = jx.check(lacking, oracle)
    assert verdict.status == jx.Status.WRONG_MODEL
    assert activation == "relu" or "seldom fires" in verdict.message


@pytest.mark.parametrize("sign", [-1, pytest.param(1, marks=SLOW)])
def test_two_units_with_one_writer_are_told_apart(sign):
    """Their terms have no unique decomposition, so only their curves can."""

    def sharing(weights):
        weights["up"][:, 1] = -0.9 * weights["up"][:, 0] + 0.5 * weights["up"][:, 1]
        weights["down"][1] = sign * weights["down"][0]

    oracle = mlp(change=sharing)
    model = jx.extract_replica(oracle).model
    assert model.mlps[0].units == UNITS
    assert function_error(model, oracle) < 1e-9


@pytest.mark.parametrize("gated", [False, pytest.param(True, marks=SLOW)])
def test_a_later_pass_finds_the_units_that_the_first_has_missed(monkeypatch, gated):
    read_curves = search.read_curves

    passes = []

    def losing_two(terms, tokens):
        found = read_curves(terms, tokens)
        passes.append(found)
        kept = np.arange(2 * (len(passes) == 1), found.mlp.units)
        return found._replace(mlp=found.mlp.of_units(kept))

    monkeypatch.setattr(search, "read_curves", losing_two)
    oracle = mlp("gelu", gated)
    model = jx.extract_replica(oracle).model
    assert model.mlps[0].units == UNITS
    assert function_error(model, oracle) < 1e-9


@pytest.mark.parametrize("gated", [False, pytest.param(True, marks=SLOW)])
def test_units_that_are_far_weaker_than_the_rest_are_found(gated):
    def weakening(weights):
        weights["down"][:3] *= np.array([[3e-3], [1e-3], [1e-4]])

    assert jx.extract_replica(mlp("gelu", gated, change=weakening)).model.mlps[0].units == UNITS


def test_a_misfit_over_the_noise_drops_no_unit_that_stands_clear_of_it():
    """Each of these units adds a hundredth of the misfit, but far more than chance would."""
    rng = np.random.default_rng(0)
    up = Linear(rng.normal(size=(WIDTH, UNITS)), np.zeros(UNITS))
    some = jx.MLP(up, Linear(np.full((UNITS, WIDTH), 100.0 / WIDTH**0.5), np.zeros(WIDTH)), "gelu")
    fitted = unit_fit.Units(some, np.zeros((WIDTH, WIDTH)), 1.0, np.eye(UNITS + WIDTH + 1))
    samples = unit_fit.Samples(*np.zeros((2, 10**6 // WIDTH, WIDTH)))
    assert pruning.without_spare(fitted, samples, noise=1e-6).mlp.units == UNITS
    assert pruning.without_spare(fitted, samples, noise=1.0).mlp.units == 0


def test_a_mixture_of_experts_is_named_before_any_search():
    first, second = mlp(seed=1), mlp(seed=2)
    routed = wrapping(lambda X: np.where(X[:, -1, :1] > X[:, -1, 1:2], first(X), second(X)))
    result = jx.extract_replica(routed, throw=False)
    assert (result.status, result.queries) == (jx.Status.NOT_ATTENTION, 0)
    assert "mixture of experts" in result.message
    assert "no proof that the model is safe" in result.message


def test_rough_answers_are_named():
    result = jx.extract_replica(mlp().rounded(decimals=1), throw=False)
    assert (result.status, result.model) == (jx.Status.INSUFFICIENT_PRECISION, None)


@pytest.mark.slow
def test_an_unknown_activation_is_not_called_recovered(monkeypatch):
    from benchmarks.replica_boxes import ACTIVATIONS

    monkeypatch.setitem(ACTIVATIONS, "sine", lambda z: np.sin(2 * z))
    result = jx.extract_replica(mlp("sine"), throw=False)
    assert result.status == jx.Status.UNEXPLAINED_RESIDUAL
    assert "another activation" in result.message


def test_more_units_than_the_derivatives_determine_are_refused(monkeypatch):
    monkeypatch.setattr(search, "MOST_TERMS", UNITS // 2)
    result = jx.extract_replica(mlp(), throw=False)
    assert result.status == jx.Status.UNEXPLAINED_RESIDUAL
    assert "No 12 units explain" in result.message


def test_every_query_is_counted_and_a_rerun_repeats_only_the_check(tmp_path, monkeypatch):
    counted = Counted(mlp())
    first = jx.extract_replica(wrapping(counted), journal=tmp_path)
    asked = len(counted.lengths)
    assert first.queries + first.check_queries == asked

    monkeypatch.delattr(search, "decompose")
    second = jx.extract_replica(wrapping(counted), journal=tmp_path)
    assert second.queries_by_stage == first.queries_by_stage
    new = len(counted.lengths) - asked - second.diagnostics["resuming_queries"]
    assert new == asked - second.diagnostics["replayed_queries"] < first.check_queries
    X = np.ones((1, 1, WIDTH)).cumsum(axis=2)
    np.testing.assert_allclose(first.model(X), second.model(X), atol=1e-14)


def test_a_search_that_is_cut_short_keeps_its_decomposition_and_its_fit(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(units, "hunt", interrupt)
        with pytest.raises(KeyboardInterrupt):
            jx.extract_replica(mlp(), journal=tmp_path)

    fits, solve = [], unit_fit.gauss_newton.solve

    def noting(objective, *arguments):
        fits.extend([objective.free_linear] if isinstance(objective, unit_fit._Fit) else [])
        return solve(objective, *arguments)

    monkeypatch.delattr(search, "decompose")
    monkeypatch.setattr(unit_fit.gauss_newton, "solve", noting)
    assert jx.extract_replica(mlp(), journal=tmp_path).model.mlps[0].units == UNITS
    assert fits == [False]  # Only the last fit, which holds the linear part, is left to do.


def test_a_budget_is_kept():
    counted = Counted(mlp())
    result = jx.extract_replica(wrapping(counted), max_queries=1800, throw=False)
    assert result.status == jx.Status.BUDGET_SPENT
    assert len(counted.lengths) <= 1800


@pytest.mark.parametrize(
    ("shape", "inputs", "words"),
    [
        ({}, None, "at least 4 outputs"),
        ({"outputs": WIDTH}, np.ones((2, 3, 5)), "must have shape"),
        ({"outputs": WIDTH}, np.full((2, 3, WIDTH), np.nan), "finite"),
    ],
)
def test_bad_arguments(shape, inputs, words):
    with pytest.raises(ValueError, match=words):
        jx.extract_replica(jx.Oracle.from_batched(np.sum, width=WIDTH, **shape), inputs)
