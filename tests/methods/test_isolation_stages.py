"""Each stage of isolation against the identity that it rests on."""

import numpy as np
import pytest

from benchmarks.targets import HARD, gaussian
from jax_extract.engine import together
from jax_extract.engine.queries import Pairs
from jax_extract.methods.isolation.boundaries import (
    ERROR_SLACK,
    Boundary,
    Step,
    find_boundaries,
    sweep,
    unexplained,
)
from jax_extract.methods.isolation.probes import Residual, fit_size, predict, read_linear_part
from jax_extract.methods.isolation.reading import centre_of, read_head
from jax_extract.methods.isolation.region import open_region
from jax_extract.methods.isolation.site import find_site, read_values
from jax_extract.numerics.geometry import fit_plane, simplex
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey
from support import batched, numpy_box, view_of

TRUTH = gaussian(6, 3, 0, biases=True)


def pose(oracle):
    view, rng = view_of(oracle), np.random.default_rng(0)
    problem = Problem(view, survey(view, rng), rng, 1e-2, 1e-9)
    return problem, Residual(view, read_linear_part(problem).model)


def run(problem, job):
    return together.run(problem.view.meter, job)


def boundaries_for(problem, residual, z):
    return run(problem, find_boundaries(problem, residual, z, [], fine=False))[0]


def region_of_the_first_head(problem, residual, spoil=lambda site: site):
    z = problem.rng.standard_normal(6) + 2 * TRUTH.v[0]
    z /= np.sqrt(np.mean(z**2))
    own, *others = (Boundary(row[:-1], row[-1], 1e-12) for row in z @ TRUTH.scoring)
    site = find_site(z, own, others, problem.rng, avoid=None)
    values = run(problem, read_values(problem, residual, site))
    return run(problem, open_region(problem, residual, spoil(site), values, 1))


def test_pairs_are_predicted_as_the_formula_answers_them():
    u, q = np.random.default_rng(0).normal(size=(2, 4, 6))
    pairs = Pairs(u, q, np.arange(4), np.arange(4), (1, 3))
    wanted = [numpy_box(TRUTH)(pairs.sequences(copies)) for copies in pairs.copies]
    np.testing.assert_allclose(predict(TRUTH, pairs).T, wanted)


def test_a_simplex_fixes_a_plane_and_other_points_show_its_misfit():
    rng = np.random.default_rng(0)
    moves = np.vstack([simplex(rng, 3), rng.normal(size=(1, 3))])
    mean, gradient, misfit = fit_plane(moves, 5 + moves @ [1, 2, 3] + [0, 0, 0, 0, 0.5])
    np.testing.assert_allclose([mean, *gradient, misfit], [5, 1, 2, 3, 0.5])


def test_probes_shrink_until_their_scores_can_be_read():
    def size_for(gain):
        async def scores_at(size):
            return np.array([gain * size])

        return together.run(None, fit_size(scores_at, 1.0, 0.5, np.inf))

    assert size_for(1e4) == pytest.approx(0.5e-4)
    assert size_for(np.inf) < 1e-9


def test_steps_lie_where_a_head_switches_and_rise_by_its_value():
    problem, residual = pose(batched(TRUTH))
    z = problem.rng.standard_normal(6)
    steps = run(problem, sweep(problem, residual, z, fine=False))
    scores = np.array([z @ TRUTH.scoring @ np.append(step.q, 1) for step in steps])
    heads = abs(scores).argmin(axis=1)
    assert sorted(heads) == [0, 1, 2]
    assert abs(scores).min(axis=1).max() < 1e-4
    np.testing.assert_allclose([abs(s.after - s.before) for s in steps], abs(TRUTH.v @ z)[heads])


def test_a_sweep_gives_up_on_what_is_not_a_staircase():
    problem, residual = pose(batched(TRUTH))
    rough = residual._replace(view=view_of(batched(TRUTH).with_noise(0.1, relative=True)))
    assert together.run(rough.view.meter, sweep(problem, rough, np.ones(6), fine=False)) == []
    assert rough.view.meter.by_stage.total() < 5000


