"""Decides whether a finding ends the attempt, and which finding explains a timeout. Pure."""

import re
from collections.abc import Mapping

from ray_resilience.hangs.controller.diagnosis import Finding
from ray_resilience.hangs.status import RankStatus
from ray_resilience.settings import Settings

_REMEMBER_S = 90.0
_TIMEOUTS = re.compile(r"Timed out waiting \d+ms|collective operation time|did not get there within timeout_s")


def reason_to_fail(finding: Finding, settings: Settings, started_at: float | None) -> str | None:
    """Return None to wait on. ``started_at`` is when all workers had started, on the finding's clock."""
    found, limit_s = finding.diagnosis, settings.hang_timeout_s
    culprits = (finding.statuses[rank] for rank in found.culprits)
    silent_s = max((status.still_s for status in culprits if status.state == "silent"), default=0)
    if started_at is None:
        start_s = longest_start_s(settings)
        return f"That is longer than a start may take ({start_s:g} s)." if silent_s >= start_s else None
    if found.proved:
        return ""
    if limit_s is not None:
        waited_s = min(found.waited_s, finding.at - started_at)
        return f"That is longer than hang_timeout_s={limit_s:g}." if waited_s >= limit_s else None
    for rank in (*found.waiters, *found.culprits):
        status = finding.statuses[rank]
        timeout_s = _timeout_left_to_us(status)
        if timeout_s is not None and min(status.still_s, finding.at - started_at) >= timeout_s:
            return f"That is longer than the group's timeout ({timeout_s:g} s), which torch does not enforce here."
    # Without hang_timeout_s the wait's own timeout ends it, so one that the user gave a group is honoured.
    return f"That is longer than timeout_s={settings.timeout_s:g}." if silent_s >= settings.timeout_s else None


def _timeout_left_to_us(status: RankStatus) -> float | None:
    """The longest, since the other operations may only be queued behind that one."""
    if status.state != "running" or not any(wait.unbounded for wait in status.waits):
        return None
    return max((wait.timeout_s for wait in status.waits if wait.timeout_s), default=None)


def longest_start_s(settings: Settings) -> float:
    """The rendezvous is silent too, and its own timeout should come first."""
    return max(600, settings.timeout_s + 60, settings.hang_timeout_s or 0)


class TimeoutHistory:
    """Ranks that time out end one by one, and to those that still wait, the first to end looks like the culprit."""

    def __init__(self) -> None:
        self._latest: Finding | None = None
        # The last finding before ranks left a wait that was about to time out, and those ranks.
        self._before: tuple[Finding, list[int]] | None = None

    def add(self, finding: Finding) -> None:
        if self._before is not None:
            before, left = self._before
            if finding.at - before.at > _REMEMBER_S or all(_is_waiting(finding.statuses[rank]) for rank in left):
                self._before = None
        if self._before is None and (latest := self._latest) is not None:
            due = (rank for rank in _ranks_in(latest) if _is_waiting(latest.statuses[rank]))
            left = [rank for rank in due if _is_due(latest.statuses[rank]) and not _is_waiting(finding.statuses[rank])]
            self._before = (latest, left) if left else None
        self._latest = finding

    def explain(self, errors: Mapping[int, Exception], now: float) -> tuple[Finding, int] | None:
        """If one of the errors is a wait's timeout, return what was found during the wait, and the rank."""
        for finding in (self._before[0] if self._before else None, self._latest):
            if errors and finding is not None and now - finding.at <= _REMEMBER_S:
                for rank in _ranks_in(finding):
                    if rank in errors and _has_timed_out(errors[rank], finding.statuses[rank]):
                        return finding, rank
        return None


def _ranks_in(finding: Finding) -> tuple[int, ...]:
    return *finding.diagnosis.waiters, *finding.diagnosis.culprits


def _is_waiting(status: RankStatus) -> bool:
    return status.state == "running" and bool(status.waits)


def _is_due(status: RankStatus) -> bool:
    return any(wait.timeout_s and status.still_s >= 0.8 * wait.timeout_s for wait in status.waits)


def _has_timed_out(error: Exception, status: RankStatus) -> bool:
    # On a timeout NCCL ends the process, which Ray reports as a plain death.
    return bool(status.waits and _TIMEOUTS.search(str(error))) or _is_due(status)
