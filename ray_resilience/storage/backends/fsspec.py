"""An fsspec file system, called directly.

Arrow's handler asks ``isfile``, ``isdir``, ``exists`` and ``find``, which take any error for absence. ``info``, ``ls``
and ``open`` raise, but may answer from a cache of listings that never expires.
"""

import contextlib
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow.fs
from pyarrow.fs import FileInfo, FileType

from ray_resilience.storage import secrets
from ray_resilience.storage.backends.base import Backend, Chunks, chunks_of
from ray_resilience.storage.backends.buckets import S3_MOST_PARTS, in_ranges
from ray_resilience.storage.retry import Try


class FsspecBackend(Backend):
    flush_bytes = None

    def __init__(self, filesystem: pyarrow.fs.FileSystem, root: str) -> None:
        super().__init__(filesystem, root)
        self._fs = fs = filesystem.handler.fs
        protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
        self.is_atomic = not protocols.isdisjoint({"s3", "gs", "gcs"})
        self.has_folders = not self.is_atomic
        if "s3" in protocols and (part_bytes := getattr(fs, "default_block_size", None)):
            self.largest_file = S3_MOST_PARTS * part_bytes
            self.size_remedy = "Write it as several smaller files, or raise s3fs's default_block_size."
        secrets.remember_options(fs.storage_options)

    def info(self, relative: str) -> FileInfo:
        path = self.path(relative)
        self._forget(path)
        try:
            found = self._fs.info(path)
        except FileNotFoundError:
            # Some turn every error of info() into this one, so the folder's listing must agree.
            folder, name = posixpath.split(relative)
            found = self._entries(folder).get(name) if relative else None
        if found is None:
            return FileInfo(path, FileType.NotFound)
        return (
            FileInfo(path, FileType.Directory)
            if _is_folder(found)
            else FileInfo(path, FileType.File, size=found["size"])
        )

    def folders(self, relative: str) -> set[str]:
        return {name for name, entry in self._entries(relative).items() if _is_folder(entry)}

    def files(self, relative: str) -> dict[str, int]:
        return {path: entry["size"] for path, entry in self._walk(relative) if not _is_folder(entry)}

    def read(self, relative: str, at_most: int) -> Chunks:
        path, info = self.path(relative), self.info(relative)
        if not info.is_file:
            raise FileNotFoundError(path)
        if self.is_atomic:
            return in_ranges(lambda size, at: self._fs.cat_file(path, start=at, end=at + size), min(info.size, at_most))
        try:
            return chunks_of(self._fs.open(path, "rb"), at_most)
        except FileNotFoundError as error:
            raise OSError(f"{path} is listed, but cannot be opened") from error

    def delete_file(self, relative: str) -> None:
        # Unlike rm(), this takes no name for a pattern, and s3fs does not drop its errors.
        with contextlib.suppress(FileNotFoundError):
            try:
                self._fs.rm_file(self.path(relative))
            except NotImplementedError:
                self._fs.rm(self.path(relative))

    def delete_folder(self, relative: str, this: Try, permit: Callable[[], None]) -> None:
        self._delete_each(relative, this, permit)
        if self.has_folders:
            inner = [posixpath.join(relative, path) for path, entry in self._walk(relative) if _is_folder(entry)]
            for folder in [*reversed(inner), relative]:
                with contextlib.suppress(OSError):
                    self._fs.rmdir(self.path(folder))

    def _make_folder(self, relative: str) -> None:
        if self.has_folders:
            super()._make_folder(relative)

    def _open_output(self, relative: str) -> Any:
        return self._fs.open(self.path(relative), "wb")

    def _abort(self, stream: Any) -> None:
        if self.is_atomic:  # Elsewhere discard() removes the file, which may be a later try's by now.
            with contextlib.suppress(Exception):
                stream.discard()
        try:
            stream.closed = True  # One of fsspec's buffered files then publishes nothing when it is collected.
        except AttributeError:
            super()._abort(stream)

    def _entries(self, relative: str) -> dict[str, dict[str, Any]]:
        path = self.path(relative)
        self._forget(path)
        try:
            listed = self._fs.ls(path, detail=True)
        except FileNotFoundError:
            return {}
        by_path = {_bare(entry["name"]): entry for entry in listed}
        by_path.pop(_bare(path), None)  # A folder's marker, or a file that was listed as if it were a folder.
        return {posixpath.basename(name): entry for name, entry in by_path.items()}

    def _walk(self, relative: str) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, entry in self._entries(relative).items():
            yield name, entry
            if _is_folder(entry):
                yield from ((f"{name}/{path}", inner) for path, inner in self._walk(posixpath.join(relative, name)))

    def _forget(self, path: str) -> None:
        """Drop the cached listings that could answer for a path. The rest may be a dataset's, and dear to rebuild."""
        self._fs.invalidate_cache(path)
        folder = _bare(path)
        while folder:
            for key in (folder, f"/{folder}"):
                self._fs.dircache.pop(key, None)
            folder = posixpath.dirname(folder)
        wrapped = self._fs
        while hasattr(getattr(wrapped, "fs", None), "dircache"):  # It knows the path by another name.
            wrapped = wrapped.fs
            wrapped.invalidate_cache()
            wrapped.dircache.clear()


def _bare(path: str) -> str:
    return posixpath.normpath("/" + path.rpartition("://")[2]).strip("/")


def _is_folder(entry: dict[str, Any]) -> bool:
    return bool(entry["type"] == "directory")
