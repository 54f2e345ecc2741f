"""Ray's label selectors, which it evaluates only in its core."""

import re
from collections.abc import Mapping


def matches(labels: Mapping[str, str], selector: Mapping[str, str]) -> bool:
    def holds(key: str, condition: str) -> bool:
        listed = re.fullmatch(r"!?in\((.*)\)", condition, re.IGNORECASE)
        values = [value.strip() for value in listed[1].split(",")] if listed else [condition.removeprefix("!")]
        return (labels.get(key) in values) != condition.startswith("!")

    return all(holds(key, condition) for key, condition in selector.items())
