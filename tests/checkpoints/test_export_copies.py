"""A copy of a checkpoint stands in for the original, in whatever code the original was used."""

import errno
import os
import shutil
import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import linen, serialization

import jax_extract as jx
from benchmarks.targets import flax_truth, flax_weights
from checkpoints.exported import off, result_with, with_noise
from checkpoints.writers import written
from jax_extract.cli import every_layer
from jax_extract.model.canonical import canonicalise, replace
from support import cli, contents, start_python

WIDTH, HEADS, SIZE = 12, 4, 4
X = np.random.default_rng(0).normal(size=(30, 9, WIDTH))
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and names")


def positional_attention(query, key, value):
    """Rotary positions and ALiBi, neither of which shows in the weights."""
    places = np.arange(query.shape[-3])
    phases = places[:, None, None] * np.array([1.0, 0.3])

    def turned(vectors):
        first, second = vectors[..., :2], vectors[..., 2:]
        cos, sin = np.cos(phases), np.sin(phases)
        return jax.numpy.concatenate([cos * first - sin * second, sin * first + cos * second], -1)

    bias = -(0.5 ** np.arange(HEADS))[:, None, None] * abs(places[:, None] - places)
    return linen.dot_product_attention(turned(query), turned(key), value, bias)


def run(weights, tokens=X, attention=positional_attention):
    """Stock Flax at the last position, with grouped keys and values repeated for each head."""
    weights = dict(weights)
    for part in ("key", "value"):
        times = HEADS // len(weights[part]["bias"])
        weights[part] = {name: a.repeat(times, axis=-2) for name, a in weights[part].items()}
    module = linen.MultiHeadDotProductAttention(
        HEADS, qkv_features=HEADS * SIZE, attention_fn=attention
    )
    with jax.enable_x64(True):
        return np.asarray(module.apply({"params": weights}, tokens))[:, -1]


def drawn(seed=0, groups=None):
    return flax_weights(WIDTH, HEADS, SIZE, seed, groups)


def saved(path, weights):
    path.write_bytes(serialization.msgpack_serialize({"params": {"attn": weights}}))
    return path


def opened(path):
    return serialization.msgpack_restore(path.read_bytes())["params"]["attn"]


def recovered(weights, error=1e-4):
    """The layer's heads in another order and with noise, as an extraction gives them."""
    model = flax_truth(weights, np.eye(WIDTH)).of_heads([2, 0, 3, 1])
    return result_with(with_noise(model, error), 2 * error)


def test_a_plain_tree_whose_model_applies_positions_through_the_commands(tmp_path):
    mine = saved(tmp_path / "mine", drawn())
    options = "--readout", "all", "--precision", "float32"
    assert cli("extract", mine, *options, "--out", tmp_path / "R").exit_code == 0
    assert cli("export", tmp_path / "R", "--into", mine, "--out", tmp_path / "C").exit_code == 0
    assert off(run(opened(tmp_path / "C" / "mine")), run(drawn())) < 1e-3

    # In another model, the factors follow those of the layer that the result came from.
    other = saved(tmp_path / "other", drawn(seed=1))
    assert cli("export", tmp_path / "R", "--into", other, "--out", tmp_path / "D").exit_code == 0
    assert off(run(opened(tmp_path / "D" / "other")), run(drawn())) < 1e-3

    mine.unlink()
    command = "export", tmp_path / "R", "--into", other, "--out", tmp_path / "E"
    assert "--assume rotary=0" in cli(*command).stderr
    assert not (tmp_path / "E").exists()
    assert cli(*command, "--assume", "rotary=0").exit_code == 0
    both = (run(w, X, linen.dot_product_attention) for w in (opened(tmp_path / "E/other"), drawn()))
    assert off(*both) < 1e-3


@pytest.mark.parametrize("oddity", ["none", "groups", "twins", "a dead head", "a weak direction"])
def test_the_copy_is_right_under_positions_that_the_file_does_not_record(oddity, tmp_path):
    weights = drawn(groups=2 if oddity == "groups" else None)
    if oddity == "twins":  # Alike without rotation, and not with it.
        for part in ("query", "key"):
            for array in weights[part].values():
                array[..., 1, :] = array[..., 0, ::-1]
    if oddity == "a dead head":
        weights["out"]["kernel"][1] = 0
    if oddity == "a weak direction":
        weights["key"]["kernel"][..., 0] *= 1e-5
    model = canonicalise(flax_truth(weights, np.eye(WIDTH)))
    result = result_with(with_noise(model.of_heads(np.s_[::-1]), 1e-4), 2e-4)
    copy = opened(jx.export(result, tmp_path / "C", into=saved(tmp_path / "M", weights)).folder)
    assert 1e-5 < off(run(copy), run(weights)) < 1e-3
    np.testing.assert_array_equal(copy["key"]["bias"], weights["key"]["bias"])


