"""Everything that is attached to one Trainer, in the order in which ``train()`` meets it."""

from collections.abc import Callable
from typing import Any

from ray_resilience import events
from ray_resilience._compat.transformers import trainer as hf_trainer
from ray_resilience.checkpoint.format import names
from ray_resilience.checkpoint.format.manifest import Manifest
from ray_resilience.checkpoint.worker import session
from ray_resilience.errors import AgreementError, CheckpointError
from ray_resilience.huggingface import checks, resume
from ray_resilience.huggingface.best import BestModel
from ray_resilience.huggingface.preempted import PreemptionSaver
from ray_resilience.huggingface.saving import Saver
from ray_resilience.log import logger, warn_once

_series_is_trained = False


def guard_of(trainer: Any) -> "TrainerGuard":
    if not hasattr(trainer, "resilience_guard"):
        trainer.resilience_guard = TrainerGuard(trainer)
    return trainer.resilience_guard


class TrainerGuard:
    def __init__(self, trainer: Any) -> None:
        self.resumes_by_itself = False
        self._trainer = trainer
        self._session = session.current()
        self._already_finished = self._has_just_resumed = False
        worker = self._session.worker
        checks.require_one_model(trainer.args, worker)
        for warning in checks.remove_rays_callback(trainer) + checks.warnings_for(trainer, worker):
            if worker.rank == 0:
                warn_once(warning)
        self._move_on_from_trained_series()
        self._best = BestModel(trainer, self._session)
        self._preemption = PreemptionSaver(trainer, self._session)
        self._saver = Saver(trainer, self._session, self._best)
        hf_trainer.silence_missing_best_warning()
        hf_trainer.divert_last_rotation(trainer, str(self._session.disk.root / ".nothing"))
        hf_trainer.keep_tied_weights_tied(trainer)
        wrappers: dict[str, Callable[..., Any]] = {
            "train": self._train,
            "batches": self._batches,
            "evaluate_and_save": self._evaluate_and_save,
            "judge": self._best.judge,
            "save": self._saver.save,
            "load_best": self._load_best,
        }
        for step, wrapper in wrappers.items():
            hf_trainer.wrap(trainer, step, wrapper)

    def begin(self, resumed_folder: str | None) -> None:
        """The Trainer has loaded whatever it resumes from."""
        state, worker = self._trainer.state, self._session.worker
        steps = self._session.rpc.gather("Trainer.train()", state.global_step)
        if other := next((rank for rank, step in enumerate(steps) if step != steps[0]), None):
            raise AgreementError(
                f"Rank {other} would start at step {steps[other]} and rank 0 at step {steps[0]}. "
                "Give every rank the same resume_from_checkpoint, or use prepare_trainer."
            )
        newest = self._session.newest()
        own = newest if newest is not None and names.is_ours(newest.name) and newest.step == steps[0] else None
        if newest is not None and own is None and self._is_from_an_earlier_attempt(newest):
            self._object_to_lost_progress(newest, resumed_folder)
        self._best.recall(own, resumed_folder)
        # An early stop holds for a retry. Whoever launches the run again wants it to go on.
        stopped = own is not None and own.info.get("stopped_in_launch") == self._session.launch
        self._already_finished = steps[0] > 0 and (stopped or steps[0] >= state.max_steps)
        self._has_just_resumed = steps[0] > 0
        events.note("training", step=steps[0])
        if resumed_folder is not None and worker.rank == 0:
            logger.info("Resuming at step %d.", steps[0])

    def after_step(self) -> None:
        self._session.raise_background_failure()
        self._preemption.after_step()

    def before_step(self) -> None:
        self._preemption.before_step()

    def end(self) -> None:
        global _series_is_trained
        _series_is_trained = True
        hf_trainer.silence_empty_epoch_warning(False)

    def _train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._move_on_from_trained_series()
        folder = resume.fetch_newest(self._trainer, self._session) if self.resumes_by_itself else None
        folder = folder or resume.checked_explicit(self._trainer, self._session, resume_from_checkpoint)
        return train(folder, *args, **kwargs)

    def _batches(self, next_batches: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Resumed from its last step in mid-epoch, the Trainer would take one step more.
        if self._already_finished:
            self._trainer.control.should_training_stop = True
            hf_trainer.silence_empty_epoch_warning(True)
            return [], None
        if self._has_just_resumed:
            self._has_just_resumed = False
            hf_trainer.shuffle_for_this_epoch(self._trainer)
        return next_batches(*args, **kwargs)

    def _evaluate_and_save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._already_finished:
            self._saver.evaluate_and_save(original, *args, **kwargs)

    def _load_best(self, original: Callable[[], None]) -> None:
        self.end()  # Also if the best model turns out to be lost.
        self._best.fetch()
        self._best.load(original)

    def _move_on_from_trained_series(self) -> None:
        global _series_is_trained
        self._session.series += _series_is_trained
        _series_is_trained = False

    def _is_from_an_earlier_attempt(self, checkpoint: Manifest) -> bool:
        if not names.is_ours(checkpoint.name):
            return any(entry.path == hf_trainer.STATE_FILE for entry in checkpoint.files)
        position = names.position_of(checkpoint.name)
        return (position.launch, position.attempt) != (self._session.launch, self._session.attempt)

    def _object_to_lost_progress(self, newest: Manifest, resumed_folder: str | None) -> None:
        remedy = "Use prepare_trainer(trainer), or call trainer.train(resume_from_checkpoint=Checkpointer().latest())."
        if self._trainer.state.global_step == 0:
            raise CheckpointError(
                f"The Trainer is starting again at step 0, although this run has {newest.name}. "
                f"ResilienceCallback alone cannot resume. {remedy}"
            )
        if names.is_ours(newest.name) and self._session.worker.rank == 0:
            logger.warning("The Trainer resumed from %s, not from %s. %s", resumed_folder, newest.name, remedy)
