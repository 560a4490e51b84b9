"""`from_jax` and `from_flax` against the user's own call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, PartitionSpec

import jax_extract as jx

X = np.random.default_rng(0).normal(size=(3, 3, 4)).astype("float32")
W = np.random.default_rng(1).normal(size=(4, 4)).astype("float32")


def attend(W, X):
    return jax.nn.softmax(X @ W @ X[-1]) @ X[:, 0]


def drawing(X):
    return attend(jax.random.normal(jax.random.key(0), (4, 4)), X)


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


def test_parameters_that_hold_functions_sizes_and_names():
    def layer(params, X):
        return params["activation"](attend(params["W"], X[-params["window"] :]))

    params = {"W": W, "window": 2, "activation": jnp.tanh, "name": "first"}
    assert_same(jx.Oracle.from_jax(layer, params=params, width=4), lambda X: layer(params, X))


@pytest.mark.download
def test_an_equinox_module_as_parameters():
    import equinox as eqx

    def layer(modules, X):
        return modules[1](modules[0](X, X, X)[-1])

    key = jax.random.key(0)
    attention = eqx.nn.MultiheadAttention(2, 4, dropout_p=0.5, inference=True, key=key)
    modules = attention, eqx.nn.MLP(4, "scalar", 3, 1, key=key)
    assert_same(jx.Oracle.from_jax(layer, params=modules, width=4), lambda X: layer(modules, X))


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


class Normed(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, X, train=True):
        return self.dropout(self.norm(X), deterministic=not train).cumsum(-2)


def test_an_nnx_module_runs_in_evaluation_mode_and_stays_in_training_mode():
    module = Normed()
    answers = jx.Oracle.from_flax(module, width=4, readout="all")(X)
    assert not module.norm.use_running_average
    assert not module.norm.mean[...].any()
    module.eval()
    np.testing.assert_allclose(answers, module(X, train=False)[:, -1], atol=1e-5)


def test_an_nnx_part_that_trains_whatever_its_mode_is_named():
    with pytest.raises(ValueError, match=r"still in training mode.*random numbers"):
        jx.Oracle.from_flax(nnx.Sequential(Normed()), width=4)


class ByArgument(linen.Module):
    @linen.compact
    def __call__(self, X, train=True):
        return linen.Dropout(0.5, deterministic=not train)(X).cumsum(-2)


class ByField(linen.Module):
    is_training: bool = True

    @linen.compact
    def __call__(self, X):
        return ByArgument()(X, self.is_training)


@pytest.mark.parametrize("module", [ByArgument(), ByField(), linen.Sequential([ByArgument()])])
def test_a_linen_module_that_trains_by_default(module):
    oracle = jx.Oracle.from_flax(module, {}, width=4, readout="all", batched=False)
    np.testing.assert_allclose(oracle(X), X.sum(1), atol=1e-6)


def test_dropout_that_is_built_in_is_named():
    with pytest.raises(ValueError, match="still in training mode"):
        jx.Oracle.from_flax(
            linen.Sequential([linen.Dropout(0.5, deterministic=False)]), {}, width=4
        )


class Function(linen.Module):
    fn: object

    def __call__(self, X):
        return self.fn(self, X)


def test_a_module_that_draws_its_own_weights_is_held_to_its_own_call():
    module = Function(lambda _, X: drawing(X))
    variables = {"unused": W}
    with pytest.raises(ValueError, match='Pass dtype="float32"'):
        jx.Oracle.from_flax(module, variables, width=4, batched=False)
    assert_same(jx.Oracle.from_flax(module, variables, width=4, dtype="float32"), drawing)


def test_a_module_that_means_two_things_asks_for_its_axes():
    module = Function(lambda _, X: (X * jax.nn.softmax(X, axis=1)).cumsum(-2))
    with pytest.raises(ValueError, match="batched=False or batched=True"):
        jx.Oracle.from_flax(module, {}, width=4)


def test_constants_keep_their_digits_when_the_weights_lose_theirs():
    module = Function(lambda self, X: jnp.cos(1000 * self.get_variable("tables", "angle")))
    variables = {"params": {"W": W}, "tables": {"angle": np.float32([0.123])}}
    oracle = jx.Oracle.from_flax(module, variables, width=4, dtype="bfloat16", batched=False)
    np.testing.assert_allclose(oracle(X), np.cos(123), rtol=1e-3)
