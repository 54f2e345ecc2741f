"""A node's GPUs as Ray and NVML each name them, and which of them a choice allows. Plain data and pure functions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ray_resilience.errors import ConfigError, PlacementError
from ray_resilience.gpus.choice import ALL, IDLE, Choice, Entry, Selection


@dataclass(frozen=True)
class Gpu:
    """A GPU, or a MIG slice of the GPU with that ``index``.

    Attributes:
        users: A phrase for each process on it. None if NVML will not say.
    """

    index: int
    uuid: str
    name: str
    users: tuple[str, ...] | None
    parent_uuid: str | None = None


@dataclass(frozen=True)
class Inventory:
    """A machine's GPUs.

    Attributes:
        problem: Why NVML gave nothing, or left GPUs out.
        cuda_order: The UUIDs by CUDA's index, if that may differ.
        unreadable: By index, why a GPU is left out: it has fallen off the bus, or this process may not open it.
    """

    gpus: list[Gpu] = field(default_factory=list)
    problem: str | None = None
    cuda_order: list[str] | None = None
    unreadable: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Node:
    """``ray_ids`` are what ``ray.get_gpu_ids()`` can return there: CUDA's indices, or entries of the node's mask."""

    node_id: str
    host: str
    ip: str
    resources: Mapping[str, float]
    ray_ids: tuple[str, ...]
    inventory: Inventory

    @property
    def who(self) -> str:
        return f"{self.host} [{self.ip}]"

    @property
    def identifiers(self) -> list[str]:
        """Everything of which an entry that is no index could be the start."""
        uuids = (uuid for gpu in self.inventory.gpus for uuid in (gpu.uuid, gpu.parent_uuid) if uuid)
        return [*(ray_id.strip() for ray_id in self.ray_ids), *uuids]

    def gpu(self, ray_id: str) -> Gpu | None:
        ray_id, order = ray_id.strip(), self.inventory.cuda_order
        if ray_id.isdecimal() and order is None:
            return next((gpu for gpu in self.inventory.gpus if gpu.index == int(ray_id)), None)
        if ray_id.isdecimal() and order is not None:
            ray_id = order[int(ray_id)] if int(ray_id) < len(order) else "none"
        return next((gpu for gpu in self.inventory.gpus if gpu.uuid.lower().startswith(ray_id.lower())), None)

    def label(self, ray_id: str) -> str:
        """Name a GPU as ``allowed_gpus`` would."""
        gpu = self.gpu(ray_id)
        return ray_id.strip() if gpu is None else gpu.uuid if gpu.parent_uuid else str(gpu.index)

    def labels(self, ray_ids: Iterable[str]) -> str:
        return ",".join(self.label(ray_id) for ray_id in self.ray_ids if ray_id in set(ray_ids)) or "none"

    def users(self, ray_id: str) -> tuple[str, ...] | None:
        gpu = self.gpu(ray_id)
        return None if gpu is None else gpu.users

    def matches(self, entry: Entry) -> list[str]:
        """Return Ray's ids for an entry: none, one, or the slices of a GPU that is split."""
        return [ray_id for ray_id in self.ray_ids if self._is_named_by(ray_id, entry)]

    def _is_named_by(self, ray_id: str, entry: Entry) -> bool:
        gpu = self.gpu(ray_id)
        if isinstance(entry, int):
            # Where CUDA has numbered the GPUs, an id that it does not know is no GPU at all.
            return gpu.index == entry if gpu else not self.inventory.cuda_order and ray_id.strip() == str(entry)
        names = [ray_id.strip(), *([gpu.uuid, gpu.parent_uuid or ""] if gpu else [])]
        if "/" in entry:
            return entry.lower() == names[0].lower()
        return any(name.lower().startswith(entry.lower()) for name in names)


def selection_for(choice: Choice, node: Node) -> Selection:
    hosts = choice.hosts_called(node.node_id, node.ip, node.host)
    if len(hosts) > 1:
        raise ConfigError(f"{choice.source} names {node.who} twice, as {hosts[0]!r} and {hosts[1]!r}.")
    return choice.by_host[hosts[0]] if hosts else choice.elsewhere


