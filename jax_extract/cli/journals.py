"""The journals that `extract --python` keeps in its output folder, unless told otherwise.

Each run has a folder `journal/CHECKSUM-NUMBER`, where the checksum covers all the options that
shape an answer. None is ever removed. A run goes on from an unfinished journal that recognises its
function, and otherwise starts a new one.
"""

import contextlib
import hashlib
from pathlib import Path

import jax_extract as jx
from jax_extract.cli import conclusion, terminal
from jax_extract.cli.job import Job
from jax_extract.disk import files
from jax_extract.engine.journal import NAME as ANSWERS

FOLDER = "journal"

_FINISHED = "finished"  # An empty file, made in a journal's folder once its verdict is saved.

# These end a run before any verdict, as an interruption does, so its journal stays unfinished.
_STOPPED_EARLY = (
    jx.Status.BUDGET_SPENT,
    jx.Status.LIMIT_EXCEEDED,
    jx.Status.NON_FINITE_ANSWER,
    jx.Status.WRONG_SHAPE,
)


def extract_with_default_journal(job: Job, box: jx.Oracle, origin: conclusion.Origin) -> int:
    """Extracts a function with the journal that suits it, and returns the exit status.

    A result that stopped early needs no --force to be replaced by the run that continues it.
    """
    out = files.absolute(job.out)
    unfinished, new = _journals(job, out / FOLDER)
    stopped = _journal_of_result(out, among=unfinished)
    unfinished.sort(key=lambda journal: journal != stopped)
    for journal in [*unfinished, new]:
        place = conclusion.claim(out, job.force or journal == stopped, out / FOLDER)
        try:
            result = job.run(box, journal)
            break
        except ValueError as error:
            # Only a journal's own refusals, of another function or of damage, start so.
            if journal == new or not str(error).startswith(str(journal / ANSWERS)):
                raise
            terminal.tell(f"{journal} is kept, but not used: it does not match the function.")

    name = f"{FOLDER}/{journal.name}"
    note = f"The answers are kept beside the result, in {name}. --journal can use them again."
    origin = origin._replace(source=origin.source | {"journal": name, "notes": [note]})
    status = conclusion.conclude(result, origin, place, job.json)
    # Under a budget any failure may be for want of queries, and a larger one should go on.
    stopped_early = result.status in _STOPPED_EARLY or job.max_queries is not None
    if status != conclusion.NOT_SAVED and (result.ok or not stopped_early):
        (journal / _FINISHED).touch()
    return status


def _journals(job: Job, folder: Path) -> tuple[list[Path], Path]:
    """Returns the job's unfinished journals, newest first, and the folder for a new one."""
    settings = {name: getattr(job.source, name) for name in ("width", "outputs", "dtype")}
    noise_seed = None if job.distortions.noise is None else job.seed
    settings = {"name": job.source.python, **settings, **job.distortions.given, "seed": noise_seed}
    prefix = hashlib.sha256(files.to_json(settings).encode()).hexdigest()[:8] + "-"
    endings = (each.name.removeprefix(prefix) for each in folder.glob(f"{prefix}*"))
    numbers = sorted((int(ending) for ending in endings if ending.isdecimal()), reverse=True)
    earlier = (folder / f"{prefix}{number}" for number in numbers)
    unfinished = [each for each in earlier if not (each / _FINISHED).exists()]
    return unfinished, folder / f"{prefix}{max(numbers, default=0) + 1}"


def _journal_of_result(out: Path, among: list[Path]) -> Path | None:
    """Returns the journal from which the result in `out` came, if it is among these."""
    with contextlib.suppress(OSError, ValueError):
        journal = out / str(jx.load(out).source.get("journal"))
        return journal if journal in among else None
    return None
