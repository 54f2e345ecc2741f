"""The private steps of the Hugging Face Trainer. Its callbacks get no Trainer, and no hook before a save."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import transformers

from ray_resilience.errors import ConfigError

STATE_FILE: str = transformers.trainer.TRAINER_STATE_NAME

STEPS = {
    "train": "train",
    "epoch": "_run_epoch",
    "evaluate_and_save": "_maybe_log_save_evaluate",
    "judge": "_determine_best_metric",
    "save": "_save_checkpoint",
    "finish": "_finalize_training",
    "train_loader": "get_train_dataloader",
    "eval_loader": "get_eval_dataloader",
    "test_loader": "get_test_dataloader",
    "load_best": "_load_best_model",
}


def wrap(trainer: Any, step: str, wrapper: Callable[..., Any]) -> None:
    """Have this one Trainer call ``wrapper(original, ...)`` in place of a step."""
    original = getattr(trainer, STEPS[step], None)
    if original is None:
        raise ConfigError(
            f"transformers {transformers.__version__} is not supported: its Trainer has no {STEPS[step]}. "
            'Install a supported release with pip install "ray-resilience[huggingface]".'
        )
    setattr(trainer, STEPS[step], functools.wraps(original)(functools.partial(wrapper, original)))


@contextlib.contextmanager
def checkpoints_in(trainer: Any, folder: str) -> Iterator[None]:
    """Have the Trainer write and rotate ``checkpoint-N`` folders there. ``save_model()`` is not affected."""
    trainer._get_output_dir = lambda trial=None: folder
    try:
        yield
    finally:
        del trainer._get_output_dir


def calling_trainer() -> Any:
    """From inside a callback: return the Trainer that called it."""
    for variables in _callers():
        if isinstance(variables.get("self"), transformers.Trainer):
            return variables["self"]
    raise ConfigError("ResilienceCallback works only as a callback of a transformers.Trainer.")


def resumed_folder() -> str | None:
    """From inside ``on_train_begin``: return the folder that this training resumed from."""
    for variables in _callers():
        if isinstance(variables.get("self"), transformers.Trainer) and "resume_from_checkpoint" in variables:
            return variables["resume_from_checkpoint"] and str(variables["resume_from_checkpoint"])
    return None


def silence_missing_best_warning() -> None:
    """On a resume the Trainer says that it ignores a best checkpoint which is not on this disk. We fetch it."""
    logging.getLogger(transformers.trainer.__name__).addFilter(_is_not_about_missing_best)


def _is_not_about_missing_best(record: logging.LogRecord) -> bool:
    return "recorded in the resumed state does not exist" not in str(record.msg)


def _callers() -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_locals
        frame = frame.f_back
