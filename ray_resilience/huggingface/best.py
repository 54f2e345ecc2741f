"""The best model: ranks agree on its step, fetch it, load it together and compare the result."""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray_resilience._compat.transformers import trainer as hf_trainer
from ray_resilience.checkpoint.format.manifest import FILES_FOLDER, Manifest
from ray_resilience.checkpoint.format.rank_commit import RankCommit
from ray_resilience.checkpoint.worker.session import Session
from ray_resilience.errors import CheckpointError, DamagedCheckpointError
from ray_resilience.huggingface import replicas, resume
from ray_resilience.log import logger

_OPTIMIZER_FILES = re.compile(r"optimizer(\.pt|\.bin|_\d+/.*)")
_WEIGHT_FILES = ("model.safetensors*", "pytorch_model*", "adapter_model.*", "global_step*")


def _require_weights(folder: Path) -> None:
    """Given a folder without them, the Trainer would only log a warning and keep the last weights."""
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
        raise DamagedCheckpointError("the checkpoint has no file of weights")


class BestModel:
    """Tracks where the best step's checkpoint is: in this run by name, or outside it by path."""

    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._step: int | None = None
        self._name: str | None = None
        self._outside: str | None = None

    def recall(self, own: Manifest | None, resumed_folder: str | None) -> None:
        """At the start of training, take over the best checkpoint of whatever was resumed."""
        self._step, self._name, self._outside = self._trainer.state.best_global_step, None, None
        if self._step is None:
            return
        self._insist_on_loading()
        if own is not None:
            self._step, self._name, self._outside = own.info.get("best_step"), own.best, own.info.get("best_outside")
        else:
            found = self._search(resumed_folder) if self._session.worker.rank == 0 else None
            self._name, self._outside = self._session.rpc.gather("finding the best checkpoint", found)[0]
        if not self._is_known() and self._trainer.args.load_best_model_at_end and self._session.worker.rank == 0:
            logger.warning(
                "The checkpoint of the best step so far, %d, is nowhere to be found. "
                "Unless a later step beats it, load_best_model_at_end will fail.",
                self._trainer.state.best_global_step,
            )

    def judge(self, original: Callable[..., bool], metrics: dict[str, float], *args: Any, **kwargs: Any) -> bool:
        """Decide by rank 0's metrics, and save a new best even if its step is not one at which saves are due."""
        worker = self._session.worker
        if self._trainer.args.metric_for_best_model is not None:
            metrics = self._session.rpc.gather("Trainer's evaluation", metrics if worker.rank == 0 else None)[0]
        is_best = original(metrics, *args, **kwargs)
        if is_best and self._trainer.args.save_strategy == "best":  # Before 5.4 the Trainer forgets the step.
            self._trainer.state.best_global_step = self._trainer.state.global_step
        if is_best and self._trainer.args.load_best_model_at_end:
            self._trainer.control.should_save = True
            self._insist_on_loading()
        return is_best

    def note_save(self, commit: RankCommit) -> None:
        state = self._trainer.state
        if state.best_global_step == state.global_step:
            self._step, self._name, self._outside = state.global_step, commit.name, None
            state.best_model_checkpoint = str(self._session.disk.files_of(commit.name))
        commit.best = self._name
        commit.info.update(best_step=self._step, best_outside=self._outside)

    def fetch(self) -> None:
        """Before the Trainer loads it: point every rank at a verified local copy, or raise on all."""
        state = self._trainer.state
        if not self._trainer.args.load_best_model_at_end or state.best_global_step is None:
            return
        try:
            folder = self._local_copy()
            self._session.rpc.everywhere("looking for its weights", lambda: _require_weights(folder))
            state.best_model_checkpoint = str(folder)
        except DamagedCheckpointError as error:
            raise CheckpointError(
                f"The best model, of step {state.best_global_step}, cannot be loaded: {error}. Put its checkpoint "
                "back and run again, or set load_best_model_at_end=False to finish with the last weights."
            ) from error

    def load(self, original: Callable[[], None]) -> None:
        trainer, worker = self._trainer, self._session.worker
        with replicas.staying_equal(trainer.model, trainer.args.device, worker):
            self._session.rpc.everywhere("loading the best model", original)
        if worker.rank == 0:
            logger.info("Every rank has loaded the best model, of step %d.", trainer.state.best_global_step)

    def _insist_on_loading(self) -> None:
        """A rank that knows of no folder would keep its last weights. ``fetch`` puts the real folder here."""
        args, state = self._trainer.args, self._trainer.state
        if args.load_best_model_at_end and state.best_global_step is not None and state.best_model_checkpoint is None:
            state.best_model_checkpoint = str(Path(args.output_dir, f"checkpoint-{state.best_global_step}"))

    def _is_known(self) -> bool:
        return self._step == self._trainer.state.best_global_step and bool(self._name or self._outside)

    def _local_copy(self) -> Path:
        if not self._is_known():
            raise DamagedCheckpointError("its checkpoint is neither in this run nor beside the one that was resumed")
        if self._name is None:
            return self._session.rpc.everywhere("reading the best checkpoint", self._checked_outside)
        manifest = self._session.find(self._name)
        paths = {entry.path for entry in manifest.files if not _OPTIMIZER_FILES.fullmatch(entry.path)}
        if self._session.worker.rank != 0:
            paths -= resume.second_copy_of_weights(self._trainer, paths)
        unread = resume.unread_files(self._trainer, self._session, paths)
        return self._session.fetch(manifest, only=paths, placeholders=unread, pin=True)

    def _checked_outside(self) -> Path:
        folder = Path(self._outside or "")
        if resume.step_in(folder) != self._step:
            raise DamagedCheckpointError(f"{folder} does not hold it")
        resume.verify_outside_folder(folder, self._session)
        return folder

    def _search(self, resumed_folder: str | None) -> tuple[str | None, str | None]:
        """Look among what Ray's own callback stored in this run, then around the folder that the user named."""
        for name, metrics in self._session.foreign().items():
            if metrics.get("step", self._step) == self._step and self._stored_step(name) == self._step:
                return name, None
        if resumed_folder is None:
            return None, None
        folder = Path(resumed_folder).absolute()
        candidates = [folder, folder.with_name(f"checkpoint-{self._step}")]
        if recorded := resume.state_in(folder).get("best_model_checkpoint"):
            candidates.append(Path(recorded).absolute())
        if (manifest := resume.manifest_beside(folder)) and manifest.best:
            candidates.insert(0, folder.parent.parent / manifest.best / FILES_FOLDER)
        return None, next((str(path) for path in candidates if resume.step_in(path) == self._step), None)

    def _stored_step(self, name: str) -> int | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            content = self._session.worker.store.read(f"{name}/{FILES_FOLDER}/{hf_trainer.STATE_FILE}", at_most=1 << 30)
            return json.loads(content).get("global_step")
        return None
