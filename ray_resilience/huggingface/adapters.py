"""Saves and loads all that a model with PEFT adapters has learned.

The Trainer loads only some adapters, by their name and by the way they were attached, and saves nothing beside them.
"""

from pathlib import Path
from typing import Any

import torch

_OTHERS_FILE = "resilience_beside_adapters.pth"
_PREFIX = "base_model.model."


def is_saved_as_adapters(trainer: Any) -> bool:
    """DeepSpeed and FSDP save all that is trained, in files of their own."""
    model = _model_of(trainer)
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or not getattr(model, "peft_config", None):
        return False
    import peft

    return isinstance(model, peft.PeftModel) or getattr(model, "_hf_peft_config_loaded", False)


def save_the_rest(trainer: Any, folder: Path) -> None:
    """That is a layer which the user has unfrozen, a prompt encoder, or the statistics of a batch norm."""
    import peft

    model = _model_of(trainer)
    in_adapters = {
        tensor.data_ptr()
        for name in _folders_by_adapter(model, folder)
        for tensor in peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False).values()
    }
    learned = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            learned |= dict(module.named_buffers(name))
    if rest := {name: each.detach().cpu() for name, each in learned.items() if each.data_ptr() not in in_adapters}:
        with open(folder / _OTHERS_FILE, "wb") as file:
            torch.save(rest, file)


def load(trainer: Any, folder: Path) -> bool:
    """Return False, having loaded nothing, if the folder holds none of the model's adapters."""
    import peft

    model = _model_of(trainer)
    if not (folders := _folders_by_adapter(model, folder)):
        return False
    for name, each in folders.items():
        weights = peft.load_peft_weights(str(each), device="cpu")
        if not isinstance(model, peft.PeftModel):
            weights = {key.removeprefix(_PREFIX): tensor for key, tensor in weights.items()}
        peft.set_peft_model_state_dict(model, weights, adapter_name=name)
    if (folder / _OTHERS_FILE).is_file():
        model.load_state_dict(torch.load(folder / _OTHERS_FILE, weights_only=True), strict=False)
    return True


def _model_of(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def _folders_by_adapter(model: Any, folder: Path) -> dict[str, Path]:
    """PEFT gives each adapter but "default" a folder. transformers saves only the active one, at the top."""
    active = model.active_adapters
    at_the_top = active()[0] if callable(active) else "default"
    places = {name: folder if name == at_the_top else folder / name for name in model.peft_config}
    return {name: place for name, place in places.items() if any(place.glob("adapter_model.*"))}
