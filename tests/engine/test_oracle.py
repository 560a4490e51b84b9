import dataclasses

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import gaussian, oracle_of, stock_nnx
from jax_extract.engine.queries import Pairs, largest_token
from jax_extract.survey.survey import survey
from support import Counted, batched, exact, numpy_box, view_of

MODEL = gaussian(5, 2, 0, biases=True)


def some_pairs(count, width=5):
    rng = np.random.default_rng(count)
    return Pairs(*rng.normal(size=(2, 6, width)), *rng.integers(6, size=(2, count)), (1, 3))


@pytest.mark.parametrize(
    ("make", "count"),
    [(oracle_of, 1), (oracle_of, 49), (oracle_of, 40_000), (batched, 40_000), (exact, 7)],
)
def test_every_backend_answers_pairs_as_written_out(make, count):
    pairs, view = some_pairs(count), view_of(make(MODEL))
    wanted = np.stack([numpy_box(MODEL)(pairs.sequences(m)) for m in pairs.copies], axis=1)
    np.testing.assert_allclose(view.ask(pairs).astype(float), wanted, atol=1e-12)
    assert (view.meter.by_stage.total(), view.meter.longest) == (2 * count, 4)
    assert view.meter.largest_token == pytest.approx(largest_token(pairs.sequences(1)))


def test_compilations_grow_with_neither_queries_nor_new_parameters(compilations):
    for count in (1, 77, 300, 1000, 5000, 20_000, 40_000, 50_000, 70_001, 100_000, 150_000):
        view_of(oracle_of(gaussian(7, 2, count))).ask(some_pairs(count, 7))
    # Two lengths, up to five chunk sizes, and two kernels: one builds tokens, one answers them.
    assert 0 < len(compilations) <= 2 * 5 * 2
    compilations.clear()
    for count in (3, 500, 2000, 150_001):
        view_of(oracle_of(gaussian(7, 2, count))).ask(some_pairs(count, 7))
    assert compilations == []


def test_a_batched_function_gets_its_dtype_and_cannot_spoil_the_queries():
    def vandal(X):
        assert X.dtype == np.float32
        answers = numpy_box(MODEL)(X)
        X[:] = 0
        return answers

    result = jx.extract(jx.Oracle.from_batched(vandal, width=5, dtype="float32"))
    assert jx.compare(result.model, MODEL) < 1e-3


@pytest.mark.parametrize(
    ("oracle", "low", "high"),
    [
        (lambda: batched(MODEL), 5e-17, 2e-15),
        (lambda: oracle_of(MODEL, "float32"), 2e-8, 1e-6),
        (lambda: stock_nnx(16, 4, 4, 0)[0], 5e-9, 1e-6),
        (lambda: batched(MODEL).with_noise(1e-5, relative=True), 4e-6, 3e-5),
        (lambda: batched(MODEL).rounded(digits=6), 1e-7, 1e-5),
        (lambda: batched(gaussian(5, 2, 0), spoil=lambda y: np.round(y, 2)), 1e-3, 1e-2),
        (lambda: exact(MODEL, 120), 1e-123, 1e-119),
        (lambda: exact(MODEL, 120).rounded(digits=40), 1e-42, 1e-39),
    ],
)
def test_noise_is_measured_and_not_read_from_the_dtype(oracle, low, high):
    with mpmath.workdps(140):
        assert low < survey(view_of(oracle()), np.random.default_rng(0)).relative_noise < high


def test_relative_noise_is_measured_on_answers_of_typical_size():
    found = [
        survey(view_of(batched(MODEL).with_noise(1e-3, relative=True, seed=seed)), rng, 1.0)
        for seed, rng in enumerate(np.random.default_rng(0).spawn(200))
    ]
    ratios = [each.noise / (1e-3 * np.sqrt(np.mean(each.answers**2))) for each in found]
    assert 1 / 2 < min(ratios) < max(ratios) < 2


@pytest.mark.parametrize("factor", [1e-8, 1, 1e8])
def test_the_scale_of_the_weights_is_found(factor):
    model = gaussian(6, 2, 0)
    found = survey(
        view_of(batched(jx.Attention(model.W * factor, model.v))), np.random.default_rng(0)
    )
    assert 1 / 3 < found.scale * (6 * factor) ** 0.5 < 3


@pytest.mark.parametrize("make", [batched, exact])
def test_wrappers_distort_as_promised(make):
    X, oracle = np.random.default_rng(0).normal(size=(300, 2, 5)), make(MODEL)
    clean = oracle(X).astype(float)

    def change(wrapped):
        return wrapped(X).astype(float) - clean

    assert 0.9e-3 < abs(change(oracle.with_noise(1e-3, kind="bounded"))).max() <= 1.0001e-3
    assert np.std(change(oracle.with_noise(1e-3, relative=True)) / clean) == pytest.approx(
        1e-3, rel=0.2
    )
    assert list(oracle.rounded(digits=3)(X).astype(float)) == [float(f"{y:.3g}") for y in clean]
    assert list(oracle.rounded(decimals=2)(X).astype(float)) == [
        round(y, 2) for y in clean.tolist()
    ]
    assert list(oracle.rounded(bits=24)(X).astype(float)) == list(clean.astype(np.float32))


def test_the_token_cap_is_enforced():
    box = Counted(numpy_box(MODEL))
    with pytest.raises(ValueError, match="max_token_norm"):
        jx.Oracle.from_batched(box, width=5, max_token_norm=2)(np.ones((1, 1, 5)))
    assert box.lengths == []


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: jx.Oracle.from_jax(jnp.sum, width=0), ValueError, "width"),
        (lambda: jx.Oracle.from_jax(jnp.sum, width=4097), ValueError, "limit of 4,096"),
        (lambda: jx.Oracle.from_jax(jnp.sum, width=2.5), TypeError, "width"),
        (lambda: jx.Oracle.from_batched(np.sum, width=2, dtype="int32"), ValueError, "dtype"),
        (lambda: jx.Oracle.from_batched(3, width=2), TypeError, "function"),
        (lambda: jx.Oracle.from_mpmath(sum, width=2, digits=5001), ValueError, "limit of 5,000"),
        (lambda: batched(MODEL).with_noise(-1), ValueError, "size"),
        (lambda: batched(MODEL, max_batch=0), ValueError, "max_batch"),
        (lambda: batched(MODEL, retries=-1), ValueError, "retries"),
        (lambda: batched(MODEL, max_length=2)(np.ones((1, 3, 5))), ValueError, "max_length=2"),
        (lambda: batched(MODEL).rounded(), ValueError, "digits or bits"),
        (
            lambda: dataclasses.replace(batched(MODEL), max_token_norm=0),
            ValueError,
            "max_token_norm",
        ),
    ],
)
def test_bad_arguments_are_named(build, error, words):
    with pytest.raises(error, match=words):
        build()
