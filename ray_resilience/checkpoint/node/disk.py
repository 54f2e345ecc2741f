"""One run's checkpoints on one node's disk."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from urllib.parse import quote, unquote

import psutil

from ray_resilience.checkpoint import manifest as manifests
from ray_resilience.checkpoint.manifest import FILES_FOLDER, MANIFEST_FILE, FileEntry, Manifest
from ray_resilience.checkpoint.receipt import Receipt
from ray_resilience.errors import CheckpointError, DamagedCheckpointError, ResilienceError
from ray_resilience.threads import map_in_parallel

STORED_MARK = ".stored"
_READ_BYTES = 1 << 20
_NEARLY_FULL_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Leftover:
    """What an earlier attempt left of one save."""

    manifest: Manifest | None
    receipts: list[Receipt]


@dataclasses.dataclass(frozen=True)
class Disk:
    """Each save has a folder below ``root``, laid out as in the store."""

    root: Path

    def folder(self, name: str) -> Path:
        return self.root / quote(name, safe="")

    def files_of(self, name: str) -> Path:
        return self.folder(name) / FILES_FOLDER

    def chunks(self, name: str, path: str) -> Iterator[bytes]:
        try:
            with open(self.files_of(name) / path, "rb", buffering=0) as file:
                yield from iter(lambda: file.read(_READ_BYTES), b"")
        except OSError as error:
            raise DamagedCheckpointError(f"{path} cannot be read ({error.strerror})") from error

    def verify(self, name: str, entry: FileEntry) -> None:
        for _ in entry.verified(self.chunks(name, entry.path)):
            pass

    def put(self, target: Path, chunks: Iterable[bytes]) -> None:
        """Write a file so that it appears whole or not at all. Errors of ``chunks`` pass through as they are."""
        draft = self.root / f".{uuid.uuid4().hex}.part"
        with self._writing():
            target.parent.mkdir(parents=True, exist_ok=True)
            file = draft.open("wb")
        try:
            for chunk in chunks:
                with self._writing():
                    file.write(chunk)
            with self._writing():
                file.close()
                draft.replace(target)
        finally:
            with contextlib.suppress(OSError):
                file.close()
            draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Tell a fault of this disk from one of the store, which would be retried."""
        try:
            with self.explaining_a_full_disk():
                yield
        except OSError as error:
            raise CheckpointError(f"Cannot write below {self.root} ({error}).") from error

    @contextlib.contextmanager
    def explaining_a_full_disk(self, who: str | None = None) -> Iterator[None]:
        """Give a clear error if a write fails for lack of space. ``torch.save`` hides that behind other words."""
        try:
            yield
        except ResilienceError:
            raise
        except Exception as error:
            if not self._is_full(error):
                raise
            raise CheckpointError(
                f"The disk of local_dir is full{f' for {who}' if who else ''} ({self.root}). Earlier checkpoints are "
                "whole. Free some space, or set local_dir to a disk with room for five checkpoints."
            ) from error

    def _is_full(self, error: Exception) -> bool:
        if any(words in f"{error} {error.__context__}" for words in ("No space left", "quota exceeded")):
            return True
        return self.root.is_dir() and shutil.disk_usage(self.root).free < _NEARLY_FULL_BYTES

    def leave_receipt(self, receipt: Receipt) -> None:
        content = json.dumps({"boot": boot_id(), **dataclasses.asdict(receipt)})
        self.put(self.folder(receipt.name) / f"receipt-{receipt.rank}.json", [content.encode()])

    def describe(self, name: str) -> list[FileEntry]:
        """Checksum the files that this node's ranks wrote."""
        top = self.files_of(name)
        if not top.is_dir():
            raise CheckpointError(f"{top} has been removed. Write into the folder, and leave it in place.")
        walk = os.walk(top, followlinks=True)
        paths = sorted(Path(folder, file).relative_to(top).as_posix() for folder, _, files in walk for file in files)
        for path in paths:
            if not manifests.is_safe_path(path) or not (top / path).is_file():
                raise CheckpointError(f"{path!r} cannot be stored. Write regular files with plain names.")
        return map_in_parallel(lambda path: FileEntry.of(path, self.chunks(name, path)), paths, width=4)

    def seal(self, manifest: Manifest, overruled: Collection[str] = ()) -> None:
        """Keep the manifest, and drop this node's version of files that another node's has overruled."""
        for path in overruled:
            (self.files_of(manifest.name) / path).unlink(missing_ok=True)
        self.put(self.folder(manifest.name) / MANIFEST_FILE, [manifest.to_bytes()])

    def held(self, manifest: Manifest) -> set[str]:
        """Return the files that seem to be here. An empty file in place of a longer one is a placeholder."""
        held = set()
        for entry in manifest.files:
            with contextlib.suppress(OSError):
                if (self.files_of(manifest.name) / entry.path).stat().st_size or not entry.size:
                    held.add(entry.path)
        return held

    def survey(self) -> dict[str, Leftover]:
        """At the start of an attempt: list what earlier ones left, and remove their half-fetched files."""
        for draft in self.root.glob(".*.part"):
            draft.unlink(missing_ok=True)
        return {unquote(folder.name): self._leftover(folder) for folder in self.root.glob("*") if folder.is_dir()}

    def prune(self, unwanted: Collection[str], stored: Collection[str]) -> None:
        for name in unwanted:
            shutil.rmtree(self.folder(name), ignore_errors=True)
        for name in stored:
            with contextlib.suppress(OSError):
                (self.folder(name) / STORED_MARK).touch()

    def clear(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _leftover(self, folder: Path) -> Leftover:
        manifest, receipts = None, []
        with contextlib.suppress(OSError, CheckpointError):
            manifest = manifests.parse(unquote(folder.name), (folder / MANIFEST_FILE).read_bytes())
        for path in folder.glob("receipt-*.json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                content = json.loads(path.read_bytes())
                # Files without checksums can be trusted only if no reboot has cut the page cache's writes short.
                if content.pop("boot") == boot_id():
                    receipts.append(Receipt(**content))
        return Leftover(manifest, receipts)


@functools.cache
def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(round(psutil.boot_time()))
