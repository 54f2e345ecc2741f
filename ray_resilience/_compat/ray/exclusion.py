"""Keeps a run off some nodes that Ray takes for alive. The controller process serves this one run alone."""

import threading
from typing import Any

from ray._private.worker import global_worker

from ray_resilience._compat.ray.gpus import NODE_LABEL

_left_out: set[str] = set()
_users_selector: list[Any] = []
_lock = threading.Lock()


def is_left_out(node_id: str) -> bool:
    return node_id in _left_out


def leave_out(node_id: str) -> None:
    with _lock:
        _left_out.add(node_id)
        _apply()


def readmit(node_id: str) -> None:
    with _lock:
        _left_out.discard(node_id)
        _apply()


def _apply() -> None:
    """A callback's selector would replace the user's. One of theirs that names nodes stays as it is."""
    scaling = global_worker.actors[global_worker.actor_id]._train_run_context.scaling_config
    if not _users_selector:
        _users_selector.append(scaling.label_selector)
    selector, ours = _users_selector[0], {NODE_LABEL: f"!in({','.join(sorted(_left_out))})"}
    if _left_out:
        selector = [ours | each for each in selector] if isinstance(selector, list) else ours | (selector or {})
    scaling.label_selector = selector
