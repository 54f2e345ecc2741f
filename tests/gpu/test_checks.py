"""The checks of ``make test-gpu`` as tests. A few also run on Gloo, so that their controller stays in order."""

import pytest
import torch

from tests.gpu import checks

REHEARSED = ("entries", "returns_early")
CASES = [
    *(pytest.param(check, "cpu", id=f"cpu-{check.program}") for check in checks.CHECKS if check.program in REHEARSED),
    *(pytest.param(check, "cuda", id=check.title) for check in checks.CHECKS),
]


@pytest.mark.parametrize(("check", "device"), CASES)
def test_check(check, device):
    gpus = 1 if device == "cpu" else torch.cuda.device_count()
    if device == "cuda" and gpus < check.gpus:
        pytest.skip(f"needs {check.gpus} GPUs")
    checks.run(check, device, gpus, within_s=120)
