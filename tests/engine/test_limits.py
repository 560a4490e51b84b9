"""Black boxes with limits: on the batch, on the length, and on their own reliability."""

import runpy
import threading
from pathlib import Path

import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import HARD, gaussian
from support import Counted, batched, cli, cli_json, numpy_box

TRUTH = gaussian(4, 2, 0, biases=True)
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def pauses(monkeypatch):
    seen = []
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": seen.append}))
    return seen


def strict(model, max_length, max_batch=np.inf):
    def answer(X):
        if len(X) > max_batch or X.shape[1] > max_length:
            raise RuntimeError("413 Payload Too Large")
        return numpy_box(model)(X)

    return Counted(answer)


@pytest.mark.parametrize(
    ("max_length", "method", "truth"),
    [
        (8, None, TRUTH),
        (3, None, HARD["proportional W"](TRUTH)),
        (5, jx.Interpolation(affine=True), TRUTH),
    ],
)
def test_declared_limits_are_never_exceeded(max_length, method, truth):
    box = strict(truth, max_length, 7)
    oracle = jx.Oracle.from_batched(box, width=4, max_length=max_length, max_batch=7)
    result = jx.extract(oracle, method)
    assert jx.compare(result.model, truth) < 1e-6
    assert result.checked_length == max(box.lengths) == max_length
    assert result.queries + result.check_queries == len(box.lengths)


@pytest.mark.parametrize(("max_length", "method"), [(2, None), (4, jx.Interpolation(heads=2))])
def test_a_length_that_cannot_serve_is_refused_before_any_query(max_length, method):
    oracle = jx.Oracle.from_batched(pytest.fail, width=4, max_length=max_length)
    result = jx.extract(oracle, method, throw=False)
    assert result.status is jx.Status.LIMIT_EXCEEDED
    assert "max_length" in result.message


@pytest.mark.parametrize("limit", [3, 8, 100])
def test_raising_on_a_long_check_sequence_only_states_a_limit(limit, tmp_path):
    box = strict(TRUTH, limit)
    oracle = jx.Oracle.from_batched(box, width=4)
    result = jx.extract(oracle, journal=tmp_path)
    assert result.checked_length == limit
    assert f"up to {limit} tokens" in result.message
    assert result.queries + result.check_queries == len(box.lengths)
    box.lengths.clear()
    assert jx.extract(oracle, journal=tmp_path).check_queries == result.check_queries
    assert len(box.lengths) < result.check_queries


def test_retries_back_off_and_then_give_up(pauses):
    def down(X):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        jx.extract(jx.Oracle.from_batched(down, width=4, retries=3))
    assert pauses == [0.1, 0.2, 0.4]


def test_wrong_answers_are_not_retried(pauses):
    oracle = jx.Oracle.from_batched(lambda X: None, width=4, retries=3)
    assert (jx.extract(oracle, throw=False).status, pauses) == (jx.Status.WRONG_SHAPE, [])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("seed", range(2))
def test_a_dozen_heads_take_few_calls(seed, dtype):
    calls, truth = [], gaussian(16, 12, seed)
    oracle = batched(
        truth, spoil=lambda answers: calls.append(len(answers)) or answers, dtype=dtype
    )
    assert jx.compare(jx.extract(oracle, seed=seed).model, truth) < 1e-3
    assert len(calls) <= 150


@pytest.fixture
def service(monkeypatch):
    """The manual's server, on a free local port. It fails one request in five."""
    module = runpy.run_path(str(EXAMPLES / "http_server.py"))
    with module["serve"](numpy_box(TRUTH), port=0, failures=0.2) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("LAYER_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


def test_a_model_served_over_http_that_fails_now_and_then(service, pauses, tmp_path):
    function = ("--python", f"{EXAMPLES / 'http_client.py'}:ask", "--width", 4)
    arguments = (
        "extract",
        *function,
        "--max-batch",
        64,
        "--max-length",
        8,
        "--out",
        tmp_path / "R",
    )
    stopped = cli(*arguments, "--journal", tmp_path / "J")
    assert (stopped.exit_code, len(stopped.stderr.splitlines())) == (2, 1)
    assert "503" in stopped.stderr
    found = cli_json(*arguments, "--journal", tmp_path / "J", "--retries", 8)
    assert found["diagnostics"]["retried_queries"] > 0
    assert (found["checked_length"], found["error"]) == (8, None)
    assert jx.compare(jx.load(tmp_path / "R").model, TRUTH) < 1e-9


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--python", "mine:ask"), "needs --width"),
        (("--python", "mine", "--width", 2), "MODULE:FUNCTION"),
        (("--python", "absent_module:ask", "--width", 2), "could not import"),
        (("--python", "mine:other", "--width", 2), "has no other"),
        (("--python", "mine:W", "--width", 2), "not a function"),
        (("--python", "mine:ask", "--width", 2, "--layer", 0), "--layer"),
        (("model", "--python", "mine:ask", "--width", 2), "either"),
        ((), "either"),
    ],
)
def test_mistakes_with_a_python_function(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("mine.py").write_text("W = 1\ndef ask(X):\n    return X[:, -1, 0]\n")
    outcome = cli("extract", *arguments, "--out", "R")
    assert (outcome.exit_code, len(outcome.stderr.splitlines())) == (2, 1)
    assert words in outcome.stderr
