"""These tests need torch and a GPU, and no Ray."""

import subprocess
import sys
import textwrap

import pytest
import torch

from testbed.cluster import free_port


@pytest.fixture(autouse=True)
def _needs_a_gpu(request):
    """Unless the test's parameter ``device`` is "cpu"."""
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    if parameters.get("device") != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def run_ranks(tmp_path, monkeypatch):
    """Run a script once per rank, each on its own GPU. Return rank 0's exit code and output."""

    def run(script, ranks=1):
        if torch.cuda.device_count() < ranks:
            pytest.skip(f"needs {ranks} GPUs")
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}.items():
            monkeypatch.setenv(name, str(value))
        processes = []
        try:
            for rank in range(ranks):
                monkeypatch.setenv("RANK", str(rank))
                with (tmp_path / f"{rank}.log").open("w") as log:
                    processes.append(subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=log, stderr=log))
            return processes[0].wait(timeout=240), (tmp_path / "0.log").read_text()
        finally:
            for process in processes:
                process.kill()

    return run
