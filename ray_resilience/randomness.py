"""Reads and sets random generators of Python, NumPy and torch, in any process."""

import array
import base64
import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

KINDS = (random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator)

State = tuple[str, Any]
"""A generator's kind, and its state as it gives it."""


def is_generator(value: Any) -> bool:
    return issubclass(type(value), KINDS) and not isinstance(value, random.SystemRandom)


def global_generators() -> dict[str, Any]:
    """The GPU's is among them once this process has started CUDA. Reading it does not wait for the GPU."""
    found = {"python": random, "numpy": numpy.random, "torch": torch.default_generator}
    if torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return found


def state_of(generator: Any) -> State:
    if isinstance(generator, torch.Generator):
        return "torch", generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.Generator):
        return "numpy.Generator", generator.bit_generator.state
    if generator is random or isinstance(generator, random.Random):
        return "python", generator.getstate()
    return "numpy", generator.get_state(legacy=False)


def set_state(generator: Any, state: State) -> None:
    kind, value = state
    if kind == "torch":
        generator.set_state(torch.frombuffer(bytearray(value), dtype=torch.uint8))
    elif kind == "numpy.Generator":
        generator.bit_generator.state = value
    elif kind == "python":
        generator.setstate(value)
    else:
        generator.set_state(value)


def new_generator(state: State) -> Any:
    kind, value = state
    if kind.startswith("numpy"):
        bits = getattr(numpy.random, value["bit_generator"])()
        generator: Any = numpy.random.RandomState(bits) if kind == "numpy" else numpy.random.Generator(bits)
    else:
        generator = torch.Generator() if kind == "torch" else random.Random()
    set_state(generator, state)
    return generator


def to_plain(value: Any) -> Any:
    """Turn a ``State`` into what JSON holds. Equal states give equal results."""
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, numpy.ndarray):
        return {"array": to_plain(value.tobytes()), "dtype": value.dtype.str}
    if isinstance(value, tuple) and len(value) > 100:  # The words of Python's generator.
        return {"words": to_plain(array.array("I", value).tobytes())}
    if isinstance(value, tuple):
        return [to_plain(item) for item in value]
    return {key: to_plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(from_plain, value))
    if not isinstance(value, Mapping):
        return value
    if value.keys() == {"bytes"}:
        return base64.b64decode(value["bytes"])
    if value.keys() == {"array", "dtype"}:
        return numpy.frombuffer(from_plain(value["array"]), value["dtype"])
    if value.keys() == {"words"}:
        return tuple(array.array("I", from_plain(value["words"])))
    return {key: from_plain(item) for key, item in value.items()}


def of_globals() -> dict[str, Any]:
    """In plain values."""
    return {name: to_plain(state_of(generator)) for name, generator in global_generators().items()}


def set_globals(plain: Mapping[str, Any]) -> None:
    for name, generator in global_generators().items():
        if name in plain:
            set_state(generator, from_plain(plain[name]))


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Leave the global generators as the block found them."""
    states = [(generator, state_of(generator)) for generator in global_generators().values()]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)
