"""How long a Trainer's save blocks training: with the plugin and a slow store, and without it on a local folder."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import transformers
from ray.train.torch import TorchConfig

from ray_resilience.huggingface import prepare_trainer
from release_tests.bench import Bench
from release_tests.results import Figure
from testbed import finetuning
from testbed.journal import Journal


class SaveTimer(transformers.TrainerCallback):
    """Times from the end of a step that saves to the start of the next."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.started: float | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter() if control.should_save else None

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.started is not None and args.process_index == 0:
            self.journal.add("saves", seconds=time.perf_counter() - self.started)


def train(journal: Journal, plugin: bool, mode: str, layers: int, width: int, saves: int) -> None:
    changes = {"max_steps": 2 * saves + 1, "eval_strategy": "no", "load_best_model_at_end": False}
    # Without a limit stock deletes nothing, which would count against it.
    changes |= {"metric_for_best_model": None, "save_total_limit": None}
    shape = transformers.GPT2Config(
        n_layer=layers, n_embd=width, n_head=8, vocab_size=8192, bos_token_id=0, eos_token_id=0
    )
    args = finetuning.training_arguments(journal, finetuning.Recipe(mode, arguments=changes))
    model, callbacks = transformers.GPT2LMHeadModel(shape), [SaveTimer(journal)]
    trainer = transformers.Trainer(model, args, train_dataset=finetuning.samples(256), callbacks=callbacks)
    (prepare_trainer(trainer) if plugin else trainer).train()


def run(bench: Bench, layers: int, width: int, saves: int, repeats: int, megabytes_per_s: float) -> Iterator[Figure]:
    for mode in ("ddp", "zero2"):
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for plugin in (False, True) * repeats:
            job = bench.job(megabytes_per_s)
            function = functools.partial(train, job.journal, plugin, mode, layers, width, saves)
            job.fit(function, torch_config=None if plugin else TorchConfig())
            seconds[plugin] += job.journal.values("saves", "seconds")
        title = f"Blocked per Trainer save, {mode}, store at {megabytes_per_s:g} MB/s"
        yield Figure("blocked", title, "s", seconds[True], seconds[False], "stock, to a local folder")
