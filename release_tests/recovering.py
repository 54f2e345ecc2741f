"""The jobs of the ``recovery`` case. Each imports its libraries when it starts, so that this has its own time.

As a module, it is the plain loop under torchrun, or starts torch's elastic agent with a forkserver.
"""

import hashlib
import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from testbed.journal import Journal

_STEPS_PER_FAULT = 4
_CALM_S = 1.0


@dataclass(frozen=True)
class Plan:
    """``job`` is "plain", "ddp" or "zero2". ``fault`` is "kill", "exception", "lost node", "vanished node" or empty."""

    job: str
    fault: str
    faults: int
    loader_workers: int = 0

    @property
    def steps(self) -> int:
        return _STEPS_PER_FAULT * (self.faults + 1)

    @property
    def takes_a_node(self) -> bool:
        return self.fault.endswith("node")


def note(journal: Journal, name: str) -> None:
    if os.environ["RANK"] == "0":
        journal.write("milestones", name=name)


def before_step(journal: Journal, plan: Plan, side: str, done: int) -> None:
    """Strike rank 1 one step after a save, once the job has been calm for a while, as a long one would have been."""
    number = done // _STEPS_PER_FAULT
    if not plan.fault or not number or done % _STEPS_PER_FAULT != 1 or dist.get_rank() != 1:
        return
    if not journal.first_time(str(number)):
        return
    if plan.takes_a_node:
        journal.write("wants an idle node")
        while len(journal.entries("idle nodes")) < number:
            time.sleep(0.1)
    if side == "plugin":
        from testbed import spares

        spares.wait_for(3 if plan.takes_a_node else 2)
    time.sleep(_CALM_S + number * 2 / plan.faults)  # Spread over Ray's polls, which are 2 s apart.
    journal.write("milestones", name="fault")
    if plan.fault == "exception":
        raise RuntimeError("A fault on purpose.")
    if plan.takes_a_node:
        journal.write("lose", ip=os.environ["NODE_IP"])
        time.sleep(600)
    os.kill(os.getpid(), signal.SIGKILL)


def train(journal: Journal, plan: Plan, side: str) -> None:
    note(journal, "entered")
    (plain_loop if plan.job == "plain" else with_trainer)(journal, plan, side)


def with_trainer(journal: Journal, plan: Plan, side: str) -> None:
    from transformers import PrinterCallback, Trainer, TrainerCallback

    from release_tests import stock
    from testbed import finetuning

    if plan.job == "zero2":
        import deepspeed  # noqa: F401
    note(journal, "imported")

    class Steps(TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            before_step(journal, plan, side, state.global_step)

        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            note(journal, "step")

    changes = {"max_steps": plan.steps, "save_steps": _STEPS_PER_FAULT, "eval_strategy": "no", "logging_strategy": "no"}
    changes |= {
        "load_best_model_at_end": False,
        "metric_for_best_model": None,
        "dataloader_num_workers": plan.loader_workers,
    }
    args = finetuning.training_arguments(journal, finetuning.Recipe(plan.job, arguments=changes))
    trainer = Trainer(finetuning.tiny_model(), args, train_dataset=finetuning.samples(64), callbacks=[Steps()])
    trainer.remove_callback(PrinterCallback)
    note(journal, "built")
    finetuning.prepare_trainer(trainer).train() if side == "plugin" else stock.train(trainer)
    journal.add("ends", digest=finetuning.digest(trainer.model))


def plain_loop(journal: Journal, plan: Plan, side: str) -> None:
    note(journal, "imported")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))))
    optimizer = torch.optim.AdamW(model.parameters())
    state: dict[str, Any] = {"model": model, "optimizer": optimizer}
    note(journal, "built")
    path, done = journal.folder / "state.pt", 0
    if side == "plugin":
        from ray_resilience import Checkpointer

        checkpointer = Checkpointer()
        done = checkpointer.restore(state) or 0
    elif path.exists():
        done, saved = torch.load(path)
        for name, part in state.items():
            part.load_state_dict(saved[name])
    for step in range(done + 1, plan.steps + 1):
        before_step(journal, plan, side, step - 1)
        optimizer.zero_grad()
        inputs = torch.randn(8, 64, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
        model(inputs).square().mean().backward()
        optimizer.step()
        note(journal, "step")
        if step % _STEPS_PER_FAULT == 0 and side == "plugin":
            checkpointer.save(step, state)
        elif step % _STEPS_PER_FAULT == 0 and dist.get_rank() == 0:
            torch.save((step, {name: part.state_dict() for name, part in state.items()}), path)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    journal.write("ends", digest=hashlib.sha256(weights.numpy().tobytes()).hexdigest())


def without_ray(folder: str, faults: int, side: str) -> None:
    dist.init_process_group("gloo")
    train(Journal(Path(folder)), Plan("plain", "kill", faults), side)
    dist.destroy_process_group()


def main(folder: str, faults: str, side: str, port: str) -> None:
    if side == "torchrun":
        return without_ray(folder, int(faults), side)
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    multiprocessing.set_forkserver_preload(["torch._dynamo", "release_tests.recovering"])
    rendezvous: dict[str, Any] = {"rdzv_backend": "c10d", "rdzv_endpoint": f"127.0.0.1:{port}", "run_id": "recovery"}
    config = LaunchConfig(
        1, 1, 2, max_restarts=int(faults), start_method="forkserver", local_addr="127.0.0.1", **rendezvous
    )
    elastic_launch(config, without_ray)(folder, int(faults), side)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
