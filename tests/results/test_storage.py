import dataclasses
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from benchmarks.shipped_boxes import sublayer
from benchmarks.sublayers import random_layer
from benchmarks.targets import gaussian
from jax_extract.checkpoints.running.folding import folded
from jax_extract.results import storage
from jax_extract_models import Buckets, Rotary, SubLayer
from support import batched, contents, exact

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIXTURE_TRUTH = jx.Attention(
    [[[0.5, -1.0], [2.0, 0.25]], [[-0.75, 0.5], [1.0, 1.5]]],
    [[1.0, -2.0], [0.5, 3.0]],
    w=[[0.25, 0.0], [-0.5, 1.0]],
    skip=[1.0, 0.5],
    offset=-0.125,
)

FIXTURE_LAYER = SubLayer(
    2, 2, norm="layer", epsilon=1e-5, window=9, rotary=Rotary((0.7,)), buckets=Buckets(4, 8)
).clone(residual=True, last_only=True)


def fixture_params():
    """Made by a formula, since a library's random numbers may change."""
    shapes = jax.eval_shape(FIXTURE_LAYER.init, jax.random.key(0), np.ones((3, 6)))["params"]
    return jax.tree_util.tree_map_with_path(
        lambda path, leaf: np.sin(
            (np.arange(leaf.size) + sum(map(ord, path[0].key))) ** 2 / 7
        ).reshape(leaf.shape),
        shapes,
    )


def shipped(*arguments):
    truth = folded(*random_layer(8, 2, 0, *arguments))
    return jx.extract(jx.Oracle.from_batched(truth, width=8, outputs=8))


@pytest.fixture(scope="module")
def result():
    return jx.extract(batched(FIXTURE_TRUTH))


@pytest.mark.parametrize(
    "run",
    [
        lambda: jx.extract(batched(FIXTURE_TRUTH)),
        lambda: jx.extract(exact(FIXTURE_TRUTH, 400)),
        lambda: jx.extract(exact(gaussian(2, 0, 0))),
        lambda: jx.extract(batched(FIXTURE_TRUTH), max_queries=5, throw=False),
        lambda: shipped(),
        lambda: shipped("layer", "window"),
        lambda: shipped(None, "rotary"),
    ],
)
def test_a_result_comes_back_whole(run, tmp_path):
    saved = run()
    saved.save(tmp_path / "R")
    loaded = jx.load(tmp_path / "R")
    assert storage.record(loaded) == storage.record(saved)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded.model, saved.model))
    json.loads((tmp_path / "R" / "result.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(("name", "within"), [("float", 1e-9), ("mpmath", 1e-35)])
def test_results_of_format_1_still_open(name, within):
    loaded = jx.load(FIXTURES / f"format1_{name}")
    assert loaded.ok
    assert loaded.queries > 0
    assert jx.compare(loaded.model, FIXTURE_TRUTH) < within


def test_a_transformer_of_format_1_still_opens():
    truth = jx.Transformer(FIXTURE_TRUTH.W[:1], [1.0, -2.0], [[[1.0, 0.5]], [[-0.25, 1.0]]])
    X = np.random.default_rng(0).normal(size=(20, 3, 2))
    np.testing.assert_allclose(
        jx.load(FIXTURES / "format1_transformer").model(X), truth(X), atol=1e-9
    )


def test_a_result_of_format_2_still_opens():
    loaded, X = jx.load(FIXTURES / "format2"), np.random.default_rng(0).normal(size=(20, 14, 6))
    assert (loaded.ok, loaded.model.norm, loaded.method) == (True, "layer", "unmixing")
    assert loaded.tokens > loaded.queries > 0
    wanted = sublayer(FIXTURE_LAYER, fixture_params(), X)
    np.testing.assert_allclose(loaded.model(X), wanted, atol=1e-8)


@pytest.mark.parametrize(
    "damage",
    [
        {"norm": "batch"},
        {"norm": 3},
        {"epsilon": -1},
        {"epsilon": "small"},
        {"epsilon": None},
        {"window": 0},
        {"window": 2.5},
        {"scalar": True},
        {"scalar": "no"},
        {"digits": 30},
        {"angles": np.zeros((2, 3))},
        {"table": np.zeros((2, 0))},
        {"slope": np.zeros(())},
        {"queries": np.zeros((2, 2, 6))},
    ],
    ids=str,
)
def test_a_damaged_result_of_format_2_is_named(damage, tmp_path):
    record = json.loads((FIXTURES / "format2" / "result.json").read_text())
    arrays = safetensors.numpy.load_file(FIXTURES / "format2" / "arrays.safetensors")
    (arrays if damage.keys() <= arrays.keys() else record["model"]).update(damage)
    (tmp_path / "result.json").write_text(json.dumps(record))
    safetensors.numpy.save_file(arrays, tmp_path / "arrays.safetensors")
    with pytest.raises(ValueError, match="is damaged"):
        jx.load(tmp_path)


def test_nothing_is_replaced_without_force_and_nothing_else_with_it(result, tmp_path):
    result.save(tmp_path / "R")
    (tmp_path / "R" / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="force"):
        result.save(tmp_path / "R")
    dataclasses.replace(result, seed=7).save(tmp_path / "R", force=True)
    assert jx.load(tmp_path / "R").seed == 7
    assert (tmp_path / "R" / "notes.txt").read_text() == "mine"
    with pytest.raises(FileExistsError, match="not written by jax-extract"):
        result.save(tmp_path, force=True)


@pytest.mark.parametrize("fault", ["a flipped bit", "a short write", "a record that is not valid"])
def test_a_result_that_does_not_read_back_is_not_saved(fault, result, tmp_path, monkeypatch):
    monkeypatch.setattr("jax_extract.results.report.render", lambda *arguments: "page")
    shutil.copytree(FIXTURES / "format1_float", tmp_path / "R")
    before, write = contents(tmp_path), Path.write_bytes

    def faulty(path, data):
        if path.name == "arrays.safetensors":
            flipped = data[:-8] + bytes([data[-8] ^ 1]) + data[-7:]
            data = {"a flipped bit": flipped, "a short write": data[:-8]}.get(fault, data)
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", faulty)
    given = dataclasses.replace(result, seed=-1) if "record" in fault else result
    with pytest.raises(OSError, match="was not saved"):
        given.save(tmp_path / "R", force=True)
    assert contents(tmp_path) == before


def test_damaged_and_newer_results_are_named(result, tmp_path):
    result.save(tmp_path / "R")
    (tmp_path / "R" / "arrays.safetensors").write_bytes(b"\0")
    with pytest.raises(ValueError, match="is damaged"):
        jx.load(tmp_path / "R")
    (tmp_path / "R" / "result.json").write_text('{"format_version": 4}')
    with pytest.raises(ValueError, match="upgrade jax-extract"):
        jx.load(tmp_path / "R")


def test_the_report_is_self_contained_and_keeps_names_as_text(result, tmp_path):
    named = dataclasses.replace(result, source={"path": "p", "layer": "<script>alert(1)</script>"})
    named.save(tmp_path / "R", truth=FIXTURE_TRUTH)
    page = (tmp_path / "R" / "report.html").read_text("utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(\w+):', page) == ["data"] * 4