def test_the_copy_holds_the_result_and_not_the_layer_that_it_replaces(tmp_path):
    later = jax.tree.map(lambda a, b: a + np.float32(0.03) * b, drawn(), drawn(seed=1))
    result = recovered(drawn(), error=1e-9)
    copy = opened(jx.export(result, tmp_path / "C", into=saved(tmp_path / "M", later)).folder)
    assert off(run(copy, X, linen.dot_product_attention), result.model(X)) < 1e-5
    assert off(run(copy), run(later)) < 0.2


@pytest.mark.parametrize("same_layer", [True, False])
@pytest.mark.parametrize("outlier", ["large", "tiny", "output", "bias"])
def test_a_layer_with_an_outlier_goes_back(outlier, same_layer, tmp_path):
    weights, units = drawn(groups=2), np.ones(WIDTH)
    units[0] = {"large": 1e4, "tiny": 1e-4}.get(outlier, 1)
    for part in ("query", "key", "value"):
        weights[part]["kernel"][0] *= units[0]
    if outlier == "output":
        weights["out"]["kernel"][..., 0] *= 1e4
    if outlier == "bias":
        weights["query"]["bias"] *= 30
    mine = saved(tmp_path / "M", weights if same_layer else drawn(seed=1, groups=2))
    copy = opened(jx.export(recovered(weights, 4e-5), tmp_path / "C", into=mine).folder)
    both = (run(each, X / units, linen.dot_product_attention) for each in (copy, weights))
    assert off(*both) < 1e-3


@pytest.mark.parametrize("name", ["llama", "gpt_neox"])
def test_recorded_positions_keep_their_gauge_behind_a_norm(name, tmp_path):
    rng = np.random.default_rng(2)
    model = written(name, rng, (1, 24, 2, 1 if name == "llama" else 2, 12))
    norm = model.prefixes[0].rsplit(".", 2)[0] + ".input_layernorm"
    model.arrays[f"{norm}.weight"] = rng.uniform(0.5, 2, 24)
    model.arrays |= {f"{norm}.bias": rng.normal(size=24)} if name == "gpt_neox" else {}
    mine = model.save(tmp_path / "M")
    oracle = jx.Oracle.from_checkpoint(mine, scope="normed", dtype="float32")
    copy = jx.export(jx.extract(oracle), tmp_path / "C", into=mine).folder
    arrays = safetensors.numpy.load_file(copy / "model.safetensors")
    moves = [np.linalg.norm(arrays[n] - a) / np.linalg.norm(a) for n, a in model.arrays.items()]
    assert 1e-9 < np.nanmax(moves) < 1e-3


