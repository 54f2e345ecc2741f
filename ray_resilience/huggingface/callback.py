"""``prepare_trainer`` and ``ResilienceCallback``."""

from collections.abc import Callable
from typing import Any, TypeVar

import ray.train.huggingface.transformers as ray_transformers
from transformers import Trainer, TrainerCallback

from ray_resilience._compat.transformers import trainer as hf_trainer
from ray_resilience.dataloader.parent.protect import protect_if_possible
from ray_resilience.errors import ConfigError
from ray_resilience.huggingface.hooks import hooks_of

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


class ResilienceCallback(TrainerCallback):
    """Sends the Trainer's checkpoints through each node's disk to the run's storage, and syncs the best model.

    It cannot resume by itself. Use ``prepare_trainer``, or ``train(resume_from_checkpoint=Checkpointer().latest())``.
    """

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        hooks_of(hf_trainer.calling_trainer())

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._hooks = hooks_of(hf_trainer.calling_trainer())
        self._hooks.begin(hf_trainer.resumed_folder())

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._hooks.before_step()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._hooks.after_step()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._hooks.end()


def prepare_trainer(trainer: AnyTrainer) -> AnyTrainer:
    """Add ``ResilienceCallback``, make ``train()`` resume by itself, protect the loaders, and accept Ray Data.

    An explicit ``resume_from_checkpoint`` applies only until the run has a checkpoint of its own.

    Args:
        trainer: A ``transformers.Trainer`` that was built inside the training function. It is changed in place.

    Returns:
        The same Trainer.

    Raises:
        ConfigError: It is no Trainer, the run has no ``ResilientTorchConfig``, or each worker would train alone.
    """
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"prepare_trainer takes a transformers.Trainer, not {type(trainer).__name__}.")
    hooks = hooks_of(trainer)
    if not hooks.resumes_by_itself:
        hooks.resumes_by_itself = True
        ray_transformers.prepare_trainer(trainer)
        for step in ("train_loader", "eval_loader", "test_loader"):
            hf_trainer.wrap(trainer, step, _protected_loader)
    if not any(isinstance(callback, ResilienceCallback) for callback in trainer.callback_handler.callbacks):
        trainer.add_callback(ResilienceCallback())
    return trainer


def _protected_loader(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    how_to_fork = (
        'set TrainingArguments(dataloader_multiprocessing_context="fork")'
        if hf_trainer.CAN_CHOOSE_START_METHOD
        else "use ResilienceCallback without prepare_trainer"
    )
    return protect_if_possible(build(*args, **kwargs), how_to_fork)
