"""What a run that has ended must not leave behind."""

import contextlib
import os
import re
import shutil

import psutil
import ray

from ray_resilience._compat.ray.actors import NodeHandle
from testbed.cluster import Cluster

_OURS = re.compile(r"ray::(RayTrainWorker|TrainController)|ray_resilience\.loader")


def processes(cluster: Cluster) -> list[str]:
    """By their environment, which also finds orphans."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline()).strip()
            if _OURS.search(command) and str(cluster.scratch) in process.environ().get("NODE_DISK", ""):
                found.append(command[:60])
    return found


def shared_memory(cluster: Cluster) -> list[str]:
    def look() -> list[str]:
        used = shutil.disk_usage("/dev/shm").used
        return [*os.listdir("/dev/shm"), *([f"{used} bytes in use"] if used else [])]

    ips = {node.ip for node in cluster.nodes}
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeManagerAddress"] in ips]
    return [name for node in nodes for name in NodeHandle(node, node).call(look, timeout_s=60)]


def local_folders(cluster: Cluster) -> list[str]:
    return [path.name for node in cluster.nodes for path in node.disk.glob("local/*/*")]


def gpu_reservations(_: Cluster) -> list[str]:
    held = ray.cluster_resources().get("GPU", 0) - ray.available_resources().get("GPU", 0)
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    return [
        *(f"a placement group of {len(group['bundles'])}" for group in groups),
        *([f"{held:g} GPUs"] if held else []),
    ]


KINDS = {
    "process": processes,
    "shared-memory file": shared_memory,
    "local folder": local_folders,
    "GPU reservation": gpu_reservations,
}
