"""Each stage of isolation against the identity that it rests on, and the solver against algebra."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, gaussian
from jax_extract.checking.evidence import examine
from jax_extract.engine import together
from jax_extract.methods.isolation.centre import find_centre
from jax_extract.methods.isolation.leftovers import fit_leftovers
from jax_extract.methods.isolation.maps import ASTRAY, Map, find_maps
from jax_extract.methods.isolation.mask import Site, open_mask
from jax_extract.methods.isolation.residual import Residual, read_linear_part
from jax_extract.methods.isolation.steps import sweep
from jax_extract.methods.isolation.table import read_head
from jax_extract.methods.isolation.values import read_values
from jax_extract.methods.refine.polish import polish
from jax_extract.model.canonical import replace
from jax_extract.model.estimate import Estimate
from jax_extract.numerics import gauss_newton as solver
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey
from support import batched, view_of

TRUTH = gaussian(6, 3, 0, biases=True)


def pose(truth, dtype="float64", tolerance=1e-2):
    view, rng = view_of(batched(truth, dtype=dtype)), np.random.default_rng(0)
    problem = Problem(view, survey(view, rng), rng, tolerance, 1e-9)
    return problem, Residual(view, read_linear_part(problem).model)


def run(problem, job):
    return together.run(problem.view.meter, job)


def mask_of_the_first_head(problem, residual):
    z = problem.rng.standard_normal(6) + TRUTH.v[0]
    z /= np.sqrt(np.mean(z**2))
    own, *others = (Map(row[:-1], row[-1], 1e-12) for row in z @ TRUTH.scoring)
    centre = find_centre(own, others, problem.rng)
    values = run(problem, read_values(problem, residual, z, own, centre))
    return run(problem, open_mask(problem, residual, Site(z, own, others, centre, values), 1.0))


def test_steps_lie_where_a_head_switches_and_rise_by_its_value():
    problem, residual = pose(TRUTH)
    z = problem.rng.standard_normal(6)
    steps = run(problem, sweep(problem, residual, z, fine=False))
    scores = np.array([z @ TRUTH.scoring @ np.append(step.q, 1) for step in steps])
    heads = abs(scores).argmin(axis=1)
    assert sorted(heads) == [0, 1, 2]
    assert abs(scores).min(axis=1).max() < 1e-4
    np.testing.assert_allclose([abs(s.after - s.before) for s in steps], abs(TRUTH.v @ z)[heads])


def test_maps_are_the_rows_of_z_times_w_up_to_sign():
    problem, residual = pose(TRUTH)
    z = problem.rng.standard_normal(6)
    found = run(problem, find_maps(problem, residual, z, [], fine=False)).maps
    rows, wanted = np.array([np.append(m.normal, m.constant) for m in found]), z @ TRUTH.scoring
    np.testing.assert_allclose(sorted(abs(rows).tolist()), sorted(abs(wanted).tolist()), rtol=1e-5)


def test_float32_maps_are_fine_and_know_their_errors():
    truth = gaussian(12, 4, 0)
    problem, residual = pose(truth, "float32")
    claims = []
    for z in problem.rng.standard_normal((30, 12)):
        normals = z @ truth.W / np.linalg.norm(z @ truth.W, axis=1, keepdims=True)
        for found in run(problem, find_maps(problem, residual, z, [], fine=False)).maps:
            misses = np.concatenate([normals, -normals]) - found.normal / found.gain
            assert np.linalg.norm(misses, axis=1).min() < ASTRAY * found.error
            claims.append(found.error)
    assert np.median(claims) < 5e-4


def test_a_map_that_a_weak_neighbour_tilted_is_not_a_second_head():
    problem, residual = pose(HARD["one W ÷ 100"](gaussian(12, 4, 0)))
    for z in problem.rng.standard_normal((100, 12)):
        assert len(run(problem, find_maps(problem, residual, z, [], fine=False)).maps) == 4


def test_a_mask_gives_one_heads_values_and_scores():
    problem, residual = pose(TRUTH)
    mask = mask_of_the_first_head(problem, residual)
    np.testing.assert_allclose(mask.sign * mask.values.rise, TRUTH.v[0], atol=1e-11)
    u, q = (side.points(problem.rng.standard_normal((20, 6))) for side in (mask.u, mask.q))
    wanted = np.vecdot(u, q @ TRUTH.W[0].T + TRUTH.w[0])
    np.testing.assert_allclose(mask.sign * run(problem, mask.scores(u, q)), wanted, atol=1e-9)


def test_a_readings_error_is_blind_along_one_direction_and_a_second_mask_mends_it():
    problem, residual = pose(TRUTH, "float32")
    head = run(problem, read_head(mask_of_the_first_head(problem, residual), problem.rng))
    error = head.scoring.dense()[0] - TRUTH.scoring[0]
    rest = error - np.outer(error[:, :-1] @ head.distance[:-1], head.distance)
    assert np.linalg.norm(rest) < 3 * head.sharp_error < head.blind_error
    assert np.linalg.norm(rest) < np.linalg.norm(error) / 3
    mended = head.anchored(mask_of_the_first_head(problem, residual).anchor())
    left = np.linalg.norm(mended.scoring.dense()[0] - TRUTH.scoring[0])
    assert left < min(3 * mended.W_error, np.linalg.norm(error) / 2)


def test_a_mirrored_pair_is_nearly_always_found_by_one_fit():
    found = 0
    for seed in range(12):
        head = gaussian(3, 1, seed)
        truth = jx.Attention(np.concatenate([head.W, -head.W]), head.v.repeat(2, axis=0))
        problem, _ = pose(truth)
        fitted, _ = fit_leftovers(problem, read_linear_part(problem))
        found += fitted is not None and fitted.model.heads == 2
    assert found >= 11


@pytest.mark.parametrize("seed", range(4))
def test_a_rough_strong_head_is_polished_beside_far_weaker_ones(seed):
    truth, rng = HARD["one W × 100"](gaussian(12, 4, seed)), np.random.default_rng(seed)
    problem, _ = pose(truth)
    sizes = np.array([5, 1e-4, 1e-4, 1e-4])
    rough = replace(truth, W=truth.W + sizes[:, None, None] * rng.normal(size=truth.W.shape))
    errors = read_linear_part(problem).errors.even(12, 12 * sizes, sizes, 1e-6 * sizes)
    assert jx.compare(polish(problem, Estimate(rough, errors)).model, truth) < 1e-9


def test_the_check_seldom_understates_an_error_that_is_all_in_one_matrix():
    truth, rng, short = gaussian(8, 1, 0), np.random.default_rng(0), 0
    problem, _ = pose(truth)
    modest = read_linear_part(problem).errors.even(8, *np.full((3, 1), 1e-6))
    for _ in range(40):
        model = replace(truth, W=truth.W + 1e-4 * rng.normal(size=truth.W.shape))
        short += examine(problem, Estimate(model, modest)).error < jx.compare(model, truth)
    assert short < 10  # A bound with no margin falls short 20 times, give or take 3.


def line(point, sample):
    return sample[:-1] @ point - sample[-1]


@pytest.mark.parametrize("most_dense", [100, 10])
def test_the_solver_agrees_with_linear_algebra(most_dense, monkeypatch):
    monkeypatch.setattr(solver, "MOST_DENSE", most_dense)
    rng, unknowns = np.random.default_rng(0), 40 + most_dense // 100
    A, y = (
        rng.normal(size=(2, 200, unknowns)) * np.geomspace(1e-3, 1e3, unknowns),
        rng.normal(size=(2, 200)),
    )
    found = solver.minimise(line, np.zeros((2, unknowns)), np.dstack([A, y]), steps=8)
    for k in range(2):
        point, (cost,), _, _ = np.linalg.lstsq(A[k], y[k])
        spreads = np.sqrt(np.diag(np.linalg.inv(A[k].T @ A[k])) * cost / (200 - unknowns))
        np.testing.assert_allclose(found.points[k] / spreads, point / spreads, atol=1e-4)
        assert np.sqrt(np.mean((found.deviations[k] / spreads) ** 2)) == pytest.approx(1, rel=0.3)


def test_an_unknown_that_the_samples_do_not_fix_has_no_finite_error():
    A = np.random.default_rng(0).normal(size=(1, 50, 3))[:, :, [0, 1, 1, 2]]
    deviations = solver.minimise(line, np.zeros((1, 3)), A, steps=4).deviations[0]
    assert np.isfinite(deviations).tolist() == [True, False, False]


def test_a_large_rough_model_is_polished_matrix_free(monkeypatch):
    monkeypatch.setattr(solver, "MOST_DENSE", 300)
    truth, rng = gaussian(13, 2, 0), np.random.default_rng(0)
    problem, _ = pose(truth, tolerance=1e-6)
    rough = jx.Attention(truth.W + 1e-4 * rng.normal(size=truth.W.shape), truth.v)
    errors = read_linear_part(problem).errors.even(13, *np.full((3, 2), 13e-4))
    polished = polish(problem, Estimate(rough, errors))
    assert jx.compare(polished.model, truth) < 10 * polished.error < 1e-6
