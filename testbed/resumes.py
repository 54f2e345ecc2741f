"""Trainer jobs as people write them, each run whole by a stock Trainer and then through a fault by ours.

A fault here is an exception on every rank, after which the same process builds a new Trainer. So many cases share a
``fit``.
"""

import contextlib
import dataclasses
import gc
import random
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from ray_resilience.huggingface import prepare_trainer
from testbed import finetuning
from testbed.journal import Journal
from testbed.rows import Collator, Rows, SizedStream, Stream

CHOICES: dict[str, tuple[Any, ...]] = {
    "dataset": ("list", "augmented", "stream", "shuffled stream", "sized stream", "stream per rank"),
    "rows": (24, 21),
    "sampler": ("random", "group_by_length", "sequential", "own loader"),
    "collator": ("plain", "torch", "numpy and python", "own generator"),
    "loader_workers": (0, 0, 0, 1, 2),
    "persistent": (False, True),
    "accumulation": (1, 2, 4),
    "evaluation": ("no", "steps", "epoch", "on start"),
    "saving": ("first pass", "second pass", "last step of a pass", "epoch"),
    "adapter": (None, None, "default", "named", "two", "native", "with a head"),
    "mode": ("ddp", "ddp", "zero1", "zero2", "zero3"),
    "drawing_callback": (False, True),
}


