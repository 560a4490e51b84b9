"""`jax-extract extract`"""

import jax_extract as jx
from jax_extract.cli import conclusion, every_layer, function, journals
from jax_extract.cli.job import Job
from jax_extract.disk import files


def extract(job: Job) -> int:
    """Recover a layer, a block or a model from queries: of a checkpoint, or your own function."""
    with job.running.on_device():
        if job.source.python is not None:
            return _extract_function(job, job.source.python)
        if job.source.is_every_layer:
            return every_layer.extract_all(job)
        return _extract_layer(job)


def _extract_layer(job: Job) -> int:
    checkpoint = job.source.open_checkpoint(job.out, job.journal)
    place = conclusion.claim(job.out, job.force, job.journal)
    box, origin = job.open_layer(checkpoint, job.source.layer)
    return conclusion.conclude(job.run(box, job.journal), origin, place, job.json)


def _extract_function(job: Job, name: str) -> int:
    shape = {"width": job.source.width, "outputs": job.source.outputs, "dtype": job.source.dtype}
    box = jx.Oracle.from_batched(function.load(name), **shape)  # type: ignore[arg-type]
    origin = conclusion.Origin({"python": name, "distortions": job.distortions.given})
    if job.journal is None and not job.no_journal:
        return journals.extract_with_default_journal(job, box, origin)
    # The folder may hold the journal that was named, or else the default ones of earlier runs.
    out = files.absolute(job.out)
    inside = job.journal is not None and files.is_inside(files.absolute(job.journal), out)
    place = conclusion.claim(out, job.force, job.journal if inside else out / journals.FOLDER)
    return conclusion.conclude(job.run(box, job.journal), origin, place, job.json)
