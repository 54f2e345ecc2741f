"""What releases of transformers do differently. ``make test-range`` runs this on each stack."""

from unittest.mock import Mock

import pytest
import transformers

from ray_resilience import Checkpointer
from ray_resilience.huggingface import prepare_trainer
from testbed import finetuning
from testbed.finetuning import BEST_STEP, STEPS, Recipe


@pytest.mark.parametrize("workers", [1, 2])
def test_resumes_in_a_later_epoch_from_the_best_save_and_after_the_last_step(job, workers):
    journal = job.journal
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    cases = {"epoch1": ({}, 9), "best": ({"save_strategy": "best"}, 9), "finished": (by_epoch, None)}

    class Interrupt(transformers.TrainerCallback):
        def __init__(self, step):
            self.step = step

        def on_step_end(self, args, state, control, **_):
            if state.global_step == self.step:
                raise InterruptedError

    def train():
        def trainer(label, arguments, *callbacks):
            recipe, six_steps = Recipe(label=label, arguments=arguments), finetuning.samples(12 * workers)
            return prepare_trainer(finetuning.build(journal, recipe, callbacks, train_dataset=six_steps))

        trainer("reference", {}).train()
        for label, (arguments, step) in cases.items():
            interrupted = trainer(label, arguments, Interrupt(step))
            interrupted._load_best_model = Mock(side_effect=InterruptedError)  # At the latest, just before the end.
            with pytest.raises(InterruptedError):
                interrupted.train()
            Checkpointer().wait()
            resumed = trainer(label, arguments)
            resumed.train()
            evaluated = [entry["step"] for entry in resumed.state.log_history if "eval_loss" in entry]
            journal.add(f"ends{label}", digest=finetuning.digest(resumed.model), evaluated=evaluated)

    job.fit(train, workers=workers)
    reference = finetuning.weights_by_step(journal, "reference")
    assert len(set(reference.values())) == STEPS
    for label, start in (("epoch1", 8), ("best", BEST_STEP)):
        assert journal.values(f"starts{label}", "step") == [0] * workers + [start] * workers
        assert finetuning.weights_by_step(journal, label) == reference, label
        assert journal.values(f"ends{label}", "digest") == [reference[BEST_STEP]] * workers, label
    assert journal.values("startsfinished", "step") == [0] * workers + [STEPS] * workers
    assert sorted(journal.values("stepsfinished", "step")) == sorted([*range(1, STEPS + 1)] * workers)
    assert journal.values("endsfinished", "evaluated") == [[6, STEPS]] * workers
    assert journal.values("endsfinished", "digest") == [finetuning.weights_by_step(journal, "finished")[6]] * workers
