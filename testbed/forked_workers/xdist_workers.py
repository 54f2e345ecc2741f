"""Forks pytest-xdist's workers from one process that has imported the heavy libraries.

Every worker collects every test, so each would otherwise spend as long on imports as on its share of the tests.
"""

import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from testbed.cluster import end_with_parent, wait_until
from testbed.forked_workers import fork_server, sitecustomize

_MODULES = (
    "ray.train.torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "transformers.trainer",
    "matplotlib.figure",
    "s3fs",
    "hypothesis.stateful",
)


def start_server(address: Path, at_exit: Callable[[Callable[[], None]], None]) -> str:
    """Return the command that xdist is to run in place of ``python``."""
    program = [sys.executable, "-m", __name__, str(address)]
    server = subprocess.Popen(program, stdin=subprocess.DEVNULL)

    def stop() -> None:
        server.kill()
        server.wait()

    at_exit(stop)
    wait_until(address.exists)
    return shlex.join(program)


def main(address: str, *python_arguments: str) -> None:
    if python_arguments:
        sitecustomize.hand_over(address)
        sys.exit(f"No fork server listens at {address}.")
    end_with_parent()
    fork_server.become_the_worker(fork_server.await_an_order(address, _MODULES))
    exec(sys.argv[sys.argv.index("-c") + 1], vars(sys.modules["__main__"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
