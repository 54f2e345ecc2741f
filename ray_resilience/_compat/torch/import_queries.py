"""Lets a process without a GPU or a rank see when an import asks torch about either."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import distributed_c10d

from ray_resilience._compat.patches import patch


def watch(has_cuda: bool, note: Callable[[str], None], undo: contextlib.ExitStack) -> None:
    """Have ``torch.cuda.is_available()`` say ``has_cuda`` without starting CUDA. Tell ``note`` of other questions.

    The patches are below the public functions, which a module may keep for itself.
    """

    def device_count() -> int:
        if sys._getframe(1).f_code.co_name != "is_available":
            note("counts the GPUs")
        return int(has_cuda)

    def start_cuda() -> None:
        note("starts CUDA")
        raise RuntimeError("A spare process has no GPU yet.")

    for name, replacement in (("_cuda_getDeviceCount", device_count), ("_cuda_init", start_cuda)):
        if hasattr(torch._C, name):
            patch(torch._C, name, replacement, undo)

    default_group: Any = vars(distributed_c10d._World)["default_pg"]

    def get_default_group(world: Any) -> Any:
        # These libraries take group.WORLD as a default argument, where None means the same.
        asker = sys._getframe(2)
        is_default = sys._getframe(1).f_code.co_name == "WORLD" and not asker.f_code.co_flags & inspect.CO_OPTIMIZED
        if not (is_default and asker.f_globals.get("__name__", "").startswith(("torch.", "deepspeed."))):
            note("asks for the process group")
        return default_group.fget(world)

    patch(distributed_c10d._World, "default_pg", property(get_default_group, default_group.fset), undo)
