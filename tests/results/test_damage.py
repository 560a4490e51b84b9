"""A damaged or edited result is refused, with an error that names the field."""

import functools
import json
import operator
import re

import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from jax_extract.common import memory
from results.stored import FIXTURES, record_in

GONE = object()
BLOCK = "model.blocks.0"
LAYER = f"{BLOCK}.attention"
NORM = {"part": "Norm", "kind": "rms", "epsilon": 0.0}


def refusal(name, folder, path, value):
    """Changes the field at a dotted path, or the array of that name, and tries to open that."""
    record = record_in(FIXTURES / name)
    arrays = safetensors.numpy.load_file(FIXTURES / name / "arrays.safetensors")
    if path.startswith("array "):
        holder, last = arrays, path.removeprefix("array ")
    else:
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        holder = functools.reduce(operator.getitem, parents, record)
    if value is GONE:
        del holder[last]
    else:
        holder[last] = value
    (folder / "result.json").write_text(json.dumps(record))
    safetensors.numpy.save_file(arrays, folder / "arrays.safetensors")
    with pytest.raises(ValueError, match=re.escape(str(folder))) as raised:
        jx.load(folder)
    return str(raised.value).replace(str(folder), "")


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("seed", -1, "$.seed"),
        ("seed", True, "$.seed"),
        ("status", "fine", "$.status"),
        ("noise", float("nan"), "$.noise"),
        ("seconds", 10**400, "$.seconds"),
        ("tokens", GONE, "'tokens' is missing"),
        ("queries_by_stage.heads", "many", "$.queries_by_stage"),
        ("diagnostics", [], "$.diagnostics"),
        ("settings", {}, "`tolerance`"),
        ("settings.oracle.max_length", "long", "$.settings.oracle.max_length"),
        ("source", None, "$.source"),
        ("source.path", "p", "lacks its path or its layer"),
        ("source.errors_by_layer", [[0.1], [0.1, None]], "errors_by_layer"),
        ("source.check_status", "unconfirmed", "not within the tolerance"),
        ("error_estimate", 0.5, "error_estimate"),
        ("error_estimate", None, "error_estimate"),
        ("ok", False, "ok does not agree"),
        ("heads", 3, "heads does not agree"),
        ("model", None, "model is null"),
        ("format_version", 4, "upgrade jax-extract"),
        ("format_version", "3", "no format_version"),
        # A part in the wrong place, or a field of the wrong type.
        ("model", NORM, "$.model.part"),
        ("model.blocks", [], "at least one block, and all of one width - at `$.model`"),
        ("model.blocks", [[[]]], "$.model.blocks[0]"),
        (f"{BLOCK}.mlp.part", "Attention", "$.model.blocks[0].mlp.part"),
        (f"{BLOCK}.mlp.activation", "step", "'step' - at `$.model.blocks[0].mlp`"),
        (f"{BLOCK}.mlp.up", None, "$.model.blocks[0].mlp.up"),
        (f"{BLOCK}.parallel", 1, "$.model.blocks[0].parallel"),
        (f"{BLOCK}.parallel", GONE, "`parallel`"),
        (f"{BLOCK}.dropout", 0.1, "`dropout`"),
        (f"{LAYER}.skip_weights", NORM, "attention.skip_weights"),
        (f"{LAYER}.skip_weights", [[1.0]], "attention.skip_weights"),
        (f"{LAYER}.score_factors.right", None, "score_factors.right"),
        (f"{LAYER}.positions.window", 2.5, "positions.window"),
        (f"{LAYER}.positions.window", 10**30, "window is"),
        (f"{LAYER}.normalisation.epsilon", -1, "attention.normalisation`"),
        (
            f"{LAYER}.normalisation.epsilon",
            {"array": "model.readout.bias"},
            "normalisation.epsilon",
        ),
        (f"{LAYER}.digits", 30, "digits does not agree"),
        (f"{LAYER}.digits", 10**9, "digits is"),
        (f"{LAYER}.positions", None, f"no place for the array {LAYER}.positions.angles"),
        # Huge and deep.
        ("model.blocks", [{"part": "Block"}] * 10**4, "$.model.blocks[0]"),
        ("model.blocks", json.loads("[" * 200 + "]" * 200), "nested too deeply"),
        # The arrays.
        ("array model.readout.bias", GONE, "'model.readout.bias' is missing"),
        ("array model.readout.bias", np.zeros(3), "bias has shape (3,)"),
        ("array model.readout.bias", np.zeros(4, "float16"), "model.readout.bias cannot be F16"),
        ("array model.readout.bias", np.full(4, np.nan), "model.readout.bias holds NaN"),
        ("array model.readout.bias", np.zeros((10**9, 0)), "model.readout.bias cannot have shape"),
    ],
    ids=lambda value: "gone" if value is GONE else str(value)[-24:],
)
def test_version_3(path, value, words, tmp_path):
    assert words in refusal("format3_stack", tmp_path, path, value)


@pytest.mark.parametrize(
    ("name", "path", "value", "words"),
    [
        ("format2", "model.kind", [], "model.kind"),
        ("format2", "model.norm", "batch", "'batch'"),
        ("format2", "model.norm", 3, "normalisation.kind"),
        ("format2", "model.epsilon", None, "epsilon"),
        ("format2", "model.window", 0, "window"),
        ("format2", "model.window", GONE, "'window' is missing"),
        ("format2", "model.scalar", True, "outputs"),
        ("format2", "model.scalar", "no", "scalar"),
        ("format2", "model.digits", 30, "digits"),
        ("format2", "array angles", np.zeros((2, 3)), "angles"),
        ("format2", "array table", np.zeros((2, 0)), "table"),
        ("format2", "array slope", np.zeros(()), "slope"),
        ("format2", "array queries", np.zeros((2, 2, 6)), "queries"),
        ("format2_heads", "model.final_norm", "batch", "final_norm"),
        ("format1_float", "longest", "9", "longest"),
        ("format1_float", "array v", np.zeros(3), "v must have shape"),
        ("format1_mpmath", "array W.exact", GONE, ".exact"),
        ("format3_mpmath", "model.digits", None, ".exact"),
    ],
    ids=lambda value: "gone" if value is GONE else str(value)[-24:],
)
def test_other_models_and_versions(name, path, value, words, tmp_path):
    assert words in refusal(name, tmp_path, path, value)


def test_files_that_cannot_be_read(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="not a result folder"):
        jx.load(tmp_path)
    (tmp_path / "result.json").write_text(json.dumps(record_in(FIXTURES / "format2")))
    (tmp_path / "arrays.safetensors").write_bytes(b"\0")
    with pytest.raises(ValueError, match="is damaged"):
        jx.load(tmp_path)
    monkeypatch.setattr(memory, "shortage", lambda needed: "needs too much memory")
    with pytest.raises(ValueError, match="needs too much memory"):
        jx.load(FIXTURES / "format2")