def test_unconfirmed_layers_of_a_whole_run_are_replaced_only_on_request(tmp_path):
    layers = {"a": drawn(), "b": drawn(seed=1)}
    (mine := tmp_path / "M").write_bytes(serialization.msgpack_serialize(layers))
    results = [
        result_with(recovered(layers[name]).model, 2e-4, status=status, source={"layer": name})
        for name, status in zip("ab", (jx.Status.RECOVERED, jx.Status.UNCONFIRMED), strict=True)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(every_layer, "results_in", lambda _, unconfirmed: results[: 1 + unconfirmed])
        for out, flags, changed in (("C", [], ["a"]), ("D", ["--unconfirmed"], ["a", "b"])):
            outcome = cli("export", tmp_path / "R", "--into", mine, "--out", tmp_path / out, *flags)
            assert "unconfirmed" in (outcome.stdout if flags else outcome.stderr)
            copy = serialization.msgpack_restore((tmp_path / out / "M").read_bytes())
            assert [n for n in layers if off(run(copy[n]), run(layers[n])) > 0] == changed


def test_a_loss_that_only_balanced_units_show_is_refused(tmp_path):
    units = np.append(1e5, np.ones(WIDTH - 1))
    model = flax_truth(drawn(), np.eye(WIDTH))
    full_rank = replace(model, W=model.W + np.eye(WIDTH)).rescaled(units)
    with pytest.raises(ValueError, match="cannot hold"):
        jx.export(result_with(full_rank, 1e-4), tmp_path / "C", into=saved(tmp_path / "M", drawn()))
    assert os.listdir(tmp_path) == ["M"]


def managed(folder, **options):
    options = ocp.CheckpointManagerOptions(**options)
    with ocp.CheckpointManager(folder, options=options, metadata={"run": "a"}) as manager:
        for step in (5, 20):
            state = ocp.args.StandardSave({"params": {"attn": drawn(seed=step)}})
            items = ocp.args.Composite(state=state, data=ocp.args.JsonSave({"epoch": step}))
            manager.save(step, args=items)
    return options


@pytest.mark.parametrize(
    ("step", "out", "naming"),
    [(20, "C", {}), (5, "run[1]", {"step_prefix": "ckpt", "step_format_fixed_length": 4})],
)
def test_the_users_manager_opens_a_copy_of_its_folder(step, out, naming, tmp_path):
    options = managed(tmp_path / "run", **naming)
    before = contents(tmp_path / "run")
    result = result_with(recovered(drawn(seed=step)).model, 2e-4, source={"step": step})
    copy = jx.export(result, tmp_path / out, into=tmp_path / "run").folder
    assert (copy, contents(tmp_path / "run")) == (tmp_path / out, before)
    with ocp.CheckpointManager(copy, options=options) as manager:
        assert manager.all_steps() == [step]
        assert manager.metadata().custom_metadata == {"run": "a"}
        state = ocp.args.StandardRestore({"params": {"attn": drawn()}})
        items = manager.restore(
            step, args=ocp.args.Composite(state=state, data=ocp.args.JsonRestore())
        )
    assert items["data"] == {"epoch": step}
    assert 1e-5 < off(run(items["state"]["params"]["attn"]), run(drawn(seed=step))) < 1e-3


@posix
def test_a_backslash_is_refused_only_where_orbax_would_read_the_copy(tmp_path):
    managed(tmp_path / "run")
    result = recovered(drawn(seed=20))
    with pytest.raises(ValueError, match="backslash"):
        jx.export(result, tmp_path / "out\\flax", into=tmp_path / "run")
    assert os.listdir(tmp_path) == ["run"]
    copy = jx.export(result, tmp_path / "out\\flax", into=saved(tmp_path / "M", drawn(seed=20)))
    assert off(run(opened(copy.folder)), run(drawn(seed=20))) < 1e-3


@pytest.mark.parametrize("accident", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("step", ["shutil.copyfile", "pathlib.Path.rename"])
def test_an_interrupted_copy_leaves_nothing(accident, step, tmp_path, monkeypatch):
    managed(tmp_path / "run")
    (tmp_path / "C").mkdir()
    original = shutil.copyfile if "copyfile" in step else type(tmp_path).rename
    calls = []

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise accident
        return original(*arguments)

    monkeypatch.setattr(step, failing)
    with pytest.raises(type(accident)):
        jx.export(recovered(drawn(seed=20)), tmp_path / "C", into=tmp_path / "run")
    assert (sorted(os.listdir(tmp_path)), os.listdir(tmp_path / "C")) == (["C", "run"], [])


KILLED = """
import os, signal, sys
from jax_extract.cli import main
moves = []
def watch(event, details):
    if event == "os.rename" and "/new/" in str(details[0]):
        moves.append(None)
        if len(moves) == 4:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
main()
"""


@posix
def test_a_killed_copy_does_not_block_the_rerun_and_is_cleared_by_it(tmp_path):
    managed(tmp_path / "run")
    recovered(drawn(seed=20)).save(tmp_path / "R")
    command = "export", tmp_path / "R", "--into", tmp_path / "run", "--out", tmp_path / "C"
    process = start_python(KILLED, *command)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert len(os.listdir(tmp_path / "C")) > 1
    assert cli(*command).exit_code == 0
    assert sorted(os.listdir(tmp_path / "C")) == ["20", "metadata"]
    assert sorted(os.listdir(tmp_path)) == ["C", "R", "run"]
    assert "replaces nothing" in cli(*command, "--force").stderr
