"""Pure decisions: which checkpoints to keep, which to skip, and which node uploads what."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ray_resilience.checkpoint.controller import scores
from ray_resilience.checkpoint.format.manifest import FileEntry, Manifest
from ray_resilience.checkpoint.format.names import is_ours, position_of

Holder = TypeVar("Holder", bound=Hashable)


@dataclass(frozen=True)
class Ranking:
    """What Ray's ``CheckpointConfig`` counts as best."""

    attribute: str | None = None
    higher_is_better: bool = True

    def top(self, checkpoints: Iterable[Manifest]) -> set[str]:
        # As in Ray, the later of two equal scores wins.
        scored = [(score, position_of(c.name), c.name) for c in checkpoints if (score := self._score(c)) is not None]
        return {name for _, _, name in sorted(scored)[-1:]}

    def _score(self, checkpoint: Manifest) -> float | None:
        value = None if self.attribute is None else scores.score_in(checkpoint.metrics, self.attribute)
        return value if self.higher_is_better or value is None else -value


def in_order(checkpoints: Iterable[Manifest]) -> list[Manifest]:
    return sorted(checkpoints, key=lambda checkpoint: position_of(checkpoint.name))


def newer_than(checkpoints: Iterable[Manifest], names: Iterable[str]) -> set[str]:
    """Return the names of saves that were made after all these checkpoints."""
    newest = max((position_of(checkpoint.name) for checkpoint in checkpoints), default=None)
    return {name for name in names if is_ours(name) and (newest is None or position_of(name) > newest)}


def needed_to_resume(checkpoints: Iterable[Manifest], depth: int) -> set[str]:
    """Return the newest ``depth`` checkpoints, the newest of each series, and the best model that each refers to."""
    ordered = in_order(checkpoints)
    heads = [*{checkpoint.series: checkpoint for checkpoint in ordered}.values(), *ordered[-depth:]]
    return {name for head in heads for name in (head.name, head.best) if name is not None}


def superseded(
    waiting: Sequence[Manifest], stored: Collection[Manifest], ranking: Ranking, exempt: Collection[str], last: int
) -> set[str]:
    """Return the waiting saves that need not be uploaded: not exempt, not among the last few, and not a best one."""
    keep = needed_to_resume(waiting, depth=last) | ranking.top([*stored, *waiting]) | set(exempt)
    keep |= {checkpoint.best for checkpoint in waiting if checkpoint.name in keep and checkpoint.best}
    return {checkpoint.name for checkpoint in waiting} - keep


def share_out(
    entries: Iterable[FileEntry], held: Mapping[Holder, Collection[str]]
) -> dict[Holder, list[FileEntry]] | None:
    """Give each file to the least loaded node that holds it. Return None if one is held by nobody."""
    shares: dict[Holder, list[FileEntry]] = {}
    load = dict.fromkeys(held, 0)
    for entry in sorted(entries, key=lambda entry: -entry.size):
        holders = [holder for holder, paths in held.items() if entry.path in paths]
        if not holders:
            return None
        holder = min(holders, key=load.__getitem__)
        shares.setdefault(holder, []).append(entry)
        load[holder] += entry.size
    return shares
