"""Decides whether a finding ends the attempt. Pure."""

from ray_resilience.hangs.controller.verdict import Finding
from ray_resilience.hangs.reading import Reading
from ray_resilience.settings import Settings


def reason_to_fail(finding: Finding, settings: Settings, started_at: float | None) -> str | None:
    """Return None to wait on. ``started_at`` is when all workers had started, on the finding's clock."""
    found, limit_s = finding.verdict, settings.hang_timeout_s
    culprits = (finding.readings[rank] for rank in found.culprits)
    silent_s = max((reading.still_s for reading in culprits if reading.state == "silent"), default=0)
    if started_at is None:
        start_s = longest_start_s(settings)
        return f"That is longer than a start may take ({start_s:g} s)." if silent_s >= start_s else None
    if found.proved:
        return ""
    if limit_s is not None:
        waited_s = min(found.waited_s, finding.at - started_at)
        return f"That is longer than hang_timeout_s={limit_s:g}." if waited_s >= limit_s else None
    for rank in (*found.waiters, *found.culprits):
        reading = finding.readings[rank]
        timeout_s = _timeout_left_to_us(reading)
        if timeout_s is not None and min(reading.still_s, finding.at - started_at) >= timeout_s:
            return f"That is longer than the group's timeout ({timeout_s:g} s), which torch does not enforce here."
    # Without hang_timeout_s the wait's own timeout ends it, so one that the user gave a group is honoured.
    return f"That is longer than timeout_s={settings.timeout_s:g}." if silent_s >= settings.timeout_s else None


def _timeout_left_to_us(reading: Reading) -> float | None:
    """The longest, since the other operations may only be queued behind that one."""
    if reading.state != "running" or not any(wait.unbounded for wait in reading.waits):
        return None
    return max((wait.timeout_s for wait in reading.waits if wait.timeout_s), default=None)


def longest_start_s(settings: Settings) -> float:
    """The rendezvous is silent too, and its own timeout should come first."""
    return max(600, settings.timeout_s + 60, settings.hang_timeout_s or 0)
