"""The library's logger."""

import functools
import logging

# Below "ray.train", so that Ray shows the lines on the driver and keeps them with the run's other logs.
logger = logging.getLogger("ray.train.resilience")


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning the first time that this process has it to give."""
    logger.warning(message)
