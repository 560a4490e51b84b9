"""Many jobs that ask a black box in step, so that their small batches share calls.

A job is a coroutine that awaits `View.answers`. There are no threads and no event loop: jobs take
turns in a fixed order, so a seed still fixes every query.
"""

import types
from collections.abc import Coroutine, Generator, Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from jax_extract.engine.meter import Meter, Request

_T = TypeVar("_T")
Job: TypeAlias = Coroutine[Any, Any, _T]


@types.coroutine
def submit(requests: list[Request]) -> Generator[list[Request], Any, list[np.ndarray]]:
    """Hands requests to whoever runs this job, and waits for their answers."""
    return (yield requests)


async def gather(jobs: Iterable[Job[Any]]) -> list[Any]:
    """Runs jobs side by side, and returns their results in order."""
    started = list(jobs)
    results: dict[int, Any] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(started)))
    try:
        while True:
            waiting = {}
            for k, reply in replies.items():
                try:
                    waiting[k] = started[k].send(reply)
                except StopIteration as stop:
                    results[k] = stop.value
            if not waiting:
                return [results[k] for k in range(len(started))]
            answers = iter(await submit([each for asked in waiting.values() for each in asked]))
            replies = {k: [next(answers) for _ in asked] for k, asked in waiting.items()}
    finally:
        for job in started:
            job.close()


def run(meter: Meter, job: Job[_T]) -> _T:
    """Runs one job to its end."""
    reply = None
    try:
        while True:
            try:
                requests = job.send(reply)
            except StopIteration as stop:
                return stop.value
            reply = meter.ask(requests)
    finally:
        job.close()
