"""The ordinary training loop, and what parallelize refuses."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

import shardwright as sw
from support import assert_same, strict

PAD = {"tokens": 0, "labels": -100}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
        self.up, self.down, self.head = nn.Linear(8, 12), nn.Linear(12, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("offset", torch.randn(8))

    def forward(self, tokens, labels):
        x = F.dropout(self.table(tokens) + self.offset, 0.1, self.training)
        x = x + self.down(F.dropout(F.gelu(self.up(self.norm(x))), 0.2, self.training))
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def net(mesh):
    return Net().to(mesh.device_type, torch.float64)


def batches(texts, part, device):
    sampler = DistributedSampler(texts, 2, part)
    # A loader draws a seed, which must not come from the stream that dropout uses.
    loader = DataLoader(texts, 2 + part, sampler=sampler, collate_fn=list, generator=torch.Generator())
    return [[text.to(device) for text in batch] for batch in loader][:4]


def collate(texts):
    return pad_sequence([t[:-1] for t in texts], True, 0), pad_sequence([t[1:] for t in texts], True, -100)


def train(model, optimizer, steps):
    """Accumulates two batches a step. Yields the loss and the gradient norm."""
    for first, second in zip(steps[::2], steps[1::2], strict=True):
        optimizer.zero_grad()
        model(*collate(first)).backward()
        tokens, labels = collate(second)
        loss = model(tokens, labels=labels)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        yield loss, norm


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("stored", ["R", "F0"])
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_the_ordinary_loop_equals_one_device_on_the_joined_batches(mesh, stored, options):
    strict()
    texts = [torch.randint(1, 11, (int(length),)) for length in torch.randint(3, 12, (24,))]
    parts = [batches(texts, part, mesh.device_type) for part in range(2)]
    torch.manual_seed(0)
    reference = net(mesh)
    joined = [a + b for a, b in zip(*parts, strict=True)]
    expected = list(train(reference, torch.optim.AdamW(reference.parameters(), 0.01, **options), joined))

    torch.manual_seed(dist.get_rank())
    plan = {"up.*": f"{stored},S0", "down.weight": f"{stored},S1", "table.weight": f"{stored},R"}
    model = sw.parallelize(net(mesh), mesh, plan, inputs="S0,R", pad=PAD)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, **options)
    for got, want in zip(train(model, optimizer, parts[mesh.get_local_rank("dp")]), expected, strict=True):
        if dist.get_rank() == 0:
            assert [value.item() for value in got] == pytest.approx([value.item() for value in want], 1e-9)
    for (name, got), want in zip(model.state_dict().items(), reference.state_dict().values(), strict=True):
        assert_same(got, want, name, 1e-8)
    assert sw.local(optimizer.state[model.up.weight]["exp_avg"]).shape == (6 if stored == "R" else 3, 8)


def test_names_ties_and_objects_stay(mesh):
    model = net(mesh)
    before, keys = dict(model.named_parameters()), list(model.state_dict())
    assert sw.parallelize(model, mesh, {"head.weight": "S0", "up.bias": "R", "up.*": "S0"}) is model
    assert all(before[name] is parameter for name, parameter in model.named_parameters())
    assert list(model.state_dict()) == keys
    assert model.head.weight is model.table.weight
    assert [sw.placements(p) for p in (model.table.weight, model.up.weight, model.up.bias)] == [
        "S0",
        "S0",
        "R",
    ]


def test_the_log_names_modules_forward_and_backward(mesh):
    model = sw.parallelize(net(mesh).eval(), mesh, {"up.*": "S0", "down.weight": "S1"})
    tokens = torch.randint(11, (2, 5), device=mesh.device_type)
    model(tokens, tokens)
    with sw.traffic() as log:
        model(tokens, tokens).backward()
    assert [(event.kind, event.module, event.bytes) for event in log] == [
        ("all_reduce", "head", 640),
        ("all_reduce", "norm", 640),
    ]
    assert "1,280" in str(log).splitlines()[-1]


@pytest.mark.parametrize(("option", "placements"), [("reduce_dtype", "R"), ("gather_dtype", "F0")])
def test_dtypes_for_travel_halve_the_bytes(mesh, option, placements):
    reference = nn.Linear(64, 64, bias=False, device=mesh.device_type)
    x = sw.shard(torch.randn(4, 64, device=mesh.device_type), mesh, "S0")
    sizes = []
    for dtype in (None, torch.bfloat16):
        model = sw.parallelize(copy.deepcopy(reference), mesh, {"weight": placements}, **{option: dtype})
        with sw.traffic() as log:
            y = model(x)
            y.backward(y.detach())
            model.weight.grad.abs()
        kind = "all_reduce" if option == "reduce_dtype" else "all_gather"
        sizes.append(max(event.bytes for event in log if event.kind == kind))
        assert_same(model.weight.grad, reference(sw.full(x)).t() @ sw.full(x), tolerance=5e-2)
    assert sizes[0] == 2 * sizes[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"plan": {"up.*": "S0", "*dwon.weight": "S1"}},
            r"matches no parameter\. The nearest is 'down\.weight'",
        ),
        ({"plan": {"up.weight": "S0", "down.*": "S1"}}, r"down\.bias.*out of range"),
        ({"plan": {"up.*": "S0,R"}}, "one placement per axis"),
        ({"plan": {"up.*": "P"}}, "pending sum"),
        ({"plan": {"table.*": "S0", "head.*": "S1"}}, "tied"),
        ({"inputs": "Z"}, "is no placement"),
        ({"inputs": {"token": "S0"}}, "no argument 'token'"),
        ({"pad": PAD}, "inputs="),
        ({"reduce_dtype": torch.int32}, "floating"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(mesh, arguments, message):
    model = net(mesh)
    with pytest.raises((ValueError, RuntimeError), match=message):
        sw.parallelize(model, mesh, **arguments)
    assert not any(map(sw.is_sharded, model.parameters()))
    assert not model._forward_pre_hooks


def test_ranks_with_different_models(mesh):
    with pytest.raises(ValueError, match="different models"):
        sw.parallelize(nn.Linear(2, 2 + dist.get_rank(), device=mesh.device_type), mesh)


def test_inputs_that_differ_between_ranks(mesh):
    tokens = torch.full((2, 5 + dist.get_rank()), dist.get_rank(), device=mesh.device_type)
    with pytest.raises(ValueError, match=r"tokens differs between ranks.*inputs="):
        sw.parallelize(net(mesh), mesh)(tokens[:, :5], tokens[:, :5])
    with pytest.raises(RuntimeError, match=r"tokens.*pad="):
        sw.parallelize(net(mesh), mesh, inputs="S0")(tokens, tokens)


def test_a_users_compile(mesh):
    reference = net(mesh).eval()
    model = sw.parallelize(copy.deepcopy(reference), mesh, {"up.*": "S0", "down.weight": "S1"})
    tokens = torch.randint(11, (2, 5), device=mesh.device_type)
    assert_same(torch.compile(model)(tokens, tokens), reference(tokens, tokens))


def test_batches_in_other_containers(mesh):
    class Mean(nn.Module):
        def forward(self, batch):
            return batch.parts["x"][0].mean()

    holder = dataclasses.make_dataclass("Holder", ["parts"], frozen=True)
    batch = holder(
        collections.UserDict(x=[torch.full((2,), float(dist.get_rank()), device=mesh.device_type)])
    )
    assert sw.parallelize(Mean(), mesh, inputs="S0")(batch).item() == 0.5
    assert not sw.is_sharded(batch.parts["x"][0])
    with pytest.raises(ValueError, match="batch differs between ranks"):
        sw.parallelize(Mean(), mesh)(batch)


def test_ranks_seeded_apart_initialise_alike(mesh):
    torch.manual_seed(dist.get_rank())
    model = sw.parallelize(nn.Linear(3, 3, device=mesh.device_type), mesh)
    nn.init.normal_(model.weight)
    weights = sw.full(sw.from_local(sw.local(model.weight)[None], mesh, "S0"))
    assert torch.equal(*weights)


@pytest.mark.parametrize("subclass", [False, True])
def test_a_synchronized_batch_norm_counts_each_row_once(mesh, subclass):
    kind = type("Own", (nn.SyncBatchNorm,), {}) if subclass else nn.SyncBatchNorm
    reference, x = nn.BatchNorm1d(3).to(mesh.device_type), torch.randn(4, 3, device=mesh.device_type)
    model = sw.parallelize(kind(3), mesh, inputs="S0")
    assert_same(model(x[sw.local_slices(x.shape, mesh, "S0")]), reference(x))
    assert_same(model.running_var, reference.running_var)
    assert isinstance(model, kind)
