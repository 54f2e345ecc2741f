"""The checks of ``ray-resilience doctor`` for one machine."""

import contextlib
import os
import re
import shutil
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from ray_resilience._compat import capabilities, versions
from ray_resilience.checkpoint.node import location
from ray_resilience.errors import ResilienceError
from ray_resilience.gpus import choice, devices
from ray_resilience.gpus.devices import Node
from ray_resilience.gpus.node import nvml
from ray_resilience.storage import Store
from ray_resilience.timeouts import groups, nccl

_ENOUGH_SHM_BYTES = 1 << 30
_ENOUGH_DISK_BYTES = 10 << 30
_NO_DISK_BYTES = 64 << 20
_NETWORK = re.compile(r"nfs\d?|cifs|smb\d?|lustre|ceph|gpfs|beegfs|wekafs|9p|fuse\..*")


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "failure"]
    detail: str
    remedy: str = ""


def check_machine(node: Node | None, local_dir: str, store: Store | None) -> list[Finding]:
    """``node`` is the Ray node on this machine, if there is one."""
    return [
        *check_versions(),
        *check_capabilities(),
        *check_gpus(node),
        *check_nccl(os.environ),
        check_shared_memory(),
        check_local_dir(local_dir),
        *([check_storage(store)] if store else []),
    ]


def check_versions() -> Iterator[Finding]:
    for package in versions.SUPPORTED:
        version, install = versions.installed(package), f'pip install "{versions.requirement(package)}"'
        if version is None:
            if package in ("ray", "torch"):
                yield Finding("versions", "failure", f"{package} is not installed", install)
        elif (standing := versions.standing(package, version)) == 0:
            yield Finding("versions", "ok", f"{package} {version}")
        elif standing < 0:
            yield Finding("versions", "failure", f"{package} {version} is too old", install)
        else:
            yield Finding("versions", "warning", f"{package} {version} is newer than any tested", install)


def check_capabilities() -> Iterator[Finding]:
    findings = [Finding("features", "warning", f"off: {each.lack}", each.remedy) for each in capabilities.missing()]
    yield from findings or [Finding("features", "ok", "all are on")]


def check_gpus(node: Node | None) -> Iterator[Finding]:
    inventory = node.inventory if node else nvml.inventory()
    if node and node.ray_ids and not inventory.gpus:
        detail = f"Ray owns GPUs {node.labels(node.ray_ids)}, but NVML sees none ({inventory.problem or 'no devices'})"
        yield Finding("gpus", "warning", detail, "Check nvidia-smi there. In Docker, pass --gpus all.")
    elif not inventory.gpus:
        yield Finding("gpus", "ok", f"none (NVML: {inventory.problem or 'no devices'})")
    if node and inventory.gpus and (unknown := [ray_id for ray_id in node.ray_ids if node.gpu(ray_id) is None]):
        detail = f"Ray hands out GPU {','.join(unknown)}, which matches no GPU that NVML can open"
        yield Finding(
            "gpus", "failure", detail, "Check nvidia-smi there, then start Ray again with the GPUs that work."
        )
    owned = {node.gpu(ray_id) for ray_id in node.ray_ids} if node else set()
    for gpu in inventory.gpus:
        owner = "no Ray node runs here" if node is None else "Ray owns it" if gpu in owned else "not Ray's"
        use = "use unknown" if gpu.users is None else f"used by {' and '.join(gpu.users)}" if gpu.users else "idle"
        detail = f"{gpu.uuid if gpu.parent_uuid else f'GPU {gpu.index}'} ({gpu.name}): {owner}; {use}"
        if gpu.users and (node is None or gpu in owned):
            yield Finding("gpus", "warning", detail, 'Unless that is a Ray job, avoid it with allowed_gpus="idle".')
        else:
            yield Finding("gpus", "ok", detail)


