"""What a steady step asks of the GPUs, counted on the simulation."""

import copy
import functools
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from plans import ConvNet, Transformer, mesh_of, tensor_parallel, tokens
from tiny import transformer
from torch import nn

import shardwright as sw

pytestmark = [pytest.mark.gpu_only, pytest.mark.simulated]


def counted(step, warm_up=3):
    import simgpu

    for _ in range(warm_up):
        step()
    with simgpu.counting() as counts:
        step()
    return counts


def trainer(model, *batch, autocast=False):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = [tensor.cuda() for tensor in batch]

    def step():
        with torch.autocast("cuda", torch.bfloat16, autocast):
            loss = model(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.mesh((4,))
def test_a_step_costs_no_more_than_its_peers(mesh):
    sys.path.append(str(Path(__file__).parents[2] / "benchmarks/gpu"))
    import counts

    results = counts.measure(mesh)
    assert len(results) == 3
    assert counts.misses(results) == [], counts.table(results)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("network", "plan", "inputs"),
    [
        (Transformer, {}, "S0"),
        (Transformer, {"*": "F0"}, "S0"),
        (Transformer, {"embed.weight": "S0", "head.weight": "S0"} | tensor_parallel(), None),
        (Transformer, tensor_parallel(), "S1"),
        (ConvNet, {}, "S0"),
        (ConvNet, {}, {"images": "S2"}),
    ],
)
def test_a_step_never_stops_the_host(mesh, network, plan, inputs, compiles):
    if network is Transformer:
        model, batch = Transformer(32, 2, dropout=0.1), tokens()
    else:
        model, batch = ConvNet(), (torch.randn(4, 3, 8, 8), torch.randint(5, (4,)))
    sw.parallelize(model, mesh, plan, inputs)
    model = sw.compile(model, fullgraph=True) if compiles else model
    counts = counted(trainer(model, *batch, autocast=True))
    assert counts["nccl.launches"] > 0
    assert counts.total_of("sync.") == 0, counts


@pytest.mark.sends
def test_a_pipeline_never_stops_the_host(mesh):
    mesh, model, batch = mesh_of("cuda", pp=2), Transformer(32), [t.cuda() for t in tokens()]
    sw.parallelize(model, mesh, sw.plan(model, mesh, batch, micro_batches=4))
    counts = counted(lambda: sw.step(model, *batch))
    assert counts["nccl.send"] >= 4
    assert counts.total_of("sync.") == 0, counts


ALONG_A_SPLIT = {
    "group_norm": lambda x: F.group_norm(x, 2),
    "layer_norm": lambda x: F.layer_norm(x, (9, 6)),
    "average": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, 4),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "reflect": lambda x: F.pad(x, (2, 2, 2, 2), "reflect"),
    "scans": lambda x: x.softmax(2) + x.cumsum(2) + x.var(2, keepdim=True) + x.roll(2, 2),
    "periodic": lambda x: sw.reshard(x.transpose(1, 2).flatten(0, 1), "S1"),
}


@pytest.mark.parametrize("name", ALONG_A_SPLIT)
def test_work_along_a_split_dim_never_stops_the_host(mesh, name):
    x = sw.shard(torch.randn(3, 4, 9, 6, device="cuda"), mesh, "S2").requires_grad_()
    counts = counted(lambda: ALONG_A_SPLIT[name](x).square().sum().backward(), 1)
    assert counts.total_of("sync.") == 0, counts


@pytest.mark.parametrize("autocast", [False, True])
def test_a_block_travels_in_one_message_beside_the_block_before(mesh, autocast):
    def launches(depth):
        model = sw.parallelize(Transformer(32, depth, tied=False), mesh, {"*": "F0"}, "S0")
        counts = counted(trainer(model, *tokens(), autocast=autocast))
        return [counts[name] for name in ("nccl.all_gather", "nccl.reduce_scatter", "overlapped.launches")]

    assert [more - fewer for fewer, more in zip(launches(3), launches(4), strict=True)] == [2, 1, 3]


