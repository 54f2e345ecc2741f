import json

import pytest
from hypothesis import given, strategies as st

from ray_resilience.checkpoint.format import manifest
from ray_resilience.checkpoint.format.manifest import FileEntry, Manifest
from ray_resilience.errors import CheckpointError, DamagedCheckpointError, NewerFormatError

GOOD = Manifest("name", 3, 2, (FileEntry.of("a/b", [b"data"]), FileEntry.of("ü", [])), 1.5, {"loss": float("inf")})


def with_first_file(**changes):
    content = json.loads(GOOD.to_bytes())
    content["files"][0].update(changes)
    return json.dumps(content).encode()


@pytest.mark.parametrize(
    "path", ["../x", "/etc/passwd", "a/../../x", "", ".", "a//b", "a\\..\\x", "a\0", 5, "x" * 5000]
)
def test_a_path_that_leaves_the_folder_is_refused(path):
    with pytest.raises(DamagedCheckpointError, match="does not stay inside"):
        manifest.parse("name", with_first_file(path=path))


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (with_first_file(xxh3_128=None), "a/b has no valid checksum"),
        (with_first_file(size=10**30), "impossible size"),
        (with_first_file(size=-1), "impossible size"),
        (with_first_file(size=True), "impossible size"),
        (with_first_file(path="ü"), "twice"),
        (with_first_file(path="ü/x"), "both a file and a folder"),
        (with_first_file(size=5), "its own checksum"),
        (b"[" * 100_000, "unsound"),
        (b"\xff", "unsound"),
        (b"[]", "not a JSON object"),
    ],
    ids=range(10),
)
def test_an_unsound_manifest_is_refused(data, complaint):
    with pytest.raises(DamagedCheckpointError, match=complaint):
        manifest.parse("name", data)


def test_a_newer_version_is_refused_whatever_else_it_holds():
    with pytest.raises(NewerFormatError, match="format version 2"):
        manifest.parse("name", b'{"format_version": 2}')


@given(st.integers(0, len(GOOD.to_bytes()) - 1), st.integers(0, 7))
def test_no_flipped_bit_changes_what_a_manifest_says(position, bit):
    data = bytearray(GOOD.to_bytes())
    data[position] ^= 1 << bit
    try:
        parsed = manifest.parse("name", bytes(data))
    except CheckpointError:
        return
    assert parsed == GOOD
