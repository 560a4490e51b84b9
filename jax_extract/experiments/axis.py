"""Where the values of a setting lie along a plot's axis."""

from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes

from jax_extract.experiments.combinations import Combination, sort_key
from jax_extract.experiments.tables import heading, shown

_LOGARITHMIC = 8  # Numbers of which the largest is so many times the smallest get a log scale.
_IN_ORDER_ONLY = ("method", "target", "precision")
_CLEAR_OF_THE_REST = 0.12  # Of the range: the least gap before a setting that is off.
_TICK_CHARACTERS = 60  # So many fit side by side under an axis of full width.


class Axis(NamedTuple):
    """A setting's values, in order, and their places on a linear or a logarithmic scale.

    Attributes:
        places: The values, or their logarithms. A value that the scale lacks, such as no noise or
            no limit, lies one gap beyond the others.
    """

    setting: str
    values: list[Any]
    places: np.ndarray
    is_log: bool

    @classmethod
    def of(cls, setting: str, found: list[Combination]) -> Self:
        values = values_of(setting, found)
        positive = [] if setting in _IN_ORDER_ONLY else [each for each in values if each]
        if len(positive) < 2 or min(positive) < 0:
            return cls(setting, values, np.arange(len(values), dtype=float), False)
        is_log = max(positive) >= _LOGARITHMIC * min(positive)
        places = np.log10(positive) if is_log else np.array([e for e in values if e is not None])
        gap = max(np.diff(places).min(), _CLEAR_OF_THE_REST * np.ptp(places))
        before = [places[0] - gap] * (is_log and 0 in values)
        after = [places[-1] + gap] * (None in values)
        return cls(setting, values, np.concatenate([before, places, after]), is_log)

    @property
    def gap(self) -> float:
        """The least distance between two places."""
        return float(np.diff(self.places).min()) if len(self.places) > 1 else 1.0

    def at(self, values: list[Any], shift: float = 0.0) -> np.ndarray:
        """Returns the coordinates of some values, moved by this share of a gap."""
        places = self.places[[self.values.index(each) for each in values]] + shift * self.gap
        return 10**places if self.is_log else places

    def lay_out(self, axes: Axes, columns: int) -> None:
        """Sets the scale, the ticks and the label, for one of so many panels side by side."""
        labels = list(map(shown, self.values))
        room = _TICK_CHARACTERS / columns * self.gap / (np.ptp(self.places) + self.gap)
        axes.set_xscale("log" if self.is_log else "linear")
        axes.set_xticks(self.at(self.values), labels, rotation=90 * (max(map(len, labels)) >= room))
        axes.set_xticks([], minor=True)
        axes.set_xlim(self.at(self.values[:1], -0.5)[0], self.at(self.values[-1:], 0.5)[0])
        axes.set_xlabel(heading(self.setting))


def values_of(setting: str, found: list[Combination]) -> list[Any]:
    """Returns the values that a setting has in a sweep, in order."""
    return sorted({each.settings[setting] for each in found}, key=lambda v: sort_key(setting, v))
