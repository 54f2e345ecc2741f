"""Tells which settings differ from those of the checkpoint, and which value holds."""

from collections.abc import Mapping
from typing import Any

from ray_resilience.huggingface.record import Shape

_IN_THE_OPTIMIZER = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_IN_THE_STATE = ("seed", "data_seed", "save_steps", "eval_steps", "logging_steps")
_READ_ANEW = (
    "max_steps",
    "num_train_epochs",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "warmup_ratio",
    "optim",
    "max_grad_norm",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    "bf16",
    "fp16",
    "train_sampling_strategy",
    "group_by_length",
    "dataloader_drop_last",
    "dataloader_num_workers",
)


def settings_of(args: Any, shape: Shape) -> dict[str, str]:
    """As text, which is how they are stored and shown."""
    names = [name for name in (*_IN_THE_OPTIMIZER, *_IN_THE_STATE, *_READ_ANEW) if name in vars(args)]
    return {name: _text_of(vars(args)[name]) for name in names} | {
        "ScalingConfig.num_workers": str(shape.workers),
        "per_device_train_batch_size": str(shape.batch_size),
        "gradient_accumulation_steps": str(shape.accumulation),
        "len(train_dataset)": str(shape.rows),
    }


def held_by_checkpoint(saved: Mapping[str, str], args: Any, has_optimizer: bool) -> dict[str, str]:
    names = _IN_THE_STATE + (_IN_THE_OPTIMIZER if has_optimizer else ())
    return {name: saved[name] for name in names if name in saved and name in vars(args)}


def describe(step: int, saved: Mapping[str, str], now: Mapping[str, str], held: Mapping[str, str]) -> str | None:
    changed = [name for name in now if saved.get(name, now[name]) != now[name]]
    if not changed:
        return None
    text = f"The settings differ from those that step {step} was saved with."
    if ignored := [f"{name}={saved[name]} (not {now[name]})" for name in changed if name in held]:
        text += (
            f" The checkpoint's values hold: {', '.join(ignored)}. For the new ones, load its weights with "
            "from_pretrained in a run with a new RunConfig(name=...)."
        )
    if applied := [f"{name}={now[name]} (was {saved[name]})" for name in changed if name not in held]:
        text += f" The new values hold: {', '.join(applied)}. To go on as before, set them back."
    return text


def _text_of(value: Any) -> str:
    value = getattr(value, "value", value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(None if value == {} else value)
