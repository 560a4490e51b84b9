"""`Oracle.from_torch`. PyTorch is a download, so `make test-downloads` runs all but the last."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.whole import encoder_layer, torch_heads
from support import cli_json

X = np.random.default_rng(0).normal(size=(3, 4, 16))


@pytest.mark.download
@pytest.mark.parametrize("batch_first", [False, True])
def test_the_heads_of_a_stock_encoder_layer(batch_first):
    layer = encoder_layer(16, 2, batch_first=batch_first)
    result = jx.extract_heads(jx.Oracle.from_torch(layer, width=16))
    assert jx.compare(result.model, torch_heads([(layer.norm1, layer.self_attn)])) < 1e-4
    assert (layer.training, str(layer.norm1.weight.dtype)) == (True, "torch.float32")


@pytest.mark.download
def test_stock_attention_with_each_readout_and_precision():
    import torch

    layer, tokens = torch.nn.MultiheadAttention(16, 2), torch.tensor(X).float().transpose(0, 1)
    wanted = layer(tokens, tokens, tokens)[0][-1].detach().numpy()
    np.testing.assert_allclose(jx.Oracle.from_torch(layer, width=16)(X), wanted, atol=1e-5)
    rough = jx.Oracle.from_torch(layer, width=16, readout=3, dtype="bfloat16")(X)
    assert 1e-5 < abs(rough - wanted[:, 3]).max() < 2e-2
    with pytest.raises(ValueError, match="give width"):
        jx.Oracle.from_torch(layer)
    with pytest.raises(ValueError, match=r"does not run on \[batch, length, 5\]"):
        jx.Oracle.from_torch(layer, width=5)


@pytest.mark.download
def test_a_small_language_model_through_its_logits(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    shape = {"n_embd": 32, "n_head": 2, "n_layer": 3, "n_positions": 12, "initializer_range": 0.2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=70, **shape))
    model.save_pretrained(tmp_path)
    oracle = jx.Oracle.from_torch(model)
    assert (oracle.width, oracle.outputs, oracle.max_length) == (32, 70, 12)
    jx.extract_heads(oracle).save(tmp_path / "R")
    assert cli_json("verify", tmp_path / "R", tmp_path)["error"] < 1e-4


def test_anything_else_is_refused_without_importing_pytorch():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        jx.Oracle.from_torch(np.sum, width=4)
