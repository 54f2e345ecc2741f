"""No secret is ever printed."""

import json
import traceback
from urllib.parse import quote

import pyarrow.fs
import pytest

from ray_resilience.checkpoint.format import audit
from ray_resilience.errors import StorageError
from ray_resilience.events.controller.writer import Writer
from ray_resilience.storage import Store, secrets
from testbed.emulators import BUCKET
from tests.unit.stores.support import FIXTURE, answering, command
from tests.unit.test_report import FIRST_LAUNCH, write_launch

HEAD, TAIL = "wjalrxut", "q7mdeng"
SECRETS = [HEAD + TAIL, f"{HEAD}/{TAIL}", f"{HEAD}%2F{TAIL}", f"{HEAD}@{TAIL}", f"12/{HEAD}+{TAIL}", f"{HEAD} ?#{TAIL}"]
COMMANDS = [["checkpoints", "list"], ["checkpoints", "verify"], ["report"]]


def assert_clean(text):
    assert text and HEAD not in text and TAIL not in text and "AKIA" not in text


@pytest.mark.parametrize(("words", "secret"), list(zip(COMMANDS * 2, SECRETS, strict=True)))
def test_no_command_shows_the_credentials_in_a_uri(s3, tmp_path, words, secret):
    write_launch(tmp_path, "1", FIRST_LAUNCH)
    for folder in (FIXTURE, tmp_path):
        s3.copy_in(folder, "run")
    s3.objects["empty/file"] = b""
    for name, options in [("nothing", []), ("empty", []), ("run", []), ("run", ["--json"])]:
        result = command(*words, s3.uri(name, f"AKIAEXAMPLE:{secret}"), *options)
        assert_clean(result.output)
        assert result.exit_code == 0 or name != "run"


def test_an_at_sign_in_the_path_or_the_secret(s3):
    s3.copy_in(FIXTURE, "run@2")
    for user, name, exit_code in [(f"AKIA:{HEAD}", "run@2", 0), (f"AKIA:x@{HEAD}/{TAIL}", "run", 2)]:
        result = command("checkpoints", "list", s3.uri(name, user), "--json")
        assert_clean(result.output)
        assert result.exit_code == exit_code


@pytest.mark.parametrize(
    "arguments",
    [
        ["report", f"nonsense://AKIA:{HEAD}/{TAIL}@host/run"],
        ["report", f"nonsense://{HEAD}@host/run?sv=1&sig={TAIL}"],
        ["report", f"nonsense://host/run?endpoint_override=AKIA:{TAIL}@host"],
        ["report", f"s3:/AKIA:{TAIL}@bucket/one-slash"],
        ["report", "run", f"s3://AKIA:{TAIL}@bucket/one-too-many"],
        ["report", "run", f"--timeout=s3://AKIA:{TAIL}@bucket"],
        [f"s3://AKIA:{TAIL}@bucket/no-command"],
        ["doctor", "--storage", f"nonsense://AKIA:{TAIL}@host/run"],
    ],
)
def test_nor_does_a_mistake_on_the_command_line(arguments):
    result = command(*arguments)
    assert_clean(result.output)
    assert result.exit_code == 2


def test_nor_does_a_traceback(s3, monkeypatch):
    def crash(*_):
        raise KeyError(f"signed with {HEAD}/{TAIL}")

    s3.copy_in(FIXTURE, "run")
    monkeypatch.setattr(audit, "Audit", crash)
    result = command("checkpoints", "list", s3.uri("run", f"AKIA:{HEAD}%2F{TAIL}"))
    assert_clean(result.output)
    assert result.exit_code == 2 and "Traceback" in result.output


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_nor_does_doctor_when_the_server_echoes_them(s3, options):
    with answering(s3, lambda _: True, s3.error(403, "InvalidAccessKeyId", "AKIAEXAMPLE is not in our records")):
        result = command("doctor", "--storage", s3.uri("run", f"AKIAEXAMPLE:{HEAD}"), *options)
    assert_clean(result.output)
    assert result.exit_code == 1 and "records" in result.output


@pytest.fixture
def echoed(s3):
    """A store whose server quotes the session token in its refusals."""
    token = f"{TAIL}/token+{HEAD}"
    options = {"scheme": "http", "endpoint_override": s3.endpoint, "region": "us-east-1"}
    filesystem = pyarrow.fs.S3FileSystem(access_key="key", secret_key="secret", session_token=token, **options)
    with answering(s3, lambda _: True, s3.error(400, "InvalidToken", f"{token} ({quote(token, safe='')}) is invalid")):
        yield Store(filesystem, f"{BUCKET}/run", 0.5)


def test_nor_do_a_runs_errors(echoed):
    for operation in (lambda: echoed.write("file", b""), lambda: echoed.check_access("")):
        with pytest.raises(StorageError, match="is invalid") as raised:
            operation()
        assert_clean("".join(traceback.format_exception(raised.value)))


def test_nor_do_its_warnings(echoed, logged, monkeypatch):
    monkeypatch.setattr("ray_resilience.storage.retry._WARNING_INTERVAL_S", 0)
    with pytest.raises(StorageError):
        echoed.write("file", b"")
    assert_clean("".join(logged))


FAILURE = f"OSError: 's3://AKIA:a/{TAIL}@data/x' or https://host/x?X-Amz-Signature={TAIL}, secret_key='{TAIL}'"


def test_nor_does_the_event_log(tmp_path):
    writer = Writer(Store(pyarrow.fs.LocalFileSystem(), str(tmp_path), 5))
    writer.add({"kind": "failure", "text": FAILURE})
    writer.close(20)
    (stored,) = tmp_path.rglob("*.json")
    assert_clean(stored.read_text())


def test_nor_does_the_report_of_a_log_that_holds_them(tmp_path):
    write_launch(tmp_path, "1", [*FIRST_LAUNCH, (61, 1, "failure", {"text": FAILURE})])
    assert_clean(command("report", tmp_path, "--html", tmp_path / "page.html").output)
    assert_clean((tmp_path / "page.html").read_text())
    assert json.loads(command("report", tmp_path, "--json").stdout)["incidents"][-1]["text"] == (
        "OSError: 's3://***@data/x' or https://host/x?X-Amz-Signature=***, secret_key='***'"
    )


def test_a_user_name_that_is_one_of_our_words_changes_no_stored_event(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "training")  # MinIO takes any name.
    writer = Writer(Store(pyarrow.fs.LocalFileSystem(), str(tmp_path), 5))
    writer.add({"kind": "training", "text": "training is unknown", "s3://AKIA:x@bucket": 1})
    writer.close(20)
    (stored,) = tmp_path.rglob("*.json")
    (event,) = json.loads(stored.read_text())["events"]
    assert (event["kind"], event["text"], event["s3://***@bucket"]) == ("training", "*** is unknown", 1)


def test_nor_a_field_of_the_commands_output(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "checkpoints")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "attempts")
    write_launch(tmp_path, "1", FIRST_LAUNCH)
    assert command("report", tmp_path).exit_code == 0
    assert len(json.loads(command("checkpoints", "list", FIXTURE, "--json").stdout)["checkpoints"]) == 2


def test_an_azure_container_is_no_secret(monkeypatch):
    monkeypatch.setattr(secrets, "_known", frozenset())
    secrets.remember_uri("abfss://checkpoint@account.dfs.core.windows.net/run")
    secrets.remember_uri(f"abfss://account:{HEAD}@host/run")
    assert secrets.redact(f"checkpoint_000001 {HEAD}") == "checkpoint_000001 ***"
