"""Nothing of a user's is replaced or removed, and no finished run is lost."""

import errno
import json
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from benchmarks.targets import flax_truth
from jax_extract.common import memory
from jax_extract.disk import files, staging
from jax_extract.disk.destination import Destination
from results.stored import FIXTURES, TRUTH, blank_report, result_with  # noqa: F401
from support import cli, cli_json, contents, finish, start_python

pytestmark = pytest.mark.usefixtures("blank_report")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

OURS = ("first", "d/second")
MANIFEST = ".files.json"


@pytest.fixture(scope="module")
def result():
    return result_with(TRUTH)


@pytest.fixture
def no_queries(monkeypatch):
    monkeypatch.setattr(jx, "extract", lambda *a, **k: pytest.fail("a query was asked"))


def put(folder, name, data):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)


def write(folder, data, **options):
    place = Destination(folder, OURS[:1], force=True, manifest=MANIFEST)
    with place.writing(**options) as new:
        for name in OURS:
            put(new, name, data)
    return place


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("name", [*OURS, MANIFEST, "notes", "d/mine", ".jax-extract-mine/note"])
def test_a_file_that_is_not_as_we_wrote_it_is_never_replaced(name, earlier, tmp_path):
    if earlier:
        write(tmp_path, b"old")
    put(tmp_path, name, b'{"written_by": "me", "sha256": {}}')
    before = contents(tmp_path)
    if name in (*OURS, MANIFEST):
        with pytest.raises(FileExistsError, match="was not written by jax-extract"):
            write(tmp_path, b"new")
        assert contents(tmp_path) == before
    else:
        assert write(tmp_path, b"new").taken([name, *OURS, "absent"]) == [name]
        assert contents(tmp_path).items() >= {(name, before[name]), ("d/second", b"new")}


def test_a_file_in_the_place_of_a_subfolder_stays(tmp_path):
    put(tmp_path, "d", b"mine")
    with pytest.raises(FileExistsError, match="d was not written"):
        write(tmp_path, b"new")
    assert contents(tmp_path) == {"d": b"mine"}


def test_an_edited_manifest_claims_nothing_outside_its_folder(tmp_path):
    put(tmp_path, "mine", b"old")
    write(tmp_path / "out", b"old")
    manifest = files.read_json(tmp_path / "out" / MANIFEST)
    manifest["sha256"]["../mine"] = manifest["sha256"]["first"]
    (tmp_path / "out" / MANIFEST).write_text(json.dumps(manifest))
    write(tmp_path / "out", b"new")
    assert (tmp_path / "mine").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("result.json", b'{"format_version": 1, "name": "mine"}'),
        ("arrays.safetensors", safetensors.numpy.save({"W": np.ones(2)})),
        ("report.html", b"<!doctype html><title>jax-extract: my notes</title>"),
    ],
    ids=["json", "safetensors", "html"],
)
def test_a_look_alike_among_a_releases_files_stays(name, data, result, tmp_path):
    put(shutil.copytree(FIXTURES / "format1_float", tmp_path / "R"), name, data)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="was not written"):
        result.save(tmp_path / "R", force=True)
    assert contents(tmp_path) == before


def test_one_kind_of_output_never_replaces_another(result, tmp_path):
    result.save(tmp_path)
    with pytest.raises(FileExistsError, match="was not written"):
        jx.export(result, tmp_path, force=True)


def test_a_manifest_of_the_release_is_read(tmp_path):
    put(tmp_path, "first", b"old")
    digests = {"first": staging.digest(tmp_path / "first")}
    manifest = {"written_by": "jax-extract export", "weights": "0", "sha256": digests}
    put(tmp_path, MANIFEST, json.dumps(manifest).encode())
    write(tmp_path, b"new")
    assert contents(tmp_path)["first"] == b"new"


def test_of_two_writers_of_one_content_the_first_writes_for_both(tmp_path, monkeypatch):
    """The second starts while the first reads its files back, and so has to wait."""
    waiting = threading.Event()
    monkeypatch.setattr(staging.time, "sleep", lambda seconds: waiting.set())
    second = threading.Thread(target=lambda: write(tmp_path, b"second", content="same"))

    def start_the_second():
        second.start()
        assert waiting.wait(60)

    write(tmp_path, b"first", content="same", confirm=start_the_second)
    second.join()
    assert contents(tmp_path).keys() == {*OURS, MANIFEST}
    assert contents(tmp_path)["d/second"] == b"first"


def test_a_writer_that_never_finishes_is_not_waited_for_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_WAIT_SECONDS", 0)
    with pytest.raises(TimeoutError, match="another program"):
        write(tmp_path, b"first", confirm=lambda: write(tmp_path, b"second"))