def test_boundaries_are_the_rows_of_z_times_w_up_to_sign():
    problem, residual = pose(batched(TRUTH))
    z = problem.rng.standard_normal(6)
    rows = np.array([[*b.normal, b.constant] for b in boundaries_for(problem, residual, z)])
    wanted = z @ TRUTH.scoring
    np.testing.assert_allclose(sorted(abs(rows).tolist()), sorted(abs(wanted).tolist()), rtol=1e-5)


def test_float32_boundaries_are_fine_and_know_their_errors():
    truth = gaussian(12, 4, 0)
    problem, residual = pose(batched(truth, dtype="float32"))
    claims = []
    for z in problem.rng.standard_normal((15, 12)):
        normals = z @ truth.W / np.linalg.norm(z @ truth.W, axis=1, keepdims=True)
        for found in boundaries_for(problem, residual, z):
            misses = np.concatenate([normals, -normals]) - found.normal / found.gain
            assert np.linalg.norm(misses, axis=1).min() < ERROR_SLACK * found.error
            claims.append(found.error)
    assert np.median(claims) < 5e-4


def test_a_boundary_that_a_weak_neighbour_tilted_is_not_a_second_head():
    problem, residual = pose(batched(HARD["one W ÷ 100"](gaussian(12, 4, 0))))
    for z in problem.rng.standard_normal((40, 12)):
        assert len(boundaries_for(problem, residual, z)) == 4


def test_a_rough_boundary_cannot_claim_two_steps():
    steps = [Step(np.array([x, 1.0]), np.array([1.0, 0]), 1e-7, 1e-3, 0, 1) for x in (0, 1e-3)]
    left = unexplained(steps, [Boundary(np.array([1.0, 0]), 0, 1e-2)])
    assert [step.q[0] for step in left] == [1e-3]


def off_by(share):
    """Moves a site off its boundary, by a share of its margin."""
    return lambda s: s._replace(q=s.q + share * s.margin * s.own.normal / s.own.gain)


@pytest.mark.parametrize("share", [0, 0.3])
def test_a_region_gives_one_heads_values_and_scores(share):
    problem, residual = pose(batched(TRUTH))
    region = region_of_the_first_head(problem, residual, off_by(share))
    np.testing.assert_allclose(centre_of(region).v, TRUTH.v[0], atol=1e-11)
    u, q = (side.points(problem.rng.standard_normal((20, 6))) for side in (region.u, region.q))
    wanted = np.vecdot(u, q @ TRUTH.W[0].T + TRUTH.w[0])
    np.testing.assert_allclose(region.sign * run(problem, region.scores(u, q)), wanted, atol=1e-9)


def test_no_region_opens_far_from_the_boundary():
    assert region_of_the_first_head(*pose(batched(TRUTH)), off_by(0.9)) is None


def test_a_readings_error_lies_along_the_normal_and_a_second_region_corrects_it():
    problem, residual = pose(batched(TRUTH, dtype="float32"))
    figures = []
    for _ in range(9):
        head = run(problem, read_head(region_of_the_first_head(problem, residual), problem.rng))
        error = head.scoring.dense()[0] - TRUTH.scoring[0]
        normal, constant = head.read_on.normal, head.read_on.constant
        rest = error - np.outer(error[:, :-1] @ normal, [*normal, constant])
        corrected = head.corrected(centre_of(region_of_the_first_head(problem, residual)))
        left = corrected.scoring.dense()[0] - TRUTH.scoring[0]
        norms = [np.linalg.norm(each) for each in (error, rest, left)]
        figures.append([*norms, head.table_error, head.normal_error, corrected.W_error])
    error, rest, left, table_error, normal_error, corrected_error = np.median(figures, axis=0)
    assert rest < 3 * table_error < normal_error
    assert rest < error / 3
    assert left < min(3 * corrected_error, error / 2)
