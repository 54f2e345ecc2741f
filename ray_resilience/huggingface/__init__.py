"""Checkpoints, resuming and the best model for the Hugging Face Trainer, on nodes that share no disk.

An adapter: it runs in each worker, translates the Trainer's hooks into calls of ``integrations/``, and is imported by
nothing else.
"""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'ray_resilience.huggingface needs transformers: pip install "ray-resilience[huggingface]"', name=error.name
    ) from error

from ray_resilience._compat import versions

with versions.relying_on("ray", "torch", "transformers", "accelerate"):
    from ray_resilience.huggingface.callback import ResilienceCallback, prepare_trainer

__all__ = ["ResilienceCallback", "prepare_trainer"]
