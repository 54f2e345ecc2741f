"""The calls that an adapter makes, in the order in which a training meets them."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_resilience import events
from ray_resilience.attempt import WorkerAttempt
from ray_resilience.checkpoint.worker.session import Session
from ray_resilience.checkpointer import replay_check_of
from ray_resilience.integrations import resume
from ray_resilience.integrations.best import BestModel
from ray_resilience.integrations.framework import Framework
from ray_resilience.integrations.preemption import PreemptionSaver
from ray_resilience.log import logger


@dataclass
class Save:
    """The framework writes into ``folder``. The adapter sets the flags before the block ends."""

    folder: Path
    is_best: bool = False
    is_stopping: bool = False


class _Series:
    """Trainings that one function runs in turn, with one trainer or several, each have their own checkpoints."""

    def __init__(self, worker: WorkerAttempt) -> None:
        self.is_trained = False
        self._session = worker.get(Session)

    def move_on_if_trained(self) -> None:
        self._session.series += self.is_trained
        self.is_trained = False


class Training:
    """Serves one trainer object. Every rank makes the same calls.

    Attributes:
        best: For the framework's evaluations, and for its loading of the best model.
        is_finished: What was resumed had reached its end. The framework must take no step, and save nothing.
        has_resumed_itself: What was resumed is this run's newest checkpoint.
    """

    def __init__(self, framework: Framework, worker: WorkerAttempt) -> None:
        self._framework, self._session = framework, worker.get(Session)
        self.best = BestModel(framework, self._session)
        self.is_finished = self.has_resumed_itself = False
        self._replay = replay_check_of(self._session)
        self._preemption = PreemptionSaver(self._session)
        self._series = worker.get(_Series)
        self._series.move_on_if_trained()  # Already here, for a Checkpointer.latest() before the training starts.

    def folder_to_resume(self, by_itself: bool, find_explicit: resume.FindFolder) -> str | None:
        """Before the framework loads. With ``by_itself``, the run's newest good checkpoint wins over the user's."""
        self._series.move_on_if_trained()
        folder = resume.fetch_newest(self._framework, self._session) if by_itself else None
        return folder or resume.checked_explicit(self._framework, self._session, find_explicit)

    def begin(
        self,
        step: int,
        last_step: int,
        resumed_folder: str | None,
        best_step: int | None,
        will_load_best: bool,
        saved_step: int | None = None,
        repeats_its_steps: bool = True,
    ) -> None:
        """The framework has loaded whatever it resumes from. The steps are as it now has them.

        ``saved_step`` is the checkpoint's, if the adapter has mapped it. Without ``repeats_its_steps``, the steps that
        follow are not compared with those before the fault.
        """
        saved_step = step if saved_step is None else saved_step
        own = resume.confirm_start(self._framework, self._session, saved_step, resumed_folder)
        self.has_resumed_itself = own is not None
        self._replay.follow_steps()
        if own is not None:
            self._replay.resumed(own.name, step, compare=repeats_its_steps)
        self.best.recall(best_step, own, resumed_folder, will_load_best)
        # An early stop holds for a retry. Whoever launches the run again wants it to go on.
        stopped = own is not None and own.info.get("stopped_in_launch") == self._session.launch
        self.is_finished = step > 0 and (stopped or step >= last_step)
        events.note("training", step=step)
        if resumed_folder is not None and self._session.worker.rank == 0:
            logger.info("Resuming at step %d.", step)

    def note_batches(self, step: int, batches: Any) -> None:
        """They have been loaded for that step, which comes next. Of those on a GPU only the shapes are compared."""
        self._replay.step(step, batches)

    def before_step(self, steps_taken: int) -> None:
        self._preemption.vacate_if_saved(steps_taken)

    def after_step(self) -> bool:
        """Return whether the framework must save this step, due or not."""
        self._session.raise_background_failure()
        return self._preemption.wants_a_save()

    @contextlib.contextmanager
    def saving(self, step: int, metrics: Mapping[str, Any]) -> Iterator[Save]:
        with self._session.saving(step, metrics) as (commit, folder):
            save = Save(folder)
            yield save
            self.best.note_save(commit, step, save.is_best)
            if save.is_stopping:
                commit.info["stopped_in_launch"] = self._session.launch
        self._replay.saved(commit.name, step)

    def end(self) -> None:
        """The last step has been taken. A further training starts afresh."""
        self._replay.follow_loaders()
        self._series.is_trained = True
