"""On the PYTHONPATH of a node with ``forked_workers``: hands each new Ray worker over to the node's fork server."""

import json
import os
import socket
import sys


def hand_over(address: str) -> bytes | None:
    """Stand in for the worker towards its parent. Each of the two ends when the other does.

    Returns:
        The worker's last word, if it has one. None if no server listens.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        if server.connect_ex(address) != 0:
            return None
        order = {"argv": sys.orig_argv[1:], "environment": dict(os.environ), "folder": os.getcwd()}
        socket.send_fds(server, [json.dumps(order).encode()], [0, 1, 2])
        return server.recv(1) + server.recv(1)  # The second returns once the worker has gone.


is_worker = "WORKER_FORK_SERVER" in os.environ and "".join(sys.orig_argv[1:2]).endswith("default_worker.py")
if is_worker and hand_over(os.environ["WORKER_FORK_SERVER"]) is not None:
    os._exit(0)
