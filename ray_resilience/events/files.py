"""How the event log lies in the store: per launch, numbered batches and the merged files that replace them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

FOLDER = "resilience/record"
BATCH_FORMAT = 1
# A reader of format 1 would count a merged file and the batches in it twice, so it must refuse the file.
MERGED_FORMAT = 2
MERGE_EVERY = 30
FULL_BYTES = 8 << 20

_NAME = re.compile(r"(.+)/(\d+)(?:-(\d+))?\.json", re.ASCII)


class File(NamedTuple):
    """Holds the batches ``first`` to ``last`` of a launch."""

    launch: str
    first: int
    last: int

    @property
    def path(self) -> str:
        span = f"{self.first:06d}" if self.first == self.last else f"{self.first:06d}-{self.last:06d}"
        return f"{FOLDER}/{self.launch}/{span}.json"

    def content(self, encoded_events: Iterable[str]) -> bytes:
        version = BATCH_FORMAT if self.first == self.last else MERGED_FORMAT
        return f'{{"format_version": {version}, "events": [{", ".join(encoded_events)}]}}'.encode()


def parse(path: str) -> File | None:
    """``path`` is relative to ``FOLDER``."""
    match = _NAME.fullmatch(path)
    file = File(match[1], int(match[2]), int(match[3] or match[2])) if match else None
    return file if file and file.path == f"{FOLDER}/{path}" else None


def uncovered(files: Iterable[File]) -> list[File]:
    """Return, in order, the files whose batches no other one holds."""
    chosen: list[File] = []
    for file in sorted(files, key=lambda file: (file.launch, file.first, -file.last)):
        if not chosen or chosen[-1].launch != file.launch or chosen[-1].last < file.last:
            chosen.append(file)
    return chosen
