"""What runs on the driver while ``fit()`` starts: adds the controller's callback, and gathers what it takes along."""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass

from ray_resilience._compat.ray import gpus as ray_gpus, train as ray_train
from ray_resilience.settings import Settings
from ray_resilience.timeouts import nccl

_CALLBACK = "ray_resilience.runtime.controller.callback.ResilienceControllerCallback"

# Passes from the config to the callback that the same fit() builds next, with no arguments.
_about_to_start: ContextVar[Settings | None] = ContextVar("about_to_start", default=None)


@dataclass(frozen=True)
class Launch:
    """What only the driver knows of a run. ``gpu_mask`` is a ``CUDA_VISIBLE_DEVICES`` that the user exported."""

    settings: Settings
    environment: Mapping[str, str]
    gpu_mask: str | None


def announce(settings: Settings) -> None:
    """Just before ``fit()`` builds its callbacks."""
    ray_train.register_callback(_CALLBACK)
    _about_to_start.set(settings)


def take_launch() -> Launch | None:
    """Return what was announced, once. Another config's ``fit()`` gets None."""
    if (settings := _about_to_start.get()) is None:
        return None
    _about_to_start.set(None)
    environment = nccl.settings_in(os.environ)
    if "DEEPSPEED_TIMEOUT" in os.environ:
        environment["DEEPSPEED_TIMEOUT"] = os.environ["DEEPSPEED_TIMEOUT"]
    return Launch(settings, environment, ray_gpus.mask_that_the_user_exported())
