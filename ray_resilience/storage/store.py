"""Files below one folder of a ``pyarrow.fs`` file system. Needs neither rename nor append."""

import contextlib
import dataclasses
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import pyarrow.fs

from ray_resilience.errors import DeletionRefusedError, StorageError, explain
from ray_resilience.storage.patience import AbsentError, Progress, persist
from ray_resilience.threads import finishes, in_background

Result = TypeVar("Result")

CHUNK_BYTES = 4 << 20
# S3 streams queue their parts without limit unless they are flushed.
_FLUSH_BYTES = 32 << 20
_PROBE_S = 10.0
_INCURABLE = re.compile(
    "access.?denied|permission denied|forbidden|no.?such.?bucket|bucket.*(not found|does not exist)"
    "|invalid.?access.?key|signature.?does.?not.?match|read-only file system",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Store:
    """A run's folder. Paths are relative to it and use forward slashes.

    Attributes:
        anchor: A path that exists whenever the store is really there. A mount that has dropped out looks like an
            empty folder, and must be taken neither for lost files nor for a place to write.
        fence: Called before every try at a write or a deletion. It raises once another driver has taken the run over.
    """

    filesystem: pyarrow.fs.FileSystem
    root: str
    timeout_s: float
    anchor: str = ""
    fence: Callable[[], None] | None = None

    def path(self, relative: str) -> str:
        return posixpath.join(self.root, relative) if relative else self.root

    def folders(self, relative: str = "") -> list[str]:
        """Return the names of the folders in a folder."""
        return sorted(info.base_name for info in self._list(relative, recursive=False) if not info.is_file)

    def files(self, relative: str) -> dict[str, int]:
        """Return the size of every file below a folder, by its path from there."""
        # Some file systems answer with a normalised or absolute form of the path that they were given.
        prefix = posixpath.normpath(self.path(relative)).lstrip("./") + "/"
        infos = self._list(relative, recursive=True)
        return {info.path.split(prefix, 1)[1]: info.size for info in infos if info.is_file}

    def read(self, relative: str, at_most: int) -> bytes:
        """Return a file's first ``at_most`` bytes, or raise ``FileNotFoundError``."""
        return self.read_stream(relative, b"".join, at_most)

    def read_stream(self, relative: str, consume: Callable[[Iterator[bytes]], Result], at_most: int) -> Result:
        """Hand a file's chunks to ``consume``, from the start again on every try."""

        def chunks(stream: Any, progress: Progress) -> Iterator[bytes]:
            done = 0
            while done < at_most and (chunk := stream.read(min(CHUNK_BYTES, at_most - done))):
                done += len(chunk)
                progress(done)
                yield chunk

        def read(progress: Progress) -> Result:
            try:
                # Without compression=None, pyarrow would unpack a file whose name ends in ".gz".
                stream = self.filesystem.open_input_stream(self.path(relative), compression=None)
            except FileNotFoundError as error:
                self._require_anchor()
                raise AbsentError(f"{self.path(relative)} does not exist") from error
            with stream:
                return consume(chunks(stream, progress))

        return persist(read, f"read {self.path(relative)}", self.timeout_s)

    def write(self, relative: str, data: bytes) -> None:
        """Write a small file whose content never changes."""
        self.write_stream(relative, lambda: [data])

    def overwrite(self, relative: str, data: bytes) -> None:
        """Write a small file that will be written again. A stalled try is waited for: it must not land late."""
        self.write_stream(relative, lambda: [data], abandon_stalls=False)

    def write_stream(self, relative: str, produce: Callable[[], Iterable[bytes]], abandon_stalls: bool = True) -> None:
        """Write the chunks that ``produce`` yields, from the start again on every try."""
        # Where a try writes in place, one that woke late could truncate the file that its successor had finished.
        abandon_stalls &= self.filesystem.type_name == "local"
        persist(
            lambda progress: self._write(relative, produce(), progress),
            f"write {self.path(relative)}",
            self.timeout_s,
            abandon_stalls,
        )

    def delete(self, relative: str) -> None:
        """Remove a file or a whole folder, if it is there."""
        path = self.path(relative)

        def delete(_: Progress) -> None:
            self._pass_fence()
            kind = self.filesystem.get_file_info(path).type
            if kind == pyarrow.fs.FileType.NotFound:
                self._require_anchor()
                return
            try:
                (self.filesystem.delete_file if kind == pyarrow.fs.FileType.File else self.filesystem.delete_dir)(path)
            except OSError as error:
                if _is_incurable(error):
                    raise DeletionRefusedError(f"Cannot delete {path} ({explain(error)}).") from error
                raise

        persist(delete, f"delete {path}", self.timeout_s, abandon_stalls=False)

    def probe(self, folder: str) -> None:
        """Try one write, once, and raise whatever goes wrong."""

        def write_and_delete() -> None:
            relative = posixpath.join(folder, f".probe-{uuid.uuid4().hex}")
            self._write(relative, [b""], lambda _: None)
            with contextlib.suppress(OSError):
                self.filesystem.delete_file(self.path(relative))

        future = in_background(write_and_delete)
        if not finishes(future, _PROBE_S):
            raise TimeoutError(f"no answer for {_PROBE_S:g} s")
        future.result()

    def check_access(self, folder: str, must_be_visible: bool = True) -> None:
        """Try one write, and raise ``StorageError`` only for a fault that retrying cannot cure."""
        error = in_background(self.probe, folder).exception()
        if isinstance(error, _UnanchoredError) and must_be_visible:
            raise StorageError(
                f"The run's folder {self.root} cannot be seen from here. Set RunConfig(storage_path=...) to a "
                'place that every node shares, such as "s3://bucket/runs" or an NFS mount.'
            )
        if error is not None and _is_incurable(error):
            raise StorageError(
                f"Cannot write to {self.root} ({explain(error)}). "
                "Check that the bucket or folder exists and that this node's credentials may write there."
            ) from error

    def _write(self, relative: str, chunks: Iterable[bytes], progress: Progress) -> None:
        self._pass_fence()
        path = self.path(relative)
        if self.filesystem.type_name not in ("s3", "gcs"):
            self._require_anchor()
            self.filesystem.create_dir(posixpath.dirname(path))
        if self.filesystem.type_name != "local":
            self._stream_to(path, chunks, progress)
            return
        # A mounted folder does have rename, and with it nobody ever sees half a file.
        draft = posixpath.join(posixpath.dirname(path), f".{uuid.uuid4().hex}.part")
        try:
            self._stream_to(draft, chunks, progress)
            os.replace(draft, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)

    def _stream_to(self, path: str, chunks: Iterable[bytes], progress: Progress) -> None:
        done = flushed = 0
        with self.filesystem.open_output_stream(path, compression=None) as stream:
            for chunk in chunks:
                stream.write(chunk)
                done += len(chunk)
                if done - flushed >= _FLUSH_BYTES:
                    stream.flush()
                    flushed = done
                progress(done)

    def _list(self, relative: str, recursive: bool) -> list[pyarrow.fs.FileInfo]:
        def list_folder(_: Progress) -> list[pyarrow.fs.FileInfo]:
            selector = pyarrow.fs.FileSelector(self.path(relative), allow_not_found=True, recursive=recursive)
            infos = self.filesystem.get_file_info(selector)
            if not infos:
                self._require_anchor()
            return infos

        return persist(list_folder, f"list {self.path(relative)}", self.timeout_s)

    def _pass_fence(self) -> None:
        if self.fence is not None:
            self.fence()

    def _require_anchor(self) -> None:
        if self.anchor and self.filesystem.get_file_info(self.path(self.anchor)).type == pyarrow.fs.FileType.NotFound:
            raise _UnanchoredError(f"{self.path(self.anchor)} cannot be seen; is the store shared and still mounted?")


def _is_incurable(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or _INCURABLE.search(str(error)) is not None


class _UnanchoredError(OSError):
    """The store answers, but the run's folder is not in it."""
