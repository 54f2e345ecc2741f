"""The default timeouts of torch's process groups, and the libraries that pass defaults of their own."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import constants, device_mesh, distributed_c10d as c10d

from ray_resilience._compat.patches import patch

_TORCH_DEFAULTS = (constants.default_pg_timeout, constants.default_pg_nccl_timeout)


def set_default_timeout(timeout: timedelta, undo: contextlib.ExitStack) -> None:
    """Apply to every later group that is given no timeout, or only a library's default."""
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        patch(c10d, name, timeout, undo)
    init_process_group = _dropping_timeout(dist.init_process_group, _is_library_default)
    for module in (dist, c10d):
        patch(module, "init_process_group", init_process_group, undo)
    # A mesh passes on the timeout inside its backend options, which is torch's constant unless the user set it.
    for name in ("new_group", "split_group"):
        create = _dropping_timeout(getattr(device_mesh, name), lambda given: given in _TORCH_DEFAULTS)
        patch(device_mesh, name, create, undo)


def timeout_of(group: Any) -> timedelta:
    device = "cuda" if "nccl" in dist.get_backend(group) else "cpu"
    return group._get_backend(torch.device(device)).options._timeout


def all_groups() -> list[Any]:
    return list(c10d._world.pg_map)


def _dropping_timeout(original: Callable[..., Any], is_default: Callable[[timedelta], bool]) -> Callable[..., Any]:
    @functools.wraps(original)
    def create(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("timeout") is not None and is_default(kwargs["timeout"]):
            kwargs["timeout"] = None
        return original(*args, **kwargs)

    return create


def _is_library_default(timeout: timedelta) -> bool:
    # By identity: an equal value that the user passed to deepspeed.init_distributed is another object.
    if timeout is getattr(sys.modules.get("deepspeed.constants"), "default_pg_timeout", None):
        return True
    callers = set()
    frame = inspect.currentframe()
    while frame is not None:
        callers.add(frame.f_globals.get("__name__"))
        frame = frame.f_back
    if "transformers.training_args" in callers:
        return True
    return "accelerate.accelerator" in callers and timeout in (timedelta(minutes=30), timedelta(minutes=10))
