"""An export computes what its result does, in any units and at any path, or is not kept."""

import errno
import math
import os

import jax
import numpy as np
import pytest
from flax import serialization

import jax_extract as jx
from benchmarks.sublayers import random_layer
from benchmarks.targets import flax_truth, flax_weights
from checkpoints.exported import applied, off, result_with, run_exported, with_noise
from jax_extract.checkpoints.export import modules, standalone
from jax_extract.checkpoints.running.folding import folded
from jax_extract.checkpoints.running.target import open_target
from jax_extract.model.canonical import replace
from jax_extract_models import OneLayerTransformer, RecoveredAttention
from results.stored import blank_report, stack  # noqa: F401
from support import cli, contents

WIDTH = 8
X = np.random.default_rng(0).normal(size=(40, 5, WIDTH))
WEIGHTS = flax_weights(WIDTH, 2, 3, seed=0)
LAYER = flax_truth(WEIGHTS, np.eye(WIDTH))
posix = pytest.mark.skipif(os.name != "posix", reason="Windows forbids these names itself")


@pytest.fixture
def weights():
    """What the `checkpoint` fixture holds."""
    return WEIGHTS


def units(first):
    return np.append(first, np.ones(WIDTH - 1))


def small_transformer():
    rng = np.random.default_rng(1)
    W = rng.normal(size=(2, WIDTH, WIDTH)) / WIDTH
    return jx.Transformer(W, rng.normal(size=5), rng.normal(size=(5, 2, WIDTH)))


def rotary_with_residual():
    model = folded(*random_layer(WIDTH, 2, 0, None, "rotary"))
    return model.but(skip_weights=np.diag(units(0)))


@pytest.mark.parametrize("factor", [20, 300, 10_000, 1e-4])
def test_one_coordinate_of_another_size_changes_neither_answers_nor_rank(factor, tmp_path):
    result = result_with(with_noise(LAYER, 4e-5).rescaled(units(factor)), 1e-4)
    written = jx.export(result, tmp_path)
    assert off(run_exported(tmp_path, X / units(factor))[:, -1], LAYER(X)) < 3e-4
    assert (written.arguments["qkv_features"], written.skip) == (6, None)


def test_outputs_of_very_different_sizes(tmp_path):
    sizes = np.geomspace(1e6, 1e-6, WIDTH)
    model = replace(LAYER, v=LAYER.v * sizes, offset=LAYER.offset * sizes)
    jx.export(result_with(model, 1e-4), tmp_path)
    assert off(run_exported(tmp_path, X)[:, -1], model(X)) < 1e-9


def test_a_bias_far_larger_than_the_matrix(tmp_path):
    model = replace(LAYER, w=np.outer([1e5, -1e5], np.eye(WIDTH)[0]))
    jx.export(result_with(model, 1e-4), tmp_path)
    tokens = X * units(1e-5)
    assert off(run_exported(tmp_path, tokens)[:, -1], model(tokens)) < 1e-9


def test_a_bias_that_is_noise_takes_no_dimension(tmp_path):
    model = replace(LAYER, w=1e-7 * np.random.default_rng(0).normal(size=(2, WIDTH)))
    assert jx.export(result_with(model, 1e-5), tmp_path).arguments["qkv_features"] == 6


@pytest.mark.parametrize("beside", ["an outlier coordinate", "a large output", "a rough estimate"])
def test_a_residual_term_is_not_taken_for_noise(beside, tmp_path):
    model, tokens, error = replace(LAYER, skip=np.diag(units(0))), X, 1e-4
    if beside == "an outlier coordinate":
        model, tokens = model.rescaled(units(1e5)), X / units(1e5)
    elif beside == "a large output":
        model = replace(model, v=model.v * units(1e5))
    else:
        model, error = replace(model, skip=model.skip / 100), 1e-2
    assert jx.export(result_with(model, error), tmp_path).skip
    assert off(run_exported(tmp_path, tokens)[:, -1], model(tokens)) < 1e-9


def test_an_old_residual_term_does_not_outlive_its_export(tmp_path):
    assert jx.export(result_with(replace(LAYER, skip=np.eye(WIDTH))), tmp_path).skip.exists()
    jx.export(result_with(LAYER), tmp_path, force=True)
    assert not (tmp_path / "skip.npy").exists()


