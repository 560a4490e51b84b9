"""The fields of a result. They stand apart from `Result.save`, since saving has to read them."""

import dataclasses
import math
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Status

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
Size: TypeAlias = Annotated[float, msgspec.Meta(ge=0)]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Outcome:
    """The outcome of an extraction. A figure that was never measured is infinity.

    Attributes:
        status: Recovered, or the cause of the failure.
        message: The outcome in words, with the remedy after a failure.
        model: The recovered model. After a failure, the best attempt or None.
        method: "unmixing", "isolation", "by-value", "fit", "interpolation", "replica" or "check".
        seed: The seed from which the queries were drawn.
        queries_by_stage: The recovery queries of each stage.
        check_queries: Queries spent on measuring the noise and on the final check.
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
        seconds: How long the run took.
        diagnostics: Figures particular to the method, and counts of replayed or retried queries.
        settings: The arguments of the run.
        environment: Library versions and the device.
        source: The checkpoint and layer, if the command line made the result.
        arrays: What is saved beside the model.
    """

    status: Status
    message: str
    model: Any = dataclasses.field(repr=False)
    method: str
    seed: Count
    queries_by_stage: dict[str, Count]
    check_queries: Count
    tokens: Count = 0
    longest: Count
    checked_length: Count = 0
    domain: str = ""
    largest_token: Size
    residual: Size
    error_estimate: Size
    detection_floor: Size
    resolution: Size = math.inf
    noise: Size
    seconds: Size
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
        """The vector through which a checkpoint's layer was read, if there was one."""
        return self.arrays.get("readout")

    @property
    def tolerance(self) -> float:
        """The error up to which the run accepts a model."""
        return self.settings["tolerance"] or limits.DEFAULT_TOLERANCE

    @property
    def known_error(self) -> float:
        """The error behind the verdict: the true one if it overruled the check, or the estimate."""
        if "check_status" not in self.source:
            return self.error_estimate
        return math.inf if self.source.get("error") is None else self.source["error"]
