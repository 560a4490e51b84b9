"""The solver, against linear algebra and against small networks whose weights are known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_extract.numerics import gauss_newton
from jax_extract.numerics.gauss_newton import Options, minimise, solve

SAMPLES = 200
UNKNOWNS = 40


def line(point, sample):
    return sample[:-1] @ point - sample[-1]


def fitted(lines, **settings):
    return minimise(line, np.zeros((2, UNKNOWNS)), lines, Options(batched=True, **settings))


@pytest.fixture
def lines():
    """Two regressions whose columns span six decades. The last column is the target."""
    sizes = np.append(np.geomspace(1e-3, 1e3, UNKNOWNS), 1)
    return np.random.default_rng(0).normal(size=(2, SAMPLES, UNKNOWNS + 1)) * sizes


@pytest.mark.parametrize("most_dense", [UNKNOWNS, 0])
def test_points_and_errors_agree_with_linear_algebra(lines, most_dense):
    found = fitted(lines, steps=8, most_dense=most_dense)
    for k, samples in enumerate(lines):
        A = samples[:, :-1]
        point, (cost,), _, _ = np.linalg.lstsq(A, samples[:, -1])
        errors = np.sqrt(np.diag(np.linalg.inv(A.T @ A)) * cost / (SAMPLES - UNKNOWNS))
        np.testing.assert_allclose(found.points[k] / errors, point / errors, atol=1e-4)
        ratio = np.sqrt(np.mean((found.deviations[k] / errors) ** 2))
        assert ratio == pytest.approx(1, rel=1e-6 if most_dense else 0.3)


def test_an_unknown_that_the_samples_do_not_fix_has_no_finite_error(lines):
    lines[0, :, 1] = lines[0, :, 2]
    deviations = fitted(lines, steps=4).deviations
    assert np.argwhere(np.isinf(deviations)).tolist() == [[0, 1], [0, 2]]


def test_iterations_that_stop_short_claim_no_error(lines):
    found = fitted(lines, steps=1, most_dense=0, cg_iterations=2)
    assert np.isinf(found.deviations).all()


def test_a_problem_without_finite_data_spoils_no_other(lines):
    alone = fitted(lines, steps=4)
    lines[1, 0, -1] = np.nan
    found = fitted(lines, steps=4)
    np.testing.assert_allclose(found.points[0], alone.points[0])
    assert found.misfits[1] == np.inf


class PenalisedLine(gauss_newton.Objective):
    samples: jax.Array

    def residuals(self, point):
        return self.samples[:, :-1] @ point - self.samples[:, -1]

    def step_penalty(self):
        return 1e-2


def test_a_penalty_shortens_the_step_as_a_prior_would(lines):
    found = solve(PenalisedLine(lines[0]), np.zeros(UNKNOWNS), Options(steps=1))
    A, y = lines[0, :, :-1], lines[0, :, -1]
    expected = np.linalg.solve(A.T @ A + y @ y * 1e-2 * np.eye(UNKNOWNS), A.T @ y)
    np.testing.assert_allclose(found.point, expected, rtol=1e-6)


class Network(gauss_newton.Separable):
    """One hidden layer. The point is a pytree of its first weights, and the second are linear."""

    X: jax.Array

    def features(self, point):
        return jnp.tanh(self.X @ point["weights"] + point["biases"])

    def preconditioner(self, at):
        sizes = jnp.linalg.norm(at.linear, axis=1) * len(self.X) ** 0.5
        return lambda z: jax.tree.map(lambda leaf: leaf / sizes, z)


@pytest.mark.parametrize("most_dense", [100, 0])
def test_variable_projection_finds_a_network_and_how_noise_moves_it(most_dense):
    rng = np.random.default_rng(0)
    truth = {"weights": rng.normal(size=(4, 3)), "biases": rng.normal(size=3)}
    X, linear = rng.normal(size=(SAMPLES, 4)), rng.normal(size=(3, 2))
    targets = np.tanh(X @ truth["weights"] + truth["biases"]) @ linear
    start = jax.tree.map(lambda leaf: leaf + 0.2 * rng.normal(size=leaf.shape), truth)
    options = Options(steps=20, damping=1e-2, most_dense=most_dense, cg_dtype="float32")
    found = solve(Network(targets, X), start, options)
    np.testing.assert_allclose(found.point["weights"], truth["weights"], atol=1e-12)
    np.testing.assert_allclose(found.linear, linear, atol=1e-12)

    noise = 1e-6 * rng.normal(size=targets.shape)
    exact = dataclasses.replace(options, damping=0.0, cg_tolerance=1e-5)
    moved = solve(Network(targets + noise, X), truth, exact)
    expected = gauss_newton.response(Network(targets, X), truth, noise, exact)
    assert expected.converged
    np.testing.assert_allclose(
        moved.point["biases"] - truth["biases"], expected.point["biases"], atol=1e-8
    )
    np.testing.assert_allclose(moved.linear - linear, expected.linear, atol=1e-8)
