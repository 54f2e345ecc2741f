"""What every case is given."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from testbed.cluster import Cluster
from testbed.jobs import Job
from testbed.stores import FaultyStore


@dataclass
class Bench:
    cluster: Cluster
    scratch: Path
    _numbers: Any = field(default_factory=itertools.count)

    def job(self, megabytes_per_s: float | None = None, faulty: bool = False) -> Job:
        """Return a new run, on a plain folder unless the store is to be slow or faulty."""
        folder = self.scratch / f"job{next(self._numbers)}"
        store = FaultyStore(folder / "control", megabytes_per_s) if megabytes_per_s or faulty else None
        return Job(self.cluster, folder, store)
