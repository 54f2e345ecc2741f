"""What differs between the kinds of store. A backend makes one try and raises; ``Store`` retries.

Each keeps two rules. It reports a file as absent only on the word of a call that raises on errors. And a write that
fails or is abandoned leaves a whole file under that name as it is.
"""

import posixpath

import pyarrow.fs

from ray_resilience.storage.backends.base import Backend, Write
from ray_resilience.storage.backends.buckets import GcsBackend, S3Backend
from ray_resilience.storage.backends.fsspec import FsspecBackend
from ray_resilience.storage.backends.mount import MountBackend, is_draft

__all__ = ["Backend", "Write", "is_draft", "of"]

_NATIVE: dict[str, type[Backend]] = {"local": MountBackend, "s3": S3Backend, "gcs": GcsBackend}


def of(filesystem: pyarrow.fs.FileSystem, root: str) -> Backend:
    if isinstance(filesystem, pyarrow.fs.SubTreeFileSystem):
        return of(filesystem.base_fs, posixpath.join(filesystem.base_path, root.lstrip("/")).rstrip("/") or "/")
    if isinstance(filesystem, pyarrow.fs.PyFileSystem) and _is_plain_fsspec(filesystem.handler):
        if type(filesystem.handler.fs).__module__ == "fsspec.implementations.local":
            return MountBackend(pyarrow.fs.LocalFileSystem(), root.removeprefix("file://"))
        return FsspecBackend(filesystem, root)
    return _NATIVE.get(filesystem.type_name, Backend)(filesystem, root)


def _is_plain_fsspec(handler: pyarrow.fs.FileSystemHandler) -> bool:
    """A subclass that opens files itself may encrypt them or put them elsewhere, so it cannot be passed by."""
    return all(
        getattr(type(handler), name) is getattr(pyarrow.fs.FSSpecHandler, name)
        for name in ("open_input_stream", "open_output_stream")
    )
