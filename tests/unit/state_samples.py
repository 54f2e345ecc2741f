"""Things that users put in ``state``. tests/fixtures/format-1-state names these classes, so they stay here."""

import collections
import dataclasses
import types
from typing import Any, NamedTuple

import numpy
import torch

from ray_resilience import PerRank


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass
class Record:
    first: Any
    second: Any


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenRecord:
    first: Any
    second: Any


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class FrozenDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")

    def __reduce__(self):
        return FrozenDict, (dict(self),)


class Packed:
    """Pickles in its own way, and computes from its content as it loads."""

    def __init__(self, content):
        self.content = content
        self.total = float(content.sum())

    def __reduce__(self):
        return Packed, (self.content,)


class Tagged(torch.Tensor):
    pass


class TaggedParameter(torch.nn.Parameter):
    pass


class Wrapped(torch.Tensor):
    """Has no storage of its own, as float8 and other quantised weights do."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(*(arg.inner if isinstance(arg, Wrapped) else arg for arg in args), **(kwargs or {}))
        return Wrapped(result) if isinstance(result, torch.Tensor) else result

    def __repr__(self):
        return f"Wrapped({self.inner})"


def linear(seed, width=2):
    module = torch.nn.Linear(2, width)
    with torch.no_grad():
        module.weight.fill_(seed + 0.5)
        module.bias.fill_(-seed)
    return module


def trained(seed):
    """Return a module and its optimizer. Seed 0 has taken no step, so the optimizer has no state."""
    module = linear(seed)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.1)
    for _ in range(min(seed, 2)):
        step(module, optimizer)
    return module, optimizer


def step(module, optimizer):
    optimizer.zero_grad()
    module(torch.ones(1, 2)).square().sum().backward()
    optimizer.step()


def stored_by_the_first_release(seed):
    """The state in tests/fixtures/format-1-state, at seed 1."""
    values = torch.arange(6.0).reshape(2, 3) + seed
    return {
        "best": (linear(seed), 0.3 * seed),
        "pair": Pair(PerRank(seed), linear(seed)),
        "record": Record(*trained(seed)),
        "frozen": types.MappingProxyType({"module": linear(seed)}),
        "keys": {1: values, (2, 3): [values.T], None: seed},
        "lookalike": {"__tensor__": seed},
        "hidden": Plain(values=values.clone(), marked=PerRank(seed)),
        "sparse": values.to_sparse(),
        "tagged": [values.clone().as_subclass(Tagged)],
        "wrapped": [Wrapped(values.clone())],
    }


def describe(value, above=()):
    """Return plain data that is equal if two values have the same types and the same bits."""
    if id(value) in above:
        return "cycle", above.index(id(value))

    def inner(item):
        return describe(item, (*above, id(value)))

    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.requires_grad, _describe_tensor(value)
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        return type(value), inner(dict(value.state_dict()))
    if isinstance(value, torch.Generator):
        return inner(value.get_state())
    if isinstance(value, numpy.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, dict | types.MappingProxyType):
        return type(value), [(inner(key), inner(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(inner(item)) for item in value)
    if isinstance(value, FrozenRecord):
        return type(value), inner(value.first), inner(value.second)
    if hasattr(value, "__dict__"):
        return type(value), {name: inner(item) for name, item in vars(value).items()}
    return type(value), repr(value)


def _describe_tensor(tensor):
    if isinstance(tensor, Wrapped):
        return _describe_tensor(tensor.inner)
    if tensor.is_nested:
        return tensor.layout, [_describe_tensor(part) for part in tensor.unbind()]
    if tensor.is_quantized:
        return tensor.qscheme(), _describe_tensor(tensor.dequantize())
    if tensor.layout != torch.strided:
        return tensor.layout, _describe_tensor(tensor.to_dense())
    values = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg().cpu()
    dense = values if values.is_contiguous() else values.contiguous()
    count = dense.numel() * dense.element_size()
    start = dense.storage_offset() * dense.element_size()
    storage = torch.empty(0, dtype=torch.uint8).set_(dense.untyped_storage()) if count else torch.empty(0)
    return tuple(tensor.shape), bytes(storage[start : start + count].tolist())
