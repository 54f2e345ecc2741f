"""Faults that retrying cannot cure are reported at once, and no others."""

import socket

import pytest

from ray_resilience.checkpoint.format.manifest import FileEntry, Manifest
from ray_resilience.checkpoint.node import transfer
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.errors import DeletionRefusedError, StorageError
from ray_resilience.storage import Store
from testbed.emulators import BUCKET, Response
from tests.unit.stores.support import FIXTURE, MIB, NEWEST, OLDER, answering, store_in

NOT_AUTHORIZED = "User: arn:aws:iam::1:user/trainer is not authorized to perform: s3:DeleteObject on resource"


@pytest.mark.parametrize(
    ("status", "code", "message", "remedy"),
    [
        (400, "ExpiredToken", "The provided token has expired.", "Renew"),
        (400, "InvalidToken", "The provided token is malformed or otherwise invalid.", "Renew"),
        (401, "Unauthorized", "", "Renew"),
        (401, None, "", "credentials"),
        (301, "PermanentRedirect", "The bucket must be addressed using the specified endpoint.", "region"),
        (301, None, "", "region"),
        (400, "AuthorizationHeaderMalformed", "The region 'us-east-1' is wrong; expecting 'eu-west-1'", "region"),
    ],
)
def test_the_first_access_check_fails_naming_the_node(s3, status, code, message, remedy):
    response = s3.error(status, code, message) if code else Response(status)
    with answering(s3, lambda _: True, response), pytest.raises(StorageError, match=remedy) as raised:
        store_in(s3).check_access("")
    assert socket.gethostname() in str(raised.value)


def test_a_controller_whose_token_has_expired_does_not_wait_for_rays_list(s3):
    refusal = s3.error(400, "ExpiredToken", "The provided token has expired.")
    with answering(s3, lambda _: True, refusal), pytest.raises(StorageError, match="Renew"):
        store_in(s3, 3).fail_if_refused()


def test_it_fails_on_credentials_that_gcs_does_not_know(gcs):
    refusal = gcs.error(401, "Invalid Credentials")
    with answering(gcs, lambda _: True, refusal), pytest.raises(StorageError, match="Renew"):
        store_in(gcs).check_access("")


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_it_fails_on_credentials_that_may_only_write(s3, method):
    refusal = s3.error(403, "AccessDenied", "Access Denied")
    with answering(s3, lambda request: request.method == method, refusal), pytest.raises(StorageError, match="Check"):
        store_in(s3).check_access("")


def test_an_outage_passes_it_whatever_the_run_is_called(s3):
    with answering(s3, lambda _: True, s3.error(400, "OperationAborted", "Try again.")):
        Store(s3.filesystem, f"{BUCKET}/forbidden-unauthorized-words", 5).check_access("")


@pytest.mark.parametrize("message", [NOT_AUTHORIZED, "Words that no list of refusals has"])
def test_a_refused_bulk_deletion_is_not_retried(s3, message):
    def refuse(request):
        is_bulk = request.method == "POST"
        return s3.refuse_each(request, message) if is_bulk else s3.error(403, "AccessDenied", message)

    s3.copy_in(FIXTURE, "run")
    with (
        answering(s3, lambda request: request.method == "DELETE" or "delete" in request.query, refuse) as refused,
        pytest.raises(DeletionRefusedError, match="Allow these credentials"),
    ):
        store_in(s3, 3).delete(OLDER)
    assert [request.method for request in refused].count("POST") == 1


def test_a_deletion_that_gcs_refuses_is_not_retried(gcs):
    gcs.copy_in(FIXTURE, "run")
    refusal = gcs.error(403, "Object is under active Temporary hold and cannot be deleted.")
    with answering(gcs, lambda request: request.method == "DELETE", refusal), pytest.raises(DeletionRefusedError):
        store_in(gcs, 3).delete(OLDER)


def test_a_store_without_bulk_deletion_is_cleaned_up(s3):
    s3.copy_in(FIXTURE, "run")
    with answering(s3, lambda request: "delete" in request.query, s3.error(400, "NotImplemented")):
        store_in(s3, 3).delete(OLDER)
    assert store_in(s3).files(OLDER) == {} and store_in(s3).files(NEWEST)


def test_a_file_of_more_than_ten_thousand_parts_is_refused_before_anything_is_sent(s3, tmp_path):
    disk, limit = Disk(tmp_path), 10_000 * 10 * MIB
    entries = (FileEntry.of("small", [b"data"]), FileEntry("huge", limit + 1, "0" * 32))
    disk.put(disk.files_of(NEWEST) / "small", [b"data"])
    with open(disk.files_of(NEWEST) / "huge", "wb") as sparse:
        sparse.truncate(limit + 1)
    s3.intercept = lambda request: s3.error(400, "InvalidArgument", "Part number must be between 1 and 10000")
    with pytest.raises(StorageError, match=r"huge has 97.66 GiB.*at most 97.66 GiB.*smaller files"):
        transfer.upload(disk, store_in(s3, 2), Manifest(NEWEST, 2, 1, entries))
    assert not s3.served
    store_in(s3).check_size("huge", limit)
