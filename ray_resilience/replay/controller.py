"""Hands each rank its fingerprints from whichever node has them, and gives one verdict for all ranks."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ray_resilience import events
from ray_resilience.errors import name_ranks
from ray_resilience.log import logger
from ray_resilience.replay import protocol
from ray_resilience.replay.protocol import Fingerprint, Result
from ray_resilience.rpc import RpcServer, wire
from ray_resilience.threads import in_background

# After a first difference, for the ranks that differ at the same step or just before.
_GRACE_S = 1.0
_NAMES = {"python": "Python's", "numpy": "NumPy's", "torch": "torch's", "cuda": "CUDA's"}
_OF_DATA = (
    "a dataset or collator that reads the clock, changing files or an unseeded generator; a loader that is not in "
    "the state; in_order=False; or changed code"
)
_OF_RANDOM_STATE = (
    "PerRank(RngState()) is not in the state; something draws random numbers after the restore, or on another thread; "
    "or changed code"
)


@dataclass
class _Round:
    saved_step: int
    ranks: set[int]
    results: dict[int, Result] = field(default_factory=dict)
    is_decided: threading.Event = field(default_factory=threading.Event)
    has_a_difference: bool = False


class Judge:
    """Serves one attempt."""

    def __init__(self, server: RpcServer) -> None:
        self._world_size, self._who = len(server.workers), server.who
        self._rounds: dict[int, _Round] = {}
        self._lock = threading.Lock()
        server.handlers |= {protocol.EXCHANGE: self._exchange, protocol.RESULT: self._receive}

    def close(self) -> None:
        for round_ in list(self._rounds.values()):
            if round_.has_a_difference:
                self._decide(round_)

    def _exchange(self, offers: Sequence[tuple[int, int, Mapping[int, list[Fingerprint]]]]) -> wire.OneEach:
        longest: dict[int, list[Fingerprint]] = {}
        for *_, by_rank in offers:
            for rank, fingerprints in by_rank.items():
                longest[rank] = max(longest.get(rank, []), fingerprints, key=len)
        number, saved_step, _ = offers[0]
        self._rounds[number] = _Round(saved_step, set(longest))
        return wire.OneEach([longest.get(rank, []) for rank in range(self._world_size)])

    def _receive(self, rank: int, result: Result) -> None:
        round_ = self._rounds[result.exchange]
        with self._lock:
            round_.results[rank] = result
        if len(round_.results) == len(round_.ranks):
            self._decide(round_)
        elif result.differences and not round_.has_a_difference:
            round_.has_a_difference = True
            in_background(lambda: self._decide_soon(round_))

    def _decide_soon(self, round_: _Round) -> None:
        round_.is_decided.wait(_GRACE_S)
        self._decide(round_)

    def _decide(self, round_: _Round) -> None:
        with self._lock:
            if round_.is_decided.is_set():
                return
            round_.is_decided.set()
            results = dict(round_.results)
        if any(result.differences for result in results.values()):
            step, culprits, text = describe_difference(round_.saved_step, results, self._who)
            logger.warning(text)
            events.note("replay", exact=False, step=step, culprits=culprits, text=text)
        elif steps := [result.step for result in results.values() if result.step is not None]:
            unchecked = set(range(self._world_size)) - {rank for rank, each in results.items() if each.step is not None}
            text = describe_match(round_.saved_step + 1, min(steps), unchecked)
            logger.info(text)
            events.note("replay", exact=True, step=min(steps), text=text)


def describe_match(first: int, last: int, unchecked: set[int]) -> str:
    steps = f"step {first}" if last <= first else f"steps {first} to {last}"
    gap = f" No fingerprints of {name_ranks(unchecked)} were left to compare." if unchecked else ""
    return f"After the resume, {steps} repeated exactly.{gap}"


def describe_difference(
    saved_step: int, results: Mapping[int, Result], who: Callable[[Iterable[int]], str]
) -> tuple[int, list[int], str]:
    """Return the first step that differs, the ranks on which it does, and the warning."""
    step = min(result.step or 0 for result in results.values() if result.differences)
    ranks = sorted(rank for rank, result in results.items() if result.differences and result.step == step)
    differences = {name for rank in ranks for name in results[rank].differences}
    generators = " and ".join(name for key, name in _NAMES.items() if key in differences)
    findings = {"other data": _OF_DATA} if "batch" in differences else {}
    findings |= {f"another random state ({generators})": _OF_RANDOM_STATE} if generators else {}
    return (
        step,
        ranks,
        f"The run that resumed from step {saved_step} is not the same run: at step {step}, {who(ranks)} had "
        f"{' and '.join(findings)} than before the fault. Training goes on. Likely causes: "
        f"{'. Or: '.join(findings.values())}.",
    )
