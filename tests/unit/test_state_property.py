"""What ``save`` accepts, ``restore`` gives back: over nested states and tensor layouts.

A recipe builds the same state from any seed, with other values. One seed is saved, and restored into another.
"""

import collections
import contextlib
import tempfile
import types
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import example, given, settings, strategies as st

from ray_resilience import PerRank
from ray_resilience.errors import ConfigError
from tests.unit import state_samples as samples
from tests.unit.state_files import restore, save
from tests.unit.state_samples import describe

pytestmark = pytest.mark.filterwarnings("ignore")

LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.transpose(0, 3),
    "sliced": lambda t: t[:, 1:, ::2],
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "expanded": lambda t: t[:1].expand(3, -1, -1, -1),
    "overlapping": lambda t: t.flatten().unfold(0, 4, 1),
    "empty": lambda t: t[:0],
    "0-d": lambda t: t[1, 1, 1, 1],
    "conj": lambda t: t.conj(),
    "views": lambda t: [t, t[0], t[:, 1], t],
}
DTYPES = [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.complex64, torch.int64, torch.uint16, torch.bool]
SPECIAL = {
    "neg": lambda t: [(z := torch.complex(t, t + 1)).imag, z.conj().imag],
    "coo": lambda t: t.to_sparse(),
    "csr": lambda t: t[0, 0].to_sparse_csr(),
    "quantised": lambda t: torch.quantize_per_tensor(t, 0.5, 3, torch.qint8),
    "per_channel": lambda t: torch.quantize_per_channel(t, t[:, 0, 0, 0] + 1, torch.tensor([0, 1]), 0, torch.quint8),
    "nested": lambda t: torch.nested.nested_tensor([t[0, 0], t[1, 0, :1]]),
    "jagged": lambda t: torch.nested.nested_tensor([t[0, 0], t[1, 0, :1]], layout=torch.jagged),
    "parameter": torch.nn.Parameter,
    "leaf": lambda t: t.requires_grad_(),
    "subclass": lambda t: t.as_subclass(samples.Tagged),
    "parameter_subclass": samples.TaggedParameter,
    "wrapper": samples.Wrapped,
    "packed": samples.Packed,
    "set": lambda t: {t, 1},
    "key": lambda t: {t: t + 1},
}
VALUES = {
    "int": lambda seed: seed,
    "text": lambda seed: f"seed {seed}",
    "maybe": lambda seed: None if seed % 2 else [seed],
    "array": lambda seed: numpy.arange(3) + seed,
    "set": lambda seed: frozenset({seed, "a"}),
    "long": lambda seed: [(index, seed) for index in range(40)],
    "lookalike": lambda seed: {"__tensor__": f"{seed}", "shape": (1,), "dtype": "torch.float32", "device": "cpu"},
    "generator": lambda seed: torch.Generator().manual_seed(seed),
}
OBJECTS = {"module": samples.linear, "trained": lambda seed: list(samples.trained(seed))}


def cycle(first, second):
    items = [first, second]
    items.append(items)
    return items


def parent_and_child(first, second):
    parent = samples.Plain(first=first)
    parent.child = samples.Plain(second=second, parent=parent)
    return parent


CONTAINERS = {
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "namedtuple": samples.Pair,
    "deque": lambda a, b: collections.deque([a, b], 5),
    "long": lambda a, b: [*range(40), (a, b)],
    "ordered": lambda a, b: collections.OrderedDict(b=a, a=b),
    "default": lambda a, b: collections.defaultdict(list, a=a, b=b),
    "frozen_dict": lambda a, b: samples.FrozenDict(a=a, b=b),
    "proxy": lambda a, b: types.MappingProxyType({"a": a, "b": b}),
    "odd_keys": lambda a, b: {(1, None): a, samples.Plain(): b},
    "tensor_key": lambda a, b: {"__tensor__": a, "shape": b},
    "colliding": lambda a, b: {1: a, "1": b},
    "dotted": lambda a, b: {"a": {"b": a}, "a.b": b},
    "dataclass": samples.Record,
    "frozen_dataclass": samples.FrozenRecord,
    "object": lambda a, b: samples.Plain(a=a, b=b),
    "namespace": lambda a, b: types.SimpleNamespace(a=a, b=b),
    "per_rank": lambda a, b: (PerRank(a), b),
    "shared": lambda a, b: [a, b, a],
    "cycle": cycle,
    "parent": parent_and_child,
}