@pytest.mark.parametrize("compiles", [False, True])
def test_gradients_are_summed_beside_the_rest_of_backward(mesh, compiles):
    """The last layer's gradient fills a bucket."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2560), nn.Linear(2560, 2560, bias=False))
    model = sw.parallelize(model, mesh, {}, "S0")
    model, x = sw.compile(model, fullgraph=True) if compiles else model, torch.ones(2, 8, device="cuda")

    def step():
        model.zero_grad()
        model(x).sum().backward()

    assert counted(step)["overlapped.bytes"] >= model[2].weight.nbytes


def test_half_precision_sums_are_nccls_own(mesh):
    for placements, call in (("R", "all_reduce"), ("S0", "reduce_scatter")):
        pending = sw.from_local(torch.ones(64, 32, device="cuda", dtype=torch.bfloat16), mesh, "P", (64, 32))
        counts = counted(functools.partial(sw.reshard, pending, placements), 0)
        assert counts["nccl.launches"] == counts[f"nccl.{call}"] == 1
        assert counts.total_of("bytes.nccl.") == pending.nbytes


def test_experts_read_no_offsets_on_the_host(mesh):
    rows, experts = (torch.randn(shape, device="cuda").bfloat16() for shape in ((16, 8), (4, 8, 8)))
    ends = torch.tensor([3, 3, 9, 16], device="cuda", dtype=torch.int32)
    whole = counted(lambda: torch._grouped_mm(rows, experts, ends), 0).total_of("sync.")
    for by_rows, by_experts in (("R", "R"), ("R", "S0"), ("S0", "R")):
        x, weight = sw.shard(rows, mesh, by_rows), sw.shard(experts, mesh, by_experts)
        counts = counted(lambda x=x, weight=weight: torch._grouped_mm(x, weight, ends), 1)
        assert counts.total_of("sync.") <= whole, (by_rows, by_experts, counts)


@pytest.mark.parametrize("experts", ["R", "S0"])
def test_routing_waits_once_in_forward_and_never_in_backward(mesh, experts):
    import simgpu

    one = transformer("MixtralForCausalLM", hidden_size=48, num_hidden_layers=1, num_local_experts=4).cuda()
    split = sw.parallelize(copy.deepcopy(one), mesh, {"*.experts.*": experts}, inputs="S0")
    ids, waits = torch.randint(1, 32, (4, 16), device="cuda"), {}
    for model in (one, split) * 3:
        with simgpu.counting() as forward:
            loss = model(ids, labels=ids).loss
        with simgpu.counting() as backward:
            loss.backward()
        waits[model] = forward.total_of("sync."), backward.total_of("sync.")
    assert waits[split] == (waits[one][0] + 1, waits[one][1])
    for model in (one, split) * 2:
        with torch.no_grad(), simgpu.counting() as forward:
            model(ids)
        waits[model] = forward.total_of("sync.")
    assert waits[split] == waits[one] + 1
    for model in (one, split) * 2:
        model.gradient_checkpointing_enable()
        loss = model(ids, labels=ids).loss
        with simgpu.counting() as backward:
            loss.backward()
        waits[model] = backward.total_of("sync.")
    assert waits[split] == waits[one] + 1


def test_clipping_takes_no_kernel_for_each_gradient(mesh):
    def kernels(count):
        model = sw.parallelize(nn.ParameterList(torch.randn(8) for _ in range(count)), mesh, {"*": "S0"})
        for parameter in model:
            parameter.grad = torch.ones_like(parameter)
        return counted(lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0), 1).total_of("kernel.")

    assert kernels(40) == kernels(4)


def test_a_pooling_reads_no_index_on_the_host(mesh):
    x = sw.shard(torch.randn(4, 16, 32, device="cuda"), mesh, "S0").requires_grad_()
    rows, last = torch.arange(4, device="cuda"), torch.tensor([3, 15, 0, 7], device="cuda")
    assert counted(lambda: x[rows, last].sum().backward(), 3).total_of("sync.") == 0


@pytest.mark.mesh((2,))
def test_our_own_kernels_are_built_and_used(mesh):
    x = sw.shard(torch.ones(512, 64, device="cuda", dtype=torch.bfloat16), mesh, "S0")
    assert counted(lambda: F.dropout(x))["kernel.shardwright_philox"] == 1

    weight = sw.local(x).clone().requires_grad_()
    target = torch.zeros(256, dtype=torch.long, device="cuda")
    loss = functools.partial(
        torch.ops.shardwright.linear_loss, weight, weight, None, target, None, "mean", -100, 128
    )
    counts = counted(lambda: loss().backward())
    assert counts["kernel.shardwright_logits"] == 4 and counts.total_of("kernel.exp") == 0
