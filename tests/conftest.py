import contextlib
import gc
import logging
import os
import shlex
import sys
from unittest import mock

import pytest

from testbed.cluster import quiet_environment
from testbed.forked_workers import xdist_workers

quiet_environment()

with contextlib.suppress(ModuleNotFoundError):  # The GPU tests run without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


# Started first, so that none of them is left running alone at the end.
SLOW_FILES = ("save_model", "state_property", "late_tries", "loader", "config", "store")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config, specs):
    config.add_cleanup(xdist_workers.start_server(quiet_environment() / "xdist").kill)
    for spec in specs:
        spec.python = shlex.join(xdist_workers.python())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hide the imported modules from the garbage collector, which would walk them for half a second at every pass."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)  # At the default, collecting is a twentieth of a Hypothesis test's time.
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        on_cpu = hasattr(item, "callspec") and item.callspec.params.get("device") == "cpu"
        if item.nodeid.startswith("tests/cluster/") or (item.nodeid.startswith("tests/gpu/") and not on_cpu):
            item.add_marker("serial")
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOW_FILES)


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
