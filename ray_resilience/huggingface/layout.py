"""What the Trainer's checkpoint folders hold, with and without DeepSpeed."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from ray_resilience._compat.transformers import deepspeed_files, trainer as hf_trainer
from ray_resilience.attempt import WorkerAttempt
from ray_resilience.errors import CheckpointError
from ray_resilience.huggingface import record
from ray_resilience.integrations.framework import Framework, Selection

_OPTIMIZER_FILES = re.compile(r"optimizer(\.pt|\.bin|_\d+/.*)")
_WEIGHT_FILES = ("model.safetensors*", "pytorch_model*", "adapter_model.*", "*/adapter_model.*", "global_step*")


class TrainerLayout(Framework):
    state_file = hf_trainer.STATE_FILE
    trainer = "Trainer"
    resume_argument = "resume_from_checkpoint"
    load_best_argument = "load_best_model_at_end"
    why_not_resumed = "ResilienceCallback alone cannot resume."
    how_to_resume = (
        "Use prepare_trainer(trainer), or call trainer.train(resume_from_checkpoint=Checkpointer().latest())."
    )

    def __init__(self, trainer: Any, worker: WorkerAttempt) -> None:
        self._trainer, self._rank, self._world_size = trainer, worker.rank, worker.world_size

    def folder_named_by(self, given: Any) -> str | os.PathLike[str] | None:
        """Read ``resume_from_checkpoint`` as the Trainer does."""
        if given is None or given is False:
            return None
        output_dir = self._trainer.args.output_dir
        found = (os.path.isdir(output_dir) and get_last_checkpoint(output_dir)) if given is True else given
        if not isinstance(found, str | os.PathLike):
            raise CheckpointError(f"resume_from_checkpoint={given!r} names no folder. Pass the path of a checkpoint.")
        return found

    def step_of(self, state: bytes) -> int | None:
        return _parsed(state).get("global_step")

    def obstacle_to_resuming(self, paths: Collection[str], saved_by: int | None) -> str | None:
        config, shards = deepspeed_files.config_of(self._trainer), deepspeed_files.optimizer_shards(paths)
        then, now = saved_by or shards, self._world_size
        if config is None or not shards or then == now or deepspeed_files.can_reshard(config):
            return None
        return (
            f"holds ZeRO shards for {then} workers, and ZeRO cannot resume with {now}. "
            f"Set ScalingConfig(num_workers={then}), or start a new run from its weights with from_pretrained."
        )

    def needed_to_resume(self, paths: set[str]) -> Selection:
        return self._selection(paths - self._second_copy_of_weights(paths))

    def needed_for_weights(self, paths: set[str]) -> Selection:
        paths = {path for path in paths if not _OPTIMIZER_FILES.fullmatch(path)}
        return self._selection(paths if self._rank == 0 else paths - self._second_copy_of_weights(paths))

    def has_weights(self, folder: Path) -> bool:
        """Given a folder without them, the Trainer would only log a warning and keep the last weights."""
        return any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)

    def places_of_best(self, resumed_folder: Path, step: int) -> list[Path]:
        try:
            recorded = _parsed((resumed_folder / self.state_file).read_bytes()).get("best_model_checkpoint")
        except OSError:
            recorded = None
        return [resumed_folder.with_name(f"checkpoint-{step}"), *([Path(recorded).absolute()] if recorded else [])]

    def _second_copy_of_weights(self, paths: set[str]) -> set[str]:
        """DeepSpeed loads its own files, and not those for ``from_pretrained``."""
        return {path for path in paths if self._trainer.is_deepspeed_enabled and path.endswith(".safetensors")}

    def _selection(self, paths: set[str]) -> Selection:
        paths = {path for path in paths if not record.is_another_ranks(path, self._rank)}
        if (config := deepspeed_files.config_of(self._trainer)) is None:
            return Selection(paths)
        return Selection(paths, deepspeed_files.unread_shards(config, paths, self._rank, self._world_size))


def _parsed(state: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(state))
    except (ValueError, TypeError):
        return {}
