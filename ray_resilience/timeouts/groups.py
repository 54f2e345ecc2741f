"""One timeout for every process group."""

import contextlib
from collections.abc import Mapping
from datetime import timedelta

REMEDY = "The setting that does is ResilientTorchConfig(timeout_s=...)"
WITHOUT_EFFECT = {
    "NCCL_TIMEOUT": "neither NCCL nor torch reads it",
    "TORCH_NCCL_TIMEOUT": "neither NCCL nor torch reads it",
    "DEEPSPEED_TIMEOUT": "DeepSpeed's groups take the run's timeout",
}


def apply_timeout(timeout_s: float, undo: contextlib.ExitStack) -> None:
    """Give ``timeout_s`` to every group that is made until ``undo`` closes, unless the user passes another."""
    from ray_resilience._compat.torch import groups as torch_groups  # Imports torch, which the doctor does without.

    torch_groups.set_default_timeout(timedelta(seconds=timeout_s), undo)


def no_effect_warning(setting: str, reason: str, timeout_s: float) -> str:
    return f"{setting} does nothing here: {reason}. {REMEDY}, now {timeout_s:g} s."


def ineffective_timeouts(environment: Mapping[str, str], timeout_s: float) -> list[str]:
    """Return a warning for each variable that looks like a collective timeout and is none."""
    return [
        no_effect_warning(f"{name}={environment[name]}", reason, timeout_s)
        for name, reason in WITHOUT_EFFECT.items()
        if name in environment
    ]
