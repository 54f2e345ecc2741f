"""Decides which rank writes which piece of a ``save``, so that equal bytes are stored once and unequal ones all are."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple


class Summary(NamedTuple):
    """One rank's piece of a tensor."""

    digest: bytes
    dtype: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def content(self) -> Hashable:
        return self.digest, self.dtype, self.sizes


class LocalPlan(NamedTuple):
    """What one rank has: its pieces of tensors, and a digest of each entry's structure."""

    pieces: Mapping[str, Summary]
    structures: Mapping[str, bytes]


class WriteItem(NamedTuple):
    """Write one's piece of ``source``, and list it as this piece of ``key``. Tied weights give it several duties."""

    source: str
    key: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]


class WritePlan(NamedTuple):
    duties: list[WriteItem]
    structures: list[str]
    differing: list[str]
    """For rank 0: the entries whose structure or plain values are not the same on all ranks."""


def own_key(key: str, rank: int) -> str:
    return f"{key}@rank{rank}"


def assign(offers: Sequence[LocalPlan]) -> list[WritePlan]:
    holders: dict[Hashable, dict[int, str]] = defaultdict(dict)
    by_key: dict[str, dict[int, Summary]] = defaultdict(dict)
    for rank, offer in enumerate(offers):
        for key, summary in offer.pieces.items():
            holders[summary.content].setdefault(rank, key)
            by_key[key][rank] = summary
    first = offers[0].structures
    unlike = [[key for key, digest in offer.structures.items() if digest != first.get(key)] for offer in offers[1:]]
    differing = sorted({key for keys in unlike for key in keys})
    orders = [WritePlan([], list(first), differing), *(WritePlan([], keys, []) for keys in unlike)]
    writers: dict[Hashable, int] = {}
    load = [0] * len(offers)
    for key, pieces in by_key.items():
        for stored_key, summary in _listings(key, pieces):
            candidates = holders[summary.content]
            if summary.content not in writers:
                writers[summary.content] = writer = min(candidates, key=load.__getitem__)
                load[writer] += math.prod(summary.sizes)
            writer = writers[summary.content]
            orders[writer].duties.append(WriteItem(candidates[writer], stored_key, summary.shape, summary.offsets))
    return orders


def _listings(key: str, pieces: Mapping[int, Summary]) -> list[tuple[str, Summary]]:
    """List a tensor under its key. Where the ranks disagree about it, each also gets its own version."""
    first = next(iter(pieces.values()))
    distinct = list(dict.fromkeys(piece for piece in pieces.values() if math.prod(piece.sizes))) or [first]
    fit_together = (
        all((piece.shape, piece.dtype) == (first.shape, first.dtype) for piece in pieces.values())
        and len({piece.offsets for piece in distinct}) == len(distinct)
        and sum(math.prod(piece.sizes) for piece in distinct) == math.prod(first.shape)
    )
    if fit_together:
        return [(key, piece) for piece in distinct]
    shared = first if first.sizes == first.shape else None
    own = [
        (own_key(key, rank), piece._replace(shape=piece.sizes, offsets=(0,) * len(piece.sizes)))
        for rank, piece in pieces.items()
        if piece != shared
    ]
    return [(key, shared), *own] if shared else own
