"""On the PYTHONPATH of a node with ``forked_workers``: hands each new Ray worker over to the node's fork server."""

import json
import os
import socket
import sys


def hand_over(address: str) -> None:
    """Stand in for the worker towards its parent. Each of the two ends when the other does."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        if server.connect_ex(address) != 0:
            return
        order = {"argv": sys.orig_argv[1:], "environment": dict(os.environ), "folder": os.getcwd()}
        socket.send_fds(server, [json.dumps(order).encode()], [0, 1, 2])
        server.recv(1)
    os._exit(0)


if "WORKER_FORK_SERVER" in os.environ and "".join(sys.orig_argv[1:2]).endswith("default_worker.py"):
    hand_over(os.environ["WORKER_FORK_SERVER"])
