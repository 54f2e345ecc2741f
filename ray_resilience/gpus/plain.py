"""``placement_group``, for Ray programs that do not use Ray Train."""

from collections.abc import Mapping, Sequence
from typing import Any

import ray

from ray_resilience._compat.ray import gpus as ray_gpus
from ray_resilience.errors import check_seconds
from ray_resilience.gpus import choice
from ray_resilience.gpus.placer import Placer, Request


def placement_group(
    bundles: Sequence[Mapping[str, float]],
    strategy: str = "PACK",
    *,
    allowed_gpus: Any = None,
    gpu_timeout_s: float = 600,
    bundle_label_selector: Sequence[Mapping[str, str]] | None = None,
    **options: Any,
) -> Any:
    """As ``ray.util.placement_group``, but on allowed GPUs only. With something to pin, it returns once it is ready.

    Args:
        bundles: As in Ray.
        strategy: As in Ray.
        allowed_gpus: As in ``ResilientTorchConfig``. By default, a ``CUDA_VISIBLE_DEVICES`` that you exported.
        gpu_timeout_s: How long to wait for allowed GPUs that others hold.
        bundle_label_selector: As in Ray.
        **options: ``name`` and ``lifetime``, as in Ray.

    Raises:
        PlacementError: The bundles can never fit, or the GPUs did not come free in time.
    """
    check_seconds("gpu_timeout_s", gpu_timeout_s)
    chosen = None if allowed_gpus is None else choice.parse(allowed_gpus)
    ray_gpus.validate_bundles(list(bundles), strategy, bundle_label_selector)
    wants_gpus, node_id = any(bundle.get("GPU") for bundle in bundles), ray_gpus.this_node()
    if chosen is None and wants_gpus:
        chosen = choice.from_driver_mask(ray_gpus.mask_that_the_user_exported(), node_id)
    if chosen is None or not wants_gpus:
        return ray.util.placement_group(bundles, strategy, bundle_label_selector=bundle_label_selector, **options)
    return Placer(chosen, gpu_timeout_s).place(Request(bundles, strategy, bundle_label_selector, options=options))
