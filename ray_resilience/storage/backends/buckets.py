"""Arrow's own clients for S3 and GCS."""

import collections
import contextlib
import posixpath
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import pyarrow.fs
from pyarrow.fs import FileInfo, FileType

from ray_resilience.storage import secrets
from ray_resilience.storage.backends.base import Backend, Chunks, Write
from ray_resilience.threads import in_background

S3_MOST_PARTS = 10_000
_S3_PART_BYTES = 10 << 20  # Fixed in Arrow.
_MOST_PARTS_IN_FLIGHT = 16
_RANGE_BYTES = 8 << 20
_RANGES_IN_FLIGHT = 8


class _BucketBackend(Backend):
    has_folders = False
    is_atomic = True

    def __init__(self, filesystem: pyarrow.fs.FileSystem, root: str) -> None:
        super().__init__(filesystem, root)
        _, (options,) = filesystem.__reduce__()  # Arrow shows them nowhere else.
        secrets.remember_options(options)


class S3Backend(_BucketBackend):
    largest_file = S3_MOST_PARTS * _S3_PART_BYTES
    size_remedy = (
        "Arrow's S3 client sends at most 10,000 parts of 10 MiB. Write it as several smaller files, or give "
        "RunConfig(storage_filesystem=...) an s3fs file system with a larger default_block_size."
    )

    def __init__(self, filesystem: pyarrow.fs.FileSystem, root: str) -> None:
        super().__init__(filesystem, root)
        # Arrow sends one part per I/O thread. More would only wait in memory.
        self.flush_bytes = min(pyarrow.io_thread_count(), _MOST_PARTS_IN_FLIGHT) * _S3_PART_BYTES

    def read(self, relative: str, at_most: int) -> Chunks:
        # Never closed by hand, which would pull the client from under the ranges in flight.
        file = self.filesystem.open_input_file(self.path(relative))
        return in_ranges(file.read_at, min(file.size(), at_most))

    def write(self, relative: str, write: Write) -> None:
        # Arrow buffers nothing of whole parts, so the stream that a failed try leaks is small.
        self._stream(relative, _in_parts(write.chunks()), write.this, write.permit)

    def _flush(self, stream: Any) -> None:
        try:
            stream.flush()
        except OSError:
            # With a part lost, closing fails too and publishes nothing. Leaked, it would keep its client's connections.
            with contextlib.suppress(OSError):
                stream.close()
            raise


class GcsBackend(_BucketBackend):
    """Arrow lists a prefix as a folder only if it has a marker object, and most tools write none."""

    flush_bytes = None
    largest_file = 5 << 40

    def info(self, relative: str) -> FileInfo:
        info = super().info(relative)
        # Arrow takes an error in its own look for the prefix as "not found". A listing raises it.
        if info.type == FileType.NotFound and self._select(relative, recursive=True):
            return FileInfo(self.path(relative), FileType.Directory)
        return info

    def folders(self, relative: str) -> set[str]:
        below = self._below(relative).items()
        return {path.partition("/")[0] for path, info in below if "/" in path or not info.is_file}

    def write(self, relative: str, write: Write) -> None:
        self._stream(relative, write.chunks(), write.this, write.permit)
        # Markers are for other readers, such as Checkpoint.to_directory and gcsfuse. They come second, because Arrow
        # would create a bucket that is missing. With no marker above, it asks for the bucket's metadata.
        if folder := posixpath.dirname(relative):
            with contextlib.suppress(PermissionError):
                self._make_folder(folder)


def in_ranges(read_at: Callable[[int, int], bytes], size: int) -> Chunks:
    """Yield a file in order, while a bounded number of its next ranges are being fetched."""

    def read(offset: int) -> bytes:
        wanted = min(_RANGE_BYTES, size - offset)
        if len(data := read_at(wanted, offset)) != wanted:
            raise OSError(f"the store sent {len(data)} bytes of a range of {wanted}")
        return data

    if size <= _RANGE_BYTES:
        yield from [read(0)] if size else []
        return
    window = collections.deque[Future[bytes]]()
    for offset in range(0, size, _RANGE_BYTES):
        window.append(in_background(read, offset))
        if len(window) == _RANGES_IN_FLIGHT:
            yield window.popleft().result()
    while window:
        yield window.popleft().result()


def _in_parts(chunks: Iterable[bytes]) -> Iterator[bytes]:
    pieces, room = list[memoryview](), _S3_PART_BYTES
    for chunk in chunks:
        view = memoryview(chunk)
        while len(view) >= room:
            yield b"".join([*pieces, view[:room]])
            pieces, view, room = [], view[room:], _S3_PART_BYTES
        if view:
            pieces.append(view)
            room -= len(view)
    if pieces:
        yield b"".join(pieces)
