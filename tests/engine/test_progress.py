"""Progress off a terminal."""

import itertools
import threading

import jax_extract as jx
from benchmarks.targets import gaussian
from jax_extract.engine import progress
from support import batched


def test_the_cost_is_told_first_and_then_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    clock = itertools.chain([0.0], itertools.repeat(30.0))
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": clock.__next__}))
    shown, logged = progress.Progress(), threading.Semaphore(0)
    shown.advance("survey", 0)
    describe = shown.describe
    shown.describe = lambda: logged.release() or describe()
    with shown.shown():
        shown.expect("unmixing", 46_080)
        shown.advance("values", 11_520)
        while logged.acquire(blocking=False):
            pass
        assert all(logged.acquire(timeout=60) for _ in range(2))
    out, lines = capsys.readouterr()
    assert out == ""
    assert "unmixing: expecting roughly 46,000 queries\n" in lines
    assert "values: 11,520 queries in 0:00:30, roughly 0:01:30 to go\n" in lines


def test_a_run_says_nothing_unless_it_is_asked_to(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_WORTH_ANNOUNCING", 0)
    oracle = batched(gaussian(2, 1, 0), max_length=8)
    jx.extract(oracle, jx.Interpolation(heads=1))
    assert capsys.readouterr().err == ""
    jx.extract(oracle, jx.Interpolation(heads=1), progress=True)
    assert "interpolation: expecting roughly 15 queries" in capsys.readouterr().err
