"""Collectives of CPU ranks through shared memory: our own, and those of the backend "shardwright"."""

import copy
import os
import signal
import time
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from gpu.launching import launch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from support import assert_same

pytestmark = pytest.mark.cpu_only
#: Around the sizes at which a sum takes a second round, and a message a second page.
COUNTS = [0, 1, 127, 4097, 65_500, 65_537, 300_001]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int32, torch.int64]


def terms(count, dtype, size):
    return (torch.randn(size, count, generator=torch.Generator().manual_seed(count)) * 100).to(dtype)


def sum_in_order(rows, hosts=1):
    if hosts > 1:
        rows = torch.stack([sum_in_order(own) for own in rows.chunk(hosts)])
    wide = rows.float() if rows.element_size() == 2 else rows
    return sum(wide[1:], wide[0]).to(rows.dtype)


def segments():
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:shardwright" in line]


@pytest.mark.mesh((2,), (3,), (4,))
def test_our_sums_add_in_the_order_of_the_ranks(mesh):
    check_our_collectives(mesh)


def check_our_collectives(mesh, hosts=1):
    name, rank, size = sw.mesh_name(mesh), mesh.get_rank(), mesh.size()
    torch.ops.shardwright.all_reduce(torch.ones(1), name, "tp")
    for dtype in DTYPES:
        for count in COUNTS[1:]:
            rows = terms(count * size, dtype, size)
            want = sum_in_order(rows, hosts)
            assert torch.equal(torch.ops.shardwright.all_reduce(rows[rank], name, "tp"), want)
            own = torch.ops.shardwright.reduce_scatter(rows[rank], name, "tp")
            assert torch.equal(own, want.chunk(size)[rank])
            assert torch.equal(torch.ops.shardwright.all_gather(own, name, "tp"), want)


@pytest.mark.mesh((2,), (3,))
def test_the_backends_collectives(mesh):
    group = dist.new_group(backend="shardwright")
    check_the_backend(group)
    with pytest.raises(RuntimeError, match=r"another call or size|given up"):
        dist.all_reduce(torch.ones(group.rank()), group=group)
    dist.destroy_process_group(group)


def check_the_backend(group, hosts=1):
    rank, size = group.rank(), group.size()
    for count, dtype in zip(COUNTS, [*DTYPES, torch.bfloat16], strict=True):
        rows = terms(count * size, dtype, size)
        total, own, copied = rows[rank].clone(), torch.empty(count, dtype=dtype), rows[rank].clone()
        dist.all_reduce(total, group=group)
        assert torch.equal(total, sum_in_order(rows, hosts))
        dist.reduce_scatter_tensor(own, rows[rank], group=group)
        assert torch.equal(own, total.view(size, count)[rank])
        dist.all_gather_into_tensor(gathered := torch.empty_like(total), own, group=group)
        assert torch.equal(gathered, total)
        dist.broadcast(copied, size - 1, group)
        assert torch.equal(copied, rows[-1])
        # Only the last rank's messages are long.
        lengths = [[q + (count if p == size - 1 else 0) for q in range(size)] for p in range(size)]
        sent = [torch.randn(sum(row), 2, generator=torch.Generator().manual_seed(0)) for row in lengths]
        want = [own.split(row)[rank] for own, row in zip(sent, lengths, strict=True)]
        got = torch.empty_like(torch.cat(want))
        dist.all_to_all_single(got, sent[rank], list(map(len, want)), lengths[rank], group)
        assert torch.equal(got, torch.cat(want))

    with torch.inference_mode():
        strided = torch.full((3, 4), rank + 1.0)
    dist.all_reduce(strided[:, 1], dist.ReduceOp.AVG, group)
    dist.all_reduce(count := torch.ones(3), group=group, async_op=True).get_future().wait()
    dist.all_reduce(most := torch.tensor(rank), dist.ReduceOp.MAX, group)
    assert count.tolist() == [size] * 3
    assert strided[2].tolist() == [rank + 1, (size + 1) / 2, rank + 1, rank + 1] and most == size - 1


def on_hosts(mesh, launchers, hosts):
    os.environ["GROUP_RANK"] = launchers[dist.get_rank()]
    mesh = DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("tp",))
    check_our_collectives(mesh, hosts)
    check_the_backend(dist.new_group(backend="shardwright"), hosts)
    torch.manual_seed(0)
    one, x = nn.Sequential(nn.Linear(64, 600), nn.Tanh(), nn.Linear(600, 2)), torch.randn(9, 64)
    one(x).square().mean().backward()
    for plan in ({}, {"*": "F0"}):
        model = sw.parallelize(copy.deepcopy(one), mesh, plan)
        model(sw.shard(x, mesh, "S0")).square().mean().backward()
        assert_same(model[0].weight.grad, one[0].weight.grad)


