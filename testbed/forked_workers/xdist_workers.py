"""Forks pytest-xdist's workers, and the ranks that their tests start, from one process that has done the imports.

Every worker collects every test, so each would otherwise spend as long on imports as on its share of the tests.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

from testbed.cluster import end_with_parent, wait_until
from testbed.forked_workers import fork_server, sitecustomize

_ADDRESS = "XDIST_FORK_SERVER"
_MODULES = (*fork_server.MODULES, "matplotlib.figure", "s3fs", "hypothesis.stateful")
_SERVERS_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE"}  # Idle threads would spin on cores that other workers need.
_SUCCESS = b"0"


def start_server(address: Path) -> subprocess.Popen[bytes]:
    os.environ[_ADDRESS] = str(address)
    server = subprocess.Popen(python(), stdin=subprocess.DEVNULL, env=os.environ | _SERVERS_ENVIRONMENT)
    wait_until(address.exists)
    return server


def python() -> list[str]:
    """Return a command that takes ``-c`` or ``-m`` as Python does, and exits with 0 or 1. Without a server, Python."""
    return [sys.executable, "-m", __name__] if _ADDRESS in os.environ else [sys.executable]


def serve(address: str) -> None:
    end_with_parent()
    stand_in = fork_server.await_an_order(address, _MODULES)
    fork_server.become_the_worker(stand_in)
    option, program, *arguments = (word for word in sys.argv[2:] if word not in ("-u", "-B"))
    sys.argv = [option, *arguments]
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, vars(sys.modules["__main__"]))
    stand_in.send(_SUCCESS)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(sitecustomize.hand_over(os.environ[_ADDRESS], sys.orig_argv[1:], dict(os.environ)) != _SUCCESS)
    serve(os.environ[_ADDRESS])
