"""States of very many small parts, through a ``Checkpointer`` in a job of one worker.

A size is that of all files in the stored checkpoint, the manifest included. A restore is the whole call: the requests
to the controller, the verification of the node's own copy, and the load into a fresh state. Its baseline is
``torch.load`` of one file on the same disk, with ``load_state_dict`` where there is one.
"""

import functools
import gc
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ray_resilience import Checkpointer
from ray_resilience.checkpoint.worker import session
from release_tests import stock
from release_tests.bench import Bench
from release_tests.results import Figure
from testbed.journal import Journal

KINDS = {"dict": "in a dict", "module": "in a module", "optimizer": "in a module and its optimizer"}
EXPERTS_PER_LAYER = 100
State = dict[str, Any]


def counts(size: int) -> State:
    return {"counts": {f"t{index}": index for index in range(size)}}


def save_counts(size: int) -> None:
    Checkpointer().save(0, counts(size))


def experts(kind: str, tensors: int, trained: bool = False) -> State:
    """Tensors of 1 KiB, no two equal. With an optimizer, half of them are its momentum, which a fresh one lacks."""
    if kind == "dict":
        return {"weights": {f"expert{index}": torch.rand(256) for index in range(tensors)}}
    layers = tensors // EXPERTS_PER_LAYER // (2 if kind == "optimizer" else 1)
    model = torch.nn.ModuleList(
        torch.nn.ModuleList(torch.nn.Linear(16, 16, bias=False) for _ in range(EXPERTS_PER_LAYER))
        for _ in range(layers)
    )
    if kind == "module":
        return {"model": model}
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    if trained:
        for parameter in model.parameters():
            parameter.grad = torch.rand_like(parameter)
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def state_dicts(state: State) -> State:
    return {key: value if isinstance(value, dict) else value.state_dict() for key, value in state.items()}


def values_in(state: State) -> torch.Tensor:
    found = state_dicts(state)
    momentum = [each["momentum_buffer"] for each in found.pop("optimizer", {"state": {}})["state"].values()]
    return torch.stack([*momentum, *(tensor for tensors in found.values() for tensor in tensors.values())])


def stock_restore(path: str, state: State) -> None:
    for key, value in torch.load(path).items():
        if isinstance(state[key], dict):
            state[key] = value
        else:
            state[key].load_state_dict(value)


def save_and_restore(journal: Journal, tensors: int, repeats: int) -> None:
    checkpointer, path = Checkpointer(), f"{stock.scratch_folder()}/state.pt"

    def timed(label: str, action: Callable[[State], object], state: State) -> None:
        gc.collect()
        started = time.perf_counter()
        action(state)
        journal.add(label, seconds=time.perf_counter() - started)

    def save(state: State) -> None:
        checkpointer.save(0, state)
        checkpointer.wait()

    for kind in KINDS:
        for count in (tensors // 10, tensors):
            state = experts(kind, count, trained=True)
            timed(f"save {kind} {count}", save, state)
            session.current().flush()  # Old copies are removed between the samples, and not during them.
            torch.save(state_dicts(state), path)
            saved = values_in(state)
            for _ in range(repeats):
                for side, restore in (
                    ("ours", checkpointer.restore),
                    ("stock", functools.partial(stock_restore, path)),
                ):
                    state = experts(kind, count)
                    timed(f"{side} {kind} {count}", restore, state)
                    assert torch.equal(values_in(state), saved)


def run(bench: Bench, values: int, tensors: int, repeats: int) -> Iterator[Figure]:
    bench.cluster.reset(nodes=1)
    job = bench.job()
    job.fit(functools.partial(save_counts, values), workers=1)
    stored = sum(path.stat().st_size for path in job.run_folder.glob("checkpoint_*/**/*") if path.is_file())
    assert job.stored_steps() == [0]
    pickled = len(pickle.dumps(counts(values)))
    yield Figure("size", f"Stored size of a dict of {values} numbers", "kB", [stored / 1e3], [pickled / 1e3], "pickle")

    job = bench.job()
    job.fit(functools.partial(save_and_restore, job.journal, tensors, repeats), workers=1)
    fewer = f"{tensors // 10} tensors"
    for kind, where in KINDS.items():
        ours, theirs, saves = (
            [job.journal.values(f"{side} {kind} {count}", "seconds") for count in (tensors, tensors // 10)]
            for side in ("ours", "stock", "save")
        )
        yield Figure("restore", f"Restore {tensors} tensors of 1 KiB {where}", "s", ours[0], theirs[0], "torch.load")
        yield Figure("growth", "The same, beside a tenth of them", "s", ours[0], ours[1], fewer)
        yield Figure("save", "Save them, until durable", "s", saves[0], saves[1], fewer)
