"""The simulation's NCCL, with plain PyTorch: collectives, DDP, FSDP2 and pipelines give the CPU's values."""

import copy

import pytest
import simgpu
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

pytestmark = [pytest.mark.gpu_only, pytest.mark.simulated]


@pytest.mark.mesh((2,), (4,))
def test_collectives(mesh):
    rank, size = dist.get_rank(), dist.get_world_size()
    counts = list(range(1, size + 1))
    parts = [torch.arange(10.0 * size) % 7 + 10 * k for k in range(size)]
    mine, out = parts[rank].cuda(), torch.ones(10 * size * size, device="cuda")
    for op, expected in (("SUM", sum(parts)), ("AVG", sum(parts) / size), ("MAX", parts[-1])):
        with simgpu.counting() as counted:
            dist.all_reduce(total := mine.bfloat16(), getattr(dist.ReduceOp, op))
        assert_close(total.cpu().float(), expected)
        assert (counted["nccl.launches"], counted["bytes.nccl.all_reduce"]) == (1, total.nbytes)
    dist.all_gather(list(out.chunk(size)), mine)
    assert_close(out.cpu(), torch.cat(parts))
    dist.reduce_scatter(out[:10], list(mine.chunk(size)))
    assert_close(out[:10].cpu(), sum(parts).chunk(size)[rank])
    arrived = out[: counts[rank] * size]
    dist.all_to_all_single(arrived, mine[: sum(counts)], [counts[rank]] * size, counts)
    assert_close(arrived.cpu(), torch.cat([part[: sum(counts)].split(counts)[rank] for part in parts]))
    swap = [dist.P2POp(dist.isend, mine, rank ^ 1), dist.P2POp(dist.irecv, out[: len(mine)], rank ^ 1)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    assert_close(out[: len(mine)].cpu(), parts[rank ^ 1])
    dist.broadcast(mine, 1)
    assert_close(mine.cpu(), parts[1])


def test_a_collective_does_not_block_the_host(mesh):
    x = torch.ones(3, device="cuda")
    dist.all_reduce(x)
    for turn in range(2):
        if turn == dist.get_rank():
            dist.all_reduce(x)
        dist.all_reduce(torch.zeros(1))
    assert x.tolist() == [4, 4, 4]


def make_model():
    torch.manual_seed(0)
    image = [nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 1), nn.Flatten(), nn.LayerNorm(16)]
    return nn.Sequential(*image, nn.Linear(16, 16), nn.RMSNorm(16), nn.GELU(), nn.Linear(16, 3))


def train(model, device, **options):
    rows = slice(dist.get_rank(), None, dist.get_world_size()) if device == "cuda" else slice(None)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, **options)
    for step in range(4):
        batch = torch.randn(8, 8, generator=torch.Generator().manual_seed(step))[rows].to(device)
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [getattr(p, "full_tensor", p.detach)().cpu() for p in model.parameters()]


def test_ddp_equals_the_cpu(mesh):
    for options, kernel in (({}, "_foreach_lerp_"), ({"fused": True}, "_fused_adamw_")):
        with simgpu.counting() as counts:
            trained = train(nn.parallel.DistributedDataParallel(make_model().cuda()), "cuda", **options)
        assert_close(trained, train(make_model(), "cpu"), atol=1e-4, rtol=1e-4)
        assert counts["nccl.all_reduce"] == counts[f"kernel.{kernel}"] == 4, counts


@pytest.mark.allocator("native", "caching", "async")
def test_fsdp_equals_the_cpu(mesh):
    from torch.distributed.fsdp import fully_shard

    model, devices = make_model().cuda(), dist.device_mesh.init_device_mesh("cuda", (2,))
    for part in (model[4], model[7], model):
        fully_shard(part, mesh=devices)
    assert_close(train(model, "cuda"), train(make_model(), "cpu"), atol=1e-4, rtol=1e-4)


def test_a_pipeline_equals_the_cpu(mesh):
    from torch.distributed import pipelining

    rank, whole, batch = dist.get_rank(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(8, 4)
    layer = copy.deepcopy(whole[rank]).cuda()
    stage = pipelining.PipelineStage(layer, rank, 2, torch.device("cuda", rank))
    pipelining.Schedule1F1B(stage, 4, F.mse_loss).step(*[batch.cuda()] * (rank == 0), target=batch.cuda())
    F.mse_loss(whole(batch), batch).backward()
    assert_close(layer.weight.grad.cpu(), whole[rank].weight.grad)
