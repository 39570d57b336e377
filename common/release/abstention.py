"""When a model declines to answer."""

from typing import Literal

from fedslide.common.storage.records import Record

Verdict = Literal["ok", "uncertain", "unfamiliar"]


class Thresholds(Record):
    """The defaults are for models from before there were thresholds, and for a distance that too few patients set."""

    least_probability: float = 0.8
    greatest_distance: float = 1.2
    stated_accuracy: float | None = None
    """What validation patients at or over `least_probability` reached."""

    def verdict(self, probability: float, distance: float | None) -> Verdict:
        if distance is not None and distance >= self.greatest_distance:
            return "unfamiliar"
        return "uncertain" if probability < self.least_probability else "ok"
