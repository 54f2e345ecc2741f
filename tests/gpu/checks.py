"""The checks of NCCL and CUDA, and a controller that diagnoses their ranks as the watchdog does, without Ray."""

import contextlib
import os
import pickle
import subprocess
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ray_resilience.errors import name_ranks
from ray_resilience.hangs.controller import diagnosis, message, policy
from ray_resilience.hangs.controller.policy import TimeoutHistory
from ray_resilience.hangs.status import RankStatus
from ray_resilience.settings import Settings
from testbed.cluster import REPOSITORY, free_port
from testbed.forked_workers import xdist_workers

_BLOCKING = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
_UNHANDLED = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
# Ray's own choice, and no minute's wait for a dump before the abort.
_DEFAULTS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}
_ODD_VALUES = {"NCCL_DEBUG": "OFF", "NCCL_P2P_DISABLE": "false", "NCCL_P2P_LEVEL": "", "TORCH_NCCL_NAN_CHECK": ""}
_KEPT_WAITING = "rank 1 has kept rank 0 waiting"
_RETURNED = "Deadlock: rank 1 returned"


@dataclass(frozen=True)
class Check:
    """A function of ``programs``, run by each rank.

    Attributes:
        gpus: The fewest that it needs. It has a rank on each, or on ``up_to`` if there are that many.
        ends_with: Part of the diagnosis that must end it. Without one it must finish.
        on_gloo: Whether it also runs without a GPU.
    """

    title: str
    program: str
    gpus: int = 1
    up_to: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)
    hang_timeout_s: float | None = None
    ends_with: str | None = None
    on_gloo: bool = True
    needs: tuple[str, ...] = ()


CHECKS = [
    Check("The counters and the flight recorder read as expected", "entries", up_to=2),
    Check("Settings that work are accepted", "settings", up_to=2, environment=_ODD_VALUES),
    Check("Every group has the timeout", "timeouts"),
    Check("A pause after coalesced operations is no hang", "pauses", up_to=2, hang_timeout_s=5),
    Check("A pause under blocking wait is no hang", "pauses", 1, 2, _BLOCKING, hang_timeout_s=5),
    Check("Samples break no graph capture", "captures_a_graph", 1, 1, _BLOCKING, hang_timeout_s=4, on_gloo=False),
    Check(
        "An operation that never ends is ended without torch's help",
        "stuck_behind_a_kernel",
        environment=_UNHANDLED,
        ends_with="it has not finished",
        on_gloo=False,
    ),
    Check("No preload keeps a loader's worker from CUDA", "preloads", needs=("cloudpickle", "numpy")),
    Check("NVML lists this GPU as in use", "is_in_the_inventory", on_gloo=False, needs=("pynvml",)),
    Check("Samples make no context on another GPU", "has_one_context", 2, environment=_BLOCKING, on_gloo=False),
    Check("A missed first collective ends", "misses_the_first_collective", 2, ends_with=_KEPT_WAITING, on_gloo=False),
    Check("torch's timeout is blamed on the slow rank", "is_too_slow", 2, ends_with=_KEPT_WAITING),
    Check("A wait ends without error handling", "is_too_slow", 2, environment=_UNHANDLED, ends_with=_KEPT_WAITING),
    Check("A wait ends under blocking wait", "is_too_slow", 2, environment=_BLOCKING, ends_with=_KEPT_WAITING),
    Check("A returned rank is proved, with two groups", "returns_early", 2, ends_with=_RETURNED),
    Check("A pipeline's slow stage is named", "has_a_slow_stage", 2, hang_timeout_s=5, ends_with=_KEPT_WAITING),
    Check("A receive from a rank that never sent is proved", "never_sends", 2, ends_with=_RETURNED),
    Check("A rank that sends and returns is no deadlock", "sends_and_returns", 2),
]


def run(check, device, gpus, within_s):
    """Raise ``AssertionError`` unless it ends as it should."""
    size = max(check.gpus, min(check.up_to, gpus))
    environment = {
        **os.environ,
        **_DEFAULTS,
        **check.environment,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])),
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)},
        **{"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
    }
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, processes = Path(name), []
        for rank in map(str, range(size)):
            with (folder / f"log-{rank}").open("w") as log:
                command = [*xdist_workers.python(), "-m", "tests.gpu.rank", check.program, device, name]
                own = {**environment, "RANK": rank, "LOCAL_RANK": rank}
                processes.append(stack.enter_context(subprocess.Popen(command, env=own, stdout=log, stderr=log)))
            stack.callback(processes[-1].kill)
        ending = _watch(check, processes, folder, time.monotonic() + within_s)
        logs = "".join(f"\n--- rank {rank}\n{(folder / f'log-{rank}').read_text()[-3000:]}" for rank in range(size))
    if check.ends_with is None:
        assert ending is None, f"{ending}{logs}"
    else:
        assert check.ends_with in (ending or ""), f"Expected {check.ends_with!r}. {ending or 'It finished.'}{logs}"


def _watch(check, processes, folder, deadline):
    """Return why the job ended, or None if every rank finished."""
    settings, history, started_at = Settings(600, 600, "/", check.hang_timeout_s), TimeoutHistory(), None
    ranks, last = range(len(processes)), "Nobody was seen waiting."
    while (now := time.monotonic()) < deadline:
        if all((folder / f"done-{rank}").exists() for rank in ranks):
            return None
        if dead := [rank for rank in ranks if processes[rank].poll() is not None]:
            errors = {rank: RuntimeError((folder / f"log-{rank}").read_text()) for rank in dead}
            if timeout := history.explain(errors, now):
                return message.describe(timeout[0].diagnosis, timeout[0].statuses, name_ranks)
            return f"The process of {name_ranks(dead)} failed."
        paths = [folder / f"status-{rank}" for rank in ranks]
        if all(path.exists() for path in paths):
            started_at = started_at or now
            statuses = diagnosis.match_nccl_waits([_latest(path) for path in paths])
            if found := diagnosis.diagnose(statuses):
                history.add(finding := diagnosis.Finding(found, statuses, now))
                last = message.describe(found, statuses, name_ranks)
                if policy.reason_to_fail(finding, settings, started_at) is not None:
                    return last
        time.sleep(0.5)
    logs = "".join(path.read_text()[-2000:] for path in sorted(folder.glob("log-*")))
    raise AssertionError(f"It was still running at its time limit. {last}\n{logs}")


def _latest(path):
    status, age_s = pickle.loads(path.read_bytes()), time.time() - path.stat().st_mtime
    return status if age_s < 5 else RankStatus("silent", status.entered, still_s=age_s)
