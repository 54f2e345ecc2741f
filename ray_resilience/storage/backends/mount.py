"""A folder of this machine: a local disk, a network file system, or a bucket behind FUSE."""

import contextlib
import errno
import os
import posixpath
import re
import uuid
from collections.abc import Iterable, Iterator

import pyarrow.fs

from ray_resilience.errors import StorageError
from ray_resilience.log import warn_once
from ray_resilience.storage.backends.base import Backend, Write
from ray_resilience.storage.retry import Try

_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_NO_RENAME = {*_UNSUPPORTED, errno.EPERM, errno.EXDEV}
_NO_FSYNC = {*_UNSUPPORTED, errno.EINVAL}
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.part")

# Only a real rename finds this out.
_roots_without_rename: set[str] = set()


def is_draft(path: str) -> bool:
    return _DRAFT.fullmatch(posixpath.basename(path)) is not None


class MountBackend(Backend):
    """A write returns once the data and its name would outlast this node."""

    def __init__(self, filesystem: pyarrow.fs.FileSystem, root: str) -> None:
        super().__init__(filesystem, root)
        self.may_overtake = root not in _roots_without_rename

    def write(self, relative: str, write: Write) -> None:
        self._make_folder(posixpath.dirname(relative))
        try:
            if self.root in _roots_without_rename or not self._write_and_rename(relative, write):
                _roots_without_rename.add(self.root)
                warn_once(f"{self.root} refuses rename, so its files are written in place.")
                self._write_in_place(relative, write)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            raise StorageError(
                f"{self.path(relative)} is larger than this file system allows. {self.size_remedy} "
                "On Mountpoint for S3, raise --write-part-size."
            ) from error
        # Up to the root, because another node may have made these folders and not yet synced them.
        while relative:
            relative = posixpath.dirname(relative)
            _sync_path(self.path(relative))

    def delete_file(self, relative: str) -> None:
        super().delete_file(relative)
        with contextlib.suppress(FileNotFoundError):  # A manifest must not come back after its files have gone.
            _sync_path(posixpath.dirname(self.path(relative)))

    def _write_and_rename(self, relative: str, write: Write) -> bool:
        def chunks() -> Iterator[bytes]:
            for chunk in write.chunks():
                write.this.stop_if_abandoned()
                yield chunk

        path = self.path(relative)
        draft = posixpath.join(posixpath.dirname(path), f".{uuid.uuid4().hex}.part")
        try:
            size = _write_durably(draft, "xb", chunks(), write.this)
            write.permit()
            try:
                with write.this.draining(size):  # Behind FUSE it may be a copy.
                    os.replace(draft, path)
            except OSError as error:
                if error.errno not in _NO_RENAME:
                    raise
                return False
            return True
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)

    def _holds(self, relative: str, write: Write) -> bool:
        if holds := super()._holds(relative, write):
            _sync_path(self.path(relative))  # The try that wrote it may not have got that far.
        return holds

    def _replace(self, relative: str, chunks: Iterable[bytes], write: Write) -> None:
        # A new file where possible: an open that comes late then fails, and a late write goes to the unlinked one.
        path, mode = self.path(relative), "wb" if write.replaces else "xb"
        if not write.replaces and os.path.lexists(path):
            try:
                os.unlink(path)
            except PermissionError:
                mode = "wb"
        size = _write_durably(path, mode, chunks, write.this)
        if not write.replaces and os.stat(path).st_size != size:
            raise OSError(f"another try is writing {path}")


def _write_durably(path: str, mode: str, chunks: Iterable[bytes], this: Try) -> int:
    file = open(path, mode)  # noqa: SIM115
    try:
        size = sum(map(file.write, chunks))
        # gcsfuse uploads the whole file in here. Mountpoint takes no write after an fsync, so there is only one.
        with this.draining(size):
            file.flush()
            _sync(file.fileno())
            file.close()
        return size
    finally:
        with contextlib.suppress(OSError):  # It must not hide why the writing stopped.
            file.close()


def _sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_FSYNC:
            raise
