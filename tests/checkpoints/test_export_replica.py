"""A replica against the Flax model that it was folded from: as it is, saved, and exported."""

import dataclasses
import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_extract as jx
from benchmarks.replica_boxes import FORMS
from benchmarks.stacks import random_stack
from jax_extract.checkpoints.running.folding import replica_of
from jax_extract.results.replica_errors import errors_by_block
from jax_extract.results.truth import judged
from jax_extract_models import RecoveredStack

WIDTH = 8
X = np.random.default_rng(0).normal(size=(3, 3, WIDTH))
ENDS = {
    "GPT-2": {"positions": 3, "final_norm": "layer", "activation": "quick_gelu"},
    "Llama": {"final_norm": "rms", "vocabulary": 11},
    "Pythia": {},
}


def checked(model):
    shape = {"width": WIDTH, "outputs": model.outputs, "max_length": 3}
    return jx.check(model, jx.Oracle.from_batched(model, **shape), throw=True)


@pytest.mark.parametrize("name", FORMS)
def test_an_export_replaces_the_model_at_every_position(name, tmp_path):
    stack, params = random_stack(WIDTH, 2, 1 + (name == "GPT-2"), 0, **FORMS[name] | ENDS[name])
    written = jx.export(checked(replica_of(stack, params)), tmp_path / "flax")
    module = RecoveredStack(**json.loads((written.folder / "module.json").read_text()))
    with jax.enable_x64(True):
        variables = ocp.StandardCheckpointer().restore(written.folder)
        found = jax.jit(module.apply)(variables, X)
        for end in (1, 2):
            wanted = jax.jit(stack.apply)({"params": params}, X[:, : end + 1])
            np.testing.assert_allclose(found[:, end], wanted, atol=1e-11)


def test_a_replica_is_saved_with_its_units_and_its_error_by_block(tmp_path):
    truth = replica_of(*random_stack(WIDTH, 1, 2, 0, **FORMS["GPT-2"] | ENDS["GPT-2"]))
    first, last = truth.blocks
    down = last.mlp.down.but(kernel=1.001 * last.mlp.down.kernel)
    model = truth.but(blocks=(first, last.but(mlp=last.mlp.but(down=down))))
    errors = errors_by_block(model, truth, 3)
    np.testing.assert_allclose(errors, [[0, 0], [0, 1e-3]], atol=1e-12)

    result = checked(model)
    result.source["errors_by_block"] = errors
    result.save(tmp_path / "R", truth=truth)
    np.testing.assert_array_equal(jx.load(tmp_path / "R").model(X), model(X))
    page = (tmp_path / "R" / "report.html").read_text("utf-8")
    assert all(words in page for words in ("MLP 1: 16 units", "Error by block", "of its answers"))
    with pytest.raises(ValueError, match="module of its own"):
        jx.export(result, tmp_path / "copy", into=tmp_path / "R")
    with pytest.raises(ValueError, match="only 3 positions"):
        model(np.ones((1, 4, WIDTH)))


def test_the_truth_clears_a_replica_only_if_it_holds_on_the_whole_domain():
    truth = replica_of(*random_stack(WIDTH, 1, 1, 0))
    refused = dataclasses.replace(checked(truth), status=jx.Status.UNCONFIRMED)
    assert judged(refused, truth).ok

    # ε shows only on tokens smaller than those from which the error is measured.
    (block,) = truth.blocks
    norm = block.attention.normalisation
    other = block.attention.but(normalisation=norm.but(epsilon=0.7 * norm.epsilon))
    wrong = dataclasses.replace(refused, model=truth.but(blocks=(block.but(attention=other),)))
    verdict = judged(wrong, truth)
    assert verdict.source["error"] < verdict.tolerance
    assert not verdict.ok
