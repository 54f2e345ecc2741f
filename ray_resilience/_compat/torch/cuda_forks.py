"""Whether a fork of this process could still use CUDA."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

import torch

from ray_resilience._compat.torch import cuda_queries

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


@contextlib.contextmanager
def asking_nvml_instead() -> Iterator[None]:
    """Have ``torch.cuda.is_available()`` answer without starting CUDA, where NVML can tell."""
    before, os.environ[_ASK_NVML] = os.environ.get(_ASK_NVML), "1"
    try:
        yield
    finally:
        os.environ.pop(_ASK_NVML, None)
        os.environ.update({} if before is None else {_ASK_NVML: before})


def has_started_here() -> bool:
    """Through torch or any other library. Until the driver has been started, it refuses to count its devices."""
    driver = cuda_queries.loaded_driver()
    return torch.cuda.is_initialized() or (
        driver is not None and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
    )


def is_poisoned_fork() -> bool:
    """In a forked child: would torch refuse to use a GPU? It marks the fork on a machine without one too."""
    bindings: Any = torch._C
    return bool(torch.cuda._is_in_bad_fork() and bindings._cuda_getDeviceCount() > 0)
