"""Arrow's S3 client against an emulator that makes each request wait, so that requests in flight set the pace."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from ray_resilience.events.files import MERGE_EVERY, File
from ray_resilience.storage import Store
from release_tests.bench import Bench
from release_tests.results import Figure
from testbed.emulators import BUCKET, S3Emulator

MIB = 1 << 20
MINUTES_A_MONTH = 43_200


def seconds_for(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def run(bench: Bench, mebibytes: int, latency_s: float, megabytes_per_s: float, repeats: int) -> Iterator[Figure]:
    """The baselines are Arrow's plain streams, the upload flushed so that its memory is bounded too."""
    chunks = [os.urandom(MIB)] * mebibytes

    def plain_upload() -> None:
        with store.filesystem.open_output_stream(store.path("file")) as stream:
            for count, chunk in enumerate(chunks, start=1):
                stream.write(chunk)
                if count % 32 == 0:
                    stream.flush()

    def plain_download() -> None:
        with store.filesystem.open_input_stream(store.path("file")) as stream:
            assert sum(map(len, iter(lambda: stream.read(4 * MIB), b""))) == mebibytes * MIB

    def upload() -> None:
        store.write_stream("file", lambda: chunks)

    def download() -> None:
        assert store.read_stream("file", lambda parts: sum(map(len, parts)), mebibytes * MIB + 1) == mebibytes * MIB

    with S3Emulator() as server:
        server.latency_s, server.megabytes_per_s = latency_s, megabytes_per_s
        store = Store(server.filesystem, f"{BUCKET}/run", 60)
        for key, ours, plain, plain_name in (
            ("upload", upload, plain_upload, "flushed every 32 MiB"),
            ("download", download, plain_download, "4 MiB at a time"),
        ):
            pairs = [(seconds_for(ours), seconds_for(plain)) for _ in range(repeats)]
            title = f"{key.capitalize()} one file of {mebibytes} MiB"
            yield Figure(key, title, "s", [pair[0] for pair in pairs], [pair[1] for pair in pairs], plain_name)


def open_a_month(bench: Bench, latency_s: float, repeats: int) -> Iterator[Figure]:
    """A month with a save every minute: as the writer leaves it at worst, and as one file a minute."""
    events = [
        json.dumps({"time": 1e9 + 60 * minute, "attempt": 1, "kind": "save", "rank": 0, "seconds": 1, "name": "a"})
        for minute in range(MINUTES_A_MONTH)
    ]
    batches = [File("1", minute, minute) for minute in range(MINUTES_A_MONTH)]

    def store(files: list[File]) -> None:
        server.objects = {f"run/{file.path}": file.content(events[file.first : file.last + 1]) for file in files}

    def report(*options: str) -> None:
        command = [sys.executable, "-m", "ray_resilience.cli", "report", server.uri("run"), "--json", *options]
        assert json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["saves"] == MINUTES_A_MONTH

    with S3Emulator() as server:
        server.latency_s = latency_s
        store([File("1", 0, MINUTES_A_MONTH - MERGE_EVERY), *batches[1 - MERGE_EVERY :]])
        yield Figure("month", "Report on a month", "s", [seconds_for(report) for _ in range(repeats)])
        store(batches)
        unmerged = [seconds_for(lambda: report("--merge"))]
        merged = [seconds_for(report) for _ in range(repeats)]
        yield Figure("merged", "One file a minute, after --merge", "s", merged, unmerged, "the merge itself")
