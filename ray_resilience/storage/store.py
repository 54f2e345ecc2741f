"""Files below one folder of a ``pyarrow.fs`` file system. Needs neither rename nor append."""

import contextlib
import dataclasses
import posixpath
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import pyarrow.fs
from pyarrow.fs import FileType

from ray_resilience.errors import DeletionRefusedError, ResilienceError, StorageError
from ray_resilience.storage import backends, in_flight, refusals, secrets
from ray_resilience.storage.backends import Backend, Write
from ray_resilience.storage.retry import AbsentError, Deadline, Try, retry
from ray_resilience.threads import finishes, in_background, map_in_parallel

Result = TypeVar("Result")

PARALLEL_READS = 128
_PROBE_S = 10.0


@dataclasses.dataclass(frozen=True)
class Store:
    """A run's folder. Paths are relative to it and use forward slashes.

    A ``ResilienceError`` from the fence, or from code that produces or consumes chunks, is raised as it is. The time
    spent on those chunks does not count against ``timeout_s``, so that code needs a deadline of its own.

    Attributes:
        anchor: A path that exists whenever the store is really there. A mount that has dropped out looks like an
            empty folder, and must be taken neither for lost files nor for a place to write.
        fence: Called before every try at a write or a deletion, and again just before the try takes effect. It raises
            once another driver has taken the run over.
        timeout_setting: What errors call ``timeout_s``.
    """

    filesystem: pyarrow.fs.FileSystem
    root: str
    timeout_s: float
    anchor: str = ""
    fence: Callable[[], None] | None = None
    timeout_setting: str = "storage_timeout_s"

    def path(self, relative: str) -> str:
        return posixpath.join(self.root, relative) if relative else self.root

    def folders(self, relative: str = "") -> list[str]:
        """Return the names of the folders in a folder."""
        return sorted(self._list(self._backend.folders, relative))

    def files(self, relative: str) -> dict[str, int]:
        """Return the size of every file below a folder, by its path from there."""
        sizes = self._list(self._backend.files, relative)
        return {path: size for path, size in sizes.items() if not backends.is_draft(path)}

    def is_folder(self, relative: str) -> bool:
        """Ask once, and raise whatever goes wrong."""
        return self._once(lambda _: bool(self._backend.info(relative).type == FileType.Directory))

    def read(self, relative: str, at_most: int) -> bytes:
        """Return a file's first ``at_most`` bytes, or raise ``FileNotFoundError``."""
        return self.read_stream(relative, b"".join, at_most)

    def read_stream(self, relative: str, consume: Callable[[Iterator[bytes]], Result], at_most: int) -> Result:
        """Hand a file's chunks to ``consume``, from the start again on every try."""
        backend = self._backend
        return self._retry(lambda this: self._read(backend, this, relative, consume, at_most), "read", relative)

    def read_many(self, relatives: Sequence[str], at_most: int) -> dict[str, bytes]:
        """Return the content of those small files that exist."""
        backend, contents = self._backend, dict[str, bytes]()

        # One operation per share, since one per file would cost more than the read itself.
        def read_share(share: Sequence[str]) -> None:
            def read(this: Try) -> None:
                for relative in share:
                    if relative not in contents:
                        with contextlib.suppress(AbsentError):
                            contents[relative] = self._read(backend, this, relative, b"".join, at_most)
                    this.moved(at_most + 1)  # The same on every try, whether the file had to be read or not.

            self._retry(read, "read the files in", posixpath.commonpath([posixpath.dirname(each) for each in share]))

        width = min(len(relatives), PARALLEL_READS)
        map_in_parallel(read_share, [relatives[first::width] for first in range(width)], width)
        return contents

    def write(self, relative: str, data: bytes) -> None:
        """Write a small file whose content never changes."""
        self.write_stream(relative, lambda: [data])

    def write_stream(self, relative: str, produce: Callable[[], Iterable[bytes]]) -> None:
        """Write the chunks that ``produce`` yields, which are the same on every call, unless it raises."""
        backend = self._backend
        self._retry(lambda this: self._write(backend, this, relative, produce), "write", relative, backend.may_overtake)

    def overwrite(self, relative: str, data: bytes) -> None:
        """Write a small file that will be written again. A try that lands late puts the newer content back."""
        in_flight.newest[self._key(relative)] = data
        self._overwrite(relative, data)

    def delete(self, relative: str) -> None:
        """Remove a file or a whole folder, if it is there. Raise ``DeletionRefusedError`` at once if that is barred."""
        backend, key = self._backend, self._key(relative)
        if key in in_flight.newest:
            in_flight.newest[key] = None

        def delete(this: Try) -> None:
            with in_flight.deleting(key), self._refusing(DeletionRefusedError, f"delete {self.path(relative)}"):
                self._permit(this)
                kind = backend.info(relative).type
                if kind == FileType.NotFound:
                    self._require_anchor(backend)
                    return
                self._permit(this)
                if kind == FileType.File:
                    backend.delete_file(relative)
                else:
                    backend.delete_folder(relative, this, lambda: self._permit(this))

        self._retry(delete, "delete", relative, overtake=False)

    def await_deletions(self, relative: str) -> None:
        """Before a folder is filled again: outwait this process's tries at deleting it, given up or not."""
        if not in_flight.deletions_end(self._key(relative), self.timeout_s):
            raise StorageError(
                f"An earlier deletion of {secrets.redact(self.path(relative))} has not ended within "
                f"{self.timeout_setting}={self.timeout_s:g}, and would remove what is written now. Repair the store."
            )

    def check_size(self, relative: str, size: int) -> None:
        """Raise ``StorageError`` if the store cannot hold a file of that size."""
        self._backend.check_size(relative, size)

    def probe(self, folder: str) -> None:
        """Try to write, look up and list, once, and raise whatever goes wrong."""
        backend = self._backend

        def write_and_delete(this: Try) -> None:
            relative = posixpath.join(folder, f".probe-{uuid.uuid4().hex}")
            self._write(backend, this, relative, lambda: [b""])
            try:
                backend.info(relative)
                backend.files(f"{relative}-folder")
            finally:
                with contextlib.suppress(Exception):
                    backend.delete_file(relative)

        self._once(write_and_delete)

    def check_access(self, folder: str, must_be_visible: bool = True) -> None:
        """Try one write, and raise ``StorageError`` only for a fault that retrying cannot cure."""
        try:
            with self._refusing(StorageError, f"write to {self.root}"):
                dataclasses.replace(self, timeout_s=_PROBE_S).probe(folder)
        except ResilienceError:
            raise
        except Exception as error:
            if isinstance(error, _UnanchoredError) and must_be_visible:
                raise StorageError(
                    f"The run's folder {secrets.redact(self.root)} cannot be seen from here. Set RunConfig("
                    'storage_path=...) to a place that every node shares, such as "s3://bucket/runs" or an NFS mount.'
                ) from None

    def fail_if_refused(self) -> None:
        """Before a first read, which would retry a refusal until its deadline. Writes only if a look fails."""
        try:
            self.is_folder("")
        except Exception:
            self.check_access("", must_be_visible=False)

    @property
    def _backend(self) -> Backend:
        return backends.of(self.filesystem, self.root)

    def _key(self, relative: str) -> in_flight.Key:
        return self.filesystem.type_name, self.path(relative)

    def _once(self, operation: Callable[[Try], Result]) -> Result:
        deadline = Deadline(self.timeout_s)
        if not finishes(future := in_background(operation, Try(deadline)), self.timeout_s):
            deadline.is_over = True
            raise TimeoutError(f"no answer for {self.timeout_s:g} s")
        return future.result()

    def _retry(self, operation: Callable[[Try], Result], verb: str, relative: str, overtake: bool = True) -> Result:
        return retry(operation, f"{verb} {self.path(relative)}", self.timeout_s, self.timeout_setting, overtake)

    def _list(self, list_folder: Callable[[str], Result], relative: str) -> Result:
        def list_once(_: Try) -> Result:
            if not (found := list_folder(relative)):
                self._require_anchor(self._backend)
            return found

        return self._retry(list_once, "list", relative)

    def _read(
        self, backend: Backend, this: Try, relative: str, consume: Callable[[Iterator[bytes]], Result], at_most: int
    ) -> Result:
        def timed(source: Iterator[bytes]) -> Iterator[bytes]:
            this.resume()
            for chunk in source:
                this.stop_if_abandoned()
                this.moved(len(chunk))
                this.pause()
                yield chunk
                this.resume()
            this.pause()

        try:
            source = backend.read(relative, at_most)
        except FileNotFoundError as error:
            self._require_anchor(backend)
            raise AbsentError(f"{secrets.redact(self.path(relative))} does not exist") from secrets.as_cause(error)
        this.stop_if_abandoned()
        this.pause()
        try:
            return consume(timed(source))
        finally:
            this.resume()
            source.close()

    def _write(
        self, backend: Backend, this: Try, relative: str, produce: Callable[[], Iterable[bytes]], replaces: bool = False
    ) -> None:
        def timed() -> Iterator[bytes]:
            this.pause()
            try:
                for chunk in produce():
                    this.resume()
                    yield chunk
                    this.moved(len(chunk))
                    this.pause()
            finally:  # After a source's error, the store may still hang in the clean-up.
                this.resume()

        self._permit(this)
        if backend.has_folders:
            self._require_anchor(backend)
        backend.write(relative, Write(timed, this, lambda: self._permit(this), replaces))

    def _overwrite(self, relative: str, data: bytes) -> None:
        backend = self._backend

        def write(this: Try) -> None:
            try:
                self._write(backend, this, relative, lambda: [data], replaces=True)
            finally:
                if (newest := in_flight.newest[self._key(relative)]) is None:
                    self.delete(relative)
                elif newest is not data:
                    self._overwrite(relative, newest)

        self._retry(write, "write", relative, overtake=False)

    def _permit(self, this: Try) -> None:
        this.stop_if_abandoned()
        if self.fence is not None:
            self.fence()
            this.stop_if_abandoned()

    def _require_anchor(self, backend: Backend) -> None:
        if self.anchor and backend.info(self.anchor).type == FileType.NotFound:
            raise _UnanchoredError(f"{self.path(self.anchor)} cannot be seen; is the store shared and still mounted?")

    @contextlib.contextmanager
    def _refusing(self, kind: type[StorageError], what: str) -> Iterator[None]:
        """Turn a refusal into an error that is not retried."""
        try:
            yield
        except ResilienceError:
            raise
        except Exception as error:
            if (remedy := refusals.remedy_for(error, self.root)) is None:
                raise
            if kind is DeletionRefusedError:
                remedy = "Allow these credentials to delete there, or remove it yourself."
            raise kind(
                f"Cannot {secrets.redact(what)} from {socket.gethostname()} ({secrets.explain(error)}). {remedy}"
            ) from secrets.as_cause(error)


class _UnanchoredError(OSError):
    """The store answers, but the run's folder is not in it."""
