"""A resumed sweep knows a checkpoint by its content, and a function by its answers."""

import csv
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from flax import serialization

import jax_extract as jx
from benchmarks.targets import gaussian
from checkpoints.writers import written
from jax_extract.experiments import fingerprints
from support import Counted, cli, numpy_box

RELEASED = """\
width,heads,method,precision,noise,seed,target,absolute_noise,round_digits,\
round_decimals,max_token_norm,max_queries,tolerance,error,ok,status,error_estimate,residual,\
queries,check_queries,seconds
8,2,auto,float64,0.0,0,llama:layers.0.self_attn normed vector 9f9ca3bf\
,0.0,,,,0,,inf,False,budget_spent,inf,inf,0,0,7.882560e-04
4,2,auto,float64,0.0,0,bert:layer.0.attention attention scalar e41d730a\
,0.0,,,,0,,inf,False,budget_spent,inf,inf,0,0,2.804165e-03
2,,auto,float64,0.0,0,box.py:ask\
,0.0,,,,0,,,False,budget_spent,inf,inf,0,0,2.220784e-03
"""
"""As a release wrote it that had no checksum of a config, and no record of a function."""

BOX = numpy_box(gaussian(2, 1, 0))
FUNCTION = ("--python", "box.py:ask", "--width", 2)


