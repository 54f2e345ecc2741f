import contextlib
import threading
from pathlib import Path

from click.testing import CliRunner

from ray_resilience.cli import main
from ray_resilience.storage import Store
from testbed.cluster import wait_until
from testbed.emulators import BUCKET

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-1"
OLDER, NEWEST = "checkpoint_000001_1-1-1", "checkpoint_000002_1-1-2"
MIB = 1 << 20


def store_in(server, timeout_s=20, **options):
    return Store(server.filesystem, f"{BUCKET}/run", timeout_s, **options)


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


class Nap:
    """Holds the first thread that calls it until ``wake``, which returns when that thread has ended."""

    def __init__(self):
        self.sleeper = None
        self._over = threading.Event()

    def __call__(self):
        if self.sleeper is None:
            self.sleeper = threading.current_thread()
            self._over.wait(60)

    def begun(self):
        wait_until(lambda: self.sleeper, 20)

    def wake(self, join=True):
        assert self.sleeper is not None, "the fault never fired"
        self._over.set()
        if join:
            self.sleeper.join(20)
            assert not self.sleeper.is_alive()


@contextlib.contextmanager
def answering(server, matches, response, times=float("inf")):
    """Have the server give this response to matching requests. Yields those requests, and asserts that some came."""
    seen = []

    def intercept(request):
        if len(seen) < times and matches(request):
            seen.append(request)
            return response(request) if callable(response) else response

    server.intercept = intercept
    yield seen
    server.intercept = lambda _: None
    assert seen, "the fault never fired"


def meeting_of(count):
    """Holds the first requests until that many are in flight."""
    barrier = threading.Barrier(count, timeout=5)

    def meet(_):
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait()

    return meet
