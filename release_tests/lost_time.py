"""Splits a run's wall time by cause, from milestones that both sides journal alike."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

KEPT = "Steps that were kept"
REPEATED, SAVING, NOTICING, RESTORE = "Repeated steps", "Blocked in saves", "Noticing", "Restore"
_ENDED_BY = {
    "noticed": NOTICING,
    "process": "Teardown, and waiting for a node",
    "entered": "Process start",
    "imported": "Imports",
    "built": "Building the model",
    "step began": RESTORE,
    "step ended": REPEATED,
    "finished": "Final upload and shutdown",
}
CAUSES = (*_ENDED_BY.values(), SAVING)


def split(milestones: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Return seconds by cause from the first step on. Each interval is named after the milestone that ends it."""
    ordered = sorted(milestones, key=lambda milestone: milestone["time"])
    ordered = list(itertools.dropwhile(lambda milestone: milestone["name"] != "step began", ordered))
    last_takes = {milestone["step"]: milestone for milestone in ordered if milestone["name"] == "step ended"}
    seconds = dict.fromkeys((KEPT, *CAUSES), 0.0)
    for before, milestone in itertools.pairwise(ordered):
        cause = _ENDED_BY[milestone["name"]]
        if cause == REPEATED and last_takes[milestone["step"]] is milestone:
            cause = KEPT
        elif cause == RESTORE and before["name"] == "step ended":
            cause = SAVING
        elif cause == NOTICING and before["name"] == "built":
            cause = RESTORE
        seconds[cause] += milestone["time"] - before["time"]
    return seconds
