"""Ray's ``prepare_data_loader`` fetches one batch ahead. This tells the loader inside how far the loop has come."""

from typing import Any

from ray_resilience import attempt
from ray_resilience._compat.ray.loader import Wrapper
from ray_resilience._compat.torch import loader as torch_loader

__all__ = ["ResumableWrapper", "Wrapper"]


class ResumableWrapper(Wrapper):
    _has_begun = False

    @property
    def _position(self) -> Any:
        return torch_loader.innermost(self)._position  # noqa: SLF001

    def __next__(self) -> Any:
        if self._position.was_restored():
            iter(self)
        try:
            batch = super().__next__()
        except StopIteration:
            self._position.end_pass()
            self._has_begun = False
            raise
        attempt.note_batch(self._position.hand_over(1), begins_a_pass=not self._has_begun)
        self._has_begun = True
        return batch
