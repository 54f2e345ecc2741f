"""Lets a process without a GPU or a rank see when an import asks torch about either, or changes torch's settings."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import distributed_c10d

from ray_resilience._compat.patches import patch

# It only asks whether there is any, to choose its accelerator.
_MAY_COUNT = "deepspeed.accelerator.real_accelerator"


def tensor_defaults() -> str:
    """What a new tensor is like."""
    mode = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return f"{torch.get_default_dtype()} {mode and mode.device}"


def settings() -> dict[str, object]:
    """Return by name those that change a result."""
    bindings: Any = torch._C
    return {
        "default dtype or device": tensor_defaults(),
        "matmul precision": bindings._get_fp32_precision_getter("cuda", "matmul"),
        "convolution precision": bindings._get_fp32_precision_getter("cuda", "conv"),
        "cuDNN settings": (bindings._get_cudnn_benchmark(), bindings._get_cudnn_deterministic()),
        "determinism": torch.are_deterministic_algorithms_enabled(),
        "thread count": torch.get_num_threads(),
    }


def watch(has_cuda: bool, note: Callable[[str], None], undo: contextlib.ExitStack) -> None:
    """Have ``torch.cuda.is_available()`` say ``has_cuda`` without starting CUDA. Tell ``note`` of other questions.

    The patches are below the public functions, which a module may keep for itself.
    """

    def device_count() -> int:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name == "device_count":
            frame = frame.f_back
        if frame.f_code.co_name != "is_available" and frame.f_globals.get("__name__") != _MAY_COUNT:
            note("counts the GPUs")
        return int(has_cuda)

    def start_cuda() -> None:
        note("starts CUDA")
        raise RuntimeError("A spare process has no GPU yet.")

    replacements = (
        (torch._C, "_cuda_getDeviceCount", device_count),
        (torch.cuda, "_device_count_nvml", device_count),
        (torch.cuda, "_device_count_amdsmi", device_count),
        (torch._C, "_cuda_init", start_cuda),
    )
    for owner, name, replacement in replacements:
        if hasattr(owner, name):
            patch(owner, name, replacement, undo)

    default_group: Any = vars(distributed_c10d._World)["default_pg"]

    def get_default_group(world: Any) -> Any:
        # These libraries take group.WORLD as a default argument, where None means the same.
        asker = sys._getframe(2)
        is_default = sys._getframe(1).f_code.co_name == "WORLD" and not asker.f_code.co_flags & inspect.CO_OPTIMIZED
        if not (is_default and asker.f_globals.get("__name__", "").startswith(("torch.", "deepspeed."))):
            note("asks for the process group")
        return default_group.fget(world)

    patch(distributed_c10d._World, "default_pg", property(get_default_group, default_group.fset), undo)
