"""Remembers the finding that explains a timeout, which the controller hears of only later. Pure."""

import re
from collections.abc import Mapping

from ray_resilience.hangs.controller.verdict import Finding
from ray_resilience.hangs.reading import Reading

_REMEMBER_S = 90.0
_TIMEOUTS = re.compile(r"Timed out waiting \d+ms|collective operation time|did not get there within timeout_s")


class History:
    """Ranks that time out end one by one, and to those that still wait, the first to end looks like the culprit."""

    def __init__(self) -> None:
        self._latest: Finding | None = None
        # The last finding before ranks left a wait that was about to time out, and those ranks.
        self._before: tuple[Finding, list[int]] | None = None

    def add(self, finding: Finding) -> None:
        if self._before is not None:
            before, left = self._before
            if finding.at - before.at > _REMEMBER_S or all(_is_waiting(finding.readings[rank]) for rank in left):
                self._before = None
        if self._before is None and (latest := self._latest) is not None:
            due = (rank for rank in _ranks_in(latest) if _is_waiting(latest.readings[rank]))
            left = [rank for rank in due if _is_due(latest.readings[rank]) and not _is_waiting(finding.readings[rank])]
            self._before = (latest, left) if left else None
        self._latest = finding

    def explain(self, errors: Mapping[int, Exception], now: float) -> tuple[Finding, int] | None:
        """If one of the errors is a wait's timeout, return what was found during the wait, and the rank."""
        for finding in (self._before[0] if self._before else None, self._latest):
            if errors and finding is not None and now - finding.at <= _REMEMBER_S:
                for rank in _ranks_in(finding):
                    if rank in errors and _has_timed_out(errors[rank], finding.readings[rank]):
                        return finding, rank
        return None


def _ranks_in(finding: Finding) -> tuple[int, ...]:
    return *finding.verdict.waiters, *finding.verdict.culprits


def _is_waiting(reading: Reading) -> bool:
    return reading.state == "running" and bool(reading.waits)


def _is_due(reading: Reading) -> bool:
    return any(wait.timeout_s and reading.still_s >= 0.8 * wait.timeout_s for wait in reading.waits)


def _has_timed_out(error: Exception, reading: Reading) -> bool:
    # On a timeout NCCL ends the process, which Ray reports as a plain death.
    return bool(reading.waits and _TIMEOUTS.search(str(error))) or _is_due(reading)