def test_a_normed_layer_with_no_heads_is_its_residual_term():
    model = folded(*random_layer(WIDTH, 2, 0, "rms", residual=True)).of_heads([])
    flax = modules.in_flax(model, 1e-9)
    with jax.enable_x64(True):
        outputs = applied(RecoveredAttention(**flax.arguments), {"params": flax.params}, X)
    assert off(np.asarray(outputs)[:, -1], model(X)) < 1e-12


def test_a_residual_term_beside_an_outlier_with_rotary_positions(tmp_path):
    model = rotary_with_residual().rescaled(units(1e5))
    jx.export(result_with(model, 1e-4), tmp_path)
    tokens = X / units(1e5)
    assert off(run_exported(tmp_path, tokens, RecoveredAttention)[:, -1], model(tokens)) < 1e-9


@pytest.mark.parametrize("outlier", ["coordinate", "unit"])
def test_a_transformer_with_an_outlier(outlier, tmp_path):
    model = small_transformer()
    gains = np.array([1e5, 1, 1, 1, 1e-5])
    same = jx.Transformer(model.attention.W, model.a / gains, model.b * gains[:, None, None])
    scale = units(1e4 if outlier == "coordinate" else 1)
    jx.export(result_with(same if outlier == "unit" else model.rescaled(scale), 1e-4), tmp_path)
    assert off(run_exported(tmp_path, X / scale, OneLayerTransformer), model(X)) < 1e-9


def drop_the_ordinary_queries(params):
    params["query"]["kernel"][1:] = 0


def drop_a_small_output(params):
    params["out"]["kernel"][..., 1] = 0


def shrink_the_queries(params):
    params["query"]["kernel"][...] *= 0.9


def reverse_the_angles(params):
    params["angles"] *= -1


def drop_a_unit(params):
    params["hidden"]["kernel"][:, 0] = 0


@pytest.mark.parametrize(
    ("model", "spoil"),
    [
        (lambda: LAYER.rescaled(units(1e5)), drop_the_ordinary_queries),
        (lambda: replace(LAYER, v=LAYER.v * units(1e5)), drop_a_small_output),
        (lambda: replace(LAYER, w=LAYER.w * 1e6), shrink_the_queries),
        (rotary_with_residual, reverse_the_angles),
        (small_transformer, drop_a_unit),
    ],
)
def test_a_wrong_export_is_undone_and_the_earlier_one_stays(model, spoil, tmp_path, monkeypatch):
    result = result_with(model(), 1e-4)
    jx.export(result, tmp_path / "earlier")
    before = contents(tmp_path)
    save = standalone._save

    def spoiled(path, params):
        params = jax.tree.map(np.array, params)
        spoil(params)
        save(path, params)

    monkeypatch.setattr(standalone, "_save", spoiled)
    with pytest.raises(ValueError, match="was read back"):
        jx.export(result, tmp_path / "earlier", force=True)
    assert contents(tmp_path) == before


def test_an_export_that_orbax_cannot_restore_is_not_kept(tmp_path, monkeypatch):
    save = standalone._save

    def unfinished(path, params):
        save(path, params)
        (path / "manifest.ocdbt").unlink()

    monkeypatch.setattr(standalone, "_save", unfinished)
    with pytest.raises(ValueError, match="damaged Orbax"):
        jx.export(result_with(LAYER), tmp_path / "E")
    assert os.listdir(tmp_path) == []


@posix
@pytest.mark.parametrize("name", ["runs [a-z]/run[1]", "a*b?/{c} %41 é|#\n"])
def test_a_folder_with_odd_characters_is_restored_by_orbax(name, tmp_path):
    for force in (False, True):
        jx.export(result_with(LAYER), tmp_path / name, force=force)
    assert off(run_exported(tmp_path / name, X)[:, -1], LAYER(X)) < 1e-9


