import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx

import jax_extract as jx
from benchmarks.targets import flax_truth, gaussian, transformer
from jax_extract_models import OneLayerTransformer
from support import batched, cli

X = np.random.default_rng(0).normal(size=(5, 9, 6))


def run_exported(folder, X, module=linen.MultiHeadDotProductAttention):
    """With Flax and Orbax alone."""
    with jax.enable_x64(True):
        variables = ocp.StandardCheckpointer().restore(folder)
        return np.asarray(
            module(**json.loads((folder / "module.json").read_text())).apply(variables, X)
        )


def test_a_live_linen_module_with_dropout(weights):
    module = linen.MultiHeadDotProductAttention(2, dropout_rate=0.5)
    for readout in (np.arange(6.0), "all"):
        truth = flax_truth(weights, np.eye(6) if isinstance(readout, str) else readout)
        np.testing.assert_allclose(
            jx.Oracle.from_flax(module, {"params": weights}, width=6, readout=readout)(X),
            truth(X),
            atol=1e-12,
        )


def test_a_live_nnx_module_is_not_changed():
    module = nnx.MultiHeadAttention(2, 6, dropout_rate=0.5, rngs=nnx.Rngs(0))
    answers = jx.Oracle.from_flax(module, width=6, readout=2)(X)
    assert module.decode is None
    with jax.default_matmul_precision("highest"):
        wanted = module(X, decode=False, deterministic=True)[:, -1, 2]
    np.testing.assert_allclose(answers, wanted, atol=1e-5)


def test_live_modules_with_wrong_arguments(weights):
    module = linen.MultiHeadDotProductAttention(2)
    with pytest.raises(ValueError, match="needs its variables"):
        jx.Oracle.from_flax(module, width=6)
    with pytest.raises(ValueError, match=r"\[length, 8\]"):
        jx.Oracle.from_flax(module, {"params": weights}, width=8)


def test_checkpoint_to_export_is_a_drop_in_replacement(checkpoint, weights, tmp_path):
    assert cli("extract", checkpoint, "--readout", "all", "--out", tmp_path / "R").exit_code == 0
    assert cli("verify", tmp_path / "R", checkpoint).exit_code == 0
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E").exit_code == 0
    with jax.enable_x64(True):
        original = linen.MultiHeadDotProductAttention(2).apply({"params": weights}, X)
    np.testing.assert_allclose(run_exported(tmp_path / "E", X), original, atol=1e-8, rtol=0)
    assert json.loads((tmp_path / "E" / "module.json").read_text())["qkv_features"] == 6
    assert not (tmp_path / "E" / "skip.npy").exists()
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E").exit_code == 2
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E", "--force").exit_code == 0


@pytest.mark.parametrize("heads", [0, 2])
def test_a_residual_term_is_saved_beside_the_checkpoint(heads, tmp_path):
    truth = gaussian(6, heads, 0, biases=True)
    written = jx.export(jx.extract(batched(truth)), tmp_path / "E")
    outputs = run_exported(written.folder, X) + X @ np.load(written.skip)
    np.testing.assert_allclose(outputs[:, -1, 0], truth(X), atol=1e-8, rtol=0)


def test_a_transformer_exports_at_its_own_width(tmp_path):
    module, variables = transformer(6, 2, 9, 0)
    oracle = jx.Oracle.from_flax(module, variables, width=6)
    written = jx.export(jx.extract_transformer(oracle), tmp_path / "E")
    assert (written.arguments["out_features"], written.arguments["head_size"]) == (6, 3)
    np.testing.assert_allclose(
        run_exported(written.folder, X, OneLayerTransformer), oracle(X), atol=1e-8, rtol=0
    )


def test_a_failure_is_not_exported(tmp_path):
    with pytest.raises(ValueError, match="not a recovered model"):
        jx.export(
            jx.extract(batched(gaussian(3, 2, 0)), max_queries=900, throw=False), tmp_path / "E"
        )


class Batched(linen.Module):
    @linen.compact
    def __call__(self, X):
        batch, length, _ = X.shape
        return linen.MultiHeadDotProductAttention(2, name="attn")(X).reshape(batch, length, -1)


class LastOfBatch(linen.Module):
    @linen.compact
    def __call__(self, X):
        return linen.MultiHeadDotProductAttention(2, name="attn")(X)[:, -1]


class LanguageModel(linen.Module):
    @linen.compact
    def __call__(self, ids, train):
        X = linen.Dropout(0.5, deterministic=not train)(linen.Embed(5, 6)(ids))
        return Batched(name="b1")(Batched(name="b0")(X))


@pytest.mark.parametrize("module", [Batched(), LastOfBatch()])
def test_a_module_that_expects_a_batch_axis(module, weights):
    oracle = jx.Oracle.from_flax(module, {"attn": weights}, width=6, readout="all")
    np.testing.assert_allclose(oracle(X), flax_truth(weights, np.eye(6))(X), atol=1e-12)


def test_a_named_part_of_a_linen_model():
    variables = LanguageModel().init(jax.random.key(0), np.zeros((1, 2), int), train=False)
    truth = flax_truth(variables["params"]["b1"]["attn"], np.eye(6))
    options = {"width": 6, "readout": "all"}
    for name in ("b1/attn", "params.b1.attn", "b1"):
        oracle = jx.Oracle.from_flax(LanguageModel(), variables, submodule=name, **options)
        np.testing.assert_allclose(oracle(X), truth(X), atol=1e-12)
    with pytest.raises(ValueError, match="choose from b0/attn, b1/attn"):
        jx.Oracle.from_flax(LanguageModel(), variables, submodule="attn", **options)


def test_a_named_part_of_an_nnx_model():
    parts = [nnx.MultiHeadAttention(2, 6, decode=False, rngs=nnx.Rngs(seed)) for seed in range(2)]
    oracle = jx.Oracle.from_flax(nnx.Sequential(*parts), width=6, readout=0, submodule="layers.1")
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(oracle(X), parts[1](X)[:, -1, 0], atol=1e-5)
