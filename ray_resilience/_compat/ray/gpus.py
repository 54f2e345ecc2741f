"""Ray's view of GPUs: masks, what is free, and who set ``CUDA_VISIBLE_DEVICES``."""

import json
import os
from typing import Any

import ray
from ray._private import state, worker
from ray.util.placement_group import validate_placement_group

MASK_VARIABLE = "CUDA_VISIBLE_DEVICES"
NODE_LABEL = "ray.io/node-id"
JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
JOB_SUPERVISOR = "_ray_internal_job_actor_{}"
JOB_SUPERVISOR_NAMESPACE = "SUPERVISOR_ACTOR_RAY_NAMESPACE"


def mask_of_this_node() -> list[str] | None:
    """In a worker: the mask that the node started with, whatever Ray has set since."""
    return worker.global_worker.original_visible_accelerator_ids.get("GPU")


def mask_that_the_user_exported() -> str | None:
    """Return this process's mask, unless Ray set it for a task, an actor or a job."""
    mask = os.environ.get(MASK_VARIABLE)
    if mask is None:
        return None
    if ray.is_initialized() and worker.global_worker.mode == worker.WORKER_MODE:
        rays_own = [set(map(str, ray.get_gpu_ids())), set(mask_of_this_node() or ())]
        return None if set(mask.split(",")) in rays_own else mask
    job_id = json.loads(os.environ.get(JOB_CONFIG_VARIABLE, "{}")).get("metadata", {}).get("job_submission_id")
    if job_id is not None:
        return None if _mask_of_job(job_id) == mask else mask
    return None if "RAY_RAYLET_PID" in os.environ else mask  # A task's child process inherits both.


def _mask_of_job(job_id: str) -> str | None:
    try:
        supervisor = ray.get_actor(JOB_SUPERVISOR.format(job_id), namespace=JOB_SUPERVISOR_NAMESPACE)
        return ray.get(supervisor.__ray_call__.remote(lambda _: os.environ.get("CUDA_VISIBLE_DEVICES")), timeout=30)
    except (ValueError, ray.exceptions.RayError):
        return os.environ.get(MASK_VARIABLE)


def this_node() -> str:
    if not ray.is_initialized():
        ray.init()  # As Ray's own calls do.
    return str(ray.get_runtime_context().get_node_id())


def free_gpus() -> dict[str, float]:
    return {node_id: free.get("GPU", 0.0) for node_id, free in state.available_resources_per_node().items()}


def cluster_can_grow() -> bool:
    return bool(state.state.get_max_resources_from_cluster_config())


def validate_bundles(bundles: list[Any], strategy: str, selectors: Any) -> None:
    validate_placement_group(bundles, strategy, bundle_label_selector=selectors)