@dataclass(frozen=True)
class Case:
    dataset: str = "list"
    rows: int = 24
    sampler: str = "random"
    collator: str = "plain"
    loader_workers: int = 0
    persistent: bool = False
    accumulation: int = 1
    evaluation: str = "no"
    saving: str = "second pass"
    adapter: str | None = None
    mode: str = "ddp"
    drawing_callback: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def steps_per_pass(self) -> int:
        """With two workers and batches of two."""
        return -(-self.rows // (4 * self.accumulation))

    @property
    def saved_step(self) -> int:
        whole = self.steps_per_pass
        return {"first pass": 1, "second pass": whole + (whole + 1) // 2}.get(self.saving, whole)


def seeded_cases(seed: int, count: int) -> list[Case]:
    """Each choice comes equally often, as far as the stock Trainer can run it."""
    generator = random.Random(seed)
    columns = {
        name: generator.sample(choices * -(-count // len(choices)), -(-count // len(choices)) * len(choices))
        for name, choices in CHOICES.items()
    }
    return [_runnable(Case(**{name: column[row] for name, column in columns.items()})) for row in range(count)]


def _runnable(case: Case) -> Case:
    if "stream" in case.dataset:
        case = dataclasses.replace(case, sampler="random")
    if case.dataset == "sized stream":  # Each worker would yield all of its length.
        case = dataclasses.replace(case, loader_workers=min(case.loader_workers, 1))
    if case.mode != "ddp" and case.adapter not in (None, "default", "named"):
        case = dataclasses.replace(case, mode="ddp")
    return dataclasses.replace(case, persistent=case.persistent and case.loader_workers > 0)


class Fault(Exception):
    pass


class Watcher(transformers.TrainerCallback):
    """Notes each step's weights, and asks for one save and one fault."""

    def __init__(self, save_at: int | None = None, fault_at: int | None = None, draws: bool = False) -> None:
        self.save_at, self.fault_at, self.draws = save_at, fault_at, draws
        self.start: int | None = None
        self.steps: list[tuple[int, float, str]] = []
        self.rates: dict[int, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.start = state.global_step

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.draws:
            torch.rand(1)

    on_epoch_end = on_evaluate = on_epoch_begin

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.rates[state.global_step + 1] = kwargs["optimizer"].param_groups[0]["lr"]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.steps.append((state.global_step, state.epoch, finetuning.digest(kwargs["model"])))
        control.should_save |= state.global_step == self.save_at
        if state.global_step == self.fault_at:
            raise Fault


class OwnLoaderTrainer(transformers.Trainer):
    """Its loader is torch's, which accelerate has not prepared."""

    def get_train_dataloader(self) -> Any:
        args, generator = self.args, torch.Generator().manual_seed(self.args.process_index)
        return torch.utils.data.DataLoader(
            self.train_dataset,
            batch_size=args.train_batch_size * args.world_size,
            shuffle=True,
            generator=generator,
            collate_fn=self.data_collator,
            num_workers=args.dataloader_num_workers,
            persistent_workers=args.dataloader_persistent_workers,
        )


def model_of(case: Case) -> Any:
    model = finetuning.tiny_model()
    if case.adapter is None:
        return model
    import peft

    def config() -> Any:
        return peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")

    if case.adapter == "native":
        model.add_adapter(config(), "mine")
        return model
    model = peft.get_peft_model(model, config(), adapter_name="mine" if case.adapter == "named" else "default")
    if case.adapter == "two":
        model.add_adapter("second", config())
        model.base_model.set_adapter(["default", "second"])
    if case.adapter == "with a head":
        model.base_model.model.transformer.ln_f.requires_grad_(True)
    return model


def dataset_of(case: Case) -> Any:
    if "stream" not in case.dataset:
        return Rows(case.rows, case.dataset)
    return (SizedStream if case.dataset == "sized stream" else Stream)(case.rows, case.dataset == "shuffled stream")


def build(journal: Journal, case: Case, watcher: Watcher, callbacks: tuple[Any, ...] = (), **parts: Any) -> Any:
    """Return a stock Trainer."""
    gc.collect()  # The loader workers of the one before.
    arguments = {
        "max_steps": 2 * case.steps_per_pass + 3,
        "gradient_accumulation_steps": case.accumulation,
        "dataloader_num_workers": case.loader_workers,
        "dataloader_persistent_workers": case.persistent,
        "dataloader_pin_memory": finetuning.on_a_gpu(),
        "eval_strategy": "steps" if case.evaluation == "on start" else case.evaluation,
        "eval_on_start": case.evaluation == "on start",
        "save_strategy": "no",
        "load_best_model_at_end": False,
        "metric_for_best_model": None,
        "remove_unused_columns": False,
        "accelerator_config": {"dispatch_batches": False} if case.dataset == "stream per rank" else None,
    }
    if "train_sampling_strategy" in transformers.TrainingArguments.__dataclass_fields__:
        arguments["train_sampling_strategy"] = case.sampler.replace("own loader", "random")
    else:
        arguments["group_by_length"] = case.sampler == "group_by_length"
    args = finetuning.training_arguments(journal, finetuning.Recipe(case.mode, arguments=arguments | case.arguments))
    parts = {
        "train_dataset": dataset_of(case),
        "eval_dataset": Rows(4),
        "data_collator": Collator(case.collator),
    } | parts
    kind = OwnLoaderTrainer if case.sampler == "own loader" else transformers.Trainer
    trainer = kind(model_of(case), args, callbacks=[watcher, *callbacks], **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    if case.adapter and case.mode != "ddp":
        finetuning.drop_empty_groups(trainer)
    return trainer


def train_until_the_fault(trainer: Any) -> None:
    with contextlib.suppress(Fault):
        prepare_trainer(trainer).train()
        raise AssertionError("the fault did not fire")


def run(journal: Journal, number: int, case: Case) -> None:
    """On every rank."""
    saved, draws = case.saved_step, case.drawing_callback
    whole, resumed = Watcher(draws=draws), Watcher(draws=draws)
    build(journal, case, whole).train()
    by_epoch = case.saving == "epoch"
    cut = Watcher(None if by_epoch else saved, saved + (1 if by_epoch else 2), draws)
    if by_epoch:
        case = dataclasses.replace(case, arguments=case.arguments | {"save_strategy": "epoch"})
    train_until_the_fault(build(journal, case, cut))
    prepare_trainer(build(journal, case, resumed)).train()
    journal.add("cases", number=number, start=resumed.start, whole=whole.steps, cut=cut.steps, resumed=resumed.steps)


def differences(journal: Journal, cases: list[Case], workers: int = 2) -> dict[int, str]:
    """Return, by its number, how each case fails to be the same run."""
    found, entries = {}, journal.entries("cases")
    assert sorted(entry["number"] for entry in entries) == sorted(list(range(len(cases))) * workers)
    for entry in entries:
        case, whole = cases[entry["number"]], entry["whole"]
        if len({weights for *_, weights in whole}) < len(whole) - 1:
            found[entry["number"]] = f"the weights did not change: {case}"
        elif entry["cut"] != whole[: len(entry["cut"])]:
            found[entry["number"]] = f"it differs from stock before the fault: {case}"
        elif entry["start"] != case.saved_step or entry["resumed"] != whole[case.saved_step :]:
            found[entry["number"]] = f"it differs after the resume at step {entry['start']}: {case}"
    return found