@posix
def test_a_link_under_one_of_our_names_is_left_alone(result, tmp_path):
    result.save(tmp_path / "R")
    (tmp_path / "R" / "report.html").rename(tmp_path / "kept.html")
    (tmp_path / "R" / "report.html").symlink_to(tmp_path / "kept.html")
    with pytest.raises(FileExistsError, match=r"report\.html was not written"):
        result.save(tmp_path / "R", force=True)


def test_an_export_does_not_go_over_its_own_source(result, tmp_path):
    result.save(tmp_path / "ex" / "result")
    before = contents(tmp_path)
    outcome = cli("export", tmp_path / "ex" / "result", "--out", tmp_path / "ex", "--force")
    assert (outcome.exit_code, contents(tmp_path)) == (2, before)
    assert "holds the result itself" in outcome.stderr


def test_an_export_without_a_manifest_is_left_alone_and_still_opens(result, tmp_path):
    old = contents(shutil.copytree(FIXTURES / "export_without_manifest", tmp_path / "E"))
    with pytest.raises(FileExistsError, match="move it away"):
        jx.export(result, tmp_path / "E", force=True)
    assert contents(tmp_path / "E") == old
    assert cli_json("inspect", tmp_path / "E")["layers"]


@pytest.mark.parametrize("out", ["/", "model.msgpack/R", "loop", "loop/R", "x" * 300, "/proc/R"])
@posix
def test_a_bad_destination_is_refused_before_any_query(out, checkpoint, monkeypatch, no_queries):
    monkeypatch.chdir(checkpoint.parent)
    Path("loop").symlink_to("loop")
    outcome = cli("extract", checkpoint, "--out", out)
    assert (outcome.exit_code, len(outcome.stderr.splitlines())) == (2, 1)
    assert "unexpected" not in outcome.stderr


def test_the_working_directory_and_a_mount_point_are_filled_in_place(result, tmp_path, monkeypatch):
    folder, rename = tmp_path / "volume", Path.rename
    (folder / "lost+found").mkdir(parents=True)

    def within_the_volume(source, target):
        assert all(folder in Path(path).parents for path in (source, target))
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", within_the_volume)
    monkeypatch.chdir(folder)
    result.save(".")
    result.save(".", force=True)
    shown = {name for name in os.listdir() if not name.startswith(".")}
    assert shown == {"lost+found", "result.json", "arrays.safetensors", "report.html"}


def test_a_finished_run_is_saved_elsewhere_if_its_folder_fails(
    checkpoint, weights, tmp_path, monkeypatch
):
    def then_spoil(*arguments, **options):
        (tmp_path / "R").write_text("in the way")
        return result_with(flax_truth(weights, np.eye(6)))

    monkeypatch.setattr(jx, "extract", then_spoil)
    monkeypatch.chdir(tmp_path)
    found = cli_json("extract", checkpoint, "--out", "R", status=2)
    assert found["ok"]
    assert jx.load(found["saved"]).ok
    assert (tmp_path / "R").read_text() == "in the way"


