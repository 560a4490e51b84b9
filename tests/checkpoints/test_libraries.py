"""Layers as other libraries and code bases save them, against those libraries' own answers.

`make test-downloads` installs them. MaxText needs Python 3.12, and is skipped before that.
"""

import os

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jax_extract as jx

pytestmark = pytest.mark.download

WIDTH = 16
HEADS = 4
HEAD_SIZE = 6
LENGTH = 8
BASE = 50
# Small tokens let a wrong ε in a norm show.
X = np.random.default_rng(0).normal(size=(1, LENGTH, WIDTH)).astype("float32") / 10
POSITIONS = np.arange(LENGTH)[None]


@pytest.fixture(autouse=True)
def plain_float32():
    with jax.enable_x64(False), jax.default_matmul_precision("highest"):
        yield


def assert_agrees(path, wanted, **options):
    with jax.enable_x64(True):
        found = jx.Oracle.from_checkpoint(path, readout="all", **options)(X)
    wanted = np.asarray(wanted)[:, -1]
    assert np.linalg.norm(found - wanted) < 1e-5 * np.linalg.norm(wanted)


def redrawn(arrays):
    """Draws all arrays anew, since biases and gains start out plain and would hide a misreading."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: rng.normal(size=a.shape).astype("float32") / 3, arrays)


def in_safetensors(module, path):
    """Saves a PyTorch module with all its arrays drawn anew, and returns X as a tensor."""
    import safetensors.torch
    import torch

    torch.manual_seed(0)
    for array in module.eval().requires_grad_(False).parameters():
        torch.nn.init.normal_(array, std=0.3)
    safetensors.torch.save_file({n: a.contiguous() for n, a in module.state_dict().items()}, path)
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
    # The old format keeps each layer in a group of its own, with no norm beside.
    if name == "M.h5":
        assert_agrees(tmp_path / name, attention(X, X))
    else:
        assert_agrees(tmp_path / name, model(X), scope="normed")


def test_timm(tmp_path):
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(8, 2, embed_dim=WIDTH, depth=2, num_heads=HEADS)
    path = tmp_path / "M.safetensors"
    inputs = in_safetensors(model, path)
    block = model.blocks[1]
    options = {"layer": 1, "assume": {"heads": HEADS}}
    assert_agrees(path, block.attn(inputs), **options)
    assert_agrees(path, block.attn(block.norm1(inputs)), scope="normed", **options)
    assert_agrees(path, block(inputs), scope="block", **options)


@pytest.mark.parametrize("bias", [False, True])
def test_pytorch(bias, tmp_path):
    import torch

    module = torch.nn.MultiheadAttention(WIDTH, HEADS, bias=bias, batch_first=True)
    inputs = in_safetensors(module, tmp_path / "M")
    assert_agrees(tmp_path / "M", module(inputs, inputs, inputs)[0], assume={"heads": HEADS})


def test_pytorch_with_a_learnt_extra_key_is_refused(tmp_path):
    import torch

    in_safetensors(torch.nn.MultiheadAttention(WIDTH, HEADS, add_bias_kv=True), tmp_path / "M")
    with pytest.raises(ValueError, match="bias_k"):
        jx.Oracle.from_checkpoint(tmp_path / "M", assume={"heads": HEADS})


def in_orbax(tree, folder):
    with ocp.StandardCheckpointer() as saver:
        saver.save(folder, tree)
    return folder


def gemma_block(groups, **options):
    modules = pytest.importorskip("gemma.modules")
    plain = {"use_post_attn_norm": False, "use_post_ffw_norm": False}
    block = modules.Block(
        num_heads=HEADS,
        num_kv_heads=groups,
        embed_dim=WIDTH,
        head_dim=HEAD_SIZE,
        hidden_dim=20,
        attn_type=modules.AttentionType.GLOBAL,
        query_pre_attn_scalar=HEAD_SIZE**-0.5,
        transpose_gating_einsum=False,
        rope_base_frequency=BASE,
        **plain | options,
    )
    rest = (POSITIONS, None, np.tri(LENGTH, dtype=bool)[None])
    variables = redrawn(block.init(jax.random.key(0), X, *rest))
    return block.bind(variables), {"transformer": {"layer_0": variables["params"]}}, rest


@pytest.mark.parametrize("groups", [1, 2, HEADS])
def test_gemma(groups, tmp_path):
    block, tree, rest = gemma_block(groups)
    path = in_orbax(tree, tmp_path / "M")
    assume = {"rotary": BASE}
    assert_agrees(path, block.attn(X, *rest)[1], assume=assume)
    normed = block.pre_attention_norm(X)
    assert_agrees(path, block.attn(normed, *rest)[1], scope="normed", assume=assume)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_post_attn_norm": True, "attn_logits_soft_cap": 50.0}, "capped"),
        ({"use_post_attn_norm": True, "use_qk_norm": True}, "normalises queries and keys"),
    ],
)
def test_gemma_2_and_3_are_refused(options, words, tmp_path):
    path = in_orbax(gemma_block(2, **options)[1], tmp_path / "M")
    with pytest.raises(ValueError, match=words):
        jx.Oracle.from_checkpoint(path, assume={"rotary": BASE})


def maxtext_model(folder, **options):
    """Builds a whole model of two layers, and saves it under the names that training uses."""
    os.environ.setdefault("DECOUPLE_GCLOUD", "TRUE")  # MaxText then needs no cloud libraries.
    pyconfig = pytest.importorskip("maxtext.configs.pyconfig")
    from maxtext.models.models import Transformer
    from maxtext.utils.globals import MAXTEXT_CONFIGS_DIR

    sizes = {
        "base_emb_dim": WIDTH,
        "base_num_query_heads": HEADS,
        "base_num_kv_heads": HEADS,
        "head_dim": HEAD_SIZE,
        "base_mlp_dim": 20,
        "base_num_decoder_layers": 2,
        "vocab_size": 10,
        "max_target_length": LENGTH,
        "max_prefill_predict_length": LENGTH // 2,
        "per_device_batch_size": 1,
    }
    config = pyconfig.initialize(
        ["", os.path.join(MAXTEXT_CONFIGS_DIR, "base.yml")],
        run_name="test",
        base_output_directory=str(folder.parent),
        enable_checkpointing=False,
        skip_jax_distributed_system=True,
        attention="dot_product",
        dtype="float32",
        rope_max_timescale=BASE,
        **sizes | options,
    )
    devices = np.reshape(jax.devices()[:1], [1] * len(config.mesh_axes))
    mesh = jax.sharding.Mesh(devices, config.mesh_axes)
    model = Transformer(config, mesh, None, rngs=nnx.Rngs(0))
    params = redrawn(nnx.state(model, nnx.Param))
    nnx.update(model, params)
    in_orbax({"params": {"params": nnx.to_pure_dict(params)}}, folder)
    if not config.scan_layers:
        return model.decoder.layers_1
    block = type(model.decoder.layers)(config, "train", mesh, nnx.Rngs(0))
    nnx.update(block, jax.tree.map(lambda array: array[:, 1], params["decoder"]["layers"]))
    return block


@pytest.mark.parametrize(
    "options",
    [
        {"scan_layers": True},
        {"scan_layers": False, "base_num_kv_heads": 2},
        {"scan_layers": False, "fused_qkv": True},
    ],
    ids=["scanned", "grouped", "fused"],
)
@pytest.mark.parametrize("scope", ["attention", "normed", "block"])
def test_maxtext(scope, options, tmp_path):
    block = maxtext_model(tmp_path / "M", **options)
    inputs = block.pre_self_attention_layer_norm(X) if scope == "normed" else X
    if scope == "block":
        wanted = block(inputs, None, POSITIONS, True, "train")[0]
    else:
        wanted = block.self_attention(inputs, inputs, POSITIONS, deterministic=True)[0]
    assert_agrees(tmp_path / "M", wanted, layer=1, scope=scope, assume={"rotary": BASE})


def lens_block(path, **options):
    lens = pytest.importorskip("transformer_lens")
    config = lens.HookedTransformerConfig(
        n_layers=2,
        d_model=WIDTH,
        n_ctx=LENGTH,
        d_head=HEAD_SIZE,
        n_heads=HEADS,
        d_vocab=10,
        act_fn="gelu",
        device="cpu",
        **options,
    )
    model = lens.HookedTransformer(config)
    return model.blocks[1], in_safetensors(model, path)


@pytest.mark.parametrize("norm", ["LN", "RMS"])
def test_transformer_lens(norm, tmp_path):
    block, inputs = lens_block(tmp_path / "M", normalization_type=norm)
    assert_agrees(tmp_path / "M", block.attn(inputs, inputs, inputs), layer=1)
    normed = block.ln1(inputs)
    assert_agrees(tmp_path / "M", block.attn(normed, normed, normed), layer=1, scope="normed")


def test_transformer_lens_with_rotary_tables_is_refused(tmp_path):
    lens_block(tmp_path / "M", positional_embedding_type="rotary", rotary_dim=HEAD_SIZE)
    with pytest.raises(ValueError, match="rotary_cos"):
        jx.Oracle.from_checkpoint(tmp_path / "M", layer=1)
