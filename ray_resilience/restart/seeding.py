"""Tells a global random generator that has been seeded from one that has only been drawn from."""

import random
from typing import Any

import numpy
import torch

from ray_resilience import randomness

_WORDS = 624
_BLOCKS_AHEAD = 32


class Seeding:
    """Whoever draws more than 20,000 numbers passes for having seeded, which only leaves a module cold."""

    def __init__(self) -> None:
        self._unseeded = {name: _marks_ahead(generator) for name, generator in _generators().items()}

    def seeded(self) -> set[str]:
        """Return the names of the generators that have been seeded since this was made."""
        return {name for name, generator in _generators().items() if _mark(generator) not in self._unseeded[name]}


def positions() -> dict[str, object]:
    """Return by name what changes with every draw or seed."""
    of_numpy: Any = numpy.random.get_state(legacy=False)["state"]
    words = random.getstate()[1]
    return {
        "random": (words[1], words[-1]),
        "numpy.random": (_mark(numpy.random), of_numpy.get("pos")),
        "torch": torch.default_generator.get_state().numpy().tobytes(),
    }


def _generators() -> dict[str, Any]:
    return {"random": random, "numpy.random": numpy.random, "torch": torch.default_generator}


def _mark(generator: Any) -> int:
    """A Mersenne Twister keeps its words for a whole block of draws."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    kind, state = randomness.state_of(generator)
    if kind == "python":
        return int(state[1][1])
    return int(state["state"]["key"][1]) if state["bit_generator"] == "MT19937" else -1


def _marks_ahead(generator: Any) -> set[int]:
    marks = {_mark(generator)}
    if not isinstance(generator, torch.Generator):
        twin = randomness.new_generator(randomness.state_of(generator))
        for _ in range(_BLOCKS_AHEAD):
            (twin.randbytes if isinstance(twin, random.Random) else twin.bytes)(4 * _WORDS)
            marks.add(_mark(twin))
    return marks
