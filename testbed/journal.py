"""What happened in a job, as its processes note it."""

import fcntl
import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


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
        import ray.train  # Not above: jobs under torchrun keep a journal too.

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
