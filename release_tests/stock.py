"""Stock Ray as a careful user writes it: every node's files reported, ASYNC upload, and resume code."""

import os
import tempfile
from pathlib import Path
from typing import Any

import ray.train
import torch
from ray.train.torch import TorchConfig

TIMEOUT_S = 120


def config_for(plugin: bool, timeout_s: int = TIMEOUT_S, backend: str | None = None) -> dict[str, Any]:
    """Return the options of ``Job.fit`` for one side. Both get the same timeout."""
    if plugin:
        return {"timeout_s": timeout_s, "backend": backend}
    os.environ.pop("RAY_TRAIN_CALLBACKS", None)  # Left by an earlier fit(), it would have stock import the plugin.
    return {"torch_config": TorchConfig(backend, timeout_s=timeout_s)}


def scratch_folder() -> str:
    return tempfile.mkdtemp(prefix="stock-", dir=os.environ["NODE_DISK"])


def report(folder: str | Path | None, delete: bool = True) -> None:
    ray.train.report(
        {},
        ray.train.Checkpoint.from_directory(folder) if folder else None,
        checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
        delete_local_checkpoint_after_upload=delete,
    )


def download() -> str | None:
    # as_directory() would let nodes that share this machine's /tmp share one download.
    checkpoint = ray.train.get_checkpoint()
    return checkpoint and checkpoint.to_directory(scratch_folder())


def save(state: Any) -> None:
    """For state that is the same on all ranks."""
    folder = scratch_folder() if torch.distributed.get_rank() == 0 else None
    if folder:
        torch.save(state, f"{folder}/state.pt")
    report(folder)


def load() -> Any:
    folder = download()
    return folder and torch.load(f"{folder}/state.pt", mmap=True)


def train(trainer: Any, resume: bool = True) -> None:
    """The counterpart of ``prepare_trainer(trainer).train()``."""
    import transformers

    class Report(transformers.TrainerCallback):
        def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            torch.distributed.barrier()  # The node's other ranks may still be writing.
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            is_first_on_node = ray.train.get_context().get_local_rank() == 0
            report(folder if is_first_on_node else None, delete=not args.load_best_model_at_end)

    # The Trainer's rotation would remove folders that are still uploading.
    trainer.args.save_on_each_node, trainer.args.save_total_limit = True, None
    trainer.add_callback(Report())
    trainer.train(resume_from_checkpoint=download() if resume else None)
