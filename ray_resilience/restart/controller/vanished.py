"""Gives up on a node that has gone silent without closing its sockets, before Ray does."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Sequence

import ray

from ray_resilience._compat.ray import actors as ray_actors, exclusion, raylets
from ray_resilience._compat.ray.actors import WorkerHandle
from ray_resilience.errors import WorkerLostError
from ray_resilience.log import logger
from ray_resilience.threads import in_background, map_in_parallel

_TICK_S = 0.5
_RAYLET_ANSWER_S = 8.0


class VanishedNodeError(WorkerLostError):
    """A rank's node answers nobody, though Ray still takes it for alive."""


class VanishedNodes:
    """Serves one attempt, from a thread of its own. It only ends this run's workers, and leaves the node to Ray.

    Args:
        kept_waiting_by: Returns the ranks that are silent while another waits in a collective.
        has_room_elsewhere: Given workers by node: could the other nodes take them?

    Attributes:
        errors: By rank, for those that were given up on.
    """

    def __init__(
        self,
        workers: Sequence[WorkerHandle],
        kept_waiting_by: Callable[[], Collection[int]],
        has_room_elsewhere: Callable[[dict[str, int]], bool],
    ) -> None:
        self.errors: dict[int, Exception] = {}
        self._workers, self._kept_waiting_by, self._has_room_elsewhere = workers, kept_waiting_by, has_room_elsewhere
        self._stopped = threading.Event()
        in_background(self._watch)

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self.errors and not self._stopped.wait(_TICK_S):
            with contextlib.suppress(Exception):  # Ray's own check remains.
                self._look()

    def _look(self) -> None:
        if not (silent := self._silent_nodes()) or not self._has_room_elsewhere(silent):
            return
        nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] in silent]
        answers = map_in_parallel(lambda node: raylets.answers(node, _RAYLET_ANSWER_S), nodes, width=64)
        gone = [node for node, answer in zip(nodes, answers, strict=True) if not answer]
        if not gone:
            self._stopped.wait(_RAYLET_ANSWER_S)  # A frozen worker is the watchdog's case.
        for node in gone:
            if node["NodeID"] in self._silent_nodes() and not self._stopped.is_set():
                self._give_up_on(node)

    def _silent_nodes(self) -> dict[str, int]:
        """Return the number of workers of each node on which all are silent."""
        if not (ranks := self._kept_waiting_by()):
            return {}
        silent = collections.Counter(self._workers[rank].node_id for rank in ranks)
        everyone = collections.Counter(worker.node_id for worker in self._workers)
        return {node_id: count for node_id, count in silent.items() if count == everyone[node_id]}

    def _give_up_on(self, node: raylets.Node) -> None:
        workers = [worker for worker in self._workers if worker.node_id == node["NodeID"]]
        text = (
            f"The node of {workers[0].who} has vanished: its workers are silent, other ranks wait for them, and its "
            f"raylet gave no answer for {_RAYLET_ANSWER_S:g} s. The run goes on without it until it answers again."
        )
        logger.warning(text)
        self.errors = self.errors | {worker.rank: VanishedNodeError(text) for worker in workers}
        exclusion.leave_out(node["NodeID"])
        ray_actors.kill(workers)
        in_background(_readmit_when_settled, node)


def _readmit_when_settled(node: raylets.Node) -> None:
    with contextlib.suppress(Exception):
        while any(each["Alive"] and each["NodeID"] == node["NodeID"] for each in ray.nodes()):
            if raylets.answers(node, _RAYLET_ANSWER_S):
                break
            time.sleep(_TICK_S)
    exclusion.readmit(node["NodeID"])
