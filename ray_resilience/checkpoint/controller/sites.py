"""The disks that one attempt can reach, and how to run a function on each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.checkpoint.node.transfer import Remote
from ray_resilience.errors import CheckpointError, ResilienceError, StorageError, WorkerLostError, explain
from ray_resilience.threads import map_in_parallel

_PARALLEL_CALLS = 256


@dataclass(eq=False)
class Site:
    """One disk.

    Attributes:
        ranks: The ranks that write to it. A spare, where only an earlier attempt ran, has none.
        run: Runs a function there, and raises ``WorkerLostError`` after ``timeout_s``.
        patience_s: How long a job that moves no data may take.
    """

    disk: Disk
    ranks: tuple[int, ...]
    remote: Remote
    run: Callable[..., Any]
    patience_s: float
    dropped: bool = False


def on_each(sites: Sequence[Site], function: Callable[..., Any], *args: Any, extra_s: float = 0) -> dict[Site, Any]:
    """Run ``function(disk, *args)`` at every site at once."""
    return on_these(dict.fromkeys(sites, args), function, extra_s)


def on_these(
    arguments: Mapping[Site, tuple[Any, ...]], function: Callable[..., Any], extra_s: float = 0
) -> dict[Site, Any]:
    """Run ``function(disk, *arguments[site])`` at those sites at once.

    A spare is often the node that has just failed. If it fails here, it is left out from then on.
    """

    def run(site: Site) -> Any:
        try:
            if not site.dropped:
                return site.run(function, site.disk, *arguments[site], timeout_s=site.patience_s + extra_s)
        except Exception as error:
            if not site.ranks and not isinstance(error, StorageError):
                site.dropped = True
            elif isinstance(error, WorkerLostError):
                raise
            else:
                kind = type(error) if isinstance(error, ResilienceError) else CheckpointError
                raise kind(f"On {site.remote.who}: {explain(error)}") from error
        return None

    results = map_in_parallel(run, arguments, _PARALLEL_CALLS)
    return {site: result for site, result in zip(arguments, results, strict=True) if not site.dropped}
