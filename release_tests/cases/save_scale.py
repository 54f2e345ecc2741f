"""The controller's time per save as the ranks grow and as the run gets longer, and a new driver's scan."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from ray_resilience._compat.ray import snapshot as ray_snapshot
from ray_resilience.checkpoint.format import manifest as manifests
from ray_resilience.checkpoint.format.manifest import MANIFEST_FILE, FileEntry, Manifest
from ray_resilience.checkpoint.format.names import Position
from release_tests.bench import Bench
from release_tests.results import Figure
from release_tests.simulated_ranks import RANKS_PER_NODE, SimulatedRun


def manifest_of(name: str, files: int) -> Manifest:
    entries = tuple(FileEntry(f"global_step1/rank_{i}.pt", 1 << 28, "0" * 32) for i in range(files))
    return Manifest(name, 1, RANKS_PER_NODE, entries, metrics={"a": 0.5})


def per_save(run: Path, ranks: int, tensors: int, repeats: int) -> list[float]:
    with contextlib.closing(SimulatedRun(run, ranks, num_to_keep=2)) as simulated:
        return [simulated.save(tensors) for _ in range(1 + repeats)]


def write_and_read(files: int) -> float:
    manifest, started = manifest_of("any", files), time.process_time()
    assert manifests.parse("any", manifest.to_bytes()) == manifest
    return time.process_time() - started


def long_run(run: Path, saves: int, repeats: int) -> tuple[list[float], list[float], list[float]]:
    """Return the time of a scan without Ray's list, of one with it, and of one more save."""
    for number in range(saves):
        name = Position(1, 1, number + 1, number).name
        (run / name).mkdir(parents=True)
        (run / name / MANIFEST_FILE).write_bytes(manifest_of(name, 2 * RANKS_PER_NODE).to_bytes())
    rebuilding, scanning, saving = list[float](), list[float](), list[float]()
    for _ in range(repeats):
        (run / ray_snapshot.FILE).unlink(missing_ok=True)
        for scans in (rebuilding, scanning):
            with contextlib.closing(SimulatedRun(run, RANKS_PER_NODE, checkpoint_score_attribute="a")) as simulated:
                scans.append(simulated.scan_s)
                saving.append(simulated.save())
    return rebuilding, scanning, saving


def run(bench: Bench, ranks: int, tensors: int, saves: int, repeats: int) -> Iterator[Figure]:
    fewer = f"{ranks // 10} ranks"
    for key, title, count in [("folder", "folder()", 0), ("save", f"save() of {tensors} sharded tensors", tensors)]:
        small, large = (per_save(bench.scratch / f"{key}{n}", n, count, repeats) for n in (ranks // 10, ranks))
        yield Figure(key, f"Controller per {title}, {ranks} ranks", "s", large[1:])
        yield Figure(f"{key} growth", "The same", "s", large[1:], small[1:], fewer)
        if count:
            yield Figure("first", "An attempt's first, which makes the plan", "s", large[:1], small[:1], fewer)
    small, large = ([write_and_read(2 * n) for _ in range(repeats)] for n in (ranks // 10, ranks))
    yield Figure("manifest", f"Write and read a manifest, {ranks} ranks", "s", large, small, fewer)
    short, long = (long_run(bench.scratch / f"run{n}", n, repeats) for n in (saves // 10, saves))
    titles = {"rebuild": "Scan and rebuild Ray's list", "scan": "A new driver's scan", "next": "One more save"}
    for (key, title), ours, baseline in zip(titles.items(), long, short, strict=True):
        yield Figure(key, f"{title}, {saves} saves kept", "s", ours, baseline, f"{saves // 10} saves")
