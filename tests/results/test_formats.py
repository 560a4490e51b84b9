"""Stored results of every format version open whole. The fixtures never change.

Those of versions 1 and 2 were written by the releases. Those of version 3 hold the same models,
and a stack, under records taken from them.
"""

import json
import math
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from benchmarks.shipped_boxes import sublayer
from jax_extract.model.heads import Heads
from jax_extract_models import Buckets, Rotary, SubLayer
from results.stored import FIXTURES, TRUTH, blank_report, by_formula, record_in, tokens  # noqa: F401
from support import contents

pytestmark = pytest.mark.usefixtures("blank_report")

OLD = sorted(path.name for path in FIXTURES.glob("format[12]*"))
CURRENT = sorted(path.name for path in FIXTURES.glob("format3*"))
TRANSFORMER = jx.Transformer(TRUTH.W[:1], [1.0, -2.0], [[[1.0, 0.5]], [[-0.25, 1.0]]])


def format2_truth(X):
    """The layer from which format2 was recovered."""
    positions = {"window": 9, "rotary": Rotary((0.7,)), "buckets": Buckets(4, 8)}
    layer = SubLayer(2, 2, norm="layer", epsilon=1e-5, residual=True, last_only=True, **positions)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), np.ones((3, 6)))["params"]
    params = jax.tree.map_with_path(
        lambda path, leaf: by_formula(*leaf.shape, start=sum(map(ord, path[0].key))), shapes
    )
    return sublayer(layer, params, X)


@pytest.mark.parametrize("name", OLD + CURRENT)
def test_every_field_and_array_comes_back_and_is_saved_again(name, tmp_path):
    saved = record_in(FIXTURES / name)
    arrays = safetensors.numpy.load_file(FIXTURES / name / "arrays.safetensors")
    first = jx.load(FIXTURES / name)
    first.save(tmp_path)
    again = jx.load(tmp_path)
    for result in (first, again):
        for field in saved.keys() - {"format_version", "heads", "model"}:
            assert getattr(result, field) == (math.inf if saved[field] is None else saved[field])
        assert result.arrays.keys() == arrays.keys() & {"predicted", "observed"}
        assert all((array == arrays[key]).all() for key, array in result.arrays.items())
    assert record_in(tmp_path)["heads"] == saved["heads"]
    assert jax.tree.all(jax.tree.map(np.array_equal, first.model, again.model))


@pytest.mark.parametrize(
    ("name", "truth"),
    [
        ("format1_float", TRUTH),
        ("format1_mpmath", TRUTH),
        ("format1_transformer", TRANSFORMER),
        ("format2", format2_truth),
    ],
)
def test_an_old_model_is_the_one_that_was_recovered_and_exports(name, truth, tmp_path):
    result = jx.load(FIXTURES / name)
    X = tokens(result.model.width)
    np.testing.assert_allclose(result.model(X).astype(float), truth(X), atol=1e-9)
    assert jx.export(result, tmp_path).folder == tmp_path


@pytest.mark.parametrize("name", ["format2_heads", "format2_failed", *CURRENT])
def test_a_model_answers_as_it_did_for_its_writer(name):
    model = jx.load(FIXTURES / name).model
    wanted = json.loads((FIXTURES / name / "answers.json").read_text())
    np.testing.assert_allclose(np.asarray(model(tokens(model.width)), float), wanted, atol=1e-12)


@pytest.mark.parametrize("name", ["format1_mpmath", "format3_mpmath"])
def test_exact_numbers_keep_their_digits(name):
    assert jx.compare(jx.load(FIXTURES / name).model, TRUTH) < 1e-35


def test_old_heads_and_failures_keep_their_meaning(tmp_path):
    heads = jx.load(FIXTURES / "format2_heads")
    assert (type(heads.model), heads.model.final_norm) == (Heads, "layer")
    with pytest.raises(ValueError, match="no replica"):
        jx.export(heads, tmp_path)
    for name in ("format1_failed", "format2_failed"):
        with pytest.raises(ValueError, match="not a recovered model"):
            jx.export(jx.load(FIXTURES / name), tmp_path)


@pytest.mark.parametrize(("name", "length"), [("format1_float", 16), ("format1_transformer", 32)])
def test_what_the_first_release_did_not_record_is_filled_in(name, length):
    result = jx.load(FIXTURES / name)
    assert result.checked_length == max(length, result.longest + 1)
    assert (result.tokens, result.resolution, result.domain) == (0, math.inf, "")


@pytest.mark.parametrize("name", CURRENT)
def test_version_3_is_still_written_as_it_was(name, tmp_path):
    jx.load(FIXTURES / name).save(tmp_path)
    assert record_in(tmp_path) == record_in(FIXTURES / name)
    assert (
        contents(tmp_path)["arrays.safetensors"] == contents(FIXTURES / name)["arrays.safetensors"]
    )


@pytest.mark.parametrize("name", OLD)
def test_force_replaces_a_result_that_a_release_wrote(name, tmp_path):
    """One of them has its report.html too."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / "R")
    stack = jx.load(FIXTURES / "format3_stack")
    with pytest.raises(FileExistsError, match="force"):
        stack.save(folder)
    stack.save(folder, force=True)
    assert record_in(folder) == record_in(FIXTURES / "format3_stack")
