"""Has rank 0 listen before the other ranks try to connect to it."""

import contextlib
import datetime
import os
from collections.abc import Iterator

from ray.train.torch import config as torch_config
from torch.distributed import TCPStore

from ray_resilience._compat.patches import patch
from ray_resilience._compat.ray.actors import WorkerHandle

_LISTEN_S = 10
_listeners: list[TCPStore] = []


@contextlib.contextmanager
def listening_first(first: WorkerHandle) -> Iterator[None]:
    """Around the torch backend's start. A rank that finds rank 0 not listening yet would pause for half a second."""
    with contextlib.ExitStack() as undo:
        patch(torch_config, "get_address_and_port", _listen, undo)
        undo.callback(first.submit, _stop_listening)
        yield


def _listen() -> tuple[str, int]:
    """The process group's own store then shares this one's server."""
    address, port = torch_config.get_address_and_port()
    with contextlib.suppress(RuntimeError):  # The process group will meet the same error.
        use_libuv = os.environ.get("USE_LIBUV", "1") == "1"
        options = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": use_libuv}
        _listeners.append(TCPStore(address, port, None, True, datetime.timedelta(seconds=_LISTEN_S), **options))
    return address, port


def _stop_listening() -> None:
    _listeners.clear()
