"""This worker's run: its settings, its rank, the storage and the channel to the controller."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ray_resilience.errors import ConfigError
from ray_resilience.settings import Settings

if TYPE_CHECKING:
    from ray_resilience.rpc import RpcClient
    from ray_resilience.storage import Store


@dataclass
class WorkerContext:
    """Filled by the backend before the training function starts."""

    settings: Settings
    rank: int
    world_size: int
    who: str
    store: "Store"
    rpc: "RpcClient"
    reports_so_far: Callable[[], int]
    on_return: list[Callable[[], None]] = field(default_factory=list)
    """What must finish after the training function returns and before the worker reports success."""
    on_raise: list[Callable[[], None]] = field(default_factory=list)
    """What must finish after it raises and before Ray hears of that, and ends every worker."""


_current: WorkerContext | None = None


def install(context: WorkerContext) -> None:
    global _current
    _current = context


def current_or_none() -> WorkerContext | None:
    return _current


def current() -> WorkerContext:
    if _current is None:
        raise ConfigError(
            "This works only inside the training function of a run that was started with "
            "TorchTrainer(..., torch_config=ray_resilience.ResilientTorchConfig())."
        )
    return _current
