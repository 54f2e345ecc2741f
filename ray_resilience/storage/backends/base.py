"""Any ``pyarrow.fs`` file system, of which nothing more is known."""

import contextlib
import ctypes
import dataclasses
import itertools
import posixpath
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import pyarrow.fs
import xxhash
from pyarrow.fs import FileInfo, FileType

from ray_resilience.errors import StorageError
from ray_resilience.storage import secrets
from ray_resilience.storage.retry import Try
from ray_resilience.threads import map_in_parallel

Chunks = Generator[bytes, None, None]

_CHUNK_BYTES = 4 << 20


@dataclasses.dataclass(frozen=True)
class Write:
    """One try at writing a file.

    Attributes:
        chunks: Yields the content from its start. It may raise at the very end, on a wrong checksum.
        permit: Raises if the try may no longer change the store.
        replaces: Whether the file is expected to exist with other content.
    """

    chunks: Callable[[], Iterator[bytes]]
    this: Try
    permit: Callable[[], None]
    replaces: bool


class Backend:
    """Assumes the worst: that opening a file empties it, and that closing one publishes it.

    Attributes:
        has_folders: Whether a folder must be made before it is written to.
        is_atomic: Whether a file stays as it was until its new content is closed.
        may_overtake: Whether another try at a write can help beside a stalled one, and do no harm.
        flush_bytes: Some streams queue what they are given without limit, unless they are flushed.
    """

    has_folders = True
    is_atomic = False
    may_overtake = False
    flush_bytes: int | None = 32 << 20
    largest_file: int | None = None
    size_remedy = "Write it as several smaller files."

    def __init__(self, filesystem: pyarrow.fs.FileSystem, root: str) -> None:
        self.filesystem = filesystem
        self.root = root

    def path(self, relative: str) -> str:
        return posixpath.join(self.root, relative) if relative else self.root

    def info(self, relative: str) -> FileInfo:
        return self.filesystem.get_file_info(self.path(relative))

    def folders(self, relative: str) -> set[str]:
        return {info.base_name for info in self._select(relative, recursive=False) if info.type == FileType.Directory}

    def files(self, relative: str) -> dict[str, int]:
        return {path: info.size for path, info in self._below(relative).items() if info.is_file}

    def read(self, relative: str, at_most: int) -> Chunks:
        """Open a file now, and return its chunks."""
        # Without compression=None, pyarrow would unpack a file whose name ends in ".gz".
        return chunks_of(self.filesystem.open_input_stream(self.path(relative), compression=None), at_most)

    def write(self, relative: str, write: Write) -> None:
        self._make_folder(posixpath.dirname(relative))
        if self.is_atomic:
            self._stream(relative, write.chunks(), write.this, write.permit)
        else:
            self._write_in_place(relative, write)

    def check_size(self, relative: str, size: int) -> None:
        if self.largest_file is not None and size > self.largest_file:
            raise StorageError(
                f"{secrets.redact(self.path(relative))} has {size / 2**30:.2f} GiB, and this store takes at most "
                f"{self.largest_file / 2**30:.2f} GiB in one file. {self.size_remedy}"
            )

    def delete_file(self, relative: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path(relative))

    def delete_folder(self, relative: str, this: Try, permit: Callable[[], None]) -> None:
        try:
            self.filesystem.delete_dir(self.path(relative))
        except OSError:
            # A bulk deletion may be unsupported, or give no error codes. Single ones tell a refusal from an outage.
            self._delete_each(relative, this, permit)
            permit()
            with contextlib.suppress(OSError):  # In a bucket, the folder has gone with its last file.
                self.filesystem.delete_dir(self.path(relative))

    def _delete_each(self, relative: str, this: Try, permit: Callable[[], None]) -> None:
        def delete(path: str) -> None:
            permit()
            self.delete_file(posixpath.join(relative, path))
            this.moved(1)

        map_in_parallel(delete, self.files(relative))

    def _select(self, relative: str, recursive: bool) -> list[FileInfo]:
        selector = pyarrow.fs.FileSelector(self.path(relative), allow_not_found=True, recursive=recursive)
        return list(self.filesystem.get_file_info(selector))

    def _below(self, relative: str) -> dict[str, FileInfo]:
        # Some file systems answer with a normalised or absolute form of the path that they were given.
        prefix = posixpath.normpath(self.path(relative)).lstrip("./") + "/"
        return {info.path.split(prefix, 1)[1]: info for info in self._select(relative, recursive=True)}

    def _make_folder(self, relative: str) -> None:
        self.filesystem.create_dir(self.path(relative))

    def _write_in_place(self, relative: str, write: Write) -> None:
        """Opening may come late, and empty a file that a later try has finished. So a try that opens runs to the end.

        It first proves that its source is sound, and holds it open, since a stored save is soon pruned.
        """
        if not write.replaces and self._holds(relative, write):
            return
        rest = write.chunks()
        first = next(rest, b"")
        write.permit()
        self._replace(relative, itertools.chain([first], rest), write)

    def _holds(self, relative: str, write: Write) -> bool:
        size, digest = _fingerprint(write.chunks(), lambda _: write.this.stop_if_abandoned())
        self.check_size(relative, size)
        stored = self.info(relative)
        if not stored.is_file or stored.size != size:
            return False
        return not size or _fingerprint(self.read(relative, size), write.this.moved) == (size, digest)

    def _replace(self, relative: str, chunks: Iterable[bytes], write: Write) -> None:
        self._stream(relative, chunks, write.this, permit=lambda: None)

    def _stream(self, relative: str, chunks: Iterable[bytes], this: Try, permit: Callable[[], None]) -> None:
        stream, done, flushed = self._open_output(relative), 0, 0
        try:
            for chunk in chunks:
                if self.is_atomic:
                    this.stop_if_abandoned()
                if self.flush_bytes is not None and done - flushed >= self.flush_bytes:
                    with this.draining(done - flushed):
                        self._flush(stream)
                    flushed = done
                done += len(chunk)
                self.check_size(relative, done)
                stream.write(chunk)
            permit()
            if stream.closed:  # Then close() would report nothing.
                raise OSError(f"the upload of {self.path(relative)} was broken off")
        except BaseException:
            self._abort(stream)
            raise
        with this.draining(done - flushed):
            stream.close()

    def _open_output(self, relative: str) -> Any:
        return self.filesystem.open_output_stream(self.path(relative), compression=None)

    def _flush(self, stream: Any) -> None:
        stream.flush()

    def _abort(self, stream: Any) -> None:
        """pyarrow cannot abort a stream, and its destructor publishes what it has, even at exit. So it must leak."""
        if not stream.closed:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream))


def chunks_of(stream: Any, at_most: int) -> Chunks:
    try:
        while at_most > 0 and (chunk := stream.read(min(_CHUNK_BYTES, at_most))):
            at_most -= len(chunk)
            yield chunk
    finally:
        with contextlib.suppress(Exception):  # It must not hide why the reading stopped.
            stream.close()


def _fingerprint(chunks: Iterable[bytes], on_chunk: Callable[[int], None]) -> tuple[int, bytes]:
    digest, size = xxhash.xxh3_128(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
        on_chunk(len(chunk))
    return size, digest.digest()
