"""Turns the files that the ranks wrote on their nodes into one checkpoint with one manifest."""

import time
from collections.abc import Sequence

from ray_resilience.checkpoint.controller import policy
from ray_resilience.checkpoint.controller.shelf import Shelf
from ray_resilience.checkpoint.controller.sites import Site, on_each, on_these
from ray_resilience.checkpoint.controller.uploader import Waiting
from ray_resilience.checkpoint.format import names
from ray_resilience.checkpoint.format.manifest import FileEntry, Manifest
from ray_resilience.checkpoint.format.rank_commit import RankCommit
from ray_resilience.checkpoint.node.disk import Disk, Leftover, Survey
from ray_resilience.errors import CheckpointError
from ray_resilience.log import logger, warn_once

_CHECKSUMS_S = 3600.0


def seal(sites: Sequence[Site], commits: Sequence[RankCommit], inherited: bool = False) -> Waiting:
    """Checksum a save at the sites that wrote it, given in rank order, and leave its manifest at each."""
    first = commits[0]
    described = on_each(sites, Disk.describe, first.name, extra_s=_CHECKSUMS_S)
    if len(described) < len(sites):
        raise CheckpointError("a node that holds part of it has gone")
    files: dict[str, FileEntry] = {}
    overruled = {
        site: [entry.path for entry in entries if files.setdefault(entry.path, entry) != entry]
        for site, entries in described.items()
    }
    if clash := min((path for paths in overruled.values() for path in paths), default=None):
        warn_once(
            f"Several nodes wrote different content to {clash!r}, and the checkpoint keeps the lowest rank's. "
            "If each rank has its own data, put the rank into the file's name."
        )
    manifest = Manifest(
        name=first.name,
        step=names.position_of(first.name).step,
        world_size=first.world_size,
        files=tuple(files[path] for path in sorted(files)),
        created=round(time.time(), 3),
        metrics=first.metrics,
        series=first.series,
        best=first.best,
        info=first.info,
    )
    on_these({site: (manifest, paths) for site, paths in overruled.items()}, Disk.seal)
    return Waiting(manifest, [commit.metrics for commit in commits], inherited, first.reports_before)


def inherit(shelf: Shelf, surveys: dict[Site, Survey]) -> tuple[list[Waiting], dict[str, bool]]:
    """Return earlier attempts' saves that are newer than the store's.

    Returns:
        The whole ones, and those that an absent node may complete, each with whether it is known to have been whole.
    """
    found = {name for survey in surveys.values() for name in survey.leftovers}
    inherited, incomplete = [], {}
    for name in sorted(policy.newer_than(shelf.sound(), found), key=names.position_of):
        leftovers = {site: survey.leftovers[name] for site, survey in surveys.items() if name in survey.leftovers}
        try:
            inherited.append(_recover(leftovers))
        except CheckpointError as error:
            step = names.position_of(name).step
            logger.warning("The save of step %d was never uploaded, and is passed over: %s.", step, error)
            was_whole = any(leftover.manifest for leftover in leftovers.values())
            if was_whole or not any(survey.proves_unfinished(name) for survey in surveys.values()):
                incomplete[name] = was_whole
    return inherited, incomplete


def _recover(leftovers: dict[Site, Leftover]) -> Waiting:
    if manifest := next((leftover.manifest for leftover in leftovers.values() if leftover.manifest), None):
        if policy.share_out(manifest.files, on_each(list(leftovers), Disk.held, manifest)) is None:
            raise CheckpointError("some of its files are on no node that is still here")
        return Waiting(manifest, [manifest.metrics] * manifest.world_size, inherited=True)
    commits = {commit.rank: commit for leftover in leftovers.values() for commit in leftover.commits}
    if 0 not in commits or len(commits) < commits[0].world_size:
        raise CheckpointError("not every rank finished writing it, or one's node is not here")
    writers = [site for site, leftover in leftovers.items() if leftover.commits]
    writers.sort(key=lambda site: min(commit.rank for commit in leftovers[site].commits))
    return seal(writers, [commits[rank] for rank in sorted(commits)], inherited=True)
