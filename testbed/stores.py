"""A store that is slow, down or stuck on demand. It is a real ``pyarrow.fs`` file system, without rename or append."""

import fcntl
import os
import re
import signal
import time
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.fs


class FaultyStore(pyarrow.fs.FileSystemHandler):
    """Keeps its files in a local folder, and its faults in a control folder that every process can see.

    Args:
        megabytes_per_s: The bandwidth that all processes share.
    """

    def __init__(self, control: Path, megabytes_per_s: float | None = None) -> None:
        self.control = control
        self.megabytes_per_s = megabytes_per_s
        self.throttles_writes = True
        self.local = pyarrow.fs.LocalFileSystem()
        control.mkdir(parents=True, exist_ok=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FaultyStore) and other.control == self.control

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        return pyarrow.fs.PyFileSystem(self)

    def go_down(self, seconds: float) -> None:
        """Reset every connection for that long."""
        (self.control / "down.new").write_text(str(time.time() + seconds))
        (self.control / "down.new").replace(self.control / "down")

    def arm(self, fault: str, pattern: str, seconds: float = 0) -> None:
        """Once, half way through writing a matching path: "hang", "reset", "kill" the writer, or then go "down"."""
        (self.control / f"armed-{fault}").write_text(f"{seconds} {pattern}")

    def events(self, kind: str) -> list[str]:
        """Return the details of each "read", "write", "refused" or fired fault so far."""
        log = self.control / "events"
        lines = log.read_text().splitlines() if log.exists() else []
        return [line.partition(" ")[2] for line in lines if line.startswith(f"{kind} ")]

    def note(self, kind: str, detail: str) -> None:
        with open(self.control / "events", "a") as log:
            log.write(f"{kind} {detail}\n")

    def fires(self, fault: str, path: str) -> float | None:
        try:
            seconds, _, pattern = (self.control / f"armed-{fault}").read_text().partition(" ")
            if not pattern or not re.search(pattern, path):
                return None
            (self.control / f"armed-{fault}").unlink()
        except FileNotFoundError:
            return None
        self.note(fault, path)
        return float(seconds)

    def connect(self, path: str) -> None:
        down = self.control / "down"
        if down.exists() and time.time() < float(down.read_text()):
            self.note("refused", path)
            raise ConnectionResetError("Connection reset by peer")

    def throttle(self, size: int) -> None:
        if self.megabytes_per_s is None:
            return
        with open(os.open(self.control / "link", os.O_RDWR | os.O_CREAT), "r+") as link:
            fcntl.flock(link, fcntl.LOCK_EX)
            free_at = max(float(link.read() or 0), time.time()) + size / (self.megabytes_per_s * 1e6)
            link.seek(0)
            link.write(f"{free_at:024.6f}")
        time.sleep(max(0.0, free_at - time.time()))

    def get_type_name(self) -> str:
        return "faulty"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> Any:
        self.connect(paths[0])
        return self.local.get_file_info(paths)

    def get_file_info_selector(self, selector: pyarrow.fs.FileSelector) -> Any:
        self.connect(selector.base_dir)
        return self.local.get_file_info(selector)

    def create_dir(self, path: str, recursive: bool) -> None:
        self.connect(path)
        self.local.create_dir(path, recursive=recursive)

    def delete_dir(self, path: str) -> None:
        self.connect(path)
        self.local.delete_dir(path)

    def delete_file(self, path: str) -> None:
        self.connect(path)
        self.local.delete_file(path)

    def open_input_stream(self, path: str) -> Any:
        return pyarrow.PythonFile(_Stream(self, path, "rb"), mode="r")

    open_input_file = open_input_stream

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return pyarrow.PythonFile(_Stream(self, path, "wb"), mode="w")

    def _unsupported(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("This store has no rename, copy or append.")

    move = copy_file = open_append_stream = delete_dir_contents = delete_root_dir_contents = _unsupported


class _Stream:
    def __init__(self, store: FaultyStore, path: str, mode: str) -> None:
        store.connect(path)
        self._store, self._path, self._mode = store, path, mode
        self._file = open(path, mode, buffering=0)  # noqa: SIM115
        store.note("read" if mode == "rb" else "write", f"{os.environ.get('NODE_IP', '-')} {path}")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> bytes:
        self._store.connect(self._path)
        data = self._file.read(size)
        self._store.throttle(len(data))
        return data

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self._store.connect(self._path)
        if self._store.throttles_writes:
            self._store.throttle(len(view))
        self._file.write(view[: len(view) // 2])
        if (seconds := self._store.fires("hang", self._path)) is not None:
            time.sleep(seconds)
        if self._store.fires("reset", self._path) is not None:
            raise ConnectionResetError("Connection reset by peer")
        if self._store.fires("kill", self._path) is not None:
            os.kill(os.getpid(), signal.SIGKILL)
        self._file.write(view[len(view) // 2 :])
        return len(view)

    def close(self) -> None:
        self._file.close()
        if self._mode == "wb" and (seconds := self._store.fires("down", self._path)) is not None:
            self._store.go_down(seconds)
