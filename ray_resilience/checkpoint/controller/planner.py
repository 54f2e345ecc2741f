"""Decides which rank writes which piece of a ``save``, so that equal bytes are stored once and unequal ones all are."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from ray_resilience.checkpoint.protocol import LocalPlan, Summary, WriteItem, WritePlan, own_key


def assign(local_plans: Sequence[LocalPlan]) -> list[WritePlan]:
    holders: dict[Hashable, dict[int, str]] = defaultdict(dict)
    by_key: dict[str, dict[int, Summary]] = defaultdict(dict)
    for rank, plan in enumerate(local_plans):
        for key, summary in plan.pieces.items():
            holders[summary.content].setdefault(rank, key)
            by_key[key][rank] = summary
    first = local_plans[0].structures
    unlike = [[key for key, digest in plan.structures.items() if digest != first.get(key)] for plan in local_plans[1:]]
    differing = sorted({key for keys in unlike for key in keys})
    write_plans = [WritePlan([], list(first), differing), *(WritePlan([], keys, []) for keys in unlike)]
    writers: dict[Hashable, int] = {}
    load = [0] * len(local_plans)
    for key, pieces in by_key.items():
        for stored_key, summary in _listings(key, pieces):
            candidates = holders[summary.content]
            if summary.content not in writers:
                writers[summary.content] = writer = min(candidates, key=load.__getitem__)
                load[writer] += math.prod(summary.sizes)
            writer = writers[summary.content]
            write_plans[writer].items.append(WriteItem(candidates[writer], stored_key, summary.shape, summary.offsets))
    return write_plans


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
