"""DeepSpeed's checkpoint layout, and its configuration as the Trainer holds it."""

import re
from collections.abc import Collection
from typing import Any

_SHARD = re.compile(r"global_step\d+/(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_(optim|model)_states\.pt")


def config_of(trainer: Any) -> dict[str, Any] | None:
    return trainer.accelerator.state.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else None


def optimizer_shards(paths: Collection[str]) -> int:
    return sum(match[3] == "optim" for path in paths if (match := _SHARD.fullmatch(path)))


def can_reshard(config: dict[str, Any]) -> bool:
    return bool(config.get("checkpoint", {}).get("load_universal"))


def unread_shards(config: dict[str, Any], paths: Collection[str], rank: int, world_size: int) -> set[str]:
    """Return the other ranks' shards. DeepSpeed wants them to exist, and does not open them."""
    shards = {path: match for path in paths if (match := _SHARD.fullmatch(path))}
    one_per_rank = optimizer_shards(paths) == world_size and all(int(match[2]) == 0 for match in shards.values())
    if not one_per_rank or can_reshard(config) or config.get("zero_optimization", {}).get("elastic_checkpoint"):
        return set()
    return {path for path, match in shards.items() if int(match[1]) != rank}
