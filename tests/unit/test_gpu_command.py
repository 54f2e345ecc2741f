"""``make test-gpu`` on a machine that has torch and little else."""

import os
import subprocess
import sys

from testbed.cluster import REPOSITORY
from tests.gpu import __main__ as command

WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "deepspeed", "pytest", "hypothesis", "tenacity", "pyarrow", "pynvml"]))
import tests.gpu.rank, ray_resilience.dataloader.parent.protect
runpy.run_module("tests.gpu", run_name="__main__")
"""


def test_without_a_gpu_it_lists_what_could_not_run_and_does_not_claim_success():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS], cwd=REPOSITORY, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 2 and "\n0 passed, 0 failed" in result.stdout, result.stderr
    assert "could not run  Ray: a deadlock fails the run (needs 2 GPUs)" in result.stdout


def test_what_is_missing_failed_or_cut_short_shows_in_its_row_and_in_the_status():
    def rows(run, needs=(), left_s=100):
        return command._attempt(command.Task("t", run, 5, needs=needs), "cuda", 1, command.time.monotonic() + left_s)

    passed, lacking = rows(lambda _: None), rows(lambda _: None, needs=("not_installed",))
    assert lacking == [("t", "could not run", "needs not_installed")]
    others = (lacking, rows(lambda _: 1 / 0), rows(lambda _: None, left_s=0))
    assert [command.exit_status([*passed, *other]) for other in others] == [0, 1, 2]
