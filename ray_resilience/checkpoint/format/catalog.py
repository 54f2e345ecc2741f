"""The checkpoints in a run's storage, and the marks that tell whole ones from those coming or going."""

import re
import uuid
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from ray_resilience.checkpoint.format import manifest as manifests, names
from ray_resilience.checkpoint.format.manifest import FILES_FOLDER, MANIFEST_FILE, FileEntry, Manifest
from ray_resilience.errors import CheckpointError, DamagedCheckpointError, NewerFormatError
from ray_resilience.storage import Store
from ray_resilience.threads import map_in_parallel

OWN_FOLDER = "resilience"
UPLOADING = f"{OWN_FOLDER}/uploading"
RETIRED = f"{OWN_FOLDER}/retired"
_LAUNCHES = f"{OWN_FOLDER}/launches"


@dataclass
class Listing:
    """What a scan found.

    Attributes:
        whole: Checkpoints with a sound manifest. Their files have not been read.
        unreadable: Checkpoints that were once whole, and why their manifest is refused now.
        uploading: Names that are marked as being uploaded.
        retired: Names that Ray's retention has dropped, and that are not yet deleted.
    """

    whole: dict[str, Manifest] = field(default_factory=dict)
    unreadable: dict[str, CheckpointError] = field(default_factory=dict)
    uploading: set[str] = field(default_factory=set)
    retired: set[str] = field(default_factory=set)


def scan(store: Store) -> Listing:
    listing = Listing(uploading=_marked(store, UPLOADING), retired=_marked(store, RETIRED))

    def examine(name: str) -> None:
        try:
            listing.whole[name] = read_manifest(store, name)
        except NewerFormatError as error:
            listing.unreadable[name] = error
        except DamagedCheckpointError as error:
            # Some object stores go on listing a folder that is empty.
            if name not in listing.uploading and name not in listing.retired and store.files(name):
                listing.unreadable[name] = error

    map_in_parallel(examine, filter(names.is_ours, store.folders()))
    return listing


def read_manifest(store: Store, name: str) -> Manifest:
    try:
        data = store.read(f"{name}/{MANIFEST_FILE}", at_most=manifests.MAX_MANIFEST_BYTES + 1)
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{MANIFEST_FILE} is missing") from None
    return manifests.parse(name, data)


def describe_foreign(store: Store, name: str) -> Manifest:
    """Describe a folder that ``ray.train.report`` stored. Nothing but its sizes can be checked."""
    sizes, folder = store.files(name), ""
    if inner := {path.partition("/")[2]: size for path, size in sizes.items() if path.startswith(f"{FILES_FOLDER}/")}:
        sizes, folder = inner, FILES_FOLDER
    if not sizes or not all(map(manifests.is_safe_path, sizes)):
        raise DamagedCheckpointError(f"{store.path(name)} is missing, empty or has files with unsafe names")
    files = tuple(FileEntry(path, size, None) for path, size in sorted(sizes.items()))
    return Manifest(name, step=0, world_size=1, files=files, files_folder=folder)


def begin_launch(store: Store) -> tuple[str, int]:
    """Count this driver. Return the run's id, which a deleted and recreated run does not share, and the count."""
    # Both are in the names of empty files, which no crash can leave half written.
    matches = (re.fullmatch(r"(\d+)-([0-9a-f]{16})", name) for name in store.files(_LAUNCHES))
    last, run_id = max(((int(match[1]), match[2]) for match in matches if match), default=(0, uuid.uuid4().hex[:16]))
    # The checkpoints may have been copied here without these files.
    last = max([last, *(names.position_of(name).launch for name in store.folders() if names.is_ours(name))])
    store.write(f"{_LAUNCHES}/{last + 1:04d}-{run_id}", b"")
    return run_id, last + 1


def mark(store: Store, kind: str, name: str) -> None:
    if kind == UPLOADING:
        store.await_deletions(name)  # An earlier, partial upload of the same save may be on its way out.
    store.write(f"{kind}/{quote(name, safe='')}", b"")


def unmark(store: Store, kind: str, name: str) -> None:
    store.delete(f"{kind}/{quote(name, safe='')}")


def remove(store: Store, kind: str, name: str) -> None:
    """Delete a marked folder. The manifest goes first and the mark last, so that a crash leaves nothing misleading."""
    store.delete(f"{name}/{MANIFEST_FILE}")
    store.delete(name)
    unmark(store, kind, name)


def _marked(store: Store, kind: str) -> set[str]:
    marked = (unquote(name) for name in store.files(kind) if not name.startswith("."))
    return set(filter(manifests.is_safe_path, marked))