def named(kind, table):
    return st.tuples(st.just(kind), st.sampled_from(list(table)))


TENSORS = st.tuples(st.just("dense"), st.sampled_from(list(LAYOUTS)), st.sampled_from(DTYPES)) | named(
    "special", SPECIAL
)
RECIPES = st.recursive(
    TENSORS | named("value", VALUES) | named("object", OBJECTS),
    lambda inner: st.tuples(st.just("container"), st.sampled_from(list(CONTAINERS)), inner, inner),
    max_leaves=6,
)


def build(recipe, seed, made):
    kind, name, *rest = recipe
    if kind == "container":
        return CONTAINERS[name](*(build(part, seed, made) for part in rest))
    if kind == "value":
        return VALUES[name](seed)
    if kind == "object":
        made.append(OBJECTS[name](seed))
        return made[-1]
    values = (torch.arange(24.0).reshape(2, 2, 3, 2) + seed + 3 * len(made)) % 7
    if kind == "special":
        return SPECIAL[name](values)
    values = torch.complex(values, values + 1) if rest[0].is_complex else values.to(rest[0])
    made.append(LAYOUTS[name](values))
    return made[-1]


def names_in(recipe):
    return {recipe[1]}.union(*(names_in(part) for part in recipe[2:] if recipe[0] == "container"))


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@settings(max_examples=200)
@given(RECIPES, st.booleans())
@example(("container", "tuple", ("object", "module"), ("value", "int")), False)
def test_what_save_accepts_restore_gives_back(recipe, is_second_rank):
    made = [[], []]
    states = [{"it": build(recipe, rank + 1, made[rank]), "after": torch.ones(1)} for rank in (0, 1)]
    rank = int(is_second_rank)
    wanted = describe(states[rank])
    with scratch() as folder:
        try:
            save(folder, *states)
        except ConfigError as error:
            assert names_in(recipe) & {"colliding", "dotted"} and "Rename" in str(error)
            return
        assert describe(states[rank]) == wanted, "the save has changed the state"

        held = []
        fresh = {"it": build(recipe, 0, held), "after": torch.zeros(1)}
        warnings = restore(folder, fresh, rank).warnings
        assert describe(fresh) == wanted
        if not names_in(recipe) & {"colliding", "dotted"}:
            assert describe(held) == describe(made[rank]), "modules, optimizers and tensors are loaded in place"
            assert warnings == []

        # What save took apart into entries must be built before restore. Anything else needs only its key.
        is_one_entry = recipe[1] in ("dataclass", "frozen_dataclass", "object", "namespace", "parent", "proxy", "deque")
        if is_one_entry or not names_in(recipe) & {*OBJECTS, "per_rank", "generator"}:
            blank = dict.fromkeys(fresh)
            restore(folder, blank, rank)
            assert describe(blank) == wanted


@pytest.mark.parametrize(
    "dtype", sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str), ids=str
)
def test_every_dtype_comes_back_or_is_refused_at_the_save(tmp_path, dtype):
    if str(dtype).startswith(("torch.qint", "torch.quint")):
        tensor = torch.quantize_per_tensor(torch.arange(8.0), 1.0, 0, dtype)
    else:
        tensor = (torch.arange(32, dtype=torch.uint8) % 2).view(dtype)
    try:
        save(tmp_path, {"tensor": tensor, "inside": samples.Plain(tensor=tensor)})
    except ConfigError as error:
        assert "state['tensor'] cannot be saved" in str(error)
        with pytest.raises(Exception, match=dtype.__repr__().removeprefix("torch.")):
            torch.save(tensor, tmp_path / "stock.pt")
        return
    state = {"tensor": None, "inside": None}
    restore(tmp_path, state)
    for restored in (state["tensor"], state["inside"].tensor):
        assert (restored.dtype, restored.shape) == (dtype, tensor.shape)
        assert restored.untyped_storage().tolist() == tensor.untyped_storage().tolist()