@pytest.fixture
def labels(swept, no_plots, tmp_path, monkeypatch):
    """Runs a sweep whose trials ask no query, and gives the label of each row in its log."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, seeds=1):
        rows = swept(*arguments, "--max-queries", 0, "--seeds", seeds)
        return [row["target"] for row in rows]

    return run


@pytest.fixture
def llama(tmp_path):
    model = written("llama", np.random.default_rng(0), (1, 8, 2, 1, 4))
    model.arrays["layers.0.input_layernorm.weight"] = np.ones(8)
    return model.save(tmp_path / "llama")


@pytest.fixture
def released(tmp_path):
    (tmp_path / "S").mkdir()
    (tmp_path / "S" / "trials.csv").write_text(RELEASED)
    return [row["target"] for row in csv.DictReader(RELEASED.splitlines())]


def edit_config(checkpoint, **options):
    path = checkpoint / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


@pytest.mark.parametrize("option", [{"rms_norm_eps": 1e-3}, {"rope_theta": 1e4}], ids=str)
def test_a_config_that_changes_the_function_gets_its_own_rows(option, llama, labels):
    labels(llama, "--scope", "normed")
    edit_config(llama, **option)
    assert len(set(labels(llama, "--scope", "normed"))) == 2


@pytest.mark.parametrize("assumption", ["epsilon=0.1", "norm_kind=layer", "pairs=neighbours"])
def test_so_does_an_assumption(assumption, llama, labels):
    labels(llama, "--scope", "normed")
    assert len(set(labels(llama, "--scope", "normed", "--assume", assumption))) == 2


def test_so_does_a_scale(checkpoint, labels):
    labels(checkpoint)
    assert len(set(labels(checkpoint, "--assume", "scale=1"))) == 2


def test_so_do_other_weights_at_the_same_path(checkpoint, weights, labels):
    assert len(labels(checkpoint)) == len(labels(checkpoint)) == 1
    weights["key"]["kernel"] = 2 * weights["key"]["kernel"]
    checkpoint.write_bytes(serialization.msgpack_serialize({"params": {"attn": weights}}))
    assert len(set(labels(checkpoint))) == 2


def test_a_copy_under_another_name_extends_the_same_rows(llama, labels):
    (label,) = labels(llama, "--max-length", 9)
    copy = shutil.copytree(llama, llama.with_name("copy"))
    edit_config(copy, transformers_version="5.0.0")
    assert labels(copy, "--max-length", 9, seeds=2) == [label, label]
    assert len(set(labels(copy))) == 2


def test_a_released_log_resumes_until_the_config_changes(llama, released, labels):
    assert labels(llama, "--scope", "normed", seeds=2) == [*released, released[0]]
    edit_config(llama, rms_norm_eps=1e-3)
    assert labels(llama, "--scope", "normed")[-1] not in released


def test_a_released_log_of_one_number_resumes_with_the_random_readout(released, labels, tmp_path):
    bert = written("bert", np.random.default_rng(0), (1, 4, 2, 2, 2)).save(tmp_path / "bert")
    assert labels(bert, "--readout", "random") == released
    *before, added = labels(bert)
    assert (before, " vector " in added) == (released, True)
    assert all(label in Path("S/summary.md").read_text() for label in released)


def test_released_rows_of_a_function_stay_whole_and_are_never_reused(released, labels, serve):
    serve(BOX)
    outcome = cli("sweep", "--out", "S", *FUNCTION, "--max-queries", 0, "--seeds", 1)
    assert "so it gets new ones" in outcome.stderr
    *before, added = labels(*FUNCTION)
    assert (before, added in released) == (released, False)
    assert Path("S/trials.csv").read_text().startswith(RELEASED)


def noisy(function, size, seed, relative=False):
    rng = np.random.default_rng(seed)

    def answer(X):
        y = function(X)
        return y + size * rng.normal(size=y.shape) * (abs(y) if relative else 1)

    return answer


def rounded(function):
    return lambda X: function(X).round(2)


def up_to(length):
    def answer(X):
        if X.shape[1] > length:
            raise ValueError("too long")
        return BOX(X)

    return answer


def test_a_changed_function_gets_its_own_rows_and_the_first_keeps_its(labels, serve):
    serve(noisy(BOX, 1e-6, 0))
    (first,) = labels(*FUNCTION)
    serve(lambda X: BOX(X[:, -256:]))
    _, second = labels(*FUNCTION)
    serve(noisy(BOX, 1e-6, 1))
    assert labels(*FUNCTION, "--max-token-norm", "none,3") == [first, second, first]
    assert first != second


def test_a_log_that_was_moved_alone_resumes_for_a_steady_function(labels, serve):
    serve(BOX)
    first = labels(*FUNCTION)
    Path("S/trials.sqlite").unlink()
    assert labels(*FUNCTION) == first


def test_the_fixed_queries_keep_to_the_limits(labels, serve):
    counted = Counted(BOX)
    serve(counted)
    labels(*FUNCTION, "--max-length", 50, "--max-token-norm", 0.5)
    assert (max(counted.lengths), counted.largest <= 0.5) == (50, True)
    assert len(counted.lengths) < 100


def test_a_broken_function_stops_the_sweep(serve, tmp_path):
    serve(up_to(0))
    outcome = cli("sweep", "--out", tmp_path, *FUNCTION)
    assert (outcome.exit_code, "too long" in outcome.stderr) == (2, True)


def agree(first, second):
    oracles = (jx.Oracle.from_batched(function, width=2) for function in (first, second))
    return fingerprints.agree(*map(fingerprints.take, oracles))


@pytest.mark.parametrize(
    "other",
    [
        lambda X: BOX(X * (1 + 1e-7)),
        lambda X: BOX(X[:, -512:]),
        lambda X: BOX(X.clip(-4, 4)),
        lambda X: BOX(X).round(6),
        lambda X: BOX(X) * np.nan,
        noisy(BOX, 1e-6, 0),
        up_to(100),
    ],
    ids=["weights", "window", "clipping", "rounding", "nan", "noise", "limit"],
)
def test_answers_tell_a_change(other):
    assert not agree(BOX, other)


def test_a_declared_length_beyond_the_usual_is_asked_too():
    oracles = (
        jx.Oracle.from_batched(function, width=2, max_length=2000)
        for function in (BOX, lambda X: BOX(X[:, -1500:]))
    )
    assert not fingerprints.agree(*map(fingerprints.take, oracles))


def test_answers_tell_a_change_under_noise_and_a_change_of_the_noise():
    assert not agree(noisy(BOX, 1e-3, 0), noisy(lambda X: 1.01 * BOX(X), 1e-3, 1))
    assert not agree(noisy(BOX, 1e-3, 0), noisy(BOX, 4e-3, 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: noisy(BOX, 1e-2, seed),
        lambda seed: noisy(BOX, 1e-3, seed, relative=True),
        lambda seed: rounded(noisy(BOX, 1e-3, seed)),
        lambda seed: lambda X: BOX(X) * (1 + 1e-14 * (seed % 2)),
        lambda seed: lambda X: (BOX(X) + 2e-7 * (seed % 2)).astype(np.float32),
        lambda seed: up_to(5),
    ],
    ids=["noise", "relative", "flicker", "last bits", "last bits of float32", "limit"],
)
def test_noise_and_last_bits_are_no_change(make):
    taken = [fingerprints.take(jx.Oracle.from_batched(make(seed), width=2)) for seed in range(7)]
    assert all(itertools.starmap(fingerprints.agree, itertools.combinations(taken, 2)))
