"""The stored results that pin each format version, and a model of every kind of part."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import jax_extract as jx
from jax_extract.model.mlp import MLP, Linear
from jax_extract.model.norm import Norm
from jax_extract.model.stack import Block, Stack

FIXTURES = Path(__file__).parents[1] / "fixtures"

# The model behind format1_float and format1_mpmath.
TRUTH = jx.Attention(
    [[[0.5, -1.0], [2.0, 0.25]], [[-0.75, 0.5], [1.0, 1.5]]],
    [[1.0, -2.0], [0.5, 3.0]],
    w=[[0.25, 0.0], [-0.5, 1.0]],
    skip=[1.0, 0.5],
    offset=-0.125,
)


def record_in(folder):
    return json.loads((folder / "result.json").read_text(), parse_constant=pytest.fail)


def by_formula(*shape, start=0):
    """Numbers that look random. A library's own may change, and a fixture's must not."""
    return np.sin((np.arange(np.prod(shape)) + start) ** 2 / 7).reshape(shape)


def tokens(width):
    """The sequences whose answers a fixture's answers.json holds, as its writer computed them."""
    return by_formula(2, 12, width)


def stack():
    """The model of format3_stack: one block with every part, and one with only an MLP."""

    def linear(inputs, outputs, start):
        return Linear(by_formula(inputs, outputs, start=start), by_formula(outputs, start=-start))

    gated = MLP(linear(6, 3, 10), linear(3, 6, 20), "silu", linear(6, 3, 30), Norm("rms", 1e-6))
    plain = MLP(linear(6, 2, 40), linear(2, 6, 50), "relu")
    blocks = (Block(jx.load(FIXTURES / "format2").model, gated, parallel=True), Block(None, plain))
    return Stack(blocks, by_formula(12, 6, start=60), Norm("layer", 1e-5), linear(6, 4, 70))


def result_with(model, error=1e-12, **changes):
    """A recovered result that holds this model. Recovery has its own tests."""
    template = jx.load(FIXTURES / "format1_float")
    fields = {"model": model, "error_estimate": error, "source": {}, "arrays": {}}
    fields["settings"] = template.settings | {"tolerance": None}
    return dataclasses.replace(template, **fields | changes)


@pytest.fixture
def blank_report(monkeypatch):
    """Drawing the report takes a second, and the rest of saving a few milliseconds."""
    monkeypatch.setattr("jax_extract.results.report.render", lambda *arguments: "page")
