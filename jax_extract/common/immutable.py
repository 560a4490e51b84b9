"""Changing a frozen dataclass, by making another."""

import dataclasses
from typing import Any, Self


class Immutable:
    def but(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
