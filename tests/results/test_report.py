"""The summary and the report, for any model; and the verdict where the true weights are known."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import gaussian
from jax_extract.model.canonical import replace
from jax_extract.results import figures, report, summary
from jax_extract.results.truth import judged
from results.stored import FIXTURES, TRUTH, result_with, stack

UNCONFIRMED = {"status": jx.Status.UNCONFIRMED}


def pictures(page):
    return re.findall(r'<img alt="([^"]*)"', page)


def test_the_report_is_self_contained_and_keeps_names_as_text(tmp_path):
    source = {"path": "p", "layer": "<script>", "errors_by_layer": [[1e-9, None]]}
    result = dataclasses.replace(jx.load(FIXTURES / "format1_mpmath"), source=source)
    result.save(tmp_path, truth=TRUTH)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert "Error against the weights" in page
    assert "Error by layer and head" in pictures(page)
    assert re.findall(r'(?:src|href)="(\w+):', page) == ["data"] * 5

    # It is known as ours even when a copy of the folder has lost the hidden manifest.
    (tmp_path / ".result-files.json").unlink()
    with pytest.raises(FileExistsError, match="replace it with force"):
        result.save(tmp_path)


def test_the_report_draws_each_attention_layer_of_a_trained_stack():
    model = jax.tree.map(lambda leaf: jnp.asarray(leaf, "float32"), stack())
    page = report.render(result_with(model), truth=stack())
    assert "MLP 1: " in page
    drawn = ["Singular values of each W", "Rotary angles", "Bias by distance", "Heat maps of W"]
    assert pictures(page) == ["Queries by stage", "MLP 0: 3 units", "MLP 1: 2 units", *drawn]


def test_each_heads_error_is_drawn_by_layer_and_a_missing_head_is_left_blank():
    errors = [[2e-9, None, 0.0], [3e-4, 5e-7, 1e-12]]
    result = result_with(TRUTH, source={"errors_by_layer": errors})
    *_, chart = figures.run_charts(result)
    labels = chart.get_title(), chart.get_xlabel(), chart.get_ylabel()
    assert labels == ("Error by layer and head", "head", "layer")
    (image,) = chart.images
    assert image.get_array().tolist() == [[2e-9, None, 1e-17], errors[1]]
    assert (image.norm.vmin, image.norm.vmax) == pytest.approx((1e-17, 1e-3), rel=1e-9, abs=0)


def test_true_heads_are_drawn_under_their_matches(monkeypatch):
    drawn = []
    monkeypatch.setattr(figures, "heat_maps", lambda *matrices: drawn.append(matrices))
    monkeypatch.setattr(report, "_image", lambda *arguments: "")
    truth = gaussian(2, 3, 0)
    report.render(result_with(truth.of_heads([1, 2, 0])), truth)
    report.render(result_with(truth.of_heads([1])), truth)
    np.testing.assert_array_equal(*drawn[0])
    assert drawn[1][1] is None


@pytest.mark.parametrize(
    ("name", "headline", "label", "text"),
    [
        ("format1_mpmath", "Recovered", "Queries", "for these heads: 29)"),
        ("format1_mpmath", "Recovered", "Stability", "error ≤ 2.0e+07 × noise"),
        ("format1_transformer", "Recovered", "Queries", "for these heads: 30)"),
        ("format1_failed", "Not recovered: budget spent", "Next step", "Raise max_queries"),
        ("format2_failed", "Not recovered: insufficient precision", "Best attempt", "2 heads"),
        ("format2_heads", "Recovered the attention heads", "Not recovered", "no replica"),
        ("format3_stack", "Recovered a replica", "Model", "then 1 block of 2 relu units"),
    ],
)
def test_the_summary(name, headline, label, text):
    result = jx.load(FIXTURES / name)
    assert summary.headline(result) == headline
    assert text in dict(summary.facts(result))[label]


def test_the_summary_of_an_mlp_with_its_origin_and_remarks():
    source = {"python": "box:f", "notes": ["\x1b[31m"]}
    diagnostics = {"token_cap": 4.0, "replayed_queries": 1200.0}
    result = result_with(stack().blocks[1].mlp, source=source, diagnostics=diagnostics)
    rows = dict(summary.facts(result))
    assert (rows["Model"], rows["Function"], rows["Note"]) == ("2 relu units", "box:f", r"\x1b[31m")
    assert rows["Cap on tokens"].endswith("norm of 4")
    assert rows["From the journal"].startswith("1,200")


def test_true_weights_overrule_the_check_in_both_directions():
    unconfirmed = result_with(TRUTH, math.inf, **UNCONFIRMED)
    assert "may well have been recovered" in summary.headline(unconfirmed)
    right = judged(unconfirmed, TRUTH)
    assert (right.ok, right.source) == (True, {"error": 0, "check_status": "unconfirmed"})
    assert "did not confirm it" in dict(summary.facts(right))["Verdict"]
    assert judged(result_with(TRUTH), TRUTH).source == {"error": 0}
    assert judged(unconfirmed, None).status is jx.Status.UNCONFIRMED
    for other in (replace(TRUTH, W=1.05 * TRUTH.W), TRUTH.of_heads([0])):
        assert judged(result_with(TRUTH), other).status is jx.Status.WRONG_MODEL


@pytest.mark.parametrize("size", [1e3, 1e-3])
def test_an_outlier_coordinate_hides_no_error_from_the_true_weights(size):
    units = np.append(size, np.ones(7))
    truth = gaussian(8, 2, 0).rescaled(units)
    weakest = np.outer(units, units) <= min(size, 1)
    wrong = replace(truth, W=truth.W * np.where(weakest, 2, 1))
    assert jx.compare(wrong, truth) < 1e-2
    assert not judged(result_with(wrong, **UNCONFIRMED), truth).ok
    assert judged(result_with(truth, **UNCONFIRMED), truth).ok


def test_true_heads_do_not_vouch_for_other_parts_or_other_outputs():
    network = jx.load(FIXTURES / "format1_transformer").model
    block = stack().blocks[0]
    for model, truth in ((network, network), (block, block), (TRUTH, block.attention)):
        assert not judged(result_with(model, **UNCONFIRMED), truth).ok
