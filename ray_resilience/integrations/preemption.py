"""Asks for a save when Ray announces a drain, and moves off the node before it goes."""

from ray_resilience.checkpoint.worker.session import Session
from ray_resilience.errors import WorkerLostError
from ray_resilience.log import logger
from ray_resilience.preemption.worker import VACATE, Notices, Urgency


class PreemptionSaver:
    """All ranks call both methods at every step."""

    def __init__(self, session: Session) -> None:
        self._session, self._notices = session, session.worker.get(Notices)
        self._urgency = self._handled = Urgency.NONE
        self._saves_before = 0

    def wants_a_save(self) -> bool:
        self._urgency = self._notices.urgency()
        if self._urgency <= self._handled:
            return False
        self._saves_before = self._session.saves
        return True

    def vacate_if_saved(self, step: int) -> None:
        """Not straight after the save: an epoch's own evaluation and save, or the end of training, come first."""
        if self._urgency == self._handled or self._session.saves == self._saves_before:
            return
        self._handled, worker = self._urgency, self._session.worker
        if self._urgency < Urgency.IMMINENT:
            return
        self._session.wait_until_stored()
        if worker.rank == 0:
            logger.warning("Step %d is stored. Restarting now, to leave the draining node.", step)
        self._session.rpc.collective(VACATE)
        worker.closed.wait(worker.settings.timeout_s)  # Steps taken from here on would be lost.
        raise WorkerLostError(f"The controller did not restart {worker.who} after the preemption notice.")
