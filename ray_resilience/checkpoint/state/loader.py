"""Matches a stored state to the live one. Nothing live is changed until every rank has planned and fetched."""

import functools
import pickle
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from ray_resilience._compat import torch_checkpoint
from ray_resilience.checkpoint.control.writers import own_key
from ray_resilience.checkpoint.state import entries, snapshot
from ray_resilience.checkpoint.state.entries import Entry, map_tensors
from ray_resilience.checkpoint.state.writer import structure_file
from ray_resilience.errors import CheckpointError

_REMEDY = "Restore into the model that was saved, or choose a new RunConfig(name=...)."


def index_files(rank: int, resized: bool) -> set[str]:
    return {torch_checkpoint.METADATA_FILE, structure_file(0), structure_file(0 if resized else rank)}


class Loader:
    """Build it once the ``index_files`` are in the folder, then fetch ``files``, then ``load``."""

    def __init__(self, live: list[Entry], folder: Path, rank: int, resized: bool) -> None:
        self.warnings: list[str] = []
        self._rank, self._resized = rank, resized
        self._reader = torch_checkpoint.Reader(folder)
        self._targets: dict[str, torch.Tensor] = {}
        self._claimed: dict[Hashable, Hashable] = {}
        structures = pickle.loads((folder / structure_file(0)).read_bytes())
        differing = structures.pop(None, [])
        if not resized:
            structures |= pickle.loads((folder / structure_file(rank)).read_bytes())
            structures.pop(None, None)
        chosen = self._choose(live, structures)
        self._differed = [entry.key for entry in chosen if resized and entry.key in differing]
        self._with_own_versions = {key.rpartition("@rank")[0] for key in self._reader.keys()}  # noqa: SIM118
        self._live = {entry.key: _tensors_of(entry) for entry in chosen}
        # Models first: another entry may hold views of their weights, which must not be overwritten through it.
        loaded = {
            entry.key: self._match(entry, pickle.loads(structures[entry.key]))
            for entry in sorted(chosen, key=lambda entry: entry.kind not in ("module", "tensor"))
        }
        self._loaded = [(entry, loaded[entry.key]) for entry in chosen]
        self._warn("The number of workers has changed, so every rank gets rank 0's version of", self._differed)
        self.files = self._reader.plan(self._targets)

    def load(self) -> None:
        with torch.no_grad():
            self._reader.read()
        for entry, value in self._loaded:
            entry.put(value)

    def _choose(self, live: list[Entry], structures: dict[str, bytes]) -> list[Entry]:
        left = [entry.key for entry in live if entry.per_rank and self._resized]
        absent = [entry for entry in live if entry.key not in structures and entry.key not in left]
        if needed := [entry.key for entry in absent if entry.kind != "value"]:
            raise CheckpointError(f"It has no {_some(needed)}; it holds {_some(list(structures))}. {_REMEDY}")
        self._warn("The number of workers has changed, so this PerRank state is left as it is:", left)
        self._warn("These values are not in the checkpoint, and are left as they are:", [entry.key for entry in absent])
        if self._rank == 0:
            unused = sorted(structures.keys() - {entry.key for entry in live})
            self._warn("These entries of the checkpoint are not in state, and are not restored:", unused)
        return [entry for entry in live if entry.key in structures and entry.key not in left]

    def _match(self, entry: Entry, structure: Any) -> Any:
        if entry.kind == "module" and (different := sorted(structure.keys() ^ entry.get().keys())):
            names = [f"{entry.key}.{name}" for name in different]
            raise CheckpointError(f"Only one of the stored model and this one has {_some(names)}. {_REMEDY}")
        return map_tensors(structure, entry.path, snapshot.is_reference, functools.partial(self._target, entry))

    def _target(self, entry: Entry, reference: dict[str, Any], path: entries.Path) -> torch.Tensor:
        key = reference[snapshot.REFERENCE]
        is_own = not self._resized and self._reader.has(own_key(key, self._rank))
        stored_key = own_key(key, self._rank) if is_own else key
        tensor = self._live[entry.key].get(key)
        if isinstance(tensor, DTensor) and tensor.device_mesh.get_coordinate() is None:
            return tensor
        if not self._reader.has(stored_key):
            raise CheckpointError(f"Each rank had its own {key}, so it restores only onto as many workers as saved it.")
        if self._resized and key in self._with_own_versions:
            self._differed.append(key)
        fits = tensor is not None and tuple(tensor.shape) == reference["shape"] and not tensor.is_meta
        if tensor is not None and not fits and not _may_change_shape(entry, path):
            found = "on the meta device" if tensor.is_meta else tuple(tensor.shape)
            raise CheckpointError(f"{key} is {reference['shape']} in it, and {found} here. {_REMEDY}")
        if tensor is not None and not fits and entry.kind == "value":
            self._warn("This has another shape in the checkpoint, so it is replaced and not loaded in place:", [key])
        if entry.kind == "stateful" and tensor is not None and str(tensor.dtype) != reference["dtype"]:
            fits = False  # Its own load_state_dict knows whether to convert.
        if tensor is None or not fits or not (self._claim(tensor, stored_key) or entry.kind in ("module", "tensor")):
            tensor = self._allocate(entry, reference, path)
        self._targets[stored_key] = snapshot.local_part(tensor.detach()) if is_own else tensor
        return tensor

    def _claim(self, tensor: torch.Tensor, stored_key: str) -> bool:
        """May this memory take these bytes? Not if it is to take others already."""
        wanted = self._reader.bytes_of(stored_key)
        return self._claimed.setdefault(snapshot.identity_of(snapshot.local_part(tensor.detach())), wanted) == wanted

    def _allocate(self, entry: Entry, reference: dict[str, Any], path: entries.Path) -> torch.Tensor:
        """Make a tensor that does not exist yet, such as a fresh optimizer's, laid out as its parameter is."""
        shape, dtype = reference["shape"], getattr(torch, reference["dtype"].removeprefix("torch."))
        parameter = _parameter_of(entry, path)
        if parameter is not None and shape and tuple(parameter.shape) == shape:
            return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        if "sharded" in reference:
            live = (tensor for tensors in self._live.values() for tensor in tensors.values())
            model = next(
                (tensor for tensor in (live if parameter is None else [parameter]) if isinstance(tensor, DTensor)), None
            )
            if model is not None and model.device_mesh.ndim == len(reference["sharded"]):
                placements = [
                    dtensor.Replicate() if dim is None else dtensor.Shard(dim) for dim in reference["sharded"]
                ]
                return dtensor.empty(shape, dtype=dtype, device_mesh=model.device_mesh, placements=placements)
        on_gpu = reference["device"] == "cuda" and torch.cuda.is_available()
        return torch.empty(shape, dtype=dtype, device="cuda" if on_gpu else "cpu")

    def _warn(self, text: str, keys: list[str]) -> None:
        if keys:
            self.warnings.append(f"{text} {_some(keys)}.")


def _tensors_of(entry: Entry) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    # Asking a data loader for its state would start its workers and draw from the random generator.
    if not isinstance(entry.subject, torch.utils.data.DataLoader):
        map_tensors(
            entry.get(),
            entry.path,
            snapshot.is_plain_tensor,
            lambda tensor, path: found.update({entries.key_of(path): tensor}),
        )
    return found


def _may_change_shape(entry: Entry, path: entries.Path) -> bool:
    """Some modules resize a buffer or their extra state as they load it."""
    if entry.kind != "module":
        return entry.kind != "tensor"
    name = str(path[len(entry.path)])
    return name.endswith("_extra_state") or name in dict(entry.subject.named_buffers(remove_duplicate=False))


def _parameter_of(entry: Entry, path: entries.Path) -> torch.Tensor | None:
    inner = path[len(entry.path) :]
    if not hasattr(entry.subject, "param_groups") or len(inner) < 3 or inner[0] != "state":
        return None
    parameters = [parameter for group in entry.subject.param_groups for parameter in group["params"]]
    return parameters[int(inner[1])] if str(inner[1]).isdecimal() and int(inner[1]) < len(parameters) else None


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
