"""Sets the workers up before their first process group exists."""

from typing import Any

from ray_resilience._compat.ray import actors as ray_actors, rendezvous, train as ray_train
from ray_resilience.errors import ConfigError
from ray_resilience.runtime.controller import run


class ResilientBackend(ray_train.TorchBackend):
    """Ray's torch backend, preceded by this library's set-up."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if run.active is None:
            raise ConfigError(
                "ResilientTorchConfig's controller callback is missing, so nothing would be guarded. Use the "
                f"TorchTrainer of Ray Train V2 ({ray_train.V2_VARIABLE}=1), and leave {ray_train.CALLBACKS_VARIABLE} "
                "alone while fit() starts."
            )
        run.active.start_attempt(worker_group)
        workers = ray_actors.handles_of(worker_group)
        try:
            with rendezvous.listening_first(workers[0]):
                super().on_start(worker_group, backend_config)
        except Exception:
            # Ray starts again after a death, but ends the run if it hears of a survivor's lost connection first.
            ray_actors.raise_any_death(workers)
            raise

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        # Destroying a group that a rank is blocked in takes until Ray gives up on it, and the workers are killed next.
        if run.active is None or run.active.ending == "finished":
            super().on_shutdown(worker_group, backend_config)
