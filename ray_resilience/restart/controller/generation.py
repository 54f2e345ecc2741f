"""The spares for one future attempt. They share a set-up hook, which no other process has."""

import collections
import math
import pickle
import time
import uuid
from collections.abc import Mapping
from typing import Any

from ray_resilience._compat.ray import spares as ray_spares
from ray_resilience.restart.protocol import PREFIX, Keys, Order, Report
from ray_resilience.threads import map_in_parallel

_ENTRY = "ray_resilience.restart.spare.main:run"
LONGEST_START_S = 600.0


def remove_abandoned() -> None:
    """A killed driver takes its controller and its spares with it at once, and their keys stay."""
    for controller_id in {key.removeprefix(PREFIX).partition("/")[0] for key in ray_spares.keys_below(PREFIX)}:
        if ray_spares.has_ended(controller_id):
            ray_spares.delete_below(f"{PREFIX}{controller_id}/")


class Generation:
    """Use it from one thread at a time.

    Attributes:
        ready: The reports of the spares that wait, by key.
    """

    def __init__(self, order: Order, runtime_env: Mapping[str, Any], users_hook: str | None) -> None:
        self.order, self.started = order, time.monotonic()
        self.ready: dict[str, Report] = {}
        self._keys = Keys(f"{PREFIX}{order.controller_id}/{uuid.uuid4().hex}")
        self.hook = ray_spares.export_hook(_ENTRY, self._keys.prefix, users_hook)
        self._runtime_env = ray_spares.with_hook(runtime_env, self.hook)
        self._asked_at: dict[str, float] = {}
        ray_spares.put(self._keys.order, pickle.dumps(order))

    @property
    def nodes(self) -> set[str]:
        return set(self._asked_at)

    def read_reports(self) -> list[Report]:
        """Bring ``ready`` up to date, and return the new reports of spares that have left."""
        known, self.ready, left = self.ready, {}, []
        for key in ray_spares.keys_below(self._keys.reports):
            if key in known:
                self.ready[key] = known[key]
            elif (content := ray_spares.get(key)) is not None:
                report: Report = pickle.loads(content)
                if report.has_left:
                    left.append(report)
                    ray_spares.delete(key)
                else:
                    self.ready[key] = report
        return left

    def provide(self, wanted: Mapping[str, int], nodes: Mapping[str, Any], gpus: Mapping[str, str]) -> None:
        """Start what each node lacks, and dismiss the spares of other nodes. ``gpus`` has one of the run's by node."""
        for node_id in self._asked_at.keys() - wanted.keys():
            del self._asked_at[node_id]
            ray_spares.delete(self._keys.node(node_id))
        present, now = collections.Counter(map(self._keys.node_of, self.ready)), time.monotonic()
        short = [
            node_id
            for node_id, count in wanted.items()
            if present[node_id] < count and now - self._asked_at.get(node_id, -math.inf) >= LONGEST_START_S
        ]
        self._asked_at |= dict.fromkeys(short, now)

        def start(node_id: str) -> None:
            ray_spares.put(self._keys.node(node_id), gpus.get(node_id, "").encode())
            ray_spares.prestart(nodes[node_id], self._runtime_env, wanted[node_id] - present[node_id])

        map_in_parallel(start, short, width=32)

    def hand_over(self) -> None:
        """From now on, a process that starts with this hook is no spare."""
        ray_spares.delete(self._keys.order)

    def dismiss(self) -> None:
        ray_spares.delete_below(self._keys.prefix)
