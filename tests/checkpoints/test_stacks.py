"""The scopes block and model, on a small GPT-2."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from benchmarks.stacks import in_numpy, random_stack
from jax_extract.checkpoints.files.locate import open_checkpoint
from jax_extract.checkpoints.running.stacks import stack_of
from support import cli, cli_json

WIDTH = 16
STACK, PARAMS = random_stack(WIDTH, 2, 2, 0, positions=3, final_norm="layer")


def save(folder, config=(), **changes):
    def named(name, arrays):
        return {f"{name}.{'bias' if part == 'bias' else 'weight'}": a for part, a in arrays.items()}

    tensors = {"wpe.weight": PARAMS["positions"], **named("ln_f", PARAMS["final_norm"])}
    for k in range(STACK.layers):
        own, parts = PARAMS[f"attention_{k}"], ("query", "key", "value")
        fused = {
            "kernel": np.hstack([own[part]["kernel"].reshape(WIDTH, -1) for part in parts]),
            "bias": np.ravel([own[part]["bias"] for part in parts]),
        }
        block = {
            "ln_1": own["norm"],
            "attn.c_attn": fused,
            "attn.c_proj": own["out"] | {"kernel": own["out"]["kernel"].reshape(WIDTH, WIDTH)},
            "ln_2": PARAMS[f"norm_{k}"],
            "mlp.c_fc": PARAMS[f"up_{k}"],
            "mlp.c_proj": PARAMS[f"down_{k}"],
        }
        for name, arrays in block.items():
            tensors |= named(f"h.{k}.{name}", arrays)
    tensors = {name: array for name, array in (tensors | changes).items() if array is not None}
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    options = {"model_type": "gpt2", "n_head": 2, "activation_function": "gelu"} | dict(config)
    (folder / "config.json").write_text(json.dumps(options))
    return folder


def test_the_scope_model_is_the_model(tmp_path):
    oracle = jx.Oracle.from_checkpoint(save(tmp_path / "M"), scope="model")
    X = np.random.default_rng(0).normal(size=(4, 3, WIDTH))
    np.testing.assert_allclose(oracle(X), in_numpy(STACK, PARAMS, X), atol=1e-12, rtol=0)
    assert oracle.max_length == 3


def test_the_scope_block_is_one_block(tmp_path):
    target = stack_of(open_checkpoint(save(tmp_path / "M")), 1, "block")
    own = {name.replace("_1", "_0"): PARAMS[name] for name in PARAMS if name.endswith("_1")}
    jax.tree.map(np.testing.assert_array_equal, target.params, own)
    assert (target.name, target.truth().heads) == ("h.1.attn", 2)
    with pytest.raises(ValueError, match="takes no digits"):
        target.black_box(digits=30)


def test_heads_through_every_command(tmp_path, monkeypatch):
    monkeypatch.setattr("jax_extract.results.report.render", lambda *arguments: "")
    model, saved = save(tmp_path / "M"), tmp_path / "R"
    found = cli_json("extract", model, "--scope", "model", "--out", saved)
    assert np.shape(found["source"]["errors_by_layer"]) == (2, 2)
    assert np.max(found["source"]["errors_by_layer"]) == pytest.approx(found["error"])
    assert found["error"] < 1e-4
    assert cli_json("verify", saved, model)["ok"]
    other = save(tmp_path / "O", **{"h.1.ln_1.weight": np.ones(WIDTH)})
    assert not cli_json("verify", saved, other, status=1)["ok"]
    refused = cli("export", saved, "--out", tmp_path / "E")
    assert (refused.exit_code, "no replica" in refused.stderr) == (2, True)


def test_a_replica_through_every_command(tmp_path, monkeypatch):
    monkeypatch.setattr("jax_extract.results.report.render", lambda *arguments: "")
    model, saved, inputs = save(tmp_path / "M"), tmp_path / "R", tmp_path / "inputs.npy"
    X = np.random.default_rng(0).normal(size=(40, 3, WIDTH))
    np.save(inputs, X[20:])
    options = ["--scope", "model", "--replica", "--inputs", inputs]
    found = cli_json("extract", model, *options, "--out", saved)
    assert np.shape(found["source"]["errors_by_block"]) == (2, 2)
    replica = jx.load(saved).model
    blocks = [(each.attention.heads, each.mlp.units, each.parallel) for each in replica.blocks]
    assert blocks == [(2, 32, False)] * 2
    np.testing.assert_allclose(replica(X[:20]), in_numpy(STACK, PARAMS, X[:20]), atol=1e-6)

    assert cli_json("verify", saved, model)["ok"]
    other = save(tmp_path / "O", **{"h.1.ln_2.weight": np.ones(WIDTH)})
    assert not cli_json("verify", saved, other, status=1)["ok"]
    assert "RecoveredStack" in cli("export", saved, "--out", tmp_path / "E").stdout


@pytest.mark.parametrize(
    ("config", "changes", "options", "words"),
    [
        ({"add_cross_attention": True}, {}, [], "add_cross_attention"),
        ({"n_layer": 3}, {}, [], "n_layer"),
        ({}, {"ln_embed.weight": np.ones(WIDTH)}, [], "ignore=ln_embed"),
        ({}, {"h.1.mlp.scale": np.ones(WIDTH)}, [], "ignore=scale"),
        ({}, {"h.1.mlp.c_fc.weight_mask": np.ones(WIDTH)}, [], "pruning masks"),
        ({"activation_function": "mish"}, {}, [], '"mish" is not known'),
        ({}, {"h.1.mlp.c_fc.weight": None}, [], "expected a plain"),
        ({}, {"h.1.mlp.c_fc.weight": np.ones((WIDTH, 3))}, [], "do not fit together"),
        ({}, {"wpe.weight": np.ones((3, 5))}, [], "do not fit together"),
        ({}, {"wpe.weight": None}, [], "expected one array at wpe"),
        ({}, {"h.1.mlp.c_fc.weight": np.ones((WIDTH, 32), "int8")}, [], "dequantise"),
        ({}, {"ln_f.weight": None}, [], "expected a norm"),
        ({}, {}, ["--layer", 0], "all the layers"),
        ({}, {}, ["--readout", 0], "no readout"),
        ({}, {}, ["--inputs", "X.npy"], "--inputs is for --replica"),
        ({}, {}, ["--replica", "--method", "unmixing"], "a method of its own"),
        ({}, {}, ["--replica", "--scope", "normed"], "--replica needs --scope block"),
        ({}, {}, ["--method", "isolation"], "unmixing"),
    ],
)
def test_what_is_not_a_known_pre_norm_stack_is_refused(config, changes, options, words, tmp_path):
    model = save(tmp_path / "M", config, **changes)
    outcome = cli("extract", model, "--scope", "model", *options, "--out", tmp_path / "R")
    assert (outcome.exit_code, words in outcome.stderr) == (2, True), outcome.stderr


def test_a_flax_tree_does_not_say_how_it_is_wired(checkpoint):
    with pytest.raises(ValueError, match="from_flax"):
        jx.Oracle.from_checkpoint(checkpoint, scope="block")
