"""Which values of ``checkpoint_score_attribute`` count. Any other is odd, and ranks below every number."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from ray_resilience.log import warn_once


def score_in(metrics: Mapping[str, Any], attribute: str) -> float | None:
    """Return the score if it is a finite number. As in Ray, "a/b" also names ``metrics["a"]["b"]``."""
    value = _flatten(metrics).get(attribute)
    if value is None or _is_finite(value):  # A missing one may yet come, from Ray's validation.
        return value
    found = repr(value) if isinstance(value, float) else f"a {type(value).__name__}"
    warn_once(f"A checkpoint's score, {attribute!r}, is {found}. It ranks below those with a finite number.")
    return None


def without_odd_score(metrics: Mapping[str, Any], attribute: str) -> Mapping[str, Any]:
    """Return the metrics with None in place of an odd score."""

    def cleaned(key: str, value: Any) -> Any:
        if key == attribute:
            return value if _is_finite(value) else None
        is_parent = isinstance(value, Mapping) and attribute.startswith(f"{key}/")
        return without_odd_score(value, attribute.removeprefix(f"{key}/")) if is_parent else value

    return {key: cleaned(key, value) for key, value in metrics.items()}


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and bool(abs(value) < math.inf)  # type: ignore[operator]


def _flatten(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in metrics.items():
        flat.update(_flatten(value, f"{prefix}{key}/") if isinstance(value, Mapping) else {f"{prefix}{key}": value})
    return flat
