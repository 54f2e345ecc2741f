"""From a fault to the next finished step: beside stock Ray, torchrun, and torch's elastic agent with a forkserver."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import ray
import ray.train

from release_tests import recovering, stock
from release_tests.bench import Bench
from release_tests.recovering import Plan
from release_tests.results import Check, Figure
from testbed.cluster import Cluster, end_with_parent, free_port, wait_until
from testbed.jobs import Job
from testbed.journal import Journal

_LONGEST_SILENCE_S = 240
_PARTS = {
    "noticed": "noticing",
    "entered": "teardown and start",
    "imported": "imports",
    "built": "building the model",
    "step": "restore and step",
}


class Listener(ray.train.UserCallback):
    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        self.journal.write("milestones", name="noticed")


def recoveries(journal: Journal) -> list[dict[str, float]]:
    """Return each recovery's seconds: in all, by the milestone that ends each part, and since Ray's verdict."""
    milestones = sorted(journal.entries("milestones"), key=lambda milestone: milestone["time"])
    found = []
    for start in (milestone["time"] for milestone in milestones if milestone["name"] == "fault"):
        later = [milestone for milestone in milestones if milestone["time"] > start]
        entered = next(milestone["time"] for milestone in later if milestone["name"] == "entered")
        parts, before = {}, start
        for name in _PARTS:
            after = start if name == "noticed" else entered
            times = (each["time"] for each in later if each["name"] == name and each["time"] >= after)
            moment = next(times, before)
            moment = before if name == "noticed" and moment > entered else moment
            parts[name], before = moment - before, moment
        marked = next((each["time"] for each in later if each["name"] == "marked dead"), start)
        found.append({"all": before - start, "since marked dead": max(before - marked, 0), **parts})
    return found


def _has_stepped_since(journal: Journal, moment: float) -> bool:
    return any(each["name"] == "step" and each["time"] > moment for each in journal.entries("milestones"))


def on_ray(job: Job, plan: Plan, side: str) -> Journal:
    journal, cluster = job.journal, job.cluster
    lost = 0

    def take_nodes_away() -> None:
        nonlocal lost
        assert isinstance(cluster, Cluster)
        for doomed in journal.entries("lose")[lost:]:
            lost += 1
            node = cluster.node_at(doomed["ip"])
            if plan.fault == "vanished node":
                node.vanish()
                wait_until(lambda: _has_stepped_since(journal, doomed["time"]), _LONGEST_SILENCE_S)  # noqa: B023
            cluster.lose(node)
            journal.write("milestones", name="marked dead")
        if len(journal.entries("wants an idle node")) > len(journal.entries("idle nodes")):
            cluster.add_node()
            journal.write("idle nodes")

    function = functools.partial(recovering.train, journal, plan, side)
    options = stock.config_for(side == "plugin")
    job.fit(function, take_nodes_away, max_failures=plan.faults, run={"callbacks": [Listener(journal)]}, **options)
    return journal


def under_torchrun(job: Job, plan: Plan, side: str) -> Journal:
    arguments = [str(job.journal.folder), str(plan.faults), side]
    command = [sys.executable, "-m", "release_tests.recovering", *arguments, str(free_port())]
    if side == "torchrun":
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        launcher += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
        command = [*launcher, f"--max-restarts={plan.faults}", *command[1:]]
    environment = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=environment, check=True, timeout=600, capture_output=True, preexec_fn=end_with_parent)
    return job.journal


def run(bench: Bench, faults: int, rows: dict[str, dict[str, Any]]) -> Iterator[Figure | Check]:
    @functools.cache
    def right_weights(plan: Plan) -> str:
        (digest,) = set(on_ray(bench.job(), plan, "plugin").values("ends", "digest"))
        return str(digest)

    for key, row in rows.items():
        plan, title = (
            Plan(row["job"], row["fault"], row.get("faults", faults), row.get("loader_workers", 0)),
            row["title"],
        )
        bench.cluster.reset(nodes=2)
        right = right_weights(Plan(plan.job, "", plan.faults))
        journal = on_ray(bench.job(), plan, "plugin")
        ours = recoveries(journal)
        for place, side in enumerate(row["beside"]):
            bench.cluster.reset(nodes=2)
            theirs = recoveries((on_ray if side == "stock" else under_torchrun)(bench.job(), plan, side))
            assert len(ours) == len(theirs) == plan.faults, "a fault did not fire"
            titles = {"all": title} | {part: f"Of that: {name}" for part, name in _PARTS.items() if place == 0}
            if plan.fault == "lost node":
                titles = {"since marked dead": f"{title}, from when Ray marks it dead"} | titles
            for number, (part, name) in enumerate(titles.items()):
                own, other = ([each[part] for each in recovered] for recovered in (ours, theirs))
                figure = Figure(f"{key} {side} {part}" if place or number else key, name, "s", own, other, side)
                print(f"{name}: {figure.ratio} of {side}", flush=True)
                yield figure
        is_exact = journal.values("ends", "digest") == [right] * 2
        yield Check(f"{title}: the weights are an uninterrupted run's", is_exact, f"after {plan.faults} faults")
