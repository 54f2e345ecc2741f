"""The disks that one attempt can reach, and how to run a function on each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.checkpoint.node.transfer import Remote
from ray_resilience.errors import ResilienceError, WorkerLostError
from ray_resilience.threads import map_in_parallel

_PARALLEL_CALLS = 256


@dataclass(frozen=True, eq=False)
class Site:
    """One disk.

    Attributes:
        ranks: The ranks that write to it. A spare, where only an earlier attempt ran, has none.
        run: Runs a function there, for as long as it takes.
    """

    disk: Disk
    ranks: tuple[int, ...]
    remote: Remote
    run: Callable[..., Any]


def on_each(sites: Sequence[Site], function: Callable[..., Any], *args: Any) -> dict[Site, Any]:
    """Run ``function(disk, *args)`` at every site at once."""
    return on_these(dict.fromkeys(sites, args), function)


def on_these(arguments: Mapping[Site, tuple[Any, ...]], function: Callable[..., Any]) -> dict[Site, Any]:
    """Run ``function(disk, *arguments[site])`` at those sites at once. A spare that has gone is left out."""
    gone = object()

    def run(site: Site) -> Any:
        try:
            return site.run(function, site.disk, *arguments[site])
        except WorkerLostError:
            if site.ranks:
                raise
            return gone
        except ResilienceError as error:
            raise type(error)(f"On {site.remote.who}: {error}") from error

    results = map_in_parallel(run, arguments, _PARALLEL_CALLS)
    return {site: result for site, result in zip(arguments, results, strict=True) if result is not gone}
