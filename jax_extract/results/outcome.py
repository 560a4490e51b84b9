"""The fields of a result, apart from how it is saved."""

import dataclasses
import math
from typing import Any

import numpy as np

from jax_extract.common.status import Status


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Outcome:
    """The outcome of an extraction. A figure that was never measured is infinity.

    Attributes:
        status: Recovered, or the cause of the failure.
        message: The outcome in words, with the remedy after a failure.
        model: The recovered model. After a failure, the best attempt or None.
        method: "unmixing", "isolation", "by-value", "fit" or "interpolation"; or "check".
        queries_by_stage: The recovery queries of each stage.
        check_queries: Queries spent on the noise probe and the final check.
        tokens: The tokens in all those queries, or 0 if the release that ran them did not count.
        longest: The length of the longest recovery query.
        checked_length: The longest sequence on which the model was checked, or 0.
        domain: The inputs on which it was checked, in words. Empty if the check did not get so far,
            or the release that ran it stated none.
        largest_token: The greatest norm of any token sent.
        residual: On fresh queries, RMS error ÷ RMS of the answers about their mean.
        error_estimate: The estimated parameter error, as `compare` defines it.
        detection_floor: A head contributing less than this share of the answers cannot be seen.
        resolution: Like heads whose W differ by less than this share may have been taken for one.
        noise: The measured noise, relative to the answers.
        diagnostics: Figures particular to the method, and counts of replayed or retried queries.
        settings: The arguments of the run.
        environment: Library versions and the device.
        source: The checkpoint and layer, if the command line made the result.
        arrays: What is saved beside the model.
        readout: The vector through which that layer was read, if there was one.
    """

    status: Status
    message: str
    model: Any = dataclasses.field(repr=False)
    method: str
    seed: int
    queries_by_stage: dict[str, int]
    check_queries: int
    tokens: int = 0
    longest: int
    checked_length: int = 0
    domain: str = ""
    largest_token: float
    residual: float
    error_estimate: float
    detection_floor: float
    resolution: float = math.inf
    noise: float
    seconds: float
    diagnostics: dict[str, float] = dataclasses.field(repr=False)
    settings: dict[str, Any] = dataclasses.field(repr=False)
    environment: dict[str, str] = dataclasses.field(repr=False)
    source: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def ok(self) -> bool:
        """Whether the model passed the final check, or matched the true weights where known."""
        return self.status is Status.RECOVERED

    @property
    def queries(self) -> int:
        """The queries spent on recovery."""
        return sum(self.queries_by_stage.values())

    @property
    def readout(self) -> np.ndarray | None:
        return self.arrays.get("readout")
