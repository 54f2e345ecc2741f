"""Forks one node's Ray workers from a process that has imported Ray Train and torch.

Those imports are half of a short test's time. This library, transformers and DeepSpeed are left to each worker.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
from collections.abc import Sequence

from testbed.cluster import end_with_parent

_MODULES = ("ray.train.torch", "torch._dynamo", "torch.distributed.checkpoint")
_LONGEST_ORDER = 1 << 20


def await_an_order(address: str, modules: Sequence[str]) -> socket.socket:
    """Returns only in a new child."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen(64)
        gc.disable()
        for module in modules:
            importlib.import_module(module)

        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            stand_in, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return stand_in
            stand_in.close()


def become_the_worker(stand_in: socket.socket) -> None:
    """Take over the stand-in's streams, folder, environment and arguments."""
    message, streams, _, _ = socket.recv_fds(stand_in, _LONGEST_ORDER, 3)
    order = json.loads(message)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["environment"])
    sys.argv = order["argv"]

    def end_with_the_stand_in() -> None:
        stand_in.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_the_stand_in, daemon=True).start()


if __name__ == "__main__":
    end_with_parent()
    os.environ["OMP_NUM_THREADS"] = "1"  # As Ray sets it for a worker, before that imports torch.
    become_the_worker(await_an_order(os.environ["WORKER_FORK_SERVER"], _MODULES))
    runpy.run_path(sys.argv[0], run_name="__main__")
