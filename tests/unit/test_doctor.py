import json
import os
import subprocess
import sys

import pynvml
import pytest

from ray_resilience._compat import capabilities, versions
from ray_resilience.cli import checks
from testbed.gpus import Machine


def doctor(*arguments, **environment):
    command = [sys.executable, "-m", "ray_resilience.cli", "doctor", "--json", *arguments]
    result = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=200)
    findings = json.loads(result.stdout)["findings"]
    assert all(finding["remedy"] for finding in findings if finding["status"] != "ok")
    return result.returncode, findings


def details(findings, check, status=None):
    return [found["detail"] for found in findings if found["check"] == check and status in (None, found["status"])]


def test_what_nvml_can_and_cannot_tell(tmp_path):
    machine = Machine(tmp_path)
    machine.set(
        {
            0: {"compute": [[os.getpid(), 9 << 30]]},
            1: {"compute": [[4_000_000, None]]},
            2: {"used": 3 << 30},
            3: {"used": 1 << 30, "graphics": [[1, 1 << 30]]},
            4: {"denied": ["compute", "memory"], "slices": [{"uuid": "MIG-a"}]},
            5: {"denied": ["compute"], "used": 1 << 30},
            6: {"denied": ["handle"]},
        }
    )
    code, findings = doctor(f"--storage={tmp_path}/store", f"--local-dir={tmp_path}/new", **machine.environment)
    uses = [detail.partition("; ")[2] for detail in details(findings, "gpus")]
    assert uses[0].startswith(f"used by process {os.getpid()} (") and uses[0].endswith("9216 MiB)")
    assert uses[1:] == [
        "used by process 4000000 (memory unknown)",
        "used by a process that cannot be seen from here (3072 MiB)",
        "idle",
        "use unknown",
        "idle",
        "used by a process that cannot be seen from here (1024 MiB)",
        "idle",
    ]
    assert code == 0 and details(findings, "storage", "ok") and details(findings, "/dev/shm")
    assert not list((tmp_path / "store").iterdir()) and not (tmp_path / "new").exists()


def test_failures_give_a_non_zero_exit(tmp_path):
    machine = Machine(tmp_path)
    machine.fail(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    (tmp_path / "file").touch()
    settings = {"NCCL_P2P_LEVEL": "nvl", "NCCL_TIMEOUT": "9", "CUDA_VISIBLE_DEVICES": "1,1"}
    code, findings = doctor(f"--storage={tmp_path}/file/x", "--local-dir=$UNSET/x", **settings, **machine.environment)
    assert code == 1
    assert {found["check"] for found in findings if found["status"] == "failure"} == {
        "nccl",
        "mask",
        "storage",
        "local_dir",
    }
    assert details(findings, "gpus") == ["none (NVML: Driver Not Loaded)"]
    assert "NCCL_TIMEOUT=9 does nothing" in details(findings, "nccl", "warning")[0]


def test_a_local_dir_in_memory_is_pointed_out():
    finding = checks.check_local_dir("/dev/shm/ckpt")
    assert finding.status != "ok" and "in memory" in finding.detail


@pytest.mark.parametrize(("version", "status"), [("2.9.3", "failure"), ("2.61.7", "ok"), ("3.0.0.dev0", "warning")])
def test_versions_against_the_supported_range(monkeypatch, version, status):
    monkeypatch.setattr(versions, "installed", {"ray": version, "torch": "2.13.0+cpu"}.get)
    assert [finding.status for finding in checks.check_versions()] == [status, "ok"]


@pytest.mark.parametrize("version", ["2.55.0", "2.57.1"])
def test_what_an_old_release_turns_off_is_listed(monkeypatch, version):
    monkeypatch.setattr(versions, "installed", {"ray": version, "transformers": "4.57.1"}.get)
    lack = f"saving on a preemption notice (ray {version}; needs 2.58)"
    assert list(checks.check_capabilities()) == [
        checks.Finding("features", "warning", f"off: {lack}", 'pip install "ray>=2.58"')
    ]
    assert lack in capabilities.summary() and "\n" not in capabilities.summary()


@pytest.mark.parametrize("version", ["2.58.0", "3.0.0.dev0"])
def test_nothing_is_said_where_nothing_is_off(monkeypatch, version):
    monkeypatch.setattr(versions, "installed", {"ray": version}.get)
    assert [finding.status for finding in checks.check_capabilities()] == ["ok"]
    assert capabilities.summary() is None
