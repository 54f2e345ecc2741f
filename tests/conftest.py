import logging

import pytest
from hypothesis import settings

from testbed.cluster import quiet_environment

quiet_environment()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def logged():
    """The messages that the library logs in this process."""
    from ray_resilience.log import logger, warn_once

    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    warn_once.cache_clear()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield messages
    logger.removeHandler(handler)
