"""Asks nodes about their GPUs."""

import socket
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from ray_resilience._compat.ray import gpus as ray_gpus
from ray_resilience._compat.ray.actors import NodeHandle, WorkerHandle
from ray_resilience._compat.ray.labels import matches
from ray_resilience.errors import WorkerLostError
from ray_resilience.gpus.devices import Node
from ray_resilience.gpus.node import nvml
from ray_resilience.threads import map_in_parallel

_ANSWER_S = 60.0


def describe_node(node_id: str, ip: str, resources: Mapping[str, float]) -> Node:
    """On that node, in any Ray worker."""
    count, mask = int(resources.get("GPU", 0)), ray_gpus.mask_of_this_node()
    ray_ids = tuple(map(str, range(count)) if mask is None else mask[:count])
    return Node(node_id, socket.gethostname(), ip, resources, ray_ids, nvml.inventory())


def gpu_nodes(matching_any_of: Sequence[Mapping[str, str]] | None = None) -> dict[str, dict[str, Any]]:
    """Return Ray's records of the living nodes with GPUs, optionally only those that fit some label selector."""
    nodes = (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    # There is a selector per bundle, and each may name another node. Those that only name values are looked up.
    exact: dict[tuple[str, ...], set[tuple[str | None, ...]]] = defaultdict(set)
    others = {}
    for selector in matching_any_of or [{}]:
        if any(condition.startswith("!") or "(" in condition for condition in selector.values()):
            others[tuple(selector.items())] = selector
        else:
            exact[tuple(selector)].add(tuple(selector.values()))

    def is_wanted(labels: Mapping[str, str]) -> bool:
        is_named = any(tuple(map(labels.get, keys)) in values for keys, values in exact.items())
        return is_named or any(matches(labels, selector) for selector in others.values())

    return {node["NodeID"]: node for node in nodes if is_wanted(node["Labels"])}


def describe_nodes(
    records: Mapping[str, Mapping[str, Any]], through: Mapping[str, WorkerHandle] | None = None
) -> list[Node]:
    """Describe nodes, all at once: those of the given workers, or else all, by tasks. A silent one is left out."""

    def ask(record: Mapping[str, Any]) -> Node | None:
        node_id, ip = record["NodeID"], record["NodeManagerAddress"]
        try:
            remote = NodeHandle(node_id, ip) if through is None else through[node_id]
            return remote.result(remote.submit(describe_node, node_id, ip, record["Resources"]), _ANSWER_S)
        except WorkerLostError:
            return None

    wanted = [record for node_id, record in records.items() if through is None or node_id in through]
    return [node for node in map_in_parallel(ask, wanted, width=128) if node is not None]
