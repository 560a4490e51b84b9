"""A result with any model is saved whole, and is kept only if it opens again."""

import dataclasses
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_extract as jx
from jax_extract.results import storage
from results.stored import FIXTURES, TRUTH, blank_report, result_with, stack, tokens  # noqa: F401
from support import batched, contents, exact

pytestmark = pytest.mark.usefixtures("blank_report")

STACK = stack()
MODELS = {
    "stack": STACK,
    "block": STACK.blocks[0],
    "mlp": STACK.blocks[0].mlp,
    "no heads": TRUTH.of_heads([]),
    "as Optax leaves it": jax.tree.map(lambda leaf: jnp.asarray(leaf, "float32"), STACK),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_model_comes_back_bit_for_bit(name, tmp_path):
    model = MODELS[name]
    result_with(model).save(tmp_path)
    loaded = jx.load(tmp_path).model
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, model))
    assert {np.asarray(leaf).dtype for leaf in jax.tree.leaves(loaded)} == {np.dtype(float)}


@pytest.mark.parametrize("budget", [None, 5])
def test_a_run_comes_back_whole(budget, tmp_path):
    result = jx.extract(batched(TRUTH.of_heads([0])), max_queries=budget, throw=False)
    assert result.ok == (budget is None)
    result.save(tmp_path)
    assert storage.record(jx.load(tmp_path)) == storage.record(result)


def test_numbers_of_400_digits_come_back_exactly(tmp_path):
    answers = exact(TRUTH, 400)(tokens(2))
    model = jx.Attention(answers[:1, None, None], answers[1:, None], digits=400)
    result_with(model).save(tmp_path)
    assert jx.compare(jx.load(tmp_path).model, model) == 0


def test_nothing_is_replaced_without_force_and_nothing_else_with_it(tmp_path):
    result = result_with(TRUTH)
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
def test_a_result_that_does_not_read_back_is_not_saved(fault, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "format1_float", tmp_path / "R")
    before = contents(tmp_path)
    write = Path.write_bytes

    def faulty(path, data):
        if path.name == "arrays.safetensors":
            flipped = data[:-8] + bytes([data[-8] ^ 1]) + data[-7:]
            data = {"a flipped bit": flipped, "a short write": data[:-8]}.get(fault, data)
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", faulty)
    with pytest.raises(OSError, match="was not saved"):
        result_with(TRUTH, seed=-1 if "record" in fault else 0).save(tmp_path / "R", force=True)
    assert contents(tmp_path) == before


def test_an_extraction_error_carries_its_result():
    result = jx.load(FIXTURES / "format1_failed")
    error = jx.ExtractionError(result)
    assert (error.result, str(error)) == (result, f"budget_spent: {result.message}")
