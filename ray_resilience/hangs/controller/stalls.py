"""Follows a long wait from poll to poll: warns once, and logs it as one incident."""

import time
from collections.abc import Callable, Iterable, Sequence

from ray_resilience import events
from ray_resilience.hangs.controller import message
from ray_resilience.hangs.controller.diagnosis import Finding
from ray_resilience.hangs.status import RankStatus
from ray_resilience.log import logger

_WARN_AFTER_S = 60.0


class StallTracker:
    """``who`` names ranks with their host."""

    def __init__(self, who: Callable[[Iterable[int]], str]) -> None:
        self._who = who
        self._stall: Finding | None = None
        self._last_culprits: tuple[int, ...] = ()
        self._warned_of: set[object] = set()

    def follow(self, finding: Finding | None, statuses: Sequence[RankStatus]) -> None:
        """Call it for every set of statuses that does not end the attempt."""
        last_culprits, self._last_culprits = self._last_culprits, finding.diagnosis.culprits if finding else ()
        if (stall := self._stall) and (finding is None or finding.diagnosis.waited_s < stall.diagnosis.waited_s):
            longest = max(stall.diagnosis.waiters, key=lambda rank: stall.statuses[rank].still_s, default=None)
            if longest is not None and statuses[longest].state == "silent":  # A late answer does not end its wait.
                return
            self.close()
        if finding is None or finding.diagnosis.waited_s < _WARN_AFTER_S:
            return
        if self._stall is None:
            self._warn_of(finding)
        # Ranks are read at slightly different moments, so as a wait ends, one set of statuses can blame anyone.
        if self._stall is None or finding.diagnosis.culprits == last_culprits:
            self._stall = finding

    def close(self) -> None:
        """Record the stall that has been going on, if any."""
        stall, self._stall = self._stall, None
        if stall is not None:
            _log_stall(stall, message.describe(stall.diagnosis, stall.statuses, self._who), fatal=False)

    def close_as_fatal(self, finding: Finding, text: str) -> None:
        self._stall = None
        _log_stall(finding, text, fatal=True)

    def _warn_of(self, finding: Finding) -> None:
        """Once per place: a slow evaluation is just as slow in every epoch."""
        waiter = (*finding.diagnosis.waiters, *finding.diagnosis.culprits)[0]
        if (place := (finding.diagnosis.culprits[0], finding.statuses[waiter].user_frame)) not in self._warned_of:
            self._warned_of.add(place)
            logger.warning(message.describe(finding.diagnosis, finding.statuses, self._who))


def _log_stall(finding: Finding, text: str, fatal: bool) -> None:
    ago_s = time.monotonic() - finding.at
    seconds = finding.diagnosis.waited_s + (ago_s if fatal else 0)
    ended = time.time() - (0 if fatal else ago_s)
    events.note("stall", time=ended, seconds=seconds, culprits=finding.diagnosis.culprits, fatal=fatal, text=text)
