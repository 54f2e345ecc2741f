"""Reads ``allowed_gpus`` in the forms that people type."""

import contextlib
import functools
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ray_resilience.errors import ConfigError

IDLE: Literal["idle"] = "idle"
ALL: Literal["all"] = "all"
Entry = int | str
"""An index as ``nvidia-smi`` shows it, or the start of a ``GPU-`` or ``MIG-`` id."""
Selection = tuple[Entry, ...] | Literal["idle", "all"]
_ByPosition = dict[int, Entry]

_HIGHEST_INDEX = 1023
_IDENTIFIER = re.compile(r"(GPU|MIG-GPU|MIG)-([0-9a-f][0-9a-f-]*(?:/\d+/\d+)?)", re.IGNORECASE | re.ASCII)
_EXAMPLES = 'For example: allowed_gpus="2,3", "2-5", ["GPU-8f3a"], "idle" or {"node1": [0, 1]}'


@dataclass(frozen=True)
class Choice:
    """A selection for each named host, and one for all other nodes.

    Attributes:
        source: How messages refer to it.
        explicit: Whether an entry that matches nothing is an error.
    """

    by_host: Mapping[str, Selection]
    elsewhere: Selection
    source: str = "allowed_gpus"
    explicit: bool = True

    # A choice may name every host or GPU of a large cluster, so a node looks its own up and does not scan them all.

    def hosts_called(self, node_id: str, ip: str, host: str) -> list[str]:
        """Return the keys of ``by_host`` that name a node. Either side may leave out the host's domain."""
        host = host.lower()
        positions, by_short_form = self._hosts
        found = {name for name in (node_id, ip, host, host.partition(".")[0]) if name in positions}
        found.update(() if host.isdecimal() else by_short_form.get(host, ()))
        return sorted(found, key=positions.__getitem__)

    def elsewhere_among(self, identifiers: Iterable[str]) -> list[Entry]:
        """Return the entries of ``elsewhere`` that are an index, or the start of one of these ids."""
        indices, by_length = self._entries
        found = dict(indices)
        for identifier in identifiers:
            for length, by_text in by_length.items():
                found.update(by_text.get(identifier[:length].lower(), {}))
        return [found[position] for position in sorted(found)]

    @functools.cached_property
    def _hosts(self) -> tuple[dict[str, int], dict[str, list[str]]]:
        by_short_form = defaultdict(list)
        for host in self.by_host:
            by_short_form[host.partition(".")[0]].append(host)
        return {host: position for position, host in enumerate(self.by_host)}, by_short_form

    @functools.cached_property
    def _entries(self) -> tuple[_ByPosition, dict[int, dict[str, _ByPosition]]]:
        indices: _ByPosition = {}
        by_length: dict[int, dict[str, _ByPosition]] = defaultdict(dict)
        for position, entry in enumerate(() if isinstance(self.elsewhere, str) else self.elsewhere):
            if isinstance(entry, int):
                indices[position] = entry
            else:
                by_length[len(entry)][entry.lower()] = {position: entry}
        return indices, by_length


def parse(allowed_gpus: Any) -> Choice:
    if not isinstance(allowed_gpus, Mapping):
        return Choice({}, parse_selection(allowed_gpus, "allowed_gpus"))
    by_host: dict[str, Selection] = {}
    for host, value in allowed_gpus.items():
        if not isinstance(host, str) or not host.strip():
            raise ConfigError(f"allowed_gpus has the key {host!r}, which is no host name or IP. {_EXAMPLES}")
        if host.strip().lower() in by_host:
            raise ConfigError(f"allowed_gpus names the host {host!r} twice.")
        by_host[host.strip().lower()] = parse_selection(value, f"allowed_gpus[{host!r}]")
    if not by_host:
        raise ConfigError(f"allowed_gpus is empty. {_EXAMPLES}")
    return Choice(by_host, elsewhere=())


def from_driver_mask(mask: str | None, node_id: str) -> Choice | None:
    """Honour the driver's mask on the driver's node. One that hides every GPU only keeps the driver off them."""
    if mask is None or mask.strip() in ("", "-1", "NoDevFiles"):
        return None
    source = "the driver's CUDA_VISIBLE_DEVICES"
    return Choice({node_id: parse_selection(mask, source)}, ALL, source, explicit=False)


def parse_selection(value: Any, source: str) -> Selection:
    if isinstance(value, str) and (word := value.strip().lower()) in (IDLE, ALL):
        return IDLE if word == IDLE else ALL
    value = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    entries: dict[Entry, None] = {}
    for item in value if is_list else [value]:
        for entry in _entries_in(item, source):
            if entry in entries:
                raise ConfigError(f"{source} names GPU {entry} twice.")
            entries[entry] = None
    if not entries:
        raise ConfigError(f"{source} is empty. {_EXAMPLES}")
    return tuple(entries)


def _entries_in(item: Any, source: str) -> list[Entry]:
    if isinstance(item, str):
        text = re.sub(r"(?<=\d)\s+-\s+(?=\d)", "-", item.strip().removeprefix("[").removesuffix("]"))
        return [entry for word in re.split(r"[,\s]+", text) if word for entry in _entries_in_word(word, source)]
    with contextlib.suppress(TypeError):
        if not isinstance(item, bool):
            return _entries_in_word(str(operator.index(item)), source)
    raise ConfigError(f"{source} has the entry {item!r:.60}, which is no GPU. {_EXAMPLES}")


def _entries_in_word(word: str, source: str) -> list[Entry]:
    if match := _IDENTIFIER.fullmatch(word):
        return [f"{match[1].upper()}-{match[2].lower()}"]
    if match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word, re.ASCII):
        first, last = int(match[1]), int(match[2] or match[1])
        if first <= last <= _HIGHEST_INDEX:
            return list(range(first, last + 1))
        problem = "a range that runs backwards" if first > last else "too high for a GPU's index"
    else:
        problem = "negative" if re.fullmatch(r"-\d+", word) else "no index, range, UUID or MIG id"
    raise ConfigError(f"{source} has the entry {word!r:.60}, which is {problem}. {_EXAMPLES}")
