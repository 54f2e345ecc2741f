import os
import time

import pyarrow.fs
import pytest

from ray_resilience.checkpoint.format import catalog
from ray_resilience.checkpoint.node import location
from ray_resilience.errors import CheckpointError
from ray_resilience.storage import Store


def folder_of_run(root):
    store = Store(pyarrow.fs.LocalFileSystem(), str(root), 5)
    return location.folder_name(store, catalog.begin_launch(store)[0])


def test_a_run_keeps_its_folder_and_shares_it_with_no_copy_or_successor(tmp_path):
    first = folder_of_run(tmp_path / "a" / "run")
    assert folder_of_run(tmp_path / "a" / "run") == first
    (tmp_path / "a").rename(tmp_path / "b")
    assert len({first, folder_of_run(tmp_path / "b" / "run"), folder_of_run(tmp_path / "a" / "run")}) == 3


def test_workers_that_see_one_folder_get_one_identity_in_a_private_place(tmp_path, monkeypatch):
    monkeypatch.setenv("DISK", str(tmp_path))
    (disk, identity), (_, same), (_, other) = (
        location.open_disk(path, "run") for path in ("$DISK/a", "${DISK}/a", "$DISK/b")
    )
    assert identity == same != other
    assert disk.root.parent.stat().st_mode & 0o777 == 0o700


def test_a_local_dir_that_cannot_work_is_explained(tmp_path):
    with pytest.raises(CheckpointError, match=r"\$NOT_SET, which is not set here"):
        location.open_disk("/nvme/$NOT_SET/ckpt", "run")
    (tmp_path / f"ray-resilience-{os.getuid()}").symlink_to(tmp_path)
    with pytest.raises(CheckpointError, match="is a link or belongs to another user"):
        location.open_disk(str(tmp_path), "run")


def test_the_sweep_takes_only_what_nobody_can_miss(tmp_path):
    mine, live = (location.open_disk(str(tmp_path), name)[0].root for name in ("run.place.new", "live.other.id"))
    killed, deleted, recent = (mine.with_name(name) for name in ("killed.other.id", "run.place.old", "recent.other.id"))
    for root in (live, killed, deleted, recent):
        for name in ("stored/.stored", "unstored/file", ".identity"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        if root != recent:
            os.utime(root, (0, time.time() - 2 * 86400))
    location.sweep_abandoned_runs(mine)
    left = {root: sorted(path.name for path in root.glob("*stored")) for root in (live, killed, deleted, recent)}
    assert left == {live: ["stored", "unstored"], recent: ["stored", "unstored"], killed: ["unstored"], deleted: []}
