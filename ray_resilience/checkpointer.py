"""The public face of checkpointing."""

import contextlib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from ray_resilience import events
from ray_resilience.checkpoint.worker import session
from ray_resilience.checkpoint.worker.state import collective
from ray_resilience.preemption import notice as preemption


class Checkpointer:
    """Saves to each node's own disk, and uploads to the run's storage while training goes on.

    Make it inside the training function. Every rank makes the same calls in the same order. Saves that are still
    pending when the function returns are uploaded and registered with Ray before ``fit()`` returns.
    """

    def __init__(self) -> None:
        self._session = session.current()

    def save(self, step: int, state: MutableMapping[str, Any], metrics: Mapping[str, Any] | None = None) -> None:
        """Copy the state into reused buffers and return. Writing, checksums and the upload follow in the background.

        The state may be changed at once. If the save before is not on the local disk yet, this waits for that first.

        Args:
            step: The same on every rank.
            state: Things with ``state_dict()``, tensors, plain values and ``PerRank``, in nested dicts and lists.
            metrics: Reported to Ray with the checkpoint. Rank 0's count.
        """
        collective.save(self._session, step, state, metrics)

    def restore(self, state: MutableMapping[str, Any]) -> int | None:
        """Load the newest good checkpoint. Objects and tensors are loaded in place; plain values are set in ``state``.

        Returns:
            The step that was saved, which may be 0, or None on a new run.

        Raises:
            CheckpointError: The run has checkpoints and none is good, or the newest does not fit the state.
        """
        return collective.restore(self._session, state)

    @contextlib.contextmanager
    def folder(self, step: int, metrics: Mapping[str, Any] | None = None) -> Iterator[str]:
        """Lend out an empty local folder. What the ranks write into it together becomes the step's checkpoint.

        Ranks on one node share the folder, and those on other nodes cannot see it. Close all files before the block
        ends. If the block raises on any rank, nothing is saved.

        Args:
            step: The same on every rank.
            metrics: Reported to Ray with the checkpoint. Rank 0's count.
        """
        with self._session.saving(step, metrics) as (_, path):
            yield str(path)

    def latest(self) -> str | None:
        """Return a verified local folder with all files of the newest good checkpoint, or None on a new run.

        The folder is for reading, and stays until the next call.

        Raises:
            CheckpointError: The run has checkpoints, and none of them is good.
        """
        found = self._session.newest_good(lambda manifest: self._session.fetch(manifest, pin=True))
        return None if found is None else str(found[1])

    def wait(self) -> None:
        """Block until every save so far is in the run's storage, or has been superseded by one that is."""
        with events.timed("save"):
            self._session.wait_until_stored()

    def preemption_requested(self) -> bool:
        """Return whether Ray is draining a node of this run. Cheap, and turns true at the same call on every rank.

        Call it equally often on all ranks. While it is true, save at every step and go on: Ray restarts the workers
        when the node goes, and would take a return for the end of the run.
        """
        return preemption.urgency(self._session.worker.settings.timeout_s) > preemption.Urgency.NONE
