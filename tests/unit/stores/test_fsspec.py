"""fsspec's helpers take any error for absence, and its listings are cached."""

import gc
import itertools
import os
import shutil

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.dirfs import DirFileSystem

from ray_resilience.checkpoint.format import catalog
from ray_resilience.errors import DamagedCheckpointError, DeletionRefusedError, StorageError
from ray_resilience.storage import Store
from testbed.emulators import BUCKET
from tests.unit.stores.support import FIXTURE, MIB, NEWEST, OLDER, answering


class Remote(fsspec.AbstractFileSystem):
    """A local folder behind fsspec's own ``info``, ``isfile``, ``find`` and cache. One request can be throttled."""

    cachable = False

    def __init__(self, throttled=None):
        super().__init__()
        self.throttled, self.fired, self.requests = throttled, False, itertools.count()

    def request(self):
        if next(self.requests) == self.throttled:
            self.fired = True
            raise OSError("Please reduce your request rate.")

    def ls(self, path, detail=True, **_):
        if (listed := self.dircache.get(path)) is None:
            self.request()
            listed = self.dircache[path] = fsspec.filesystem("file").ls(path, detail=True)
        return listed if detail else [entry["name"] for entry in listed]

    def _open(self, path, mode="rb", **_):
        self.request()
        return open(path, mode)

    def rm_file(self, path):
        self.request()
        (os.rmdir if os.path.isdir(path) else os.unlink)(path)

    def rmdir(self, path):
        os.rmdir(path)


def store_on(filesystem, root, timeout_s=5):
    return Store(pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem)), str(root), timeout_s)


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


def test_no_throttled_request_makes_a_whole_checkpoint_look_partial(run):
    (run / catalog.UPLOADING).mkdir(exist_ok=True)
    (run / catalog.UPLOADING / NEWEST).touch()  # Clean-up deletes a marked folder that has no manifest.
    for throttled in itertools.count():
        listing = catalog.scan(store_on(remote := Remote(throttled), run))
        assert (sorted(listing.whole), listing.uploading, listing.unreadable) == ([OLDER, NEWEST], {NEWEST}, {})
        if not remote.fired:
            break
    assert throttled >= 6


def test_no_throttled_request_leaves_part_of_a_deleted_folder(run):
    for throttled in itertools.count():
        shutil.copytree(run / OLDER, run / "copy")
        store_on(remote := Remote(throttled), run).delete("copy")
        assert not (run / "copy").exists()
        if not remote.fired:
            break
    assert throttled >= 8


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_what_another_node_wrote_is_seen_despite_the_cache(run, tmp_path, is_wrapped):
    store = store_on(DirFileSystem(str(tmp_path), Remote()), "run") if is_wrapped else store_on(Remote(), run)
    shutil.move(run / NEWEST, tmp_path / "later")
    assert list(catalog.scan(store).whole) == [OLDER]
    shutil.move(tmp_path / "later", run / NEWEST)
    assert catalog.read_manifest(store, NEWEST).step == 2
    assert sorted(catalog.scan(store).whole) == [OLDER, NEWEST]


def test_an_info_that_calls_every_error_absence_is_not_believed(run):
    class Hasty(Remote):
        def info(self, path, **_):
            self.fired = True
            raise FileNotFoundError(path)

    assert catalog.read_manifest(store_on(remote := Hasty(), run), NEWEST).step == 2 and remote.fired


def test_a_name_is_not_a_pattern(tmp_path):
    memory = fsspec.filesystem("memory")
    kept, doomed = (store_on(memory, f"/{tmp_path.name}/{name}") for name in ("run1", "run[1]"))
    for store in (kept, doomed):
        store.write("a/file", b"data")
    doomed.delete("a")
    assert (kept.files(""), doomed.files("")) == ({"a/file": 4}, {})


class TestS3fs:
    @pytest.fixture
    def store(self, s3):
        import s3fs

        s3.copy_in(FIXTURE, "run")
        options = {"endpoint_url": f"http://{s3.endpoint}", "client_kwargs": {"region_name": "us-east-1"}}
        filesystem = s3fs.S3FileSystem(key="key", secret="secret", default_block_size=5 * MIB, **options)
        return store_on(filesystem, f"{BUCKET}/run")

    @pytest.mark.parametrize("method", ["HEAD", "GET"])
    def test_a_failed_request_is_not_absence(self, s3, store, method):
        with answering(s3, lambda request: request.method == method, s3.error(409, "OperationAborted"), times=2):
            assert catalog.read_manifest(store, NEWEST).step == 2
            assert sorted(catalog.scan(store).whole) == [OLDER, NEWEST]

    def test_a_source_that_fails_publishes_nothing(self, s3, store):
        def produce():
            yield bytes(6 * MIB)
            raise DamagedCheckpointError("the local copy is bad")

        store.write("file", data := os.urandom(17 * MIB))
        with pytest.raises(DamagedCheckpointError):
            store.write_stream("file", produce)
        gc.collect()
        assert (store.read("file", 18 * MIB) == data) is True and not s3.uploads

    def test_a_refused_deletion_is_not_taken_for_done(self, s3, store):
        def refuse(request):
            return s3.refuse_each(request, "No") if request.body else s3.error(403, "AccessDenied", "No")

        with (
            answering(s3, lambda request: request.method in ("POST", "DELETE"), refuse),
            pytest.raises(DeletionRefusedError),
        ):
            store.delete(OLDER)
        store.delete(OLDER)
        assert store.folders() == [NEWEST, "resilience"]

    def test_the_size_limit_follows_the_block_size(self, store):
        store.check_size("file", 50_000 * MIB)
        with pytest.raises(StorageError, match="default_block_size"):
            store.check_size("file", 50_000 * MIB + 1)


def test_a_handler_that_opens_files_in_its_own_way_is_not_bypassed(tmp_path):
    class Scrambling(pyarrow.fs.FSSpecHandler):
        def open_input_stream(self, path):
            return pyarrow.BufferReader(super().open_input_stream(path).read().swapcase())

        def open_output_stream(self, path, metadata):
            opened.append(path)
            return super().open_output_stream(path, metadata)

    opened = []
    store = Store(pyarrow.fs.PyFileSystem(Scrambling(fsspec.filesystem("file"))), str(tmp_path), 5)
    (tmp_path / "old").write_bytes(b"DATA")
    store.write("new", b"")
    assert store.read("old", 9) == b"data" and opened == [store.path("new")]
