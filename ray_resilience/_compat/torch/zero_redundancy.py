"""Each rank's own part of a ``ZeroRedundancyOptimizer``, whose ``state_dict`` needs all parts gathered first."""

import sys
from collections.abc import Callable
from typing import Any

from ray_resilience.errors import CheckpointError

_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"


def accessors(subject: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """Return None for anything else, and with ``overlap_with_ddp``, where the part is no optimizer."""
    module = sys.modules.get(_MODULE)
    if module is None or not isinstance(subject, module.ZeroRedundancyOptimizer) or subject._overlap_with_ddp:
        return None

    def get() -> dict[str, Any]:
        # A scheduler writes to the whole's groups, and they reach the part only at the next step.
        groups = [{name: value for name, value in each.items() if name != "params"} for each in subject.param_groups]
        return {"part": subject.optim.state_dict(), "groups": groups, "parts": subject.world_size}

    def put(state: dict[str, Any]) -> None:
        if "part" not in state:  # Consolidated on every rank, as earlier releases needed it.
            return subject.load_state_dict(state)
        if state["parts"] != subject.world_size:
            raise CheckpointError(
                f"A ZeroRedundancyOptimizer was saved in {state['parts']} parts, and cannot be loaded into "
                f"{subject.world_size}. Resume with as many workers as before, or put it into PerRank to go on with a "
                "fresh one."
            )
        subject.optim.load_state_dict(state["part"])
        for group, saved in zip(subject.param_groups, state["groups"], strict=True):
            group.update(saved)

    return get, put
