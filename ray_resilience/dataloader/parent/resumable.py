"""Gives a loader a ``Position``, also inside the wrapper from Ray's ``prepare_data_loader``."""

import functools
import sys
from typing import Any, TypeVar

import torch.utils.data

from ray_resilience._compat.torch import loader as torch_loader
from ray_resilience.dataloader.parent.position import Batches, Handle, Position

Sample = TypeVar("Sample", covariant=True)


class ResumableLoader(torch.utils.data.DataLoader[Sample]):
    @functools.cached_property
    def _position(self) -> Position:
        return Position(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts from the beginning, as one of torch's does."""
        return {name: value for name, value in vars(self).items() if name != "_position"}

    def __iter__(self) -> Any:
        batches: Any = super().__iter__()
        return Handle(batches) if isinstance(batches, Batches) else batches

    def _get_iterator(self) -> Any:
        if (wrapper := torch_loader.wrapper_that_iterates(self)) is not None:
            adopt(wrapper)
        return Batches(self._position)


def position_of(loader: Any) -> Position | None:
    """Return None for a subclass of someone else's, which may iterate in its own way."""
    if type(loader) is torch.utils.data.DataLoader:
        loader.__class__ = ResumableLoader
    return loader._position if issubclass(type(loader), ResumableLoader) else None  # noqa: SLF001


def adopt(loader: Any) -> None:
    """Make it resumable if it is torch's or ours, bare or in Ray's wrapper."""
    if (inner := torch_loader.innermost(loader)) is loader:
        if type(loader) is torch.utils.data.DataLoader:
            loader.__class__ = ResumableLoader
    elif "ray.train.torch" in sys.modules and (position := _wrapped_by_ray(loader, inner)) is not None:
        position.is_read_ahead(2)


def _wrapped_by_ray(loader: Any, inner: Any) -> Position | None:
    from ray_resilience.dataloader.parent import ray_wrapper

    if type(loader) is not ray_wrapper.Wrapper or (position := position_of(inner)) is None:
        return None
    loader.__class__ = ray_wrapper.ResumableWrapper
    return position
