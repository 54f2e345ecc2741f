"""Lets a process that Ray did not start use its parent's cluster. Importing this does not import Ray."""

import os
import sys
from typing import Any

_NAMESPACE_VARIABLE = "RAY_RESILIENCE_NAMESPACE"
_NODE_IP_VARIABLE = "RAY_RESILIENCE_NODE_IP"


def is_reference(value: Any) -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and isinstance(value, ray.ObjectRef | ray.actor.ActorHandle)


def reduce_reference(value: Any) -> tuple[Any, ...]:
    return _connect_and_load, (sys.modules["ray"].cloudpickle.dumps(value),)


def environment_for_children() -> dict[str, str]:
    """With these, any call into Ray connects to this cluster instead of starting one."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or ray.util.client.ray.is_connected():
        return {}
    context = ray.get_runtime_context()
    return {
        "RAY_ADDRESS": context.gcs_address,
        _NAMESPACE_VARIABLE: context.namespace,
        _NODE_IP_VARIABLE: ray.util.get_node_ip_address(),
    }


def _connect_and_load(pickled: bytes) -> Any:
    import ray

    if not ray.is_initialized():
        ray.init(
            namespace=os.environ.get(_NAMESPACE_VARIABLE),
            log_to_driver=False,
            logging_level="error",
            _node_ip_address=os.environ.get(_NODE_IP_VARIABLE),
        )
    return ray.cloudpickle.loads(pickled)
