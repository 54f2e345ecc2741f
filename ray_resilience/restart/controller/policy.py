"""Decides what spares import, and how many each node gets. Pure."""

import dataclasses
import math
from collections.abc import Collection, Mapping

from ray_resilience.restart.protocol import Imports

_FEWEST_IDLE_NODES = 2
_MOST_NAMED = 5


def extended(known: Imports | None, seen: Imports) -> Imports:
    """Append the modules that are new. A warm worker cannot tell how those of its spare were first imported."""
    if known is None:
        return seen
    modules, variables, have = list(known.modules), dict(known.variables), set(known.modules)
    changes: dict[str, str | None] = {}
    for place, name in enumerate(seen.modules):
        changes |= seen.variables.get(place, {})
        if name not in have:
            if changes:
                variables[len(modules)], changes = {**variables.get(len(modules), {}), **changes}, {}
            modules.append(name)
    own, head_starts = known.own | seen.own, {**known.head_starts, **seen.head_starts}
    return dataclasses.replace(seen, modules=tuple(modules), own=own, variables=variables, head_starts=head_starts)


def spares_by_node(
    running: Mapping[str, int],
    free: Mapping[str, Mapping[str, float]],
    needs: Mapping[str, float],
    warm: Collection[str],
) -> dict[str, int]:
    """Give a node a spare for each worker that it could take, up to the most that any has now.

    Args:
        running: Workers by node.
        free: The free resources of the living nodes that the run may use.
        needs: One worker's resources.
        warm: Nodes that have spares. They come first among the idle ones, of which only so many get any.
    """
    most = max(running.values(), default=0)

    def room(node_id: str) -> int:
        return int(min(most, running.get(node_id, 0) + fitting(free[node_id], needs)))

    idle = sorted((node for node in free if node not in running and room(node)), key=lambda n: (n not in warm, n))
    chosen = [*(node for node in running if node in free), *idle[: max(_FEWEST_IDLE_NODES, len(running))]]
    return {node: room(node) for node in chosen}


def fitting(free: Mapping[str, float], needs: Mapping[str, float]) -> float:
    """Return how many workers those resources are enough for."""
    fits = (math.floor(free.get(name, 0) / amount + 1e-6) for name, amount in needs.items() if amount)
    return min(fits, default=math.inf)


def describe_cold(cold: Mapping[str, str]) -> str:
    named = [f"{name} {reason}" for name, reason in cold.items() if reason]
    more = f", and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
    return "; ".join(named[:_MOST_NAMED]) + more
