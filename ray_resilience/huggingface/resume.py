"""Finds the folder that the Trainer resumes from, the same on every rank."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from ray_resilience._compat.transformers import deepspeed_files, trainer as hf_trainer
from ray_resilience.checkpoint.format import manifest as manifests, names
from ray_resilience.checkpoint.format.manifest import FILES_FOLDER, MANIFEST_FILE, Manifest
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.checkpoint.worker.session import Session
from ray_resilience.errors import CheckpointError


def fetch_newest(trainer: Any, session: Session) -> str | None:
    def fetch(manifest: Manifest) -> Path:
        paths = {entry.path for entry in manifest.files}
        if hf_trainer.STATE_FILE not in paths:
            raise CheckpointError(
                f"This run's newest checkpoint, {manifest.name}, was not saved by a Trainer. "
                "Choose a new RunConfig(name=...)."
            )
        saved_by = manifest.world_size if names.is_ours(manifest.name) else None
        _require_same_zero_size(trainer, manifest.name, paths, session.worker.world_size, saved_by)
        paths -= second_copy_of_weights(trainer, paths)
        return session.fetch(manifest, only=paths, placeholders=unread_files(trainer, session, paths))

    found = session.newest_good(fetch)
    return None if found is None else str(found[1])


def second_copy_of_weights(trainer: Any, paths: Collection[str]) -> set[str]:
    """DeepSpeed loads its own files, and not those for ``from_pretrained``."""
    return {path for path in paths if trainer.is_deepspeed_enabled and path.endswith(".safetensors")}


def unread_files(trainer: Any, session: Session, paths: Collection[str]) -> set[str]:
    config, worker = deepspeed_files.config_of(trainer), session.worker
    return set() if config is None else deepspeed_files.unread_shards(config, paths, worker.rank, worker.world_size)


def checked_explicit(trainer: Any, session: Session, given: Any) -> str | None:
    """Check the user's ``resume_from_checkpoint`` on every rank."""

    def check() -> str | None:
        if given is None or given is False:
            return None
        output_dir = trainer.args.output_dir
        found = (os.path.isdir(output_dir) and get_last_checkpoint(output_dir)) if given is True else given
        if not isinstance(found, str | os.PathLike):
            raise CheckpointError(f"resume_from_checkpoint={given!r} names no folder. Pass the path of a checkpoint.")
        folder = Path(found)
        if step_in(folder) is None and step_in(folder / FILES_FOLDER) is not None:
            folder /= FILES_FOLDER
        if step_in(folder) is None:
            raise CheckpointError(
                f"{folder} has no {hf_trainer.STATE_FILE}. Put the checkpoint where all nodes see it."
            )
        manifest = verify_outside_folder(folder, session)
        paths = [path.relative_to(folder).as_posix() for path in folder.glob("*/*")]
        saved_by = manifest.world_size if manifest else None
        _require_same_zero_size(trainer, str(folder), paths, session.worker.world_size, saved_by)
        return str(folder)

    return session.rpc.everywhere("reading resume_from_checkpoint", check)


def verify_outside_folder(folder: Path, session: Session) -> Manifest | None:
    """If another run of this library stored the folder, verify this rank's share of its files."""
    manifest = manifest_beside(folder)
    if manifest is not None and session.disk.root not in folder.parents:
        outside = Disk(folder.parent.parent)
        for entry in manifest.files[session.worker.rank :: session.worker.world_size]:
            outside.verify(manifest.name, entry)
    return manifest


def manifest_beside(folder: Path) -> Manifest | None:
    path = folder.with_name(MANIFEST_FILE) if folder.name == FILES_FOLDER else None
    return manifests.parse(path.parent.name, path.read_bytes()) if path and path.is_file() else None


def state_in(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / hf_trainer.STATE_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def step_in(folder: Path) -> int | None:
    return state_in(folder).get("global_step")


def _require_same_zero_size(trainer: Any, name: str, paths: Collection[str], now: int, saved_by: int | None) -> None:
    config, shards = deepspeed_files.config_of(trainer), deepspeed_files.optimizer_shards(paths)
    if config is not None and shards and (saved_by or shards) != now and not deepspeed_files.can_reshard(config):
        raise CheckpointError(
            f"{name} holds ZeRO shards for {saved_by or shards} workers, and ZeRO cannot resume with {now}. "
            f"Set ScalingConfig(num_workers={saved_by or shards}), or start a new run from its weights with "
            "from_pretrained."
        )
