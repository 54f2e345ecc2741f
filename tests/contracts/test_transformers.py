"""The private steps of the Trainer and DeepSpeed's file names, as _compat/ expects them."""

import inspect
import logging
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from accelerate.data_loader import DataLoaderDispatcher

from ray_resilience._compat.transformers import deepspeed_files, loaders, trainer as hf_trainer
from ray_resilience.dataloader.parent.resumable import position_of
from ray_resilience.errors import ConfigError
from testbed import finetuning


def source_of(*methods):
    """Releases divide the training loop among methods in different ways."""
    return "".join(
        inspect.getsource(vars(transformers.Trainer)[name]) for name in methods if name in vars(transformers.Trainer)
    )


@pytest.mark.parametrize(
    ("methods", "uses"),
    [
        (["_inner_training_loop"], ["on_train_begin(", "resume_from_checkpoint", "for epoch in range(epochs_trained,"]),
        (["_inner_training_loop", "_run_epoch"], ["self.get_batch_samples(", "not to be a single sample"]),
        (["_inner_training_loop", "_init_training_state", "_prepare_for_training"], ["handler.train_dataloader ="]),
        (["_maybe_log_save_evaluate"], ["_determine_best_metric(metrics=", "_save_checkpoint(", "on_save("]),
        (["_save_checkpoint"], ["_get_output_dir(", "rotate_checkpoints("]),
        (hf_trainer._LAST_ROTATION_IN, ["_load_best_model()", "_get_output_dir(", "on_train_end("]),
        (["_determine_best_metric"], ["best_global_step"]),
        (["_inner_training_loop"], ["self.set_initial_training_values(", "if args.eval_on_start:", "self._evaluate("]),
        (["_inner_training_loop", "_run_epoch"], ["self._load_rng_state(", "handler.on_epoch_end("]),
        (["save_model"], ["self._save(output_dir, state_dict=state_dict)"]),
    ],
)
def test_the_trainer_goes_through_the_steps_that_we_wrap(methods, uses):
    assert [use for use in uses if use not in source_of(*methods)] == []


def test_the_epoch_is_worked_out_between_the_two_calls_at_which_we_swap_the_step():
    source = source_of("_inner_training_loop", "_init_training_state")
    marks = ("self._load_callback_state()", "epochs_trained = int(", "state.init_training_references(")
    assert sorted(marks, key=source.index) == list(marks)


def test_the_dispatcher_keeps_its_first_slice_for_padding():
    source = inspect.getsource(DataLoaderDispatcher.__iter__)
    assert source.index("first_batch = self.slice_fn(") < source.index(" batch = self.slice_fn(")


@pytest.mark.parametrize("own", [0, 12])
def test_while_rank_0_reads_a_pass_again_no_rank_waits_for_more_than_a_step(monkeypatch, own):
    calls = []
    monkeypatch.setattr(loaders, "broadcast_object_list", lambda _: calls.append("wait") or [12])
    calls.extend("read" for _ in loaders.TrainLoader.in_step_with_the_reader(SimpleNamespace(reads_per_batch=4), own))
    assert calls == ["wait", *(["wait"] + ["read"] * (own // 3)) * 3]


def test_every_step_exists():
    assert [name for name in hf_trainer.STEPS.values() if not hasattr(transformers.Trainer, name)] == []


def test_a_resume_either_keeps_a_missing_best_checkpoint_or_warns_in_the_words_that_we_silence():
    source = source_of("_inner_training_loop", "_init_training_state")
    assert ("best_model_checkpoint = None" in source) == ("recorded in the resumed state does not" in source)


def test_a_weight_that_zero_hands_over_twice_is_tied_again_after_loading(tmp_path):
    model = finetuning.tiny_model()
    trainer = transformers.Trainer(model, transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to="none"))
    hf_trainer.keep_tied_weights_tied(trainer)
    trainer._save(str(tmp_path), state_dict={name: tensor.clone() for name, tensor in model.state_dict().items()})
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert finetuning.digest(loaded) == finetuning.digest(model)


def test_a_trainer_without_a_step_is_refused_by_version():
    with pytest.raises(ConfigError, match=f"transformers {transformers.__version__} is not supported"):
        hf_trainer.wrap(SimpleNamespace(), "save", print)


def test_deepspeed_names_its_shards_as_we_expect():
    from deepspeed import DeepSpeedEngine

    engine = SimpleNamespace(
        _get_zero_ckpt_prefix=lambda *args, **kw: DeepSpeedEngine._get_zero_ckpt_prefix(None, *args, **kw)
    )
    shards = [DeepSpeedEngine._get_rank_zero_ckpt_name(engine, "", "global_step4", 0, rank, True) for rank in range(3)]
    assert deepspeed_files.optimizer_shards([*shards, "latest"]) == 3
    assert deepspeed_files.unread_shards({}, shards, rank=1, world_size=3) == {shards[0], shards[2]}
    assert deepspeed_files.unread_shards({}, shards, rank=1, world_size=4) == set()
    assert deepspeed_files.unread_shards({"zero_optimization": {"elastic_checkpoint": True}}, shards, 1, 3) == set()


def test_the_trainers_warnings_come_back():
    log = logging.getLogger(transformers.trainer.__name__)
    before = list(log.filters)
    hf_trainer.silence_missing_best_warning()
    hf_trainer.silence_empty_epoch_warning(True)
    assert len(log.filters) == len(before) + 2
    hf_trainer.restore_warnings()
    assert log.filters == before


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_seeded_masking_collator_goes_on_with_its_draws(workers):
    words = tokenizers.models.WordLevel({str(number): number for number in range(64)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", mask_token="1"
    )

    def new_loader():
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=3)
        options = {"num_workers": 1, "multiprocessing_context": "fork"} if workers else {}
        loader = torch.utils.data.DataLoader([list(range(2, 40))] * 6, collate_fn=collator, **options)
        position_of(loader).will_be_saved()
        return loader

    whole, resumed = new_loader(), new_loader()
    batches = iter(whole)
    next(batches), next(batches)
    position_of(resumed).load_state_dict(position_of(whole).state_dict())
    assert [each["input_ids"].tolist() for each in resumed] == [each["input_ids"].tolist() for each in batches]
