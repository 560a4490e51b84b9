"""Recovered models under JAX's transformations and Optax, and compositions beside stock Flax."""

import dataclasses
import pickle

import jax
import numpy as np
import optax
import pytest

import jax_extract as jx
from benchmarks.sublayers import random_layer
from benchmarks.targets import gaussian
from jax_extract.checkpoints.running.folding import folded
from jax_extract.model import parts
from jax_extract.model.mlp import MLP, Linear
from jax_extract.model.norm import Norm
from jax_extract.model.stack import Block, Stack
from jax_extract_models import Rotary, SubLayer
from jax_extract_models import Stack as FlaxStack

WIDTH = 8
X = np.random.default_rng(0).normal(size=(4, 7, WIDTH))


def transformer(seed):
    rng = np.random.default_rng(seed)
    W = rng.normal(size=(2, WIDTH, WIDTH))
    return jx.Transformer(W, rng.normal(size=3), rng.normal(size=(3, 2, WIDTH)))


MODELS = {
    "bare": lambda seed: gaussian(WIDTH, 2, seed),
    "windowed": lambda seed: folded(*random_layer(WIDTH, 2, seed, "layer", "T5's bias", window=4)),
    "rotary": lambda seed: folded(*random_layer(WIDTH, 1, seed, "rms", "partial rotary")),
    "transformer": transformer,
}


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def loss(model):
    return (model(X) ** 2).sum() + (model.W**2).sum()


def trained(model):
    optimiser = optax.adamw(1e-3)

    @jax.jit
    def step(model):
        updates, _ = optimiser.update(jax.grad(loss)(model), optimiser.init(model), model)
        return optax.apply_updates(model, updates)

    return step(model)


@pytest.mark.parametrize("name", MODELS)
def test_jit_and_vmap_give_what_numpy_gives(name):
    models = [MODELS[name](seed) for seed in (0, 1)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    over_inputs = jax.jit(jax.vmap(models[0]))(X[:, None])[:, 0]
    over_models = jax.jit(jax.vmap(lambda model: model(X)))(stacked)
    np.testing.assert_allclose(over_inputs, models[0](X), atol=1e-12)
    np.testing.assert_allclose(over_models, [model(X) for model in models], atol=1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_matches_a_difference_quotient(name):
    model, rng = MODELS[name](0), np.random.default_rng(1)
    # The direction leaves alone what is not trained: ε, and the pairs that do not turn.
    direction = jax.tree.map(lambda a: a * rng.normal(size=np.shape(a)) * (np.ndim(a) > 0), model)
    ahead, behind = (
        jax.tree.map(lambda a, d, step=step: a + step * d, model, direction)
        for step in (1e-6, -1e-6)
    )
    slope = jax.jit(lambda model: optax.tree.vdot(jax.grad(loss)(model), direction))(model)
    np.testing.assert_allclose(slope, (loss(ahead) - loss(behind)) / 2e-6, rtol=1e-6)


def test_a_model_can_be_made_under_grad():
    slope = jax.grad(lambda W: jx.Attention(W, [[2.0]])([[[1.0], [0.0]]])[0] + W.sum())
    assert jax.jit(slope)(np.ones((1, 1, 1))).item() == 1.0


@pytest.mark.parametrize("name", MODELS)
def test_a_step_of_adamw_keeps_the_structure(name):
    before = MODELS[name](0)
    after = trained(before)
    assert jax.tree.structure(after) == jax.tree.structure(before)
    assert after.describe() == before.describe()
    assert 1e-5 < jx.compare(after, before) < 0.5
    assert loss(after) < loss(before)


def test_a_recovered_model_is_trained_checked_saved_and_exported(tmp_path):
    oracle = jx.Oracle.from_batched(MODELS["windowed"](0), width=WIDTH, outputs=WIDTH)
    result = jx.extract(oracle)
    with jax.enable_x64(False):  # As most users have it, so the leaves become float32.
        after = trained(result.model)
    checked = jx.check(after, jx.Oracle.from_batched(after, width=WIDTH, outputs=WIDTH))
    assert checked.ok, checked.message
    assert not jx.check(after, oracle, tolerance=1e-6).ok
    assert jx.export(checked, tmp_path / "checked").folder.exists()
    assert jx.export(dataclasses.replace(result, model=after), tmp_path / "given").folder.exists()


def test_a_model_is_immutable_and_survives_pickling():
    model = MODELS["rotary"](0)
    assert jx.compare(pickle.loads(pickle.dumps(model)), model) < 1e-14
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.positions = None
    with pytest.raises(ValueError, match="read-only"):
        model.W[0] = 0


def composed(flax, params):
    """The same function as a Flax stack whose norms have no gains or shifts."""

    def linear(name):
        return Linear(**params[name]) if name in params else None

    norm = Norm(flax.attention.norm, flax.attention.epsilon)
    blocks = [
        Block(
            folded(flax.attention, params[f"attention_{k}"]),
            MLP(linear(f"up_{k}"), linear(f"down_{k}"), flax.activation, linear(f"gate_{k}"), norm),
            flax.parallel,
        )
        for k in range(flax.layers)
    ]
    return Stack(tuple(blocks), params.get("positions"), norm, linear("logits"))


@pytest.mark.parametrize(
    ("attention", "options"),
    [
        ({"norm": "layer"}, {"positions": 7, "activation": "gelu_tanh"}),
        ({"norm": "rms", "rotary": Rotary((0.7,)), "window": 3}, {"gated": True, "parallel": True}),
    ],
)
def test_a_stack_of_parts_answers_as_flax_does_and_is_stored_whole(attention, options):
    layer = SubLayer(2, 4, **attention)
    flax = FlaxStack(layer, 2, 5, final_norm=layer.norm, vocabulary=3, **options)
    rng = np.random.default_rng(0)
    params = jax.tree_util.tree_map_with_path(
        lambda path, leaf: (
            np.full(leaf.shape, float(path[-1].key == "scale"))
            if "norm" in jax.tree_util.keystr(path)
            else rng.normal(size=leaf.shape) / 3
        ),
        jax.eval_shape(flax.init, jax.random.key(0), X)["params"],
    )
    arrays = {}
    stack = parts.decode(parts.encode(composed(flax, params), arrays), arrays.pop)
    wanted = jax.jit(flax.apply)({"params": params}, X[:, :5])
    np.testing.assert_allclose(jax.jit(stack)(X[:, :5]), wanted, atol=1e-12)
    np.testing.assert_allclose(stack.every_position(X)[:, 4], wanted, atol=1e-12)
    assert arrays == {}
