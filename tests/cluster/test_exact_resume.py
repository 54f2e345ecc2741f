"""A Trainer that resumes is the same run, or says so."""

import collections
import dataclasses
import re

import pytest
import ray.train
import transformers
from click.testing import CliRunner

from ray_resilience import Checkpointer
from ray_resilience.cli import main
from ray_resilience.errors import CheckpointError
from ray_resilience.huggingface import ResilienceCallback, prepare_trainer
from testbed import finetuning, resumes
from testbed.resumes import Case, Watcher, build, train_until_the_fault
from testbed.rows import Rows


def matching(lines, pattern):
    return [line for line in lines if re.search(pattern, line)]


def test_seeded_jobs_resume_bit_for_bit_and_one_that_reads_the_clock_gets_the_warning(job, run_log):
    journal, cases = job.journal, resumes.seeded_cases(seed=12, count=14)

    def train():
        for number, case in enumerate(cases):
            resumes.run(journal, number, case)
        train_until_the_fault(build(journal, Case("clock"), Watcher(8, 10)))
        prepare_trainer(build(journal, Case("clock"), Watcher())).train()

    job.fit(train)

    assert resumes.differences(journal, cases) == {}
    [warning] = matching(run_log(), "is not the same run")
    assert re.search("resumed from step 8 .* at step 9, rank.* had other data than .* reads the clock", warning)
    assert len(matching(run_log(), r"steps? \d+( to \d+)? repeated exactly\.$")) == len(cases)
    assert not matching(run_log(), "settings differ")


