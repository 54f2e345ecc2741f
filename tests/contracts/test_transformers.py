"""The private steps of the Trainer and DeepSpeed's file names, as _compat/ expects them."""

import inspect
from types import SimpleNamespace

import pytest
import transformers

from ray_resilience._compat import deepspeed_files, hf_trainer
from ray_resilience.errors import ConfigError


@pytest.mark.parametrize(
    ("method", "uses"),
    [
        ("_inner_training_loop", ["_run_epoch(", "_finalize_training(", "on_train_begin(", "resume_from_checkpoint"]),
        ("_maybe_log_save_evaluate", ["_determine_best_metric(metrics=", "_save_checkpoint(", "on_save("]),
        ("_save_checkpoint", ["_get_output_dir(", "rotate_checkpoints("]),
        ("_finalize_training", ["_load_best_model()", "_get_output_dir("]),
        ("_determine_best_metric", ["best_global_step"]),
    ],
)
def test_the_trainer_goes_through_the_steps_that_we_wrap(method, uses):
    source = inspect.getsource(getattr(transformers.Trainer, method))
    assert [use for use in uses if use not in source] == []


def test_a_resume_either_keeps_a_missing_best_checkpoint_or_warns_in_the_words_that_we_silence():
    source = inspect.getsource(transformers.Trainer._init_training_state)
    assert ("best_model_checkpoint" in source) == ("recorded in the resumed state does not" in source)


def test_a_trainer_without_a_step_is_refused_by_version():
    with pytest.raises(ConfigError, match=f"transformers {transformers.__version__} is not supported"):
        hf_trainer.wrap(SimpleNamespace(), "epoch", print)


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