def permitted(choice: Choice, node: Node) -> set[str]:
    """Return the GPUs that the choice could ever give. For "idle" those are all."""
    selection = selection_for(choice, node)
    if isinstance(selection, str):
        return set(node.ray_ids)
    if selection and node.inventory.cuda_order == [] and any(ray_id.isdecimal() for ray_id in node.ray_ids):
        raise PlacementError(
            f"{node.who} has mixed or inaccessible GPUs, and CUDA would not say how it numbers them. "
            "Start Ray there with CUDA_DEVICE_ORDER=PCI_BUS_ID, or with UUIDs in CUDA_VISIBLE_DEVICES."
        )
    found: dict[str, Entry] = {}
    for entry in choice.elsewhere_among(node.identifiers) if selection is choice.elsewhere else selection:
        for ray_id in node.matches(entry):
            if found.setdefault(ray_id, entry) != entry:
                raise ConfigError(f"{choice.source} names one GPU of {node.who} twice, as {found[ray_id]} and {entry}.")
    return set(found)


def allowed_now(choice: Choice, node: Node) -> set[str]:
    if selection_for(choice, node) != IDLE:
        return permitted(choice, node)
    if all(node.users(ray_id) is None for ray_id in node.ray_ids):
        raise PlacementError(
            f'allowed_gpus="idle" needs NVML to tell who uses the GPUs of {node.who}, and it cannot '
            f'({node.inventory.problem or "no permission"}). Name the GPUs instead, as in allowed_gpus="2,3".'
        )
    return {ray_id for ray_id in node.ray_ids if node.users(ray_id) == ()}


def check_entries(choice: Choice, nodes: Sequence[Node]) -> list[str]:
    """Raise for a host or GPU that does not exist or is ambiguous. Return a warning for one that Ray cannot use."""
    by_host, by_entry = defaultdict(list), defaultdict(list)
    for node in nodes:
        for host in choice.hosts_called(node.node_id, node.ip, node.host):
            by_host[host].append(node)
        for entry in choice.elsewhere_among(node.identifiers):
            by_entry[entry].append(node)
    for host in choice.by_host:
        if host not in by_host:
            known = ", ".join(node.who for node in nodes[:8]) or "none"
            raise ConfigError(
                f"{choice.source} names the host {host!r}, which is no node with GPUs. Those are: {known}."
            )
    scopes = [(selection, by_host[host]) for host, selection in choice.by_host.items()]
    warnings = []
    for selection, scope in [*scopes, (choice.elsewhere, list(nodes))]:
        for entry in () if selection in (IDLE, ALL) or not scope else selection:
            candidates = by_entry.get(entry, scope) if selection is choice.elsewhere else scope
            _check_exists(choice.source, entry, candidates)
            lost = [
                f"{node.who} ({node.inventory.unreadable[entry]})"
                for node in candidates
                if isinstance(entry, int) and entry in node.inventory.unreadable
            ]
            if lost:
                warnings.append(f"{choice.source} names GPU {entry}, which NVML cannot read on {', '.join(lost[:4])}.")
            elif not any(node.matches(entry) for node in candidates):
                owned = "; ".join(f"{node.labels(node.ray_ids)} on {node.who}" for node in scope[:4])
                warnings.append(f"{choice.source} names GPU {entry}, which Ray was not started with. Ray has {owned}.")
    return warnings


def _check_exists(source: str, entry: Entry, scope: Sequence[Node]) -> None:
    if isinstance(entry, int):
        indices = [[*(gpu.index for gpu in node.inventory.gpus), *node.inventory.unreadable] for node in scope]
        if all(of_one_node and entry > max(of_one_node) for of_one_node in indices):
            raise ConfigError(f"{source} names GPU {entry}, which does not exist. nvidia-smi -L lists the GPUs.")
        return
    known = {gpu.uuid for node in scope for gpu in node.inventory.gpus}
    known |= {ray_id.strip() for node in scope for ray_id in node.ray_ids if node.gpu(ray_id) is None}
    start = entry.lower()
    found = sorted(name for name in known if (name if "/" in entry else name[: len(start)]).lower() == start)
    if len(found) > 1:
        raise ConfigError(
            f"{source} has the prefix {entry}, which fits both {found[0]} and {found[1]}. Give more of it."
        )
    if not found:
        problem = next((f" (NVML: {node.inventory.problem})" for node in scope if node.inventory.problem), "")
        raise ConfigError(
            f"{source} names {entry}, which no node is known to have{problem}. nvidia-smi -L lists the UUIDs."
        )


def sharing_warning(node: Node, ray_id: str) -> str | None:
    if not (users := node.users(ray_id)):
        return None
    idle = [other for other in node.ray_ids if node.users(other) == ()]
    remedy = f'allowed_gpus="{node.labels(idle)}" or allowed_gpus="idle"' if idle else 'allowed_gpus="idle"'
    return (
        f"A worker has landed on GPU {node.label(ray_id)} of {node.who}, which is in use by {' and '.join(users)}. "
        f"To avoid it, pass {remedy} to ResilientTorchConfig."
    )
