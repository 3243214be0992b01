"""offload=: one device's training, in less of the GPU's memory, and with no wait of the host's."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from shardwright._model import host_memory
from support import assert_same

pytestmark = pytest.mark.gpu_only
ALL = ["parameters", "optimizer", "activations"]
WIDTH, DEPTH = 96, 100


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh() / 8


def net(depth=DEPTH):
    return nn.Sequential(*(Block(WIDTH, WIDTH) for _ in range(depth)))


def step(model, optimizer, x, passes=1):
    for rows in x.chunk(passes, 1):
        model(rows).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


def assert_trains_alike(model, single, optimizers, mesh, inputs, passes=1):
    for _ in range(2):
        x = torch.randn(2, 96, WIDTH)
        step(single, optimizers[0], x, passes)
        step(model, optimizers[1], x[sw.local_slices(x.shape, mesh, inputs or "R")], passes)
    for got, want in zip(model.parameters(), single.parameters(), strict=True):
        assert_same(got, want.cuda(), tolerance=2e-5)


@pytest.mark.parametrize(
    ("plan", "inputs", "options", "fused"),
    [
        ({"*": "F0"}, "S0", {}, False),
        ({"*": "F0"}, "S0", {}, True),
        ({}, "S0", {"split_optimizer": "tp"}, False),
        ({"*.weight": "S1"}, None, {}, False),
    ],
)
def test_training_equals_one_devices(mesh, plan, inputs, options, fused):
    single = net(45)
    model = sw.parallelize(copy.deepcopy(single), mesh, plan, inputs, offload=ALL, **options)
    optimizers = [
        torch.optim.AdamW(own.parameters(), eps=1e-4, fused=fused or None) for own in (single, model)
    ]
    assert_trains_alike(model, single, optimizers, mesh, inputs, passes=2)


def test_a_blank_model_loads_saves_and_keeps_what_the_program_writes(mesh, tmp_path):
    single = net(45)
    sw.save_pretrained(single, tmp_path / "start")

    def fresh():
        with torch.device("meta"):
            model = net(45)
        sw.parallelize(model, mesh, {"*": "F0"}, "S0", offload=ALL)
        return model, torch.optim.AdamW(model.parameters(), eps=1e-4)

    (model, optimizer), reference = fresh(), torch.optim.AdamW(single.parameters(), eps=1e-4)
    sw.load_pretrained(model, tmp_path / "start")
    held, view = sw.local(model[0].weight.detach()), model[1].weight.detach()[:, :3]
    assert_trains_alike(model, single, [reference, optimizer], mesh, "S0")
    for tensor in (held.data, view, sw.local(model[2].weight.detach()).data):
        tensor.mul_(2)
    for tensor in (single[0].weight, single[1].weight[:, :3], single[2].weight):
        tensor.data.mul_(2)
    del held, tensor
    sw.save({"model": model, "optimizer": optimizer}, tmp_path / "run", background=True)
    model, optimizer = fresh()
    sw.load({"model": model, "optimizer": optimizer}, tmp_path / "run")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        assert_trains_alike(model, single, [reference, optimizer], mesh, "S0")


def test_each_kind_lowers_the_peak(mesh):
    def peak(rows, offload):
        gc.collect()
        before = torch.cuda.memory_allocated()
        model = sw.parallelize(net(), mesh, {"*": "F0"}, "S0", offload=offload)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            step(model, optimizer, torch.randn(1, rows, WIDTH))
        return torch.cuda.max_memory_allocated() - before

    share = DEPTH * WIDTH * WIDTH * 4 // 2
    peak(1, [])  # It makes the workspaces.
    none, optimizer, both = (peak(1, ALL[:2][k:]) for k in (2, 1, 0))
    assert optimizer < none - 1.5 * share
    assert both < optimizer - share
    assert peak(96, "activations") < peak(96, []) - 2 * share


@pytest.mark.simulated
def test_a_steady_step_never_waits_and_copies_each_tensor_once_each_way(mesh):
    import simgpu

    model = sw.parallelize(net(), mesh, {"*": "F0"}, "S0", offload=ALL[:2])
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(1, 4, WIDTH, device="cuda")
    for _ in range(4):
        with simgpu.counting() as counts:
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert counts.total_of("sync.") == 0
    share = DEPTH * WIDTH * WIDTH * 4 // 2
    # Parameters come for forward, backward and the step. They, both moments and the gradients leave once.
    assert counts["bytes.copy.h2d"] <= 6.1 * share
    assert 3 * share <= counts["bytes.copy.d2h"] <= 4.1 * share


def test_too_little_host_memory_is_refused_on_every_rank(mesh):
    single, x = net(4), torch.randn(1, 2, WIDTH)
    with pytest.MonkeyPatch.context() as patch:
        model = sw.parallelize(copy.deepcopy(single), mesh, {"*": "F0"}, "S0", offload="optimizer")
        patch.setattr(host_memory, "available", lambda: 1 << (10 if dist.get_rank() else 40))
        with pytest.raises(sw.InputError, match=r'offload="parameters" needs .* host memory'):
            sw.parallelize(single, mesh, {"*": "F0"}, offload=ALL)
        assert not any(map(sw.is_sharded, single.parameters()))
        with pytest.raises(sw.InputError, match='Take "optimizer" out of offload='):
            step(model, torch.optim.AdamW(model.parameters()), x)
        assert_same(model[0].weight, single[0].weight.cuda(), tolerance=0)
        step(model, torch.optim.SGD(model.parameters()), x)


def test_too_little_host_memory_for_activations_is_refused_in_the_first_call(mesh):
    model = sw.parallelize(net(), mesh, {}, "S0", offload="activations")
    # Earlier tests' pinned memory is there to be used again, so this needs more than any of them.
    x = torch.randn(1, 1024, WIDTH)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host_memory, "available", lambda: 1 << (20 if dist.get_rank() else 40))
        with pytest.raises(RuntimeError, match=r'offload="activations" needs more than .* host memory'):
            model(x)
    model(x[:, :96]).sum().backward()
    assert model[0].weight.grad.isfinite().all()


def test_a_plan_that_offloads_stays_within_its_memory(mesh):
    x, limit = torch.randn(4, WIDTH), 2.0 * DEPTH * WIDTH * WIDTH * 4 / 2
    step(warm := net(1).cuda(), torch.optim.AdamW(warm.parameters()), x.cuda())  # It makes the workspaces.
    gc.collect()
    before = torch.cuda.memory_allocated()
    plan = sw.plan(model := net(), mesh, x, memory=limit)
    assert plan.to_dict()["offload"] == ["optimizer", "parameters"]
    optimizer = torch.optim.AdamW(sw.parallelize(model, mesh, plan).parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        step(model, optimizer, x)
    assert torch.cuda.max_memory_allocated() - before <= limit
