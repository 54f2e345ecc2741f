"""The watchdog's end in the controller: gathers readings, judges them, and says what it found."""

import contextlib
import dataclasses
import json
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from ray_resilience._compat.ray import actors as ray_actors
from ray_resilience.errors import HangError, ResilienceError
from ray_resilience.hangs import frozen
from ray_resilience.hangs.controller import limits, matching, message, verdict
from ray_resilience.hangs.controller.examiner import Examiner
from ray_resilience.hangs.controller.history import History
from ray_resilience.hangs.controller.stalls import Stalls
from ray_resilience.hangs.controller.verdict import Finding
from ray_resilience.hangs.reading import Reading
from ray_resilience.hangs.worker import probe
from ray_resilience.log import logger, warn_once
from ray_resilience.rpc import RpcServer
from ray_resilience.settings import Settings
from ray_resilience.storage import Store
from ray_resilience.threads import finishes, in_background, map_in_parallel

_POLL_S = 1.0
_NODE_ANSWER_S = 10.0
# Silence is usual while workers start, and a look would cost their node another process.
_USUAL_START_S = 45.0


class Watchdog:
    """Serves one attempt, from a thread of its own."""

    def __init__(self, server: RpcServer, processes: list[frozen.Process], settings: Settings, store: Store) -> None:
        self.draining = False
        self._server, self._processes, self._settings, self._store = server, processes, settings, store
        self._readings = [Reading()] * len(processes)
        self._examiner = Examiner(lambda rank: self._on_node(rank, processes[rank].examine) or ("", []))
        self._asked: dict[Any, tuple[int, float]] = {}
        self._history = History()
        self._stalls = Stalls(server.who)
        self._started_at: float | None = None
        self._failure: tuple[int, HangError] | None = None
        self._writes: list[Any] = []
        self._stopped = threading.Event()
        in_background(self._watch)

    def failures(self, errors: Mapping[int, Exception]) -> dict[int, HangError]:
        """At each of Ray's polls: return a verdict that ends the attempt, or the explanation of a rank's timeout."""
        self._started_at = self._started_at or time.monotonic()
        if self.draining:
            return {}
        if self._failure is not None:
            return dict([self._failure])
        if (timeout := self._history.explain(errors, time.monotonic())) is None:
            return {}
        finding, waiter = timeout
        text = self._report(finding, f"The wait of rank {waiter} has timed out.")
        rank = next((rank for rank in finding.verdict.culprits if rank not in errors), waiter)
        self._failure = rank, HangError(f"{text}\nRank {waiter} said: {str(errors[waiter])[-400:]}")
        return dict([self._failure])

    def stop(self, finished: bool) -> None:
        """End silent workers, which would hold up the restart."""
        self._stopped.set()
        self._stalls.close()
        if not finished:
            self._kill_frozen()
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
        started_at = self._started_at
        self._gather()
        readings = matching.match(self._readings)
        found = None if self.draining else verdict.judge(readings)
        suspects = found.culprits if found and (started_at or found.waited_s >= _USUAL_START_S) else ()
        readings = self._examiner.explain(readings, suspects)
        if found is None:
            self._stalls.follow(None, readings)
            return
        finding = Finding(found, readings, time.monotonic())
        self._history.add(finding)
        if (reason := limits.reason_to_fail(finding, self._settings, started_at)) is None:
            self._stalls.follow(finding, readings)
            return
        readings = self._examiner.explain(readings, found.culprits, _NODE_ANSWER_S)
        if self._failure is None and not self._stopped.is_set():
            text = self._report(dataclasses.replace(finding, readings=readings), reason)
            self._failure = found.culprits[0], HangError(text)
            if self._started_at is None:  # Ray waits for these with no timeout, and polls only afterwards.
                logger.warning(text)
                self._kill_frozen()

    def _gather(self) -> None:
        busy = {rank for rank, _ in self._asked.values()}
        for worker in self._server.workers:
            if worker.rank not in busy:
                self._asked[worker.submit(probe.read)] = worker.rank, time.monotonic()
        for answer in ray_actors.ready_among(list(self._asked), _POLL_S):
            rank, _ = self._asked.pop(answer)
            try:
                self._readings[rank] = self._server.workers[rank].result(answer)
            except ResilienceError:  # It has died, which Ray reports.
                self._readings[rank] = Reading(entered=self._readings[rank].entered)
        for rank, since in self._asked.values():
            self._readings[rank] = dataclasses.replace(
                self._readings[rank], state="silent", still_s=time.monotonic() - since
            )

    def _kill_frozen(self) -> None:
        ranks = [rank for rank, reading in enumerate(self._readings) if reading.is_frozen]
        finishes(
            in_background(map_in_parallel, lambda rank: self._on_node(rank, self._processes[rank].kill), ranks, 64),
            _NODE_ANSWER_S,
        )

    def _on_node(self, rank: int, function: Callable[[], Any]) -> Any:
        worker = self._server.workers[rank]
        with contextlib.suppress(ResilienceError):
            return ray_actors.NodeHandle(worker.node_id, worker.who).call(function, timeout_s=_NODE_ANSWER_S)
        return None

    def _report(self, finding: Finding, reason: str) -> str:
        path = f"resilience/hangs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.json"
        headline, _, rest = message.describe(finding.verdict, finding.readings, self._server.who).partition("\n")
        text = (
            f"{headline} {reason}".rstrip()
            + f"\n{rest}\nFull stacks and flight-recorder entries: {self._store.path(path)}"
        )
        ranks = [
            {"rank": worker.rank, "host": worker.host, "ip": worker.ip, **_as_data(reading)}
            for worker, reading in zip(self._server.workers, finding.readings, strict=True)
        ]
        evidence = json.dumps({"format_version": 1, "message": text, "ranks": ranks}, default=str).encode()
        self._writes.append(in_background(self._store.write, path, evidence))
        self._stalls.close_as_fatal(finding, text)
        return text


def _as_data(reading: Reading) -> dict[str, Any]:
    return {
        "state": reading.state,
        "still_s": round(reading.still_s, 1),
        "waits": [wait.operation for wait in reading.waits],
        "entered": reading.entered,
        "stack": [f"{frame.file}:{frame.line} in {frame.function}" for frame in reading.stack],
        "flight_recorder": reading.flight_recorder,
    }
