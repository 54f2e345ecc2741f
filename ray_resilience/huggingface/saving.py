"""Has the Trainer write each checkpoint straight into the node's local folder for that step."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ray_resilience._compat.transformers import trainer as hf_trainer
from ray_resilience.integrations.training import Training


class Saver:
    """``add_files`` writes into a save after the Trainer and its callbacks.

    Attributes:
        inherited_best: The best step of what was resumed. Once steps are mapped, another can come to have its number.
    """

    def __init__(self, trainer: Any, training: Training, rank: int, add_files: Callable[[Path], None]) -> None:
        self._trainer, self._training, self._rank, self._add_files = trainer, training, rank, add_files
        self.inherited_best: int | None = None
        self._after_callbacks: contextlib.ExitStack | None = None

    def evaluate_and_save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Keep a save open through ``on_save``, where other callbacks may add files to it."""
        try:
            with contextlib.ExitStack() as self._after_callbacks:
                original(*args, **kwargs)
        finally:
            self._after_callbacks = None

    def save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as own:
            parent = (self._after_callbacks or own).enter_context(self._saving())
            with hf_trainer.checkpoints_in(self._trainer, str(parent)):
                original(*args, **kwargs)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[Path]:
        """Yield a folder that holds only ``checkpoint-N``, so that the Trainer's rotation finds nothing to remove."""
        state = self._trainer.state
        with self._training.saving(state.global_step, _metrics_of_this_step(state)) as save:
            link = save.folder.with_name("trainer") / f"checkpoint-{state.global_step}"
            link.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                link.symlink_to(f"../{save.folder.name}")
            with self._shown_in_output_dir(link):
                yield link.parent
            self._add_files(save.folder)
            save.is_best = state.best_global_step == state.global_step != self.inherited_best
            save.is_stopping = self._trainer.control.should_training_stop
            if save.is_best:
                state.best_model_checkpoint = str(save.folder)

    @contextlib.contextmanager
    def _shown_in_output_dir(self, folder: Path) -> Iterator[None]:
        """Callbacks look for ``output_dir/checkpoint-N``. Without any, ``output_dir`` is not touched at all."""
        callbacks = self._trainer.callback_handler.callbacks
        wanted = any(getattr(type(callback), "on_save", None) is not TrainerCallback.on_save for callback in callbacks)
        if not wanted or self._rank != 0:
            yield
            return
        link = Path(self._trainer.args.output_dir, folder.name)
        _remove_link(link)
        with contextlib.suppress(OSError):  # Some mounts have no links.
            link.symlink_to(folder)
        try:
            yield
        finally:
            _remove_link(link)


def _remove_link(path: Path) -> None:
    if os.path.islink(path):
        path.unlink(missing_ok=True)


def _metrics_of_this_step(state: Any) -> dict[str, Any]:
    """An earlier step's ``eval_loss`` would make Ray rank this checkpoint by weights that it does not hold."""
    metrics = {"step": state.global_step, "epoch": state.epoch}
    latest = itertools.takewhile(lambda entry: entry.get("step") == state.global_step, reversed(state.log_history))
    for entry in reversed(list(latest)):
        metrics.update(entry)
    return metrics
