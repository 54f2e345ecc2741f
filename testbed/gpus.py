"""Nodes with logical GPUs, whose NVML says what a test wants."""

import json
import os
from pathlib import Path
from typing import Any

STAND_IN = Path(__file__).with_name("nvml_stand_in")


def uuid_of(index: int, machine: str = "a") -> str:
    return f"GPU-{machine}{index}000000-1111-2222-3333-444444444444"


class Machine:
    def __init__(self, folder: Path, name: str = "a", count: int = 8) -> None:
        self._replies, self._name, self._count = folder / f"nvml-{name}.json", name, count
        self.set()

    def set(self, changes: dict[int, dict[str, Any]] | None = None) -> None:
        gpus = [{"uuid": uuid_of(index, self._name), **(changes or {}).get(index, {})} for index in range(self._count)]
        self._write({"gpus": gpus})

    def fail(self, code: int) -> None:
        self._write({"error": code})

    @property
    def environment(self) -> dict[str, str]:
        return {"NVML_REPLIES": str(self._replies), "PYTHONPATH": f"{STAND_IN}{os.pathsep}{os.environ['PYTHONPATH']}"}

    def _write(self, replies: dict[str, Any]) -> None:
        self._replies.with_suffix(".new").write_text(json.dumps(replies))
        self._replies.with_suffix(".new").replace(self._replies)
