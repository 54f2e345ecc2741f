import pytest

from testbed.emulators import GcsEmulator, S3Emulator


@pytest.fixture
def s3():
    with S3Emulator() as server:
        yield server


@pytest.fixture
def gcs():
    with GcsEmulator() as server:
        yield server


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return request.getfixturevalue(request.param)
