"""`from_jax` against the user's own call."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jax_extract as jx

X = np.random.default_rng(0).normal(size=(3, 3, 4)).astype("float32")
W = np.random.default_rng(1).normal(size=(4, 4)).astype("float32")


def attend(W, X):
    """Attention without its softmax, which takes far longer to compile than all the rest."""
    return (X @ W @ X[-1]) @ X[:, 0]


def drawing(X):
    return X[-1] @ jax.random.uniform(jax.random.key(0, impl="rbg"), 4)


def scanning(X):
    start = jnp.zeros((), jnp.float32)
    return jax.lax.scan(lambda total, x: (total + x @ (jnp.ones(4) / 4), None), start, X)[0]


def assert_same(oracle, own, rtol=1e-4):
    np.testing.assert_allclose(oracle(X), jax.jit(jax.vmap(own))(X), rtol=rtol, atol=1e-6)


@pytest.mark.parametrize("fn", [drawing, scanning])
def test_x64_stays_off_and_float64_is_refused_where_it_changes_the_function(fn):
    with pytest.raises(ValueError, match=r'needs x64.*Pass dtype="float32"'):
        jx.Oracle.from_jax(fn, width=4)
    assert_same(jx.Oracle.from_jax(fn, width=4, dtype="float32"), fn)


def test_x64_stays_on_for_a_user_who_had_it_on():
    with jax.enable_x64(True):
        oracle = jx.Oracle.from_jax(drawing, width=4, dtype="float32")
        wanted = jax.jit(jax.vmap(drawing))(X)
    np.testing.assert_allclose(oracle(X), wanted, rtol=1e-6)


def test_float32_traces_do_not_round_the_weights_of_a_float64_oracle():
    weights = np.random.default_rng(2).normal(size=4)

    def layer(X):
        return X[-1] @ weights

    for dtype in ("float32", "float64"):
        oracle = jx.Oracle.from_jax(layer, width=4, dtype=dtype)
    np.testing.assert_allclose(oracle(X[:, :2]), X[:, 1] @ weights, rtol=1e-13)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_function_that_needs_the_users_mesh(kind):
    constrain = jax.lax.with_sharding_constraint if kind == AxisType.Auto else jax.sharding.reshard
    mesh = jax.make_mesh((1,), ("model",), (kind,))

    def sharded(W, X):
        return attend(constrain(W, PartitionSpec()), X)

    with jax.set_mesh(mesh):
        params = jax.device_put(W, PartitionSpec("model"))
        oracle = jx.Oracle.from_jax(sharded, params=params, width=4)
        inside = oracle(X)
        assert jax.sharding.get_mesh() == mesh
    assert_same(oracle, lambda X: attend(W, X))
    np.testing.assert_array_equal(oracle(X), inside)


def test_parameters_that_hold_sizes_functions_and_names():
    class Layer(eqx.Module):
        W: jax.Array
        window: int
        activation: object
        names: set  # It has no hash, so this module shares no compilations.

        def __call__(self, X):
            return self.activation(attend(self.W, X[-self.window :]))

    layer = Layer(W, 2, jnp.tanh, {"first"})
    assert_same(jx.Oracle.from_jax(Layer.__call__, params=layer, width=4), lambda X: layer(X))


def test_a_function_is_compiled_again_only_if_what_it_closes_over_has_changed(compilations):
    held = {"W": W}

    def layer(gain, X):
        return gain * attend(held["W"], X) + scanning(X.astype("float32"))

    options = {"width": 4, "dtype": "float32"}
    first = jx.Oracle.from_jax(layer, params=1.0, **options)(X)
    compilations.clear()
    assert not np.allclose(jx.Oracle.from_jax(layer, params=2.0, **options)(X), first)
    assert compilations == []
    held["W"] = -W
    assert_same(jx.Oracle.from_jax(layer, params=1.0, **options), lambda X: layer(1.0, X))


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda X, rng=np.random.default_rng(0): X[-1] @ rng.normal(size=4), "NumPy's random"),  # noqa: B008
        (lambda X: np.asarray(X).sum(), "cannot be jitted"),
    ],
)
def test_a_function_that_jit_would_change_is_sent_to_from_batched(fn, words):
    with pytest.raises(ValueError, match=f"{words}.*from_batched"):
        jx.Oracle.from_jax(fn, width=4, dtype="float32")


def test_rounding_that_a_model_magnifies_is_no_mismatch():
    def cancelling(X):
        return (attend(W, X) + 1e5) - 1e5

    assert_same(jx.Oracle.from_jax(cancelling, width=4), lambda X: attend(W, X))


def test_a_function_that_needs_x64_gets_it():
    def layer(X):
        assert X.dtype == np.float64
        return X[-1, 0]

    np.testing.assert_array_equal(jx.Oracle.from_jax(layer, width=4)(X), X[:, -1, 0])


def test_every_position_of_a_vector_answer_is_compared_and_the_last_is_read():
    def causal(X):
        return (X @ W).cumsum(0)

    def drawn_at_the_first(X, rng=np.random.default_rng(0)):  # noqa: B008
        return causal(X).at[0].add(rng.normal())

    options = {"width": 4, "outputs": 4, "dtype": "float32", "every_position": True}
    assert_same(jx.Oracle.from_jax(causal, **options), lambda X: causal(X)[-1])
    with pytest.raises(ValueError, match="off your own call's"):
        jx.Oracle.from_jax(drawn_at_the_first, **options)
    last_only = jx.Oracle.from_jax(lambda X: X[-1], **options)
    assert jx.extract(last_only, throw=False).status is jx.Status.WRONG_SHAPE
