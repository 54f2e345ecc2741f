"""What the workers and the controller tell each other."""

from typing import NamedTuple

EXCHANGE = "exchanging fingerprints"
RESULT = "replay result"

GENERATORS = ("python", "numpy", "torch", "cuda")


class Fingerprint(NamedTuple):
    """Of one step, or in a plain loop of one batch. It holds nothing that a kernel has computed.

    Attributes:
        index: Counts from 0 after the save.
        in_use: A bit for each of ``GENERATORS`` that training has drawn from so far.
    """

    index: int  # type: ignore[assignment]
    step: int
    batch: int
    python: int
    numpy: int
    torch: int
    cuda: int
    in_use: int


class Result(NamedTuple):
    """One rank's comparison. It ended at ``step``, with ``differences`` among "batch" and ``GENERATORS``, if any."""

    exchange: int
    step: int | None
    differences: tuple[str, ...] = ()


def differences(then: Fingerprint, now: Fingerprint) -> tuple[str, ...]:
    """A generator that nothing draws from need not have been restored."""
    used = (name for bit, name in enumerate(GENERATORS) if (then.in_use | now.in_use) >> bit & 1)
    return tuple(name for name in ("batch", *used) if getattr(then, name) != getattr(now, name))
