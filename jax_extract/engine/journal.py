"""Answers on disk, so that a run which stops can go on without asking anything twice.

A run with the same seed makes the same requests, so resuming is running again, with each request
answered from the journal where it can be. docs/recipes/black-boxes.md gives the file's format.
"""

import collections
import contextlib
import json
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jax_extract.disk import files, staging
from jax_extract.engine.blackbox import Interface
from jax_extract.numerics import arithmetic

NAME = "answers.journal"

_MAGIC = b"jax-extract journal 1\n"
_MARK = b"\xfejxrec\n\xff"
_FRAME = struct.Struct("<8sQI")  # Before each record: the mark, its length, and its CRC-32.


class Witness(NamedTuple):
    """A sequence that was asked, with its answer, by which a resumed run knows the black box."""

    sequence: np.ndarray
    answer: np.ndarray


class Journal:
    """A request's answers are filed under its key, in parts that follow one another.

    Attributes:
        refusals: For each request that the black box refused, the queries spent on learning that.
    """

    def __init__(self, file: BinaryIO, path: Path, box: Interface) -> None:
        self.path = path
        self._file = file
        self._exact = box.digits is not None
        self.witnesses: list[Witness] = []
        self._parts: dict[str, list[int]] = collections.defaultdict(list)
        self.refusals: dict[str, int] = {}
        self._stages: dict[str, int] = {}
        shape = {"width": int(box.width), "dtype": box.dtype, "outputs": int(box.outputs or 1)}
        self._scan(shape | {"digits": box.digits and int(box.digits)})

    def recall(self, key: str) -> list[np.ndarray]:
        """Returns the answers that are held for the start of a request."""
        return [self._answers(*self._read(place)) for place in self._parts.pop(key, [])]

    def keep(self, key: str, answers: np.ndarray, witness: np.ndarray | None = None) -> None:
        """Puts answers on disk. `witness` is the sequence that got the first of them."""
        data = arithmetic.encode_exact(answers) if self._exact else answers.astype("<f8").tobytes()
        about = {"key": key, "shape": answers.shape}
        self._append(about | ({} if witness is None else {"witness": witness.tolist()}), data)

    def keep_refusal(self, key: str, spent: int) -> None:
        """Puts on disk that a request was refused."""
        self._append({"key": key, "refused": spent})

    def keep_stage(self, key: str, about: dict[str, Any], data: bytes) -> None:
        """Puts on disk what a finished stage of the run has found."""
        self._append({"stage": key} | about, data)

    def recall_stage(self, key: str) -> tuple[dict[str, Any], bytes] | None:
        """Returns what `keep_stage` was given, if that stage was finished before."""
        return self._read(self._stages[key]) if key in self._stages else None

    def _scan(self, shape: dict[str, Any]) -> None:
        """Indexes every record, and refuses a journal that was kept for another `shape` of box."""
        self._file.seek(0)
        if self._file.read(len(_MAGIC)) != _MAGIC:
            raise FileExistsError(
                f"{self.path} was not written by jax-extract; choose another folder"
            )
        place = len(_MAGIC)
        size = os.fstat(self._file.fileno()).st_size
        while place < size:
            about, data = self._read(place)
            if not about:
                self._drop_torn_end(place)
                break
            self._index(place, about, data, shape)
            place = self._file.tell()
        if not self.witnesses:  # Nothing could tell whose answers these are.
            self._parts.clear()
            self._stages.clear()
        if place == len(_MAGIC):
            self._append({"black box": shape})

    def _index(self, place: int, about: dict[str, Any], data: bytes, shape: dict[str, Any]) -> None:
        if about.get("black box", shape) != shape:
            raise another_black_box(self.path, f"it was kept for {about['black box']}")
        if "refused" in about:
            self.refusals[about["key"]] = about["refused"]
        elif "stage" in about:
            self._stages[about["stage"]] = place
        elif "key" in about:
            self._parts[about["key"]].append(place)
        if "witness" in about:
            answers = self._answers(about, data)
            self.witnesses.append(Witness(np.array(about["witness"]), answers[0]))

    def _drop_torn_end(self, place: int) -> None:
        """Only the last record can be torn. Damage before it is refused, and nothing is cut."""
        self._file.seek(place + 1)
        if _MARK in self._file.read():
            raise ValueError(f"{self.path} is damaged at byte {place:,}; choose another folder")
        self._file.truncate(place)

    def _read(self, place: int) -> tuple[dict[str, Any], bytes]:
        """Returns a record's JSON and its answers' bytes. Both are empty if it is not whole."""
        self._file.seek(place)
        frame = self._file.read(_FRAME.size).ljust(_FRAME.size, b"\xff")
        mark, length, checksum = _FRAME.unpack(frame)
        plausible = mark == _MARK and length <= os.fstat(self._file.fileno()).st_size
        content = self._file.read(length) if plausible else b""
        if not content or zlib.crc32(content) != checksum:
            return {}, b""
        about, _, data = content.partition(b"\n")
        return json.loads(about), data

    def _answers(self, about: dict[str, Any], data: bytes) -> np.ndarray:
        flat = arithmetic.decode_exact(data) if self._exact else np.frombuffer(data, "<f8")
        return flat.reshape(about["shape"])

    def _append(self, about: dict[str, Any], data: bytes = b"") -> None:
        content = json.dumps(about).encode() + b"\n" + data
        self._file.write(_FRAME.pack(_MARK, len(content), zlib.crc32(content)) + content)
        self._file.flush()
        os.fsync(self._file.fileno())


def another_black_box(path: Path, evidence: str) -> ValueError:
    """Returns the refusal of a journal, whose message starts with its path."""
    return ValueError(
        f"{path} is the journal of another black box, or this one has changed: {evidence}. "
        "Choose another folder for the journal"
    )


@contextlib.contextmanager
def open_journal(folder: files.PathLike | None, box: Interface) -> Iterator[Journal | None]:
    """Opens the journal in a folder, or starts one. One run holds it at a time."""
    if folder is None:
        yield None
        return
    path = files.absolute(folder) / NAME
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.lock_beside(path):
        if not os.path.lexists(path):
            staging.clear_abandoned(path.parent)
            with staging.scratch_in(path.parent) as scratch:
                (scratch / NAME).write_bytes(_MAGIC)
                (scratch / NAME).rename(path)
        files.require_regular(path)
        with path.open("a+b") as file:
            yield Journal(file, path, box)
