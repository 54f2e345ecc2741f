"""``DataLoader`` and ``protect_loader``."""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch.utils.data

from ray_resilience._compat.torch import loader as torch_loader
from ray_resilience.dataloader.parent import checks, resumable
from ray_resilience.dataloader.parent.context import SafeContext
from ray_resilience.dataloader.parent.fallback import SafeIfPossible
from ray_resilience.dataloader.parent.launcher import launcher
from ray_resilience.errors import ConfigError

Loader = TypeVar("Loader")
Sample = TypeVar("Sample", covariant=True)


class DataLoader(resumable.ResumableLoader[Sample]):
    """torch's ``DataLoader``, with workers that start safely, need no room in ``/dev/shm``, and say why they died.

    It takes torch's arguments, and gives the same batches in the same order for the same seed. In the state of a
    ``Checkpointer`` it resumes in the middle of a pass, with the same random draws.

    Args:
        *args: As in torch.
        preload: Modules to import once in the fork server, beside the heavy ones that it finds in use by itself.
        **kwargs: As in torch.

    Raises:
        ConfigError: ``preload`` holds something other than the names of modules.
        LoaderError: While you iterate: a worker could not start, or has died.
    """

    def __init__(self, *args: Any, preload: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        protect_loader(self, preload=preload)


def protect_loader(loader: Loader, *, preload: Sequence[str] = ()) -> Loader:
    """Give the protections of ``DataLoader`` to a loader that others have built or wrapped.

    That covers Ray's ``prepare_data_loader``, accelerate, and torchdata's ``StatefulDataLoader``. A loader with
    ``multiprocessing_context="fork"`` keeps that, and gets only the warnings. A loader of torch's own class, bare or
    in Ray's wrapper, can then be put into the state of a ``Checkpointer``.

    Args:
        loader: A torch ``DataLoader``, or one of those wrappers. It is changed in place.
        preload: As in ``DataLoader``.

    Returns:
        The same loader.

    Raises:
        ConfigError: ``loader`` is no such loader, or ``preload`` holds something other than the names of modules.
    """
    names = [preload] if isinstance(preload, str) else list(preload or ())
    if bad := [name for name in names if not isinstance(name, str) or not all(map(str.isidentifier, name.split(".")))]:
        raise ConfigError(f'preload takes the names of modules, not {bad[0]!r}. For example: preload=["my_package.io"]')
    inner = torch_loader.innermost(loader)
    if not isinstance(inner, torch.utils.data.DataLoader):
        raise ConfigError(f"protect_loader takes a torch DataLoader, not a {type(loader).__name__}.")
    resumable.adopt(loader)
    _protect(inner, names)
    return loader


def _protect(inner: torch.utils.data.DataLoader[Any], names: list[str]) -> None:
    if sys.platform != "linux":
        return
    checks.check(inner)
    previous = inner.multiprocessing_context
    if inner.num_workers and (previous is None or previous.get_start_method() != "fork"):
        earlier = previous.preload if isinstance(previous, SafeContext) else ()
        inner.multiprocessing_context = SafeContext([*earlier, *names], inner.prefetch_factor or 2)
        if not isinstance(previous, SafeContext):
            torch_loader.drop_running_workers(inner)
        launcher.warm_up()


def protect_if_possible(loader: Loader, how_to_fork: str = 'pass multiprocessing_context="fork"') -> Loader:
    """For a loader whose owner has not asked for this. What worked before must go on working."""
    inner = torch_loader.innermost(loader)
    if not isinstance(inner, torch.utils.data.DataLoader):
        return loader
    previous = inner.multiprocessing_context
    _protect(inner, [])
    if inner.multiprocessing_context is not previous and not isinstance(previous, SafeContext):
        parts = {"dataset": inner.dataset, "collate_fn": inner.collate_fn, "worker_init_fn": inner.worker_init_fn}
        inner.multiprocessing_context = SafeIfPossible(inner.prefetch_factor or 2, parts, previous, how_to_fork)
    return loader
