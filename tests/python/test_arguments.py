"""Every part of the library finds tensors in the same containers."""

import collections
import dataclasses
import types
from collections.abc import MutableMapping

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import shardwright as sw
from shardwright._compat.torch_private import script_module
from shardwright._core.walker import map_leaves, map_tensors, tensors_in
from shardwright._model.dry_run import dry_run
from support import assert_same


@dataclasses.dataclass
class Record:
    x: object
    note: str = "kept"


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Wrapper(MutableMapping):
    def __init__(self, **items):
        self.store = items

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


Pair = collections.namedtuple("Pair", "x n")
#: How to put a tensor in, and how to take it out.
CONTAINERS = {
    "list": (lambda x: [3, x], lambda b: b[1]),
    "tuple": (lambda x: (x, None), lambda b: b[0]),
    "named tuple": (lambda x: Pair(x, 3), lambda b: b.x),
    "deque": (lambda x: collections.deque([x]), lambda b: b[0]),
    "dict": (lambda x: {"n": 3, "x": x}, lambda b: b["x"]),
    "ordered dict": (lambda x: collections.OrderedDict(x=x), lambda b: b["x"]),
    "user dict": (lambda x: collections.UserDict(x=x), lambda b: b["x"]),
    "own mapping": (lambda x: Wrapper(x=x), lambda b: b["x"]),
    "read-only mapping": (lambda x: types.MappingProxyType({"x": x}), lambda b: b["x"]),
    "dataclass": (Record, lambda b: b.x),
    "frozen dataclass": (Frozen, lambda b: b.x),
    "nested": (lambda x: [Record(Wrapper(y=(Frozen(x),)))], lambda b: b[0].x["y"][0].x),
}


class Reader(nn.Linear):
    def __init__(self, take):
        super().__init__(64, 64)
        self.take, self.seen = take, []

    def forward(self, batch):
        self.seen.append(x := self.take(batch))
        return super().forward(x).square().mean()


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_batch_is_planned_and_explained_as_the_bare_tensor(kind):
    mesh, x = sw.virtual_mesh(dp=2), torch.empty(65536, 64, device="meta")
    put, take = CONTAINERS[kind]
    batch = put(x)
    bare, plan = sw.plan(Reader(lambda x: x), mesh, (x,)), sw.plan(Reader(take), mesh, (batch,))
    assert [entry["placements"] for entry in plan.to_dict()["inputs"]] == ["S0"]
    assert plan.predicted == bare.predicted
    assert take(batch) is x
    seen = []
    model = sw.parallelize(Reader(take).to("meta"), mesh, plan)
    model.register_forward_hook(lambda *_: seen.extend(model.seen))
    sw.explain(model, put(torch.zeros(4, 64)))
    assert seen[-1].is_meta and not model.seen
    assert sw.placements(seen[-1]) == "S0"


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_batch_is_joined_and_cut_into_micro_batches(mesh, kind):
    put, take = CONTAINERS[kind]
    model, x = Reader(take).to(mesh.device_type), torch.randn(8, 64, device=mesh.device_type)
    want = model(put(x))
    plan = sw.plan(model, mesh, (put(x),), inputs={"batch": "S0"}, micro_batches=2)
    assert_same(sw.step(sw.parallelize(model, mesh, plan), put(x)), want)
    assert [tuple(sw.local(part).shape) for part in model.seen[-2:]] == [(2, 64)] * 2
    own = x.chunk(2)[mesh.get_local_rank()]
    batch = put(own)
    assert_same(sw.parallelize(model, mesh, inputs="S0")(batch), want)
    assert take(batch) is own
    with pytest.raises(sw.InputError, match="batch differs between ranks"):
        sw.parallelize(model, mesh)(batch)


def test_paths_count_the_leaves_of_a_pytree_as_plan_files_do():
    x, paths = torch.zeros(1), []
    map_leaves(torch.Tensor, lambda path, _: paths.append(path), {"a": [1, x], "b": Record([x]), "c": x}, "b")
    assert paths == ["b[1]", "b[2].x[0]", "b[3]"]


def test_a_container_in_which_nothing_changes_stays_the_same_object():
    cache, batch = Record([1, {}]), Record(torch.zeros(1))
    changed = map_tensors(torch.ones_like, [cache, batch])
    assert changed[0] is cache
    assert changed[1] == Record(torch.ones(1))


def test_a_packed_sequences_batch_sizes_stay_on_the_host():
    packed = pack_sequence([torch.zeros(1), torch.zeros(2)], enforce_sorted=False)
    moved = map_tensors(lambda tensor: tensor.to("meta"), packed)
    assert [part.is_meta for part in moved] == [True, False, True, True]


@pytest.mark.parametrize("loop", [[None], {0: None}, collections.UserDict()])
def test_a_container_that_holds_itself_is_refused(loop):
    loop[0] = loop
    try:
        with pytest.raises(sw.InputError, match="nested over 32 deep"):
            tensors_in(loop)
    finally:
        loop[0] = None


@pytest.mark.parametrize("scripted", [False, True])
def test_a_dry_run_leaves_no_trace_even_if_it_fails(scripted):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
    model.register_buffer("expanded", torch.zeros(1).expand(4))
    model = script_module(model) if scripted else model
    model(torch.randn(4, 3)).sum().backward()
    gradients, generator = [p.grad for p in model.parameters()], torch.get_rng_state()
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(ZeroDivisionError), dry_run(model):
        model(torch.randn(4, 3)).sum().backward()
        model.expanded, vars(model)["cache"] = torch.ones(4), 1
        raise ZeroDivisionError
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert all(p.grad is gradient for p, gradient in zip(model.parameters(), gradients, strict=True))
    assert torch.equal(torch.get_rng_state(), generator)
    assert not hasattr(model, "cache")
