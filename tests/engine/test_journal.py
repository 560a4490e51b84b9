"""A run that stops, however it stops, goes on from its journal."""

import collections
import re
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import gaussian
from jax_extract.engine.journal import NAME, open_journal
from jax_extract.model.canonical import replace
from results.stored import blank_report  # noqa: F401
from support import batched, cli, cli_json, exact, finish, numpy_box, start_python

TRUTH = gaussian(4, 2, 0, biases=True)


class Service:
    """Records each sequence that it answers, and raises at one call."""

    def __init__(self, stop_at=None, error=ConnectionError):
        self.answered = collections.Counter()
        self.calls = 0
        self.stop_at = stop_at
        self.error = error

    def __call__(self, X):
        self.calls += 1
        if self.calls == self.stop_at:
            raise self.error
        self.answered.update(x.tobytes() for x in X)
        return numpy_box(TRUTH)(X)

    def oracle(self, **options):
        return jx.Oracle.from_batched(self, width=4, **options)


def essence(result):
    arrays = [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(result.model)]
    return (
        arrays,
        result.message,
        result.queries_by_stage,
        result.check_queries,
        result.largest_token,
    )


@pytest.fixture(scope="module")
def unbroken():
    service = Service()
    return jx.extract(service.oracle(max_batch=50)), service


@pytest.fixture(scope="module")
def final_check(unbroken, tmp_path_factory):
    """The sequences that a run asks again even when its journal is whole."""
    folder, again = tmp_path_factory.mktemp("journal"), Service()
    jx.extract(Service().oracle(max_batch=50), journal=folder)
    jx.extract(again.oracle(max_batch=50), journal=folder)
    asked = again.answered & unbroken[1].answered
    assert 400 < asked.total() < 500
    return asked


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9, 0.97, 1])
def test_an_exception_propagates_and_only_the_check_is_asked_twice(
    error, share, unbroken, final_check, tmp_path
):
    whole, reference = unbroken
    service = Service(max(1, round(share * reference.calls)), error)
    with pytest.raises(error):
        jx.extract(service.oracle(max_batch=50), journal=tmp_path)
    resumed = jx.extract(service.oracle(max_batch=50), journal=tmp_path)
    assert essence(resumed) == essence(whole)
    assert service.answered >= reference.answered
    twice = service.answered - reference.answered - final_check
    assert not twice.keys() & reference.answered.keys()
    assert twice.total() <= 19
    assert resumed.diagnostics.get("resuming_queries", 0) in (0, 18)


def test_a_spent_budget_goes_on_once_it_is_raised(unbroken, final_check, tmp_path):
    service = Service()
    first = jx.extract(service.oracle(), journal=tmp_path, max_queries=1000, throw=False)
    assert first.status is jx.Status.BUDGET_SPENT
    resumed = jx.extract(service.oracle(max_batch=50), journal=tmp_path)
    assert resumed.diagnostics["replayed_queries"] > 700
    assert jx.compare(resumed.model, TRUTH) < 1e-9
    once = service.answered - final_check
    assert all(count <= max(1, unbroken[1].answered[x]) for x, count in once.items())


