"""A Ray cluster that somebody else runs. Its nodes are never stopped, and only our own folders are touched."""

import contextlib
import os
import secrets
import shutil
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from testbed.cluster import REPOSITORY

_ANSWER_S = 120


class UnusableClusterError(Exception):
    pass


class BorrowedCluster:
    """Use as a context manager.

    Args:
        shared: A folder that all nodes see, for the stores and journals.
        local: A folder on each node's own disk.
    """

    def __init__(self, address: str, shared: Path, local: Path) -> None:
        name = f"release-{secrets.token_hex(4)}"
        self.address, self.scratch, self._disk = address, shared.resolve() / name, local / f"{name}-disk"
        self.scaling: Mapping[str, object] = {}

    def __enter__(self) -> "BorrowedCluster":
        runtime_env: dict[str, Any] = {"env_vars": {"NODE_DISK": str(self._disk)}}
        if not is_submitted_job():  # A job has brought the code with it.
            runtime_env["py_modules"] = [str(REPOSITORY / package) for package in ("testbed", "release_tests")]
        ray.init(self.address, runtime_env=runtime_env, logging_level="warning")
        try:
            self.scratch.mkdir(parents=True)
            if blind := [ip for ip, sees in self._on_nodes(_prepare, self._disk, self.scratch).items() if not sees]:
                raise UnusableClusterError(
                    f"{', '.join(blind)} cannot see {self.scratch.parent}. Give a shared folder."
                )
            resources = ray.cluster_resources()
            use_gpu = resources.get("GPU", 0) >= 2
            if not use_gpu and resources.get("CPU", 0) < 2:
                raise UnusableClusterError("The cases need two workers, so two GPUs or two CPUs.")
            self.scaling = {"use_gpu": use_gpu, "placement_strategy": "SPREAD"}
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            self._on_nodes(shutil.rmtree, self._disk, True)
        shutil.rmtree(self.scratch, ignore_errors=True)
        ray.shutdown()

    def reset(self, nodes: int) -> None:
        """Empty our folder on every node."""
        self._on_nodes(_empty, self._disk)

    def replace(self, worker: Mapping[str, Any]) -> None:
        """Stand in for a lost node: the worker that wrote this journal entry dies, and its node's files go."""
        self._on_nodes(_lose, self._disk, worker["pid"], only=worker["ip"])

    def after_a_lost_controller(self) -> None:
        """Ray's own cleaner frees its placement group."""

    def _on_nodes(self, function: Callable[..., Any], *args: Any, only: str | None = None) -> dict[str, Any]:
        task = ray.remote(num_cpus=0)(lambda: function(*args))
        answers = {
            node["NodeManagerAddress"]: task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote()
            for node in ray.nodes()
            if node["Alive"] and only in (None, node["NodeManagerAddress"])
        }
        return dict(zip(answers, ray.get(list(answers.values()), timeout=_ANSWER_S), strict=True))


def is_submitted_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def _prepare(disk: Path, scratch: Path) -> bool:
    disk.mkdir(parents=True, exist_ok=True)
    return scratch.is_dir()


def _empty(disk: Path) -> None:
    for folder in disk.glob("*"):
        shutil.rmtree(folder, ignore_errors=True)


def _lose(disk: Path, pid: int) -> None:
    os.kill(pid, signal.SIGSTOP)  # So that it writes nothing more, and the restart begins only once the files are gone.
    _empty(disk)
    os.kill(pid, signal.SIGKILL)