@posix
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("out\\flax", "backslash"),
        ("a\\b/flax", "backslash"),
        ("link/flax", "backslash"),
        ("a**b/flax", r"takes \*\*"),
        ("logs:/flax", "cloud address"),
        ("a.__lock/flax", "its own locks"),
        ("caf\udce9", "UTF-8"),
        ("a.orbax-checkpoint-tmp-1", "unfinished save"),
    ],
)
def test_a_folder_that_orbax_cannot_use_is_refused_with_the_cause(name, cause, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "behind\\it")
    with pytest.raises(ValueError, match=cause):
        jx.export(result_with(LAYER), tmp_path / name)
    assert os.listdir(tmp_path) == ["link"]


@posix
def test_a_checkpoint_moved_behind_a_backslash_is_not_called_damaged(tmp_path):
    jx.export(result_with(LAYER), tmp_path / "E").folder.rename(tmp_path / "a\\b")
    assert "backslash" in cli("inspect", tmp_path / "a\\b").stderr


@pytest.mark.parametrize("into", [False, True])
@pytest.mark.usefixtures("blank_report")
def test_an_unconfirmed_result_is_exported_only_on_request(into, checkpoint, tmp_path):
    model = with_noise(LAYER, 3e-3)
    result = result_with(model, math.inf, status=jx.Status.UNCONFIRMED)
    result.save(tmp_path / "R")
    command = ("export", tmp_path / "R", "--out", tmp_path / "E", *["--into", checkpoint] * into)
    refusal = cli(*command)
    assert (refusal.exit_code, (tmp_path / "E").exists()) == (2, False)
    assert "--unconfirmed" in refusal.stderr
    outcome = cli(*command, "--unconfirmed")
    assert outcome.exit_code == 0, outcome.output
    assert "Exported, but unconfirmed" in outcome.stdout
    written = open_target(tmp_path / "E", readout="all").truth()
    assert off(written(X), model(X)) < (1e-2 if into else 3e-3)


@pytest.mark.parametrize(
    ("result", "options", "words"),
    [
        (result_with(LAYER, status=jx.Status.WRONG_MODEL), {}, "not a recovered model"),
        (result_with(stack().blocks[0]), {}, "only attention or a whole replica"),
        (result_with(replace(LAYER, v=LAYER.v * np.nan)), {}, "NaN"),
        (result_with(small_transformer().but(b=np.zeros((5, 2, WIDTH)))), {}, "no units"),
        (result_with(LAYER), {"layer": 0}, "checkpoint to export into"),
        ([], {"into": "model"}, "give one result"),
        (LAYER, {}, "expected a Result"),
    ],
)
def test_what_is_not_exported_even_on_request(result, options, words, tmp_path):
    with pytest.raises((ValueError, TypeError), match=words):
        jx.export(result, tmp_path / "E", unconfirmed=True, **options)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("message", "number"),
    [("RESOURCE_EXHAUSTED: [OS error 28: ENOSPC]", errno.ENOSPC), ("?", None)],
)
def test_a_write_that_tensorstore_fails_is_an_os_error(message, number, tmp_path, monkeypatch):
    def failing(*arguments):
        raise ValueError(message)

    monkeypatch.setattr("orbax.checkpoint.Checkpointer.save", failing)
    with pytest.raises(OSError, match="cannot write") as raised:
        jx.export(result_with(LAYER), tmp_path / "E")
    assert (raised.value.errno, os.listdir(tmp_path)) == (number, [])


@pytest.mark.parametrize("estimate", [0.5, math.inf])
def test_a_result_that_the_true_weights_confirmed(estimate, checkpoint, tmp_path):
    model = with_noise(LAYER, 3e-3)
    source = {"check_status": "insufficient_precision", "error": 4e-3}
    result = result_with(model, estimate, source=source)
    jx.export(result, tmp_path / "E")
    assert off(run_exported(tmp_path / "E", X)[:, -1], model(X)) < 3e-3
    copy = jx.export(result, tmp_path / "C", into=checkpoint).folder
    held = serialization.msgpack_restore(copy.read_bytes())["params"]["attn"]
    assert off(flax_truth(held, np.eye(WIDTH))(X), model(X)) < 1e-2
    lacking = result_with(replace(model, skip=np.eye(WIDTH)), estimate, source=source)
    with pytest.raises(ValueError, match="cannot hold"):
        jx.export(lacking, tmp_path / "D", into=checkpoint)
