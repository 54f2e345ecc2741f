"""What a case yields, and how it is judged."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Figure:
    """Samples of one quantity, with those of a baseline that was measured in the same run.

    Attributes:
        key: Names the threshold in cases.yaml. A figure without one is only shown.
    """

    key: str
    title: str
    unit: str
    ours: list[float]
    baseline: list[float] = field(default_factory=list)
    baseline_name: str = ""

    @property
    def ratio(self) -> float | None:
        if not self.baseline or not statistics.median(self.baseline):
            return None
        return statistics.median(self.ours) / statistics.median(self.baseline)

    @property
    def excess(self) -> float:
        return statistics.median(self.ours) - (statistics.median(self.baseline) if self.baseline else 0)

    def meets(self, threshold: Mapping[str, Any]) -> bool:
        if unknown := threshold.keys() - {"max_ratio", "min_ratio", "max_excess", "or_within_noise"}:
            raise ValueError(f"The threshold of {self.key} has unknown keys: {sorted(unknown)}")
        if threshold.get("or_within_noise") and abs(self.excess) <= max(self.baseline) - min(self.baseline):
            return True
        ratio = float("nan") if self.ratio is None else self.ratio
        return (
            ("max_ratio" not in threshold or ratio <= threshold["max_ratio"])
            and ("min_ratio" not in threshold or ratio >= threshold["min_ratio"])
            and ("max_excess" not in threshold or self.excess <= threshold["max_excess"])
        )


@dataclass
class Check:
    """Something that was observed, with the plugin and perhaps without it."""

    title: str
    passed: bool
    ours: str
    stock: str = ""
