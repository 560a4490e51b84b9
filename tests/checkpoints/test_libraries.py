"""Layers as other libraries save them, and as those run them. `make test-downloads` runs these."""

import os

import jax
import numpy as np
import pytest
from flax import serialization

import jax_extract as jx

pytestmark = pytest.mark.download

WIDTH, HEADS = 12, 3
X = np.random.default_rng(0).normal(size=(2, 7, WIDTH)).astype("float32")


@pytest.fixture(autouse=True)
def no_tensor_floats():
    with jax.default_matmul_precision("highest"):
        yield


def assert_agrees(path, wanted, **options):
    found = jx.Oracle.from_checkpoint(path, readout="all", **options)(X)
    wanted = np.asarray(wanted)[:, -1]
    assert np.linalg.norm(found - wanted) < 1e-5 * np.linalg.norm(wanted)


def redrawn(arrays):
    """Biases and gains start out plain, and would hide a misreading."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: rng.normal(size=a.shape).astype("float32") / 3, arrays)


def saved(module, path):
    import safetensors.torch
    import torch

    torch.manual_seed(0)
    for array in module.eval().requires_grad_(False).parameters():
        torch.nn.init.normal_(array, std=0.3)
    safetensors.torch.save_file(module.state_dict(), path)
    return torch.from_numpy(X)


def test_haiku(tmp_path):
    import haiku as hk

    def forward(X):
        X = hk.LayerNorm(-1, True, True)(X)
        start = hk.initializers.TruncatedNormal()
        return hk.MultiHeadAttention(HEADS, 5, w_init=start, value_size=2, model_size=7)(X, X, X)

    model = hk.without_apply_rng(hk.transform(forward))
    params = redrawn(model.init(jax.random.key(0), X))
    (tmp_path / "M").write_bytes(serialization.msgpack_serialize(params))
    assert_agrees(tmp_path / "M", model.apply(params, X), scope="normed", assume={"heads": HEADS})


def test_equinox_saved_as_its_refusal_says(tmp_path):
    import equinox as eqx

    options = {"qk_size": 5, "vo_size": 2, "use_query_bias": True, "use_output_bias": True}
    model = eqx.nn.MultiheadAttention(HEADS, WIDTH, **options, key=jax.random.key(0))
    eqx.tree_serialise_leaves(tmp_path / "M.eqx", model)
    with pytest.raises(ValueError, match="without names") as refusal:
        jx.Oracle.from_checkpoint(tmp_path / "M.eqx")
    names = {"numpy": np, "jax": jax, "eqx": eqx, "model": model, "FILE": tmp_path / "M.npz"}
    exec(str(refusal.value).partition("with names: ")[2], names)
    assert_agrees(tmp_path / "M.npz", jax.vmap(model)(X, X, X), assume={"heads": HEADS})


@pytest.mark.parametrize("name", ["M.weights.h5", "M.keras", "M.h5"])
@pytest.mark.parametrize("grouped", [False, True])
def test_keras(name, grouped, tmp_path):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    # With a rate of dropout, Keras avoids JAX's kernel, which needs keys and values of one size.
    attention = keras.layers.MultiHeadAttention(HEADS, 5, value_dim=2, dropout=0.1)
    attention = keras.layers.GroupQueryAttention(5, 4, 2) if grouped else attention
    normed = keras.layers.LayerNormalization()(inputs := keras.Input((None, WIDTH)))
    model = keras.Model(inputs, attention(normed, normed))
    model.set_weights(redrawn(model.get_weights()))
    (model.save_weights if name == "M.weights.h5" else model.save)(tmp_path / name)
    if (
        name == "M.h5"
    ):  # The old format keeps each layer in a group of its own, with no norm beside.
        assert_agrees(tmp_path / name, attention(X, X))
    else:
        assert_agrees(tmp_path / name, model(X), scope="normed")


def test_timm(tmp_path):
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(8, 2, embed_dim=WIDTH, depth=2, num_heads=HEADS)
    inputs, block = saved(model, path := tmp_path / "M.safetensors"), model.blocks[1]
    options = {"layer": 1, "assume": {"heads": HEADS}}
    assert_agrees(path, block.attn(inputs), **options)
    assert_agrees(path, block.attn(block.norm1(inputs)), scope="normed", **options)
    assert_agrees(path, block(inputs), scope="block", **options)


@pytest.mark.parametrize("bias", [False, True])
def test_pytorch(bias, tmp_path):
    import torch

    module = torch.nn.MultiheadAttention(WIDTH, HEADS, bias=bias, batch_first=True)
    inputs = saved(module, tmp_path / "M")
    assert_agrees(tmp_path / "M", module(inputs, inputs, inputs)[0], assume={"heads": HEADS})


def test_pytorch_with_a_learnt_extra_key_is_refused(tmp_path):
    import torch

    saved(torch.nn.MultiheadAttention(WIDTH, HEADS, add_bias_kv=True), tmp_path / "M")
    with pytest.raises(ValueError, match="bias_k"):
        jx.Oracle.from_checkpoint(tmp_path / "M", assume={"heads": HEADS})
