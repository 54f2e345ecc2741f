"""Check on this machine's GPUs what cannot be checked without them. It installs nothing.

The exit status is 1 if anything failed, 2 if nothing could run or time ran out, and otherwise 0.
"""

import argparse
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "could not run"
_OUT_OF_TIME = "out of time; run it alone with --only"
_ALL_S = 560
_HERE = Path(__file__).parent
_RAY = ("ray", "pyarrow", "tenacity", "xxhash", "pynvml")
_TRAINER = (*_RAY, "transformers", "accelerate")
_RAY_JOBS = [
    ("Ray: a Trainer resumes after a killed worker", "ddp", 1, _TRAINER),
    ("Ray: a warm worker has its own GPU and a working group", "warm", 1, (*_TRAINER, "grpc")),
    ("Ray: a deadlock fails the run", "deadlock", 2, _RAY),
    ("Ray: ZeRO-2 resumes after a killed worker", "zero2", 1, (*_TRAINER, "deepspeed")),
    ("Ray: ZeRO-3 resumes after a killed worker", "zero3", 1, (*_TRAINER, "deepspeed")),
]


class Row(NamedTuple):
    title: str
    status: str
    detail: str = ""


@dataclass(frozen=True)
class Task:
    """``run`` takes its time limit. It raises, returns None to pass, or returns rows of its own."""

    title: str
    run: Callable[[float], list[Row] | None]
    limit_s: float
    gpus: int = 1
    needs: tuple[str, ...] = ()
    on_gloo: bool = True


def _call(arguments, within_s):
    """Ray's nodes end with their parent. Output goes to a file, which no process that is left can hold open."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            command = [sys.executable, "-m", *map(str, arguments)]
            code = subprocess.run(command, cwd=_HERE.parents[1], stdout=log, stderr=log, timeout=within_s).returncode
        except subprocess.TimeoutExpired:
            code = None
        log.seek(0)
        return code, ("It was still running at its time limit.\n" if code is None else "") + log.read()[-6000:]


def _ray_job(device, workers, name, within_s):
    code, output = _call(["tests.gpu.ray_jobs", device, workers, name], within_s)
    assert code == 0, output


def _pytest_file(path, device, within_s):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "-p", "no:cacheprovider", f"--junitxml={report}", *(["-k", "cpu"] if device == "cpu" else [])]
        code, output = _call(["pytest", path, *options], within_s)
        assert code in (0, 1, 5) and report.exists(), output
        rows = []
        for case in ElementTree.parse(report).iter("testcase"):
            title = case.get("name").removeprefix("test_").replace("_", " ")
            if problems := [*case.iter("failure"), *case.iter("error")]:
                rows.append(Row(title, FAILED, problems[0].text or ""))
            elif skips := list(case.iter("skipped")):
                rows.append(Row(title, NOT_RUN, skips[0].get("message", "")))
            elif device == "cpu" or "cpu" not in title.partition("[")[2]:
                rows.append(Row(title, PASSED))
        return rows or [Row(path.name, NOT_RUN, "needs a GPU")]


def _tasks(device, gpus):
    """Return lanes. Each runs its tasks in turn, so there is never more than one Ray cluster."""
    from tests.gpu import checks

    ray_jobs = [
        Task(title, functools.partial(_ray_job, device, min(gpus, 2), name), 200, least, needs)
        for title, name, least, needs in _RAY_JOBS
    ]
    files = [
        Task(path.name, functools.partial(_pytest_file, path, device), 240, needs=("pytest",))
        for path in sorted(_HERE.glob("test_cuda_*.py"))
    ]
    own = [
        Task(each.title, functools.partial(checks.run, each, device, gpus), 120, each.gpus, each.needs, each.on_gloo)
        for each in checks.CHECKS
    ]
    return [[*files, *own[::3]], own[1::3], own[2::3], ray_jobs]


def _attempt(task, device, gpus, deadline):
    if device == "cpu" and not task.on_gloo:
        return [Row(task.title, NOT_RUN, "needs a GPU")]
    if gpus < task.gpus:
        return [Row(task.title, NOT_RUN, "needs a GPU" if task.gpus == 1 else f"needs {task.gpus} GPUs")]
    if missing := [name for name in task.needs if importlib.util.find_spec(name) is None]:
        return [Row(task.title, NOT_RUN, f"needs {', '.join(missing)}")]
    try:
        if deadline - time.monotonic() < 10:
            return [Row(task.title, NOT_RUN, _OUT_OF_TIME)]
        rows = task.run(min(task.limit_s, deadline - time.monotonic())) or [Row(task.title, PASSED)]
    except Exception as error:
        is_late = time.monotonic() >= deadline
        rows = [Row(task.title, NOT_RUN, _OUT_OF_TIME) if is_late else Row(task.title, FAILED, str(error))]
    print(f"{task.title}: {', '.join(sorted({row.status for row in rows}))}", file=sys.stderr, flush=True)
    return rows


def exit_status(rows):
    if any(row.status == FAILED for row in rows):
        return 1
    is_cut_short = any(row.detail == _OUT_OF_TIME for row in rows)
    return 0 if any(row.status == PASSED for row in rows) and not is_cut_short else 2


def _report(rows):
    for row in rows:
        if row.status == FAILED:
            print(f"\n=== {row.title}\n{row.detail}")
    print()
    for row in sorted(rows, key=lambda row: (PASSED, NOT_RUN, FAILED).index(row.status)):
        print(f"{row.status:<14} {row.title}{f' ({row.detail})' if row.status == NOT_RUN else ''}")
    counts = Counter(row.status for row in rows)
    print(f"\n{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[NOT_RUN]} could not run.")


def main():
    deadline = time.monotonic() + _ALL_S
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the checks on Gloo")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks with this in their title")
    at_once = min(4, max(1, (os.cpu_count() or 1) // 2))
    parser.add_argument("--jobs", type=int, default=at_once, help="checks at a time; 1 for GPUs in exclusive mode")
    options = parser.parse_args()
    if missing := [name for name in ("torch", "psutil", "packaging") if importlib.util.find_spec(name) is None]:
        print(f"Nothing can run: {sys.executable} lacks {', '.join(missing)}.")
        return 2
    import torch

    gpus = 2 if options.device == "cpu" else torch.cuda.device_count()
    hardware = "A rehearsal on Gloo, which says nothing about GPUs" if options.device == "cpu" else f"GPUs: {gpus}"
    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}. {hardware}.", flush=True)

    def run_lane(lane):
        chosen = (task for task in lane if options.only.lower() in task.title.lower())
        return [row for task in chosen for row in _attempt(task, options.device, gpus, deadline)]

    with ThreadPoolExecutor(max(1, options.jobs)) as pool:
        rows = [row for lane in pool.map(run_lane, _tasks(options.device, gpus)) for row in lane]
    _report(rows)
    return exit_status(rows)


if __name__ == "__main__":
    sys.exit(main())
