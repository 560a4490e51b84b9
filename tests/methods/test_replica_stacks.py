"""Replicas of blocks and models. tests/checkpoints/test_stacks.py has a whole run too."""

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.replica_boxes import FORMS, function_error, random_model
from benchmarks.stacks import in_numpy, random_stack
from jax_extract.checkpoints.running.folding import heads_of, replica_of
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View
from jax_extract.methods.replica import order
from jax_extract.methods.replica.stream import survey_stream
from jax_extract.methods.replica.unit_fit import Units
from jax_extract.model.mlp import Linear
from jax_extract.results.replica_errors import shape_of

WIDTH = 16


def numpy_stack(layers, spoil=lambda X, answers: answers, cap=None, **form):
    stack, params = random_stack(WIDTH, 2, layers, 0, **form)

    def answer(X):
        return spoil(X, in_numpy(stack, params, X))

    shape = {"width": WIDTH, "outputs": stack.vocabulary or WIDTH, "max_length": 3}
    return jx.Oracle.from_batched(answer, max_token_norm=cap, **shape), stack, params


def stream_of(oracle):
    return survey_stream(View.of(Meter(oracle)), 1.0, np.random.default_rng(0))


@pytest.mark.parametrize(
    "form",
    [{}, {"norm": "rms", "vocabulary": 20}, {"final_norm": "layer", "vocabulary": 20}],
    ids=["a bare stream", "logits", "a final norm"],
)
def test_large_tokens_show_the_sum_of_all_the_parts(form):
    oracle, stack, params = numpy_stack(2, **form)
    stream = stream_of(oracle)
    assert (stream.attends, stream.residual) == (True, True)
    assert (stream.norm, stream.final_norm) == (stack.attention.norm, stack.final_norm)

    truth = replica_of(stack, params)
    tokens = stream.draw(np.random.default_rng(0), 20)
    wanted = sum(part(1e9 * tokens[:, None]) for part in (*truth.layers, *truth.mlps))
    if stack.final_norm:
        wanted -= wanted.mean(axis=1, keepdims=True)
        wanted -= np.mean(wanted * tokens, axis=1, keepdims=True) * tokens
    missed = stream.added(tokens) - wanted
    assert missed.std(axis=0).max() < 10 * stream.noise < 1e-5


def test_a_high_cap_does_not_spoil_the_output_map():
    """Tokens of size t leave O(1/t) in the map, and the stream magnifies that by t again."""
    form = {"final_norm": "layer", "vocabulary": 20}
    stream = stream_of(numpy_stack(2, cap=1e5 * WIDTH**0.5, **form)[0])
    assert stream.noise < 1e-3 * stream.spread


def test_the_rounding_of_answers_is_measured():
    """A grid errs by its step over √12, and undoing a final norm multiplies that by the size."""
    stream = stream_of(numpy_stack(2, spoil=lambda X, y: y.round(9), final_norm="layer")[0])
    expected = 1e-9 / 12**0.5 * stream.size
    assert expected / 3 < stream.rounding < 3 * expected


def test_the_rounding_of_a_large_stream_is_measured():
    stream = stream_of(numpy_stack(2)[0])
    assert 0.05 < stream.rounding / (np.finfo(float).eps * stream.size) < 3


def test_the_order_of_shuffled_parts_is_found():
    oracle, stack, params = numpy_stack(3, parallel=True)
    truth = replica_of(stack, params)
    heads = heads_of(stack, params).of_heads([4, 0, 3, 5, 1, 2])
    first = truth.mlps[0]
    up = Linear(*(np.concatenate([vars(m.up)[k] for m in truth.mlps], -1) for k in vars(first.up)))
    down = first.down.but(kernel=np.vstack([each.down.kernel for each in truth.mlps]))
    rng = np.random.default_rng(0)
    mlp = first.but(up=up, down=down).of_units(rng.permutation(6 * WIDTH))

    blocks = order.find_order(stream_of(oracle), heads, Units(mlp, heads.v.sum(axis=0)), rng)
    assert [block.parallel for block in blocks] == [True] * 3
    for found, wanted in zip(blocks, truth.blocks, strict=True):
        assert sorted(found.mlp.up.bias) == sorted(wanted.mlp.up.bias)
        np.testing.assert_allclose(found.attention.v.sum(axis=0), wanted.attention.v.sum(axis=0))


def test_a_run_that_stops_short_holds_the_confirmed_heads():
    oracle, stack, params = numpy_stack(1)
    spent = jx.extract_heads(oracle)
    budget = spent.queries + spent.check_queries + 1200
    result = jx.extract_replica(oracle, max_queries=budget, throw=False)
    assert result.status == jx.Status.BUDGET_SPENT
    assert "only 2 confirmed heads" in result.message
    assert jx.compare(result.model, heads_of(stack, params)) < 1e-4


@pytest.mark.parametrize(
    ("defence", "status", "words"),
    [
        ({"cap": 3 * WIDTH**0.5}, jx.Status.LIMIT_EXCEEDED, "cap on tokens"),
        ({"cap": 300 * WIDTH**0.5}, jx.Status.LIMIT_EXCEEDED, "cap on tokens"),
        ({"spoil": lambda X, y: np.float16(y)}, jx.Status.INSUFFICIENT_PRECISION, "precision"),
        (
            {"spoil": lambda X, y: np.tanh(y / (1 + abs(y).mean(axis=1, keepdims=True)))},
            jx.Status.NOT_ATTENTION,
            "not linear in the last hidden state",
        ),
    ],
)
def test_what_stops_a_replica_is_named(defence, status, words):
    result = jx.extract_replica(numpy_stack(2, **defence)[0], throw=False)
    assert (result.status, result.model) == (status, None)
    assert words in result.message


@pytest.mark.slow
def test_two_layers_come_back_from_float32():
    form = FORMS["GPT-2"] | {"final_norm": "layer", "max_length": 8}
    model = jx.extract_replica(random_model(32, 2, 2, 0, "float32", **form)).model
    assert shape_of(model) == [(2, 64)] * 2
    assert function_error(model, random_model(32, 2, 2, 0, **form)) < 1e-3


@pytest.mark.slow
def test_a_small_block_comes_back_to_rounding():
    oracle = random_model(WIDTH, 1, 1, 0, **FORMS["GPT-2"])
    result = jx.extract_replica(oracle)
    assert function_error(result.model, oracle) < 1e-10
    assert result.queries + result.check_queries < 10_000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Llama", "Pythia"])
def test_other_forms_of_stack(name):
    form = FORMS[name]
    oracle = random_model(32, 2, 2, 0, final_norm=form["norm"], max_length=8, **form)
    inputs = 0.05 * np.random.default_rng(0).normal(size=(40, 8, 32))
    model = jx.extract_replica(oracle, inputs).model
    assert shape_of(model) == [(2, 64)] * 2
    assert [block.parallel for block in model.blocks] == [name == "Pythia"] * 2
    assert function_error(model, oracle) < 1e-4
