"""Saves the Trainer when Ray announces a drain, and moves off the node before it goes."""

import time
from typing import Any

from ray_resilience.checkpoint.worker.session import Session
from ray_resilience.errors import WorkerLostError
from ray_resilience.log import logger
from ray_resilience.preemption import worker as preemption
from ray_resilience.preemption.worker import Urgency


class PreemptionSaver:
    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._urgency = self._handled = Urgency.NONE
        self._saves_before = 0

    def after_step(self) -> None:
        self._urgency = self._session.worker.get(preemption.Notices).urgency()
        if self._urgency > self._handled:
            self._trainer.control.should_save, self._saves_before = True, self._session.saves

    def before_step(self) -> None:
        """Not straight after the save: an epoch's own evaluation and save, or the end of training, come first."""
        if self._urgency == self._handled or self._session.saves == self._saves_before:
            return
        self._handled, worker = self._urgency, self._session.worker
        if self._urgency < Urgency.IMMINENT:
            return
        self._session.wait_until_stored()
        if worker.rank == 0:
            logger.warning(
                "Step %d is stored. Restarting now, to leave the draining node.", self._trainer.state.global_step
            )
        self._session.rpc.collective(preemption.VACATE)
        time.sleep(worker.settings.timeout_s)  # Steps taken from here on would be lost.
        raise WorkerLostError(f"The controller did not restart {worker.who} after the preemption notice.")