def check_mask(mask: str | None, node: Node | None) -> Finding:
    """Compare this shell's mask with what the Ray node on this machine hands out."""
    shown = "CUDA_VISIBLE_DEVICES is not exported" if mask is None else f"CUDA_VISIBLE_DEVICES={mask}"
    try:
        chosen = choice.from_driver_mask(mask, node.node_id if node else "")
        if node is None or not node.ray_ids:
            return Finding("mask", "ok", f"{shown}, and no Ray node on this machine has GPUs")
        allowed = devices.permitted(chosen, node) if chosen else set(node.ray_ids)
    except ResilienceError as error:
        return Finding("mask", "failure", str(error), "export CUDA_VISIBLE_DEVICES=2,3")
    detail = f"{shown}, and Ray hands out GPUs {node.labels(node.ray_ids)} on {node.who}"
    if not allowed:
        return Finding("mask", "failure", detail, "Export a mask with some of Ray's GPUs, or unset it.")
    if allowed != set(node.ray_ids):
        remedy = "Ray ignores this mask. ResilientTorchConfig and ray_resilience.placement_group honour it."
        return Finding("mask", "warning", detail, remedy)
    return Finding("mask", "ok", detail)


def check_nccl(environment: Mapping[str, str]) -> Iterator[Finding]:
    settings = nccl.settings_in(environment)
    findings = [
        Finding("nccl", "warning", f"{name}={environment[name]} does nothing: {reason}", groups.REMEDY)
        for name, reason in groups.WITHOUT_EFFECT.items()
        if name in environment
    ]
    for name, value in settings.items():
        if reason := nccl.objection(name, value):
            findings.append(Finding("nccl", "failure", reason, f"Correct or unset {name}."))
    yield from findings or [Finding("nccl", "ok", " ".join(map("=".join, settings.items())) or "no settings")]


def check_shared_memory() -> Finding:
    remedy = "Docker: --shm-size=8g. Kubernetes: mount an emptyDir with medium: Memory at /dev/shm."
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError as error:
        return Finding("/dev/shm", "warning", str(error), remedy)
    detail = f"{usage.free >> 20} MiB free of {usage.total >> 20} MiB"
    return (
        Finding("/dev/shm", "ok", detail)
        if usage.free >= _ENOUGH_SHM_BYTES
        else Finding("/dev/shm", "warning", detail, remedy)
    )


def check_local_dir(local_dir: str) -> Finding:
    remedy = "Set local_dir to a folder on the node's own disk, with room for five checkpoints."
    try:
        path = Path(location.expanded(local_dir)).resolve()
    except ResilienceError as error:
        return Finding("local_dir", "failure", str(error), remedy)
    existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        return Finding("local_dir", "failure", f"{existing} is not a folder that this user may write", remedy)
    mounts = [mount for mount in psutil.disk_partitions(all=True) if existing.is_relative_to(mount.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"
    free = shutil.disk_usage(existing).free
    place = "over the network" if _NETWORK.fullmatch(kind) else "in memory" if kind in ("tmpfs", "ramfs") else "local"
    detail = f"{path} is {place} ({kind}), with {free / 2**30:.1f} GiB free"
    if free < _NO_DISK_BYTES:
        return Finding("local_dir", "failure", detail, remedy)
    if place != "local" or free < _ENOUGH_DISK_BYTES:
        return Finding("local_dir", "warning", detail, remedy)
    return Finding("local_dir", "ok", detail)


def check_storage(store: Store) -> Finding:
    """If the store has an anchor, it must be visible from here too."""
    try:
        store.probe("")
    except Exception as error:
        remedy = "Use a bucket or mount that every node sees, with credentials that may write there."
        return Finding("storage", "failure", f"cannot write to {store.root}: {error}", remedy)
    return Finding("storage", "ok", f"{store.root} is writable")


def local_ray_node() -> Node | None:
    """Describe a Ray node that runs on this machine from its process alone, without connecting to it."""
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):
            if process.info["name"] == "raylet":
                found = re.search(r"--static_resource_list=(?:\S*,)?GPU,(\d+)", " ".join(process.cmdline()))
                count, mask = int(found[1]) if found else 0, process.environ().get("CUDA_VISIBLE_DEVICES")
                ray_ids = tuple(map(str, range(count)) if mask is None else mask.split(",")[:count])
                return Node("local", socket.gethostname(), "this machine", {}, ray_ids, nvml.inventory())
    return None
