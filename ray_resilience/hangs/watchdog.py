"""The watchdog's end in the controller: gathers readings, judges them, and says what it found."""

import contextlib
import dataclasses
import json
import re
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from ray_resilience._compat import ray_actors
from ray_resilience.channel import Switchboard
from ray_resilience.context import Settings
from ray_resilience.errors import HangError, ResilienceError
from ray_resilience.hangs import frozen, message, probe, verdict
from ray_resilience.hangs.examiner import Examiner
from ray_resilience.hangs.reading import Reading
from ray_resilience.hangs.stalls import Stalls
from ray_resilience.hangs.verdict import Finding
from ray_resilience.log import warn_once
from ray_resilience.storage import Store
from ray_resilience.threads import finishes, in_background, map_in_parallel

_POLL_S = 1.0
_NODE_ANSWER_S = 10.0
# After a timeout the waiting rank unwinds or dies before the controller hears of it.
_REMEMBER_S = 90.0
_TIMEOUTS = re.compile(r"Timed out waiting \d+ms|collective operation time|did not get there within timeout_s")


class Watchdog:
    """Serves one attempt, from a thread of its own."""

    def __init__(self, board: Switchboard, processes: list[frozen.Process], settings: Settings, store: Store) -> None:
        self.draining = False
        self._board, self._processes, self._settings, self._store = board, processes, settings, store
        self._readings = [Reading()] * len(processes)
        self._examiner = Examiner(lambda rank: self._on_node(rank, processes[rank].examine) or ("", []))
        self._asked: dict[Any, tuple[int, float]] = {}
        self._finding: Finding | None = None
        self._stalls = Stalls(board.who)
        self._have_started = False
        self._failure: tuple[int, HangError] | None = None
        self._writes: list[Any] = []
        self._stopped = threading.Event()
        in_background(self._watch)

    def failures(self, errors: Mapping[int, Exception]) -> dict[int, HangError]:
        """At each of Ray's polls: return a verdict that ends the attempt, or the explanation of a rank's timeout."""
        self._have_started = True
        if self.draining:
            return {}
        if self._failure is not None:
            return dict([self._failure])
        finding = self._finding
        if finding is None or time.monotonic() - finding.at > _REMEMBER_S:
            return {}
        waiting = (*finding.verdict.waiters, *finding.verdict.culprits)
        timed_out = [
            rank for rank in waiting if rank in errors and _has_timed_out(errors[rank], finding.readings[rank])
        ]
        if not timed_out:
            return {}
        text = self._report(finding, f"The wait of rank {timed_out[0]} has timed out.")
        rank = next((rank for rank in finding.verdict.culprits if rank not in errors), timed_out[0])
        self._failure = rank, HangError(f"{text}\nRank {timed_out[0]} said: {str(errors[timed_out[0]])[-400:]}")
        return dict([self._failure])

    def stop(self, finished: bool) -> None:
        """End silent workers, which would hold up the restart."""
        self._stopped.set()
        self._stalls.close()
        silent = [rank for rank, reading in enumerate(self._readings) if reading.is_frozen and not finished]
        finishes(
            in_background(map_in_parallel, lambda rank: self._on_node(rank, self._processes[rank].kill), silent, 64),
            _NODE_ANSWER_S,
        )
        for write in self._writes:
            finishes(write, _POLL_S)

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_S) and self._failure is None:
            try:
                self._look()
            except Exception as error:  # A guard never fails a job on its own account.
                warn_once(f"The hang watchdog could not take a reading ({type(error).__name__}: {error}).")

    def _look(self) -> None:
        # Until Ray polls them, workers are silent for as long as the training function's imports take.
        have_started = self._have_started
        self._gather()
        found = None if self.draining else verdict.judge(self._readings)
        readings = self._examiner.explain(self._readings, found.culprits if found else ())
        if found is None:
            self._stalls.follow(None, readings)
            return
        self._finding = finding = Finding(found, readings, time.monotonic())
        if not have_started or (reason := self._reason_to_fail(finding)) is None:
            self._stalls.follow(finding, readings)
            return
        readings = self._examiner.explain(readings, found.culprits, _NODE_ANSWER_S)
        if self._failure is None and not self._stopped.is_set():
            text = self._report(dataclasses.replace(finding, readings=readings), reason)
            self._failure = found.culprits[0], HangError(text)

    def _gather(self) -> None:
        busy = {rank for rank, _ in self._asked.values()}
        for worker in self._board.workers:
            if worker.rank not in busy:
                self._asked[worker.submit(probe.read)] = worker.rank, time.monotonic()
        for answer in ray_actors.ready_among(list(self._asked), _POLL_S):
            rank, _ = self._asked.pop(answer)
            try:
                self._readings[rank] = self._board.workers[rank].result(answer)
            except ResilienceError:  # It has died, which Ray reports.
                self._readings[rank] = Reading(entered=self._readings[rank].entered)
        for rank, since in self._asked.values():
            self._readings[rank] = dataclasses.replace(
                self._readings[rank], state="silent", still_s=time.monotonic() - since
            )

    def _reason_to_fail(self, finding: Finding) -> str | None:
        found, limit_s = finding.verdict, self._settings.hang_timeout_s
        if found.proved:
            return ""
        if limit_s is not None:
            return f"That is longer than hang_timeout_s={limit_s:g}." if found.waited_s >= limit_s else None
        # Without hang_timeout_s the wait's own timeout ends it, so one that the user gave a group is honoured.
        culprits = (finding.readings[rank] for rank in found.culprits)
        if any(reading.state == "silent" and reading.still_s >= self._settings.timeout_s for reading in culprits):
            return f"That is longer than timeout_s={self._settings.timeout_s:g}."
        return None

    def _on_node(self, rank: int, function: Callable[[], Any]) -> Any:
        worker = self._board.workers[rank]
        with contextlib.suppress(ResilienceError):
            return ray_actors.NodeHandle(worker.node_id, worker.who).call(function, timeout_s=_NODE_ANSWER_S)
        return None

    def _report(self, finding: Finding, reason: str) -> str:
        path = f"resilience/hangs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.json"
        headline, _, rest = message.describe(finding.verdict, finding.readings, self._board.who).partition("\n")
        text = (
            f"{headline} {reason}".rstrip()
            + f"\n{rest}\nFull stacks and flight-recorder entries: {self._store.path(path)}"
        )
        ranks = [
            {"rank": worker.rank, "host": worker.host, "ip": worker.ip, **_as_data(reading)}
            for worker, reading in zip(self._board.workers, finding.readings, strict=True)
        ]
        evidence = json.dumps({"format_version": 1, "message": text, "ranks": ranks}, default=str).encode()
        self._writes.append(in_background(self._store.write, path, evidence))
        self._stalls.close_as_fatal(finding, text)
        return text


def _has_timed_out(error: Exception, reading: Reading) -> bool:
    if reading.waits and _TIMEOUTS.search(str(error)):
        return True
    # On a timeout NCCL ends the process, which Ray reports as a plain death.
    return any(wait.timeout_s and reading.still_s >= 0.8 * wait.timeout_s for wait in reading.waits)


def _as_data(reading: Reading) -> dict[str, Any]:
    return {
        "state": reading.state,
        "still_s": round(reading.still_s, 1),
        "waits": [wait.operation for wait in reading.waits],
        "entered": reading.entered,
        "stack": [f"{frame.file}:{frame.line} in {frame.function}" for frame in reading.stack],
        "flight_recorder": reading.flight_recorder,
    }
