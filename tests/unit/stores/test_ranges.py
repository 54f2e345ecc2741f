"""A large file moves in several requests at once, in bounded memory. The release case ``store_speed`` times it."""

import os

import pytest

from tests.unit.stores.support import MIB, answering, meeting_of, store_in


@pytest.fixture(scope="module")
def data():
    return os.urandom(MIB + 1) * 100


def test_a_download_has_eight_ranges_in_flight_and_no_more_ahead_of_its_reader(s3, data):
    def consume(chunks):
        first = next(chunks)
        assert (s3.most_at_once["GET"], s3.served["GET"]) == (8, 8)
        return b"".join([first, *chunks]) == data

    s3.objects["run/file"] = data
    with answering(s3, lambda request: request.method == "GET", meeting_of(8), times=8):
        assert store_in(s3, 8).read_stream("file", consume, len(data) + 1)


def test_an_upload_has_eight_parts_in_flight_and_reads_no_further_ahead(s3, data):
    ahead = []

    def produce():
        for offset in range(0, len(data), MIB):
            ahead.append(offset - sum(len(part) for parts in s3.uploads.values() for part in parts.copy().values()))
            yield data[offset : offset + MIB]

    with answering(s3, lambda request: request.method == "PUT", meeting_of(8), times=8):
        store_in(s3).write_stream("file", produce)
    assert s3.most_at_once["PUT"] == 8 and max(ahead) <= 90 * MIB
    assert (s3.objects["run/file"] == data) is True


@pytest.mark.parametrize("size", [0, 1, 8 * MIB, 8 * MIB + 1, 10 * MIB, 20 * MIB + 1])
def test_every_size_round_trips(bucket, data, size):
    store = store_in(bucket)
    store.write_stream("file", lambda: [data[: size // 3], b"", data[size // 3 : size]])
    assert (store.read("file", size + 1) == data[:size]) is True
    assert len(store.read("file", size // 2)) == size // 2


def test_one_failed_range_is_no_damage(s3, data):
    s3.objects["run/file"] = data[: 20 * MIB]
    is_later_range = lambda request: not request.headers.get("Range", "bytes=0").startswith("bytes=0")  # noqa: E731
    with answering(s3, is_later_range, s3.error(400, "OperationAborted"), times=1):
        assert (store_in(s3).read("file", 21 * MIB) == data[: 20 * MIB]) is True
