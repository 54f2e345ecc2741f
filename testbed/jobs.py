"""Runs a training function on a local cluster, and lets its workers ask for faults."""

import contextlib
import fcntl
import json
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray.train
from ray.train.torch import TorchTrainer

from ray_resilience import ResilientTorchConfig
from ray_resilience.threads import finishes, in_background
from testbed.borrowed import BorrowedCluster
from testbed.cluster import LOCAL_DIR, Cluster
from testbed.stores import FaultyStore


@dataclass(frozen=True)
class Journal:
    """A folder that the driver and all workers see, for what happened and for faults that must fire only once."""

    folder: Path

    def first_time(self, name: str) -> bool:
        try:
            (self.folder / f"once-{name}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def fired(self, name: str) -> bool:
        return (self.folder / f"once-{name}").exists()

    def add(self, kind: str, **details: Any) -> None:
        """From a worker."""
        rank = ray.train.get_context().get_world_rank()
        self.write(kind, **{"rank": rank, "ip": ray.util.get_node_ip_address(), "pid": os.getpid(), **details})

    def write(self, kind: str, **details: Any) -> None:
        """From any process."""
        with open(self.folder / f"{kind}.jsonl", "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # On NFS, appends from several machines would overwrite each other.
            file.write(json.dumps({"time": time.time(), **details}) + "\n")

    def entries(self, kind: str) -> list[dict[str, Any]]:
        path = self.folder / f"{kind}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def values(self, kind: str, key: str) -> list[Any]:
        return [entry[key] for entry in self.entries(kind)]

    def crash_once(self, name: str = "crash") -> None:
        if self.first_time(name):
            self.add("faults", name=name)
            os.kill(os.getpid(), signal.SIGKILL)

    def lose_node_once(self, name: str = "lose") -> None:
        """Have the driver replace this worker's node with an empty one."""
        if self.first_time(name):
            self.add("faults", name=name)
            self.add("doomed")
            time.sleep(120)


class Job:
    """One run name in one storage folder. Each ``fit`` is a new controller, as a new driver's would be."""

    def __init__(self, cluster: Cluster | BorrowedCluster, folder: Path, store: FaultyStore | None = None) -> None:
        self.cluster, self.store = cluster, store
        self.storage = folder / "storage"
        self.run_folder = self.storage / "run"
        self.journal = Journal(folder / "journal")
        self.journal.folder.mkdir(parents=True, exist_ok=True)
        self._replaced = 0

    def trainer(
        self,
        function: Callable[..., Any],
        workers: Any = 2,
        max_failures: int = 0,
        torch_config: Any = None,
        scaling: dict[str, Any] | None = None,
        run: dict[str, Any] | None = None,
        datasets: dict[str, Any] | None = None,
        dataset_config: Any = None,
        **settings: Any,
    ) -> TorchTrainer:
        run_config = {
            "name": "run",
            "storage_path": str(self.storage),
            "storage_filesystem": self.store and self.store.filesystem,
            "failure_config": ray.train.FailureConfig(max_failures=max_failures),
            **(run or {}),
        }
        return TorchTrainer(
            function,
            torch_config=torch_config or ResilientTorchConfig(**{"timeout_s": 120, "local_dir": LOCAL_DIR, **settings}),
            scaling_config=ray.train.ScalingConfig(num_workers=workers, **{**self.cluster.scaling, **(scaling or {})}),
            run_config=ray.train.RunConfig(**run_config),
            datasets=datasets,
            dataset_config=dataset_config,
        )

    def fit(self, function: Callable[..., Any], meanwhile: Callable[[], None] = lambda: None, **options: Any) -> Any:
        """Run to the end. Nodes are replaced from this thread, which must be the main one."""
        fitting = in_background(self.trainer(function, **options).fit)
        while not finishes(fitting, 0.1):
            meanwhile()
            for worker in self.journal.entries("doomed")[self._replaced :]:
                self._replaced += 1
                self.cluster.replace(worker)
        if isinstance(fitting.exception(), ray.exceptions.RayActorError):
            self.cluster.after_a_lost_controller()
        return fitting.result()

    def stored_steps(self) -> list[int]:
        manifests = self.run_folder.glob("checkpoint_*/manifest.json")
        return sorted(json.loads(path.read_text())["step"] for path in manifests)

    def local_files(self) -> list[Path]:
        assert isinstance(self.cluster, Cluster)
        files: list[Path] = []
        for node in self.cluster.nodes:
            with contextlib.suppress(OSError):
                files += [path for path in (node.disk / "local").rglob("*") if path.is_file()]
        return files
