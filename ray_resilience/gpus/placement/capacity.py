"""Whether bundles can fit onto some GPUs. Pure functions."""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Bundle = Mapping[str, float]
_SLACK = 1e-6


@dataclass(frozen=True)
class NodeCapacity:
    """One node: its other resources, and the usable share of each of its GPUs."""

    resources: Mapping[str, float]
    gpus: Sequence[float]

    def how_many_fit(self, bundle: Bundle) -> int:
        counts = [self.resources.get(name, 0) / amount for name, amount in bundle.items() if amount and name != "GPU"]
        if (amount := bundle.get("GPU", 0)) >= 1:
            counts.append(sum(share >= 1 - _SLACK for share in self.gpus) / amount)
        elif amount:
            counts.append(sum(math.floor(share / amount + _SLACK) for share in self.gpus))
        return math.floor(min(counts) + _SLACK)


def most_that_fit(bundle: Bundle, strategy: str, capacities: Sequence[NodeCapacity]) -> int:
    counts = [node.how_many_fit(bundle) for node in capacities]
    if strategy == "STRICT_PACK":
        return max(counts, default=0)
    return sum(min(count, 1) for count in counts) if strategy == "STRICT_SPREAD" else sum(counts)


def could_fit(bundles: Sequence[Bundle], strategy: str, capacities: Sequence[NodeCapacity]) -> bool:
    """Exact for equal bundles. For mixed ones a yes can be wrong, and a no cannot."""
    with_gpus = [bundle for bundle in bundles if bundle.get("GPU")]
    kinds = collections.Counter(tuple(sorted(bundle.items())) for bundle in with_gpus)
    total = sum(bundle["GPU"] for bundle in with_gpus)

    def fits_on(nodes: Sequence[NodeCapacity]) -> bool:
        if total > sum(sum(node.gpus) for node in nodes) + _SLACK:
            return False
        # Where each bundle asks for one node's own resource, there are as many kinds as nodes.
        having = collections.defaultdict(list)
        for node in nodes:
            for name in node.resources:
                having[name].append(node)
        for kind, count in kinds.items():
            candidates = min([nodes, *(having[name] for name, amount in kind if amount and name != "GPU")], key=len)
            if most_that_fit(dict(kind), strategy, candidates) < count:
                return False
        return True

    if strategy == "STRICT_PACK" and len(capacities) > 1:
        return any(fits_on([node]) for node in capacities)
    return fits_on(capacities)
