"""A command ends when it has given its answer, whatever the store's client is still waiting for."""

import subprocess
import sys
import threading


def test_timeout_ends_the_process_while_a_request_hangs(s3):
    over = threading.Event()
    s3.intercept = lambda _: over.wait(120) and None
    program = [sys.executable, "-m", "ray_resilience.cli"]
    arguments = ["checkpoints", "list", s3.uri("run"), "--timeout=1"]
    with subprocess.Popen([*program, *arguments], stderr=subprocess.PIPE) as process:
        try:
            assert b"raise --timeout" in process.stderr.readline()
            assert process.wait(10) == 2
        finally:
            process.kill()
            over.set()
