"""Long benchmarks keep each result in the output folder, so that a rerun goes on from there."""

import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import benchmarks
import jax_extract
import jax_extract_models

_Result = TypeVar("_Result")


def kept(out: Path, job: Callable[..., _Result], *arguments: Any) -> _Result:
    """Returns a job's result, from the folder if the same code has already measured it."""
    call = f"{job.__qualname__} in {Path(job.__code__.co_filename).name} of {arguments}"
    path = out / "kept" / _version() / hashlib.sha256(call.encode()).hexdigest()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(job(*arguments)))
        partial.replace(path)
    return pickle.loads(path.read_bytes())


@functools.cache
def _version() -> str:
    """Returns a name for the source of the library and the benchmarks. No table mixes two."""
    folders = (Path(each.__path__[0]) for each in (jax_extract, jax_extract_models, benchmarks))
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]