@pytest.mark.parametrize("accident", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize(
    ("step", "call"), [("write_text", 1), *(("rename", k) for k in range(1, 8))]
)
def test_an_accident_harms_no_earlier_result_and_leaves_no_half(
    accident, step, call, result, tmp_path, monkeypatch
):
    shutil.copytree(FIXTURES / "format1_float", tmp_path / "R")
    before, original, calls = contents(tmp_path), getattr(Path, step), []

    def failing(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            raise accident
        return original(*arguments, **options)

    monkeypatch.setattr(Path, step, failing)
    with pytest.raises(type(accident)):
        result.save(tmp_path / "R", force=True)
    assert contents(tmp_path) == before
    assert len(os.listdir(tmp_path / "R")) == 2


KILLED = """
import os, signal, sys
from pathlib import Path
from jax_extract.disk.destination import Destination
rename, calls = Path.rename, []
def dying(*arguments):
    calls.append(None)
    if len(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(*arguments)
Path.rename = dying
place = Destination(Path(sys.argv[1]), ("first",), force=True, manifest=".files.json")
with place.writing() as new:
    (new / "e").mkdir(parents=True)
    for name in ("first", "e/third"):
        (new / name).write_text("new")
"""


@posix
@pytest.mark.parametrize(
    "call", [1, 3, 5, 6, 7]
)  # Three files leave, three arrive, and it is done.
def test_the_next_run_undoes_and_clears_a_killed_save(call, tmp_path):
    place = write(tmp_path, b"old")
    before = contents(tmp_path)
    process = start_python(KILLED, tmp_path, call)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    place.rehearse()
    assert contents(tmp_path) == before
    assert sorted(os.listdir(tmp_path)) == [MANIFEST, "d", "first"]


def test_a_removal_that_is_cut_short_is_taken_up_again(tmp_path, monkeypatch):
    unlink = os.unlink

    def interrupted(path, **options):
        if Path(path).name == "large":
            raise KeyboardInterrupt
        unlink(path, **options)

    def write():
        with staging.scratch_in(tmp_path) as scratch:
            (scratch / "new").mkdir()
            (scratch / "new" / "large").write_text("weights")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(os, "unlink", interrupted)
        write()
    staging.clear_abandoned(tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_live_writers_scratch_is_not_cleared(tmp_path):
    with staging.scratch_in(tmp_path) as scratch:
        staging.clear_abandoned(tmp_path)
        assert scratch.exists()


def test_only_handles_that_can_write_are_synced(result, tmp_path, monkeypatch):
    """Windows refuses the others."""
    synced = []
    monkeypatch.setattr(os, "fsync", lambda handle: synced.append(os.write(handle, b"")))
    result.save(tmp_path / "R")
    assert len(synced) >= 3


@posix
def test_a_file_size_limit_is_named_before_orbax_meets_it(result, tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*E: File too large"):
            jx.export(result, tmp_path / "E")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == []


@posix
@pytest.mark.parametrize(
    ("number", "moment"),
    [
        (signal.SIGINT, "event == 'import' and details[0] == 'jaxlib'"),
        pytest.param(
            signal.SIGTERM,
            "event == 'open' and str(details[0]).endswith('new/result.json')",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_signal_gives_one_line_and_leaves_nothing(number, moment, checkpoint, tmp_path):
    code = f"""
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, details: {moment} and os.kill(os.getpid(), {int(number)}))
from jax_extract.cli import main
main()
"""
    process = start_python(code, "extract", checkpoint, "--max-queries", 0, "--out", tmp_path / "R")
    assert process.communicate()[1] == "Interrupted.\n"
    assert (process.returncode, os.listdir(tmp_path)) == (128 + number, [checkpoint.name])


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/a/b\n", "a/memory.max"), ("4:cpu,memory:/docker/x\n", "memory/memory.limit_in_bytes")],
)
def test_a_containers_memory_limit_is_honoured(groups, file, tmp_path, monkeypatch):
    limits = {"proc/self/cgroup": groups, "sys/fs/cgroup/a/b/memory.max": "max\n"}
    for name, text in (limits | {f"sys/fs/cgroup/{file}": f"{2**28}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_SYSTEM", tmp_path)
    result = jx.extract(jx.Oracle.from_batched(np.sum, width=4096), throw=False)
    assert result.status is jx.Status.LIMIT_EXCEEDED
    assert "has 0.2 GiB" in result.message


HOST = """
import sys, jax
address, rank, source, out = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
import jax_extract as jx
from jax.experimental.multihost_utils import sync_global_devices
result = jx.load(source)
for exporter in (0, 1):
    if jax.process_index() == exporter:
        jx.export(result, f"{out}/from{exporter}")
sync_global_devices("ready")
jx.export(result, f"{out}/both")
"""


@pytest.mark.slow
def test_export_from_either_host_or_from_both(result, tmp_path, free_address):
    result.save(tmp_path / "R")
    hosts = [
        start_python(HOST, free_address, rank, tmp_path / "R", tmp_path, JAX_PLATFORMS="cpu")
        for rank in range(2)
    ]
    try:
        list(map(finish, hosts))
    finally:
        list(map(subprocess.Popen.kill, hosts))
    X = np.random.default_rng(0).normal(size=(4, 3, 2))
    for name in ("from0", "from1", "both"):
        answers = jx.Oracle.from_checkpoint(tmp_path / name)(X) + X[:, -1] @ result.model.skip
        np.testing.assert_allclose(answers, result.model(X), atol=1e-9)
        assert not list((tmp_path / name).glob(".*"))


def test_json_is_strict_and_its_text_is_what_checksums_were_taken_of():
    value = {"a": np.array([1e-5, np.nan]), "b": (np.float32(2), -np.inf), "é": np.int64(3)}
    wanted = {"a": [1e-5, None], "b": [2.0, None], "é": 3}
    assert files.to_json(value) == json.dumps(wanted, indent=2) + "\n"


def test_json_in_a_windows_code_page_is_refused_and_not_garbled(tmp_path):
    assert files.parse_json('{"by": "é"}'.encode("utf-16"), tmp_path) == {"by": "é"}
    with pytest.raises(ValueError, match="not valid JSON: 'utf-8' codec"):
        files.parse_json('{"by": "€"}'.encode("cp1252"), tmp_path)


def test_what_is_no_text_file_is_not_read_or_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_TEXT", 4)
    put(tmp_path, "large", b"12345")
    put(tmp_path, "list", b"[]")
    for name, words in {"large": "too large", "list": "JSON object", ".": "regular file"}.items():
        with pytest.raises(ValueError, match=words):
            files.read_json(tmp_path / name)
    with pytest.raises(ValueError, match="empty"):
        files.absolute("")
    with files.lock_beside(tmp_path / "large"):
        put(tmp_path, ".list.lock", b"mine")
    with pytest.raises(FileExistsError, match="not written"):
        files.lock_beside(tmp_path / "list")