def test_after_a_real_kill_the_steps_repeat_the_count_survives_and_the_best_adapter_is_loaded(job, run_log):
    journal = job.journal
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_strategy": "steps"}
    case = Case(sampler="group_by_length", collator="torch", evaluation="on start", adapter="named", arguments=best)

    class Kill(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 10 and args.process_index == 1:
                journal.crash_once()

    def train():
        def score(_):
            return {"score": -abs(trainer.state.global_step - 4)}

        patience = 4 if journal.fired("crash") else 5  # As if the user had changed it.
        watcher, callbacks = Watcher(), (Kill(), transformers.EarlyStoppingCallback(patience))
        trainer = prepare_trainer(build(journal, case, watcher, callbacks, compute_metrics=score))
        trainer.train()
        whole = Watcher()
        build(journal, dataclasses.replace(case, arguments={}), whole).train()
        end = finetuning.digest(trainer.model)
        journal.add("ends", start=watcher.start, steps=watcher.steps, whole=whole.steps, digest=end)

    job.fit(train, max_failures=1)

    assert journal.fired("crash")
    assert len(journal.entries("ends")) == 2
    for end in journal.entries("ends"):
        assert end["start"] == 8
        assert end["steps"] == end["whole"][8:12]
        assert end["digest"] == end["whole"][3][2]
    assert matching(run_log(), "steps 9 to 10 repeated exactly")
    assert "steps 9 to 10 repeated exactly" in CliRunner().invoke(main, ["report", str(job.run_folder)]).stdout


def trained_rows(trainer):
    """Return a list that gets the rows of each step."""
    rows, take_step = [], trainer.training_step

    def training_step(model, inputs, *args, **kwargs):
        rows.append((trainer.state.global_step + 1, inputs["labels"][:, 0].tolist()))
        return take_step(model, inputs, *args, **kwargs)

    trainer.training_step = training_step
    return rows


def test_a_second_worker_trains_the_rest_once_each_and_the_schedule_is_mapped(job, run_log):
    journal = job.journal
    case = Case(rows=48, arguments={"max_steps": -1, "num_train_epochs": 1})

    def train():
        is_first = ray.train.get_context().get_world_size() == 1
        watcher = Watcher(16, 18) if is_first else Watcher()
        trainer = build(journal, case, watcher)
        rows = trained_rows(trainer)
        train_until_the_fault(trainer) if is_first else prepare_trainer(trainer).train()
        kept = [row for step, batch in rows for row in batch if step <= 16]
        journal.add("runs", rows=kept, rates=watcher.rates, step=trainer.state.global_step)

    job.fit(train, workers=1)
    result = job.fit(train)

    first, *reruns = journal.entries("runs")
    assert sorted(row for run in (first, *reruns) for row in run["rows"]) == list(range(48))
    for rerun in reruns:
        assert rerun["step"] == 12
        assert rerun["rates"] == pytest.approx({str(step): 0.01 * (13 - step) / 12 for step in range(9, 13)})
    [warning] = matching(run_log(), "settings differ")
    assert re.search(r"num_workers=2 \(was 1\).*16 of 48 rows.*step 16 becomes step 8", warning)
    assert result.metrics["step"] == 16


EPOCHS = {"max_steps": -1, "num_train_epochs": 2}
RERUNS = {
    "by length": (Case(rows=48, sampler="group_by_length", arguments=EPOCHS), {"per_device_train_batch_size": 3}),
    "by length, in larger steps": (
        Case(rows=48, sampler="group_by_length", arguments=EPOCHS),
        {"gradient_accumulation_steps": 3},
    ),
    "stream": (Case("stream", rows=48, arguments={"max_steps": 3 + 6 + 8}), {"per_device_train_batch_size": 3}),
    "accumulation": (Case(rows=48, sampler="sequential", arguments=EPOCHS), {"gradient_accumulation_steps": 3}),
    "max_steps": (
        Case(rows=48, loader_workers=1, arguments={"max_steps": 3 + 18 + 24}),
        {"per_device_train_batch_size": 1},
    ),
}


def test_changed_settings_get_one_warning_and_each_row_is_still_trained_once_per_pass(job, run_log):
    journal = job.journal

    def changed(case, arguments):
        return dataclasses.replace(case, arguments=case.arguments | arguments)

    def train():
        for name, (case, arguments) in RERUNS.items():
            # The rerun saves within the pass that it has taken over, and is cut short too.
            for attempt, each in enumerate((case, changed(case, arguments), changed(case, arguments))):
                watcher = Watcher(3, 4) if attempt == 0 else Watcher()
                trainer = build(journal, each, watcher, (SaveAfterOneStep(watcher),) * (attempt == 1))
                rows = trained_rows(trainer)
                train_until_the_fault(trainer) if attempt < 2 else prepare_trainer(trainer).train()
                kept = [row for step, batch in rows for row in batch if attempt == 2 or step <= watcher.save_at]
                journal.add("rows", name=name, rows=kept)

        own_loader = Case(sampler="own loader", arguments=EPOCHS)
        train_until_the_fault(build(journal, own_loader, Watcher(3, 4)))
        with pytest.raises(CheckpointError, match=r"batches of 2 .* does not tell which rows are left"):
            prepare_trainer(build(journal, changed(own_loader, {"per_device_train_batch_size": 3}), Watcher())).train()
        watcher = Watcher()
        prepare_trainer(
            build(journal, changed(own_loader, {"learning_rate": 0.5, "max_grad_norm": 2}), watcher)
        ).train()
        assert watcher.rates[4] == pytest.approx(0.01 * 9 / 12)

    job.fit(train)

    for name in RERUNS:
        rows = [row for entry in journal.entries("rows") if entry["name"] == name for row in entry["rows"]]
        assert collections.Counter(rows) == dict.fromkeys(range(48), 2), name
    [warning] = matching(run_log(), "learning_rate")
    assert re.search(r"checkpoint's values hold: learning_rate=0.01 \(not 0.5\).*from_pretrained", warning)
    assert "new values hold: max_grad_norm=2 (was 1)" in warning
    assert len(matching(run_log(), "settings differ")) == len(RERUNS) + 1
    assert not matching(run_log(), "is not the same run")


class SaveAfterOneStep(transformers.TrainerCallback):
    def __init__(self, watcher):
        self.watcher = watcher

    def on_train_begin(self, args, state, control, **kwargs):
        self.watcher.save_at, self.watcher.fault_at = state.global_step + 1, state.global_step + 2


class Peeks(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 8:
            next(iter(kwargs["train_dataloader"]))


class KeepsADeque(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
    def __init__(self):
        self.recent = collections.deque()

    def on_step_end(self, args, state, control, **kwargs):
        self.recent.appendleft(state.global_step)

    def state(self):
        return {"args": {}, "attributes": {"recent": list(self.recent)}}


class DropsBatches(transformers.Trainer):
    def get_batch_samples(self, batches, *args):
        return super().get_batch_samples((each for each in batches if each["labels"][0, 0] % 16 >= 8), *args)


class LoadsMore(transformers.Trainer):
    has_loaded = False

    def _load_from_checkpoint(self, *args, **kwargs):
        super()._load_from_checkpoint(*args, **kwargs)
        self.has_loaded = True


def test_subclasses_and_callbacks_that_meddle_resume_bit_for_bit(job, run_log):
    journal = job.journal

    def by_add_callback(trainer):
        trainer.add_callback(ResilienceCallback())
        trainer.train(resume_from_checkpoint=Checkpointer().latest())

    def compare(name, case, callback=None, kind=None, start=lambda each: prepare_trainer(each).train(), **parts):
        def new(watcher):
            trainer = build(journal, case, watcher, (callback(),) if callback else (), **parts)
            trainer.__class__ = kind or type(trainer)
            return trainer

        whole, resumed = Watcher(), Watcher()
        new(whole).train()
        with pytest.raises(resumes.Fault):
            start(new(Watcher(8, 10)))
        start(trainer := new(resumed))
        journal.add("runs", name=name, same=len(whole.steps) > 10 and resumed.steps == whole.steps[8:])
        return trainer

    def train():
        compare("late", Case(adapter="with a head"), start=by_add_callback)
        compare("peeks", Case(), Peeks)
        compare("deque", Case(), KeepsADeque)
        compare("drops", Case("stream", rows=64, arguments={"max_steps": 12}), kind=DropsBatches)
        assert compare("loads", Case(adapter="native"), kind=LoadsMore).has_loaded
        rank = ray.train.get_context().get_world_rank()
        compare("uneven", Case(sampler="own loader"), train_dataset=Rows(24 - rank))

    job.fit(train)

    assert [run["same"] for run in journal.entries("runs")] == [True] * 12, journal.entries("runs")
    assert matching(run_log(), "KeepsADeque.recent start afresh")
    assert not matching(run_log(), "is not the same run|may be dropped")
