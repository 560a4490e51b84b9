"""What an extraction returns, and how it is saved and opened again."""

import dataclasses
from typing import Any

from jax_extract.disk.files import PathLike
from jax_extract.results import storage
from jax_extract.results.outcome import Outcome


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Result(Outcome):
    __doc__ = Outcome.__doc__

    def save(self, folder: PathLike, *, force: bool = False, truth: Any = None) -> None:
        """Writes the result and its report to a folder, whole or not at all.

        Args:
            folder: A new or empty folder, or that of an earlier result.
            force: Whether to replace an earlier result. Other files in its folder stay.
            truth: The true model. The report then gives the error, and draws the true heads too.

        Raises:
            FileExistsError: The folder holds other things, or a result and `force` is not set.
        """
        place = storage.destination(folder, force)
        place.require_unused()
        storage.save(self, place, truth)


def load(folder: PathLike) -> Result:
    """Opens a result that `Result.save` or the command line wrote, in this release or an older one.

    Raises:
        ValueError: The folder holds no result, or a damaged one. The message names the field.
    """
    return Result(**vars(storage.load(folder)))


class ExtractionError(RuntimeError):
    """An extraction did not recover the model. `result` holds what it found and spent."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"{self.result.status}: {self.result.message}"
