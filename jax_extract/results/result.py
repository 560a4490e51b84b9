"""What an extraction returns."""

import dataclasses
import os
from typing import Any, TypeAlias

import numpy as np

from jax_extract.canonical import Attention
from jax_extract.status import Status
from jax_extract.transformer import Transformer

Model: TypeAlias = Attention | Transformer


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """The outcome of an extraction. A figure that was never measured is infinity.

    Attributes:
        status: Recovered, or the cause of the failure.
        message: The outcome in words, with the remedy after a failure.
        model: The recovered model. After a failure, the best attempt or None.
        method: "interpolation" or "isolation".
        queries_by_stage: The recovery queries of each stage.
        check_queries: Queries spent on the noise probe and the final check.
        longest: The length of the longest recovery query.
        largest_token: The greatest norm of any token sent.
        residual: On fresh queries, RMS error ÷ RMS of the answers about their mean.
        error_estimate: The estimated parameter error, as `compare` defines it.
        detection_floor: A head contributing less than this share of the answers cannot be seen.
        noise: The measured noise, relative to the answers.
        diagnostics: Figures particular to the method.
        settings: The arguments of the run.
        environment: Library versions and the device.
        source: The checkpoint and layer, if the command line made the result.
        readout: The vector through which that layer was read, if there was one.
    """

    status: Status
    message: str
    model: Any = dataclasses.field(repr=False)
    method: str
    seed: int
    queries_by_stage: dict[str, int]
    check_queries: int
    longest: int
    largest_token: float
    residual: float
    error_estimate: float
    detection_floor: float
    noise: float
    seconds: float
    diagnostics: dict[str, float] = dataclasses.field(repr=False)
    settings: dict[str, Any] = dataclasses.field(repr=False)
    environment: dict[str, str] = dataclasses.field(repr=False)
    source: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    _arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def ok(self) -> bool:
        """Whether the model passed the final check."""
        return self.status is Status.RECOVERED

    @property
    def queries(self) -> int:
        """The queries spent on recovery."""
        return sum(self.queries_by_stage.values())

    @property
    def readout(self) -> np.ndarray | None:
        return self._arrays.get("readout")

    def save(
        self, folder: str | os.PathLike[str], *, force: bool = False, truth: Any = None
    ) -> None:
        """Write the result and its report to a new folder, whole or not at all.

        `force` replaces an earlier result. With `truth`, the report draws the true heads too.
        """
        from jax_extract.results import storage

        place = storage.destination(folder, force)
        place.require_unused()
        storage.save(self, place, truth)


class ExtractionError(RuntimeError):
    """An extraction did not recover the model. `result` holds what it found and spent."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"{self.result.status}: {self.result.message}"
