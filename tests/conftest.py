import contextlib
import logging
import os
import sys
from unittest import mock

import pytest

from testbed.cluster import quiet_environment

quiet_environment()

with contextlib.suppress(ModuleNotFoundError):  # The GPU tests run without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_collection_finish():
    """Turn torch 2.10's flight recorder on for this process alone: workers must do that themselves."""
    if "torch" in sys.modules:
        from ray_resilience._compat.torch import flight_recorder

        with mock.patch.dict(os.environ):
            flight_recorder.turn_on()
            flight_recorder.gloo(with_entries=False)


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