@pytest.mark.parametrize(("launchers", "hosts"), [("aabbcc", 3), ("aaabbb", 2), ("abba", 1)])
def test_ranks_share_memory_within_each_host_and_send_between_them(launchers, hosts):
    assert not ranks.job(on_hosts, len(launchers), launchers=launchers, hosts=hosts)


def test_a_rank_that_destroys_its_group_is_not_waited_for(mesh):
    group = dist.new_group(backend="shardwright")
    if mesh.get_rank() == 0:
        with pytest.raises(RuntimeError, match="has ended, or has given up"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group(group)
    dist.barrier()


def test_ranks_that_share_a_core_sleep_while_they_wait(mesh):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        group = dist.new_group(backend="shardwright")
    finally:
        os.sched_setaffinity(0, cores)
    x, waits = torch.zeros(1), 100
    before = time.thread_time()
    for _ in range(waits):
        time.sleep(0.005 * mesh.get_rank())
        dist.all_reduce(x, group=group)
    # With a core of its own, the first rank would spin for 2 ms each time.
    assert time.thread_time() - before < waits * 0.001
    dist.destroy_process_group(group)


def train_on_the_backend():
    dist.init_process_group("shardwright")
    mesh = sw.mesh(dp=2, timeout=30)
    torch.manual_seed(0)
    one, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), torch.randn(8, 4)
    ddp, fsdp, ours = (copy.deepcopy(one) for _ in range(3))
    wrapped = nn.parallel.DistributedDataParallel(ddp), fully_shard(fsdp, mesh=mesh)
    for model in (*wrapped, sw.parallelize(ours, mesh, {"*": "F0"}, "S0")):
        model(x.chunk(2)[dist.get_rank()]).square().mean().backward()
    one(x).square().mean().backward()
    for got in (ddp[0].weight.grad, fsdp[0].weight.grad.full_tensor(), ours[0].weight.grad):
        assert_same(got, one[0].weight.grad)
    return len(segments()) > 0


def test_ddp_fsdp2_and_a_mesh_work_on_the_backend():
    assert launch(train_on_the_backend, 2, {}) == [True, True]


def sum_and_look():
    mesh = sw.mesh(device="cpu", dp=3)
    total = sw.full(sw.shard(torch.arange(6.0), mesh, "S0").sum()).item()
    descriptors = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    assert not any("memfd:shardwright" in path for path in descriptors)
    found = len(segments())
    dist.barrier()
    return total, found


@pytest.mark.parametrize(("settings", "found"), [("", 1), (["1", "0", "1"], 0), (["0", "1", "1"], 0)])
def test_one_rank_can_turn_it_off_and_no_segment_stays_open_to_others(settings, found):
    results = launch(sum_and_look, 3, {"SHARDWRIGHT_SHARED_MEMORY": settings})
    assert [total for total, _ in results] == [15] * 3
    # A rank that had mapped it lets go a little later.
    assert min(count for _, count in results) == found


def lose_a_rank(mesh, has_worker=True):
    name = sw.mesh_name(mesh)
    for step in range(10):
        if step == 8 and dist.get_rank() == 2:
            if has_worker and os.fork() == 0:  # A loader's worker, which outlives its rank for a while.
                time.sleep(4)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        torch.ops.shardwright.all_reduce(torch.ones(100_000), name, "tp")


def test_a_killed_rank_makes_the_others_raise():
    errors = "\n".join(ranks.job(lose_a_rank, 3))
    for rank in (0, 1):
        assert f"failed on rank {rank}" in errors
    assert "has ended, or has given up" in errors


def lose_a_rank_of_two_hosts(mesh, folder):
    os.environ["GROUP_RANK"] = str(dist.get_rank() // 2)
    try:
        lose_a_rank(DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("tp",)), False)
    except RuntimeError:
        (folder / str(dist.get_rank())).touch()
    os._exit(1)  # As a program's rank would. Other hosts learn of it when its sockets close.


def test_a_killed_rank_makes_those_of_other_hosts_raise_too(tmp_path):
    ranks.job(lose_a_rank_of_two_hosts, 4, folder=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "3"]
