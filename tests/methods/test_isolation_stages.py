"""Each stage of isolation against the identity that it rests on."""

import numpy as np

import jax_extract as jx
from benchmarks.targets import HARD, gaussian
from jax_extract.engine import together
from jax_extract.methods.isolation.centre import find_centre
from jax_extract.methods.isolation.leftovers import fit_leftovers
from jax_extract.methods.isolation.maps import ASTRAY, Map, find_maps
from jax_extract.methods.isolation.mask import Site, open_mask
from jax_extract.methods.isolation.residual import Residual, read_linear_part
from jax_extract.methods.isolation.steps import sweep
from jax_extract.methods.isolation.table import read_head
from jax_extract.methods.isolation.values import read_values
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