KILLED = """
import hashlib, os, signal, sys, jax_extract as jx
from benchmarks.targets import gaussian
from jax_extract.engine.journal import Journal
from support import numpy_box
folder, moments = sys.argv[1], map(int, sys.argv[2:])
box, append = numpy_box(gaussian(4, 2, 0, biases=True)), Journal._append
for moment in moments:  # Nothing has used JAX yet, so the process can fork.
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        continue
    events = iter(range(moment, -1, -1))
    def tick():
        next(events) or os.kill(os.getpid(), signal.SIGKILL)
    def answer(X):
        tick()
        print(*(hashlib.md5(x.tobytes()).hexdigest() for x in X), flush=True)
        tick()
        return box(X)
    def torn(self, *record):
        start = self._file.seek(0, 2)
        append(self, *record)
        if next(events) == 0:
            self._file.truncate((start + self._file.tell()) // 2)
            os.kill(os.getpid(), signal.SIGKILL)
    Journal._append = torn
    jx.extract(jx.Oracle.from_batched(answer, width=4, max_batch=50), journal=folder)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL and fork")
def test_a_run_killed_at_ten_random_moments_gives_the_unbroken_result(unbroken, tmp_path):
    whole, reference = unbroken
    moments = np.random.default_rng(0).integers(4, 3 * reference.calls // 6, 10)
    batches = finish(start_python(KILLED, tmp_path, *moments, JAX_PLATFORMS="cpu")).splitlines()
    last = Service()
    assert essence(jx.extract(last.oracle(max_batch=50), journal=tmp_path)) == essence(whole)
    assert 0 < last.calls < reference.calls - 10
    # Apart from the one that recognises the black box, each life repeats one call at most.
    repeats = len(batches) - len(set(batches))
    assert repeats <= 10
    assert len(set(batches)) + last.calls <= reference.calls + 2 * 11 + 1


@pytest.mark.parametrize("tail", [b"", bytes(100)])
@pytest.mark.parametrize("cut", [1, 30, 75])
def test_a_torn_last_record_is_dropped(cut, tail, unbroken, final_check, tmp_path):
    jx.extract(Service().oracle(max_batch=50), journal=tmp_path)
    (tmp_path / NAME).write_bytes((tmp_path / NAME).read_bytes()[:-cut] + tail)
    resumed = jx.extract(Service().oracle(max_batch=50), journal=tmp_path)
    assert essence(resumed) == essence(unbroken[0])
    asked = resumed.queries + resumed.check_queries - resumed.diagnostics["replayed_queries"]
    assert 0 < asked - final_check.total() <= 50


def test_damage_further_in_and_foreign_files_are_refused_and_left_alone(tmp_path):
    jx.extract(batched(TRUTH), journal=tmp_path)
    data = bytearray((tmp_path / NAME).read_bytes())
    data[len(data) // 2] ^= 1
    for content, words in ((data, "damaged at byte"), (b"my notes", "not written by")):
        (tmp_path / NAME).write_bytes(content)
        with pytest.raises((ValueError, FileExistsError), match=words):
            jx.extract(batched(TRUTH), journal=tmp_path)
        assert (tmp_path / NAME).read_bytes() == content


@pytest.mark.parametrize(
    "other",
    [
        lambda: batched(gaussian(4, 2, 1)),
        lambda: batched(replace(TRUTH, W=TRUTH.W * (1 + 1e-6))),
        lambda: batched(gaussian(5, 2, 0)),
        lambda: batched(TRUTH, dtype="float32"),
    ],
)
@pytest.mark.parametrize("budget", [100, None])
def test_the_journal_of_another_black_box_is_refused(other, budget, tmp_path):
    jx.extract(batched(TRUTH), journal=tmp_path, max_queries=budget, throw=False)
    before = (tmp_path / NAME).read_bytes()
    with pytest.raises(ValueError, match="another black box"):
        jx.extract(other(), journal=tmp_path)
    assert (tmp_path / NAME).read_bytes() == before


@pytest.mark.parametrize(
    "make",
    [
        lambda: batched(TRUTH).with_noise(1e-6, relative=True),
        lambda: batched(TRUTH).rounded(digits=6),
        lambda: batched(TRUTH, dtype="float32", max_token_norm=40, max_length=8),
        lambda: exact(gaussian(2, 2, 0), 60),
    ],
)
def test_rough_and_exact_black_boxes_resume_to_the_same_result(make, tmp_path):
    oracle = make()
    assert not jx.extract(oracle, journal=tmp_path, max_queries=450, throw=False).ok
    resumed = jx.extract(oracle, journal=tmp_path)
    assert resumed.diagnostics["replayed_queries"] > 200
    assert essence(resumed) == essence(jx.extract(make()))


def test_one_run_holds_a_journal_at_a_time(tmp_path):
    def reentrant(X):
        return jx.extract(batched(TRUTH), journal=tmp_path)

    with pytest.raises(ValueError, match="another run is writing"):
        jx.extract(jx.Oracle.from_batched(reentrant, width=4), journal=tmp_path)


@pytest.mark.usefixtures("blank_report")
def test_the_command_line_resumes_with_the_journal_inside_its_output(checkpoint, tmp_path):
    folders = ("--out", tmp_path / "R", "--journal", tmp_path / "R" / "J")
    arguments = ("extract", checkpoint, *folders, "--max-length", 8)
    assert cli(*arguments, "--max-queries", 900).exit_code == 1
    found = cli_json(*arguments, "--force")
    assert found["diagnostics"]["replayed_queries"] > 500
    assert found["error"] < 1e-9


def test_a_journal_of_release_0_2_opens_whole_and_resumes(tmp_path):
    secret = jx.Attention([[[0.5, -1.0], [2.0, 0.3]]], [[1.0, -2.0]])
    oracle = jx.Oracle.from_batched(secret, width=2)
    old = Path(shutil.copy(Path(__file__).parent / "fixtures" / NAME, tmp_path)).read_bytes()
    keys = {key.decode() for key in re.findall(rb'"key": "([^"]+)"', old)}
    with open_journal(tmp_path, oracle) as journal:
        assert sum(len(part) for key in keys for part in journal.recall(key)) == 15 + 550
    resumed = jx.extract(oracle, jx.Interpolation(heads=1), journal=tmp_path)
    assert resumed.diagnostics["replayed_queries"] > 0
    assert jx.compare(resumed.model, secret) < 1e-9
    assert (tmp_path / NAME).read_bytes().startswith(old)
