"""Layers as Gemma, MaxText and TransformerLens save them, against those code bases' own answers.

`make test-downloads` installs them. MaxText needs Python 3.12, and is skipped before that.
"""

import os

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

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
    """Draws all arrays anew, since gains start out plain and would hide a misreading."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: rng.normal(size=a.shape).astype("float32") / 3, arrays)


def saved(tree, folder):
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
    path = saved(tree, tmp_path / "M")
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
    path = saved(gemma_block(2, **options)[1], tmp_path / "M")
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
    saved({"params": {"params": nnx.to_pure_dict(params)}}, folder)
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
    import safetensors.torch
    import torch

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
    model = lens.HookedTransformer(config).eval().requires_grad_(False)
    torch.manual_seed(0)
    for array in model.parameters():
        torch.nn.init.normal_(array, std=0.3)
    safetensors.torch.save_file({n: a.contiguous() for n, a in model.state_dict().items()}, path)
    return model.blocks[1], torch.from_numpy(X)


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
