"""Keeps each finished stage of a long run in the journal, so that a rerun goes on from there.

A journal's answers alone would spare the queries, but not the hours of computing between them.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy

from jax_extract.model import parts
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.recovery.driver import Driver


class Stages:
    """Runs the stages of one run, or recalls them.

    Each has random numbers of its own, so that it asks the same whether or not others were skipped.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        settings = driver.rng.bit_generator.state, driver.tolerance, vars(driver.meter.box)
        self._run = hashlib.sha256(repr(settings).encode())
        for X in driver.inputs:
            self._run.update(repr(X.shape).encode() + X.tobytes())

    def run(self, name: str, stage: Callable[[np.random.Generator], Estimate]) -> Estimate:
        """Returns a stage's model and diagnostics."""
        meter = self._driver.meter
        (rng,) = self._driver.rng.spawn(1)
        key = f"{name}:{self._run.hexdigest()[:32]}"
        if meter.journal and (kept := meter.journal.recall_stage(key)):
            about, data = kept
            meter.skip_to(about["counts"])
            model = parts.decode(about["model"], safetensors.numpy.load(data).pop)
            return without_errors(model, about["diagnostics"])
        found = stage(rng)
        if meter.journal:
            arrays: dict[str, np.ndarray] = {}
            about = {"model": parts.encode(found.model, arrays), "diagnostics": found.diagnostics}
            data = safetensors.numpy.save({k: np.ascontiguousarray(a) for k, a in arrays.items()})
            meter.journal.keep_stage(key, about | {"counts": meter.counts()}, data)
        return found


def without_errors(model: Any, diagnostics: dict[str, float] | None = None) -> Estimate:
    """Returns the estimate of a model of whose weights nothing is claimed."""
    return Estimate(model, Errors.even(model.width), diagnostics or {})
