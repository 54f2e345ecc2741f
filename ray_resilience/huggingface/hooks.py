"""Translates one Trainer's steps into calls of a ``Training``, in the order in which ``train()`` meets them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray_resilience import attempt
from ray_resilience._compat.transformers import trainer as hf_trainer
from ray_resilience.checkpoint.worker.session import Session
from ray_resilience.huggingface import checks
from ray_resilience.huggingface.layout import TrainerLayout
from ray_resilience.huggingface.saving import Saver
from ray_resilience.integrations.training import Training
from ray_resilience.log import warn_once


def hooks_of(trainer: Any) -> "TrainerHooks":
    if not hasattr(trainer, "resilience_hooks"):
        trainer.resilience_hooks = TrainerHooks(trainer, attempt.current())
    return trainer.resilience_hooks


class TrainerHooks:
    def __init__(self, trainer: Any, worker: attempt.WorkerAttempt) -> None:
        self.resumes_by_itself = False
        self._trainer, self._layout = trainer, TrainerLayout(trainer, worker)
        self._has_just_resumed = False
        self._training = Training(self._layout, worker)
        checks.require_one_model(trainer.args, worker)
        for warning in checks.remove_rays_callback(trainer) + checks.warnings_for(trainer, worker):
            if worker.rank == 0:
                warn_once(warning)
        self._saver = Saver(trainer, self._training, worker.rank)
        hf_trainer.silence_missing_best_warning()
        worker.on_close(hf_trainer.restore_warnings)
        hf_trainer.divert_last_rotation(trainer, str(worker.get(Session).disk.root / ".nothing"))
        hf_trainer.keep_tied_weights_tied(trainer)
        wrappers: dict[str, Callable[..., Any]] = {
            "train": self._train,
            "batches": self._batches,
            "evaluate_and_save": self._evaluate_and_save,
            "is_best": self._is_best,
            "save": self._saver.save,
            "load_best": self._load_best,
        }
        for step, wrapper in wrappers.items():
            hf_trainer.wrap(trainer, step, wrapper)

    def begin(self, resumed_folder: str | None) -> None:
        state, will_load_best = self._trainer.state, self._trainer.args.load_best_model_at_end
        self._training.begin(state.global_step, state.max_steps, resumed_folder, state.best_global_step, will_load_best)
        self._insist_on_loading_best()
        self._has_just_resumed = state.global_step > 0

    def before_step(self) -> None:
        self._training.before_step(self._trainer.state.global_step)

    def after_step(self) -> None:
        if self._training.after_step():
            self._trainer.control.should_save = True

    def end(self) -> None:
        self._training.end()
        hf_trainer.silence_empty_epoch_warning(False)

    def _train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        find_explicit = functools.partial(self._layout.folder_named_by, resume_from_checkpoint)
        return train(self._training.folder_to_resume(self.resumes_by_itself, find_explicit), *args, **kwargs)

    def _batches(self, next_batches: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Resumed from its last step in mid-epoch, the Trainer would take one step more.
        if self._training.is_finished:
            self._trainer.control.should_training_stop = True
            hf_trainer.silence_empty_epoch_warning(True)
            return [], None
        if self._has_just_resumed:
            self._has_just_resumed = False
            hf_trainer.shuffle_for_this_epoch(self._trainer)
        return next_batches(*args, **kwargs)

    def _evaluate_and_save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._training.is_finished:
            self._saver.evaluate_and_save(original, *args, **kwargs)

    def _is_best(self, original: Callable[..., bool], metrics: dict[str, float], *args: Any, **kwargs: Any) -> bool:
        """A new best is saved even if its step is not one at which saves are due."""
        trainer = self._trainer
        if trainer.args.metric_for_best_model is not None:
            metrics = self._training.best.agreed_metrics(metrics)
        is_best = original(metrics, *args, **kwargs)
        if is_best and trainer.args.save_strategy == "best":  # Before 5.4 the Trainer forgets the step.
            trainer.state.best_global_step = trainer.state.global_step
        if is_best and trainer.args.load_best_model_at_end:
            trainer.control.should_save = True
            self._insist_on_loading_best()
        return is_best

    def _insist_on_loading_best(self) -> None:
        """A rank that knows of no folder would keep its last weights. ``_load_best`` puts the real folder here."""
        args, state = self._trainer.args, self._trainer.state
        if args.load_best_model_at_end and state.best_global_step is not None and state.best_model_checkpoint is None:
            state.best_model_checkpoint = str(Path(args.output_dir, f"checkpoint-{state.best_global_step}"))

    def _load_best(self, original: Callable[[], None]) -> None:
        self.end()  # Also if the best model turns out to be lost.
        trainer, step = self._trainer, self._trainer.state.best_global_step
        if trainer.args.load_best_model_at_end and step is not None:
            trainer.state.best_model_checkpoint = str(self._training.best.fetch(step))
        self._training.best.load(step, original, trainer.model, trainer.args.device)
