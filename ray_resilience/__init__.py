"""Make a Ray Train job finish with the right weights, or say which rank failed and why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_resilience.checkpoint.checkpointer import Checkpointer as Checkpointer
    from ray_resilience.checkpoint.state.entries import PerRank as PerRank
    from ray_resilience.checkpoint.state.entries import RngState as RngState
    from ray_resilience.config import ResilientTorchConfig as ResilientTorchConfig
    from ray_resilience.devices.plain import placement_group as placement_group
    from ray_resilience.errors import ResilienceError as ResilienceError
    from ray_resilience.loader.protect import DataLoader as DataLoader
    from ray_resilience.loader.protect import protect_loader as protect_loader

_EXPORTS = {
    "Checkpointer": "checkpoint.checkpointer",
    "DataLoader": "loader.protect",
    "PerRank": "checkpoint.state.entries",
    "RngState": "checkpoint.state.entries",
    "ResilienceError": "errors",
    "ResilientTorchConfig": "config",
    "placement_group": "devices.plain",
    "protect_loader": "loader.protect",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ray_resilience._compat import versions

    with versions.relying_on("ray", "torch"):
        globals()[name] = getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
