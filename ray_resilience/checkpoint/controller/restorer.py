"""Chooses the checkpoint to resume from, and has each node fetch its part."""

import collections
from collections.abc import Mapping, Sequence

from ray_resilience.checkpoint.controller.shelf import Shelf
from ray_resilience.checkpoint.controller.sites import Site, on_each, on_these
from ray_resilience.checkpoint.controller.uploader import Backlog
from ray_resilience.checkpoint.format import catalog, names
from ray_resilience.checkpoint.format.manifest import Manifest
from ray_resilience.checkpoint.node import transfer
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.checkpoint.protocol import FetchRequest
from ray_resilience.errors import CheckpointError, DamagedCheckpointError, NewerFormatError
from ray_resilience.log import logger, warn_once

_SLOWEST_BYTES_PER_S = 1e5


class Restorer:
    """Serves one attempt. A checkpoint that fails verification is passed over for the rest of it."""

    def __init__(self, shelf: Shelf, backlog: Backlog) -> None:
        self._shelf = shelf
        self._backlog = backlog

    def newest(self, series: int) -> Manifest | None:
        """Return the newest checkpoint not known to be damaged, or None if the run has none at all."""
        with self._shelf.changed:
            known, refused = self._known(), dict(self._shelf.unreadable)
            reasons = {**{name: str(error) for name, error in refused.items()}, **self._shelf.damaged}
        candidates = {name for name in {*known, *reasons} if names.is_ours(name)}
        passed_over: list[str] = []
        reached_earlier_series = False
        for name in sorted(candidates, key=names.position_of, reverse=True):
            if name in known and known[name].series != series:
                reached_earlier_series |= known[name].series < series
                continue
            if name not in known and reached_earlier_series:
                continue
            if isinstance(refused.get(name), NewerFormatError):
                raise refused[name]
            if name in known and name not in self._shelf.damaged:
                for damaged in passed_over:
                    warn_once(f"{damaged}. Falling back to an earlier checkpoint.")
                self._mention_newer_reports(name)
                return known[name]
            passed_over.append(f"{name} is damaged: {reasons[name]}")
        for name in reversed(self._foreign_names() if series == 0 and not passed_over else []):
            try:
                if name not in reasons:
                    manifest = self.find(name)
                    warn_once(f"Resuming from {name}, which ray.train.report stored. It has no checksums to verify.")
                    return manifest
            except DamagedCheckpointError as error:
                reasons[name] = str(error)
            passed_over.append(f"{name} is damaged: {reasons[name]}")
            warn_once(f"{passed_over[-1]}.")
        if passed_over:
            raise CheckpointError(
                f"The run in {self._shelf.store.root} has checkpoints, but none is good. {'. '.join(passed_over[:3])}. "
                "Put a good copy back, or choose a new RunConfig(name=...) to start from scratch."
            )
        return None

    def find(self, name: str) -> Manifest:
        if not names.is_ours(name):
            return catalog.describe_foreign(self._shelf.store, name)
        with self._shelf.changed:
            if manifest := self._known().get(name):
                return manifest
            raise self._shelf.unreadable.get(name) or DamagedCheckpointError("it is neither in the store nor on a node")

    def fetch(self, manifest: Manifest, wishes: Sequence[FetchRequest]) -> collections.Counter[str]:
        """Give every rank's node a verified copy of what it wished for. Return the bytes taken from each source."""
        name, sites = manifest.name, self._backlog.sites
        held = on_each(sites, Disk.held, manifest)
        store = self._shelf.store if name in self._shelf.stored or not names.is_ours(name) else None
        if store is not None:
            held = {site: paths for site, paths in held.items() if site.ranks}  # A spare is slow to read from.
        arguments, placeholders = {}, {}
        for site in sites:
            if site.ranks:
                wanted = frozenset().union(*(wishes[rank].files for rank in site.ranks))
                arguments[site] = (store, manifest, wanted, _peers_of(site, held, wanted))
                placeholders[site] = (name, frozenset().union(*(wishes[rank].placeholders for rank in site.ranks)))
        allowance_s = 2 * self._shelf.store.timeout_s + manifest.size / _SLOWEST_BYTES_PER_S
        results: dict[Site, transfer.Fetched] = on_these(arguments, transfer.fetch, allowance_s)
        for site, fetched in results.items():
            if fetched.lost:
                reason = f"{site.remote.who} found no good copy ({'; '.join(fetched.bad_copies[-3:])})"
                with self._shelf.changed:
                    self._shelf.damaged[name] = reason
                raise DamagedCheckpointError(reason)
            for bad_copy in fetched.bad_copies:
                logger.warning("%s: %s used another copy, because %s.", name, site.remote.who, bad_copy)
        on_these(placeholders, transfer.leave_placeholders)
        return sum((fetched.bytes_from for fetched in results.values()), collections.Counter())

    def _mention_newer_reports(self, chosen: str) -> None:
        last = next(reversed(self._shelf.registry.registered()), chosen)
        if not names.is_ours(last) and chosen in self._shelf.stored:
            warn_once(f"Resuming from {chosen}, although ray.train.report has stored {last} since.")

    def _known(self) -> dict[str, Manifest]:
        return {**self._shelf.stored, **{manifest.name: manifest for manifest in self._backlog.manifests()}}

    def _foreign_names(self) -> list[str]:
        return [name for name in self._shelf.registry.registered() if not names.is_ours(name)]


def _peers_of(site: Site, held: Mapping[Site, set[str]], wanted: frozenset[str]) -> list[transfer.Peer]:
    # Each node starts with its next neighbour, so that they do not all read from the first.
    order = list(held)
    split = order.index(site)
    others = order[split + 1 :] + order[:split]
    return [transfer.Peer(other.remote, other.disk, useful) for other in others if (useful := held[other] & wanted)]
