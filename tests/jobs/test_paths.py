"""Ranks that go different ways, with no check turned on."""

import atexit
import functools
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from ranks import job
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import shardwright as sw

# A verdict spoils every group that its process has, so each of those cases gets groups of its own.
PARTED = "the ranks took different paths"
names = (f"own{k}" for k in itertools.count())


def fresh(mesh, backend=None):
    group = dist.new_group(backend=backend)
    return DeviceMesh.from_group(group, mesh.device_type, mesh_dim_names=(next(names),))


def twin_layers(mesh, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    norms = [layer.weight.norm().item() for layer in model]
    return sw.parallelize(model, mesh, **options), norms


READS = {
    "norm": lambda x: x.norm().item(),
    "full": lambda x: sw.full(x).norm().item(),
    "tolist": lambda x: torch.tensor(x.tolist()).norm().item(),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_on_one_rank_pairs_with_no_other_of_the_same_size(mesh, read):
    model, norms = twin_layers(mesh, plan={"*.weight": "S0"})
    with pytest.raises(RuntimeError, match=PARTED) as caught:
        READS[read](model[dist.get_rank()].weight)
    caught.match(r"test_paths.py:\d+")
    # Nothing was started, so the job goes on.
    assert [READS[read](layer.weight) for layer in model] == pytest.approx(norms)


def test_reads_that_look_alike_are_told_apart(mesh):
    rank = dist.get_rank()
    models = [sw.parallelize(nn.Linear(6, 6), mesh, {"*": "S0"}) for _ in range(2)]
    steps = [models[0](torch.full((2, 6), k)) for k in (1.0, 2.0)]
    for tensor in (models[rank].weight, steps[rank], steps[0] * rank):
        for read in READS.values():
            with pytest.raises(RuntimeError, match=PARTED):
                read(tensor)
    assert sw.full(steps[0]).shape == (2, 6)


def test_equal_models_may_be_parallelized_in_any_order(mesh):
    twins = [twin_layers(mesh, plan={"*.weight": "S0"}) for _ in range(2)]
    model, norms = twins[dist.get_rank()]
    assert model[0].weight.norm().item() == pytest.approx(norms[0])


def test_tensors_that_the_program_shards_are_told_apart(mesh):
    pair = [sw.shard(torch.full((4,), k, device=mesh.device_type), mesh, "S0") for k in (1.0, 2.0)]
    with pytest.raises(RuntimeError, match="with different tensors"):
        pair[dist.get_rank()].sum()
    with pytest.raises(RuntimeError, match=PARTED):
        (pair[0].exp() if dist.get_rank() else pair[0].log()).sum()
    assert [x.sum().item() for x in pair] == [4, 8]


def test_what_one_rank_may_do_alone_stays_allowed(mesh):
    model, _ = twin_layers(mesh, plan={"0.*": "S0", "1.weight": "S1"})
    if dist.get_rank() == 0:
        sw.local(sw.shard(torch.ones(4, device=mesh.device_type), mesh, "S0"))
    assert sw.shard(torch.ones(4, device=mesh.device_type), mesh, "S0").sum().item() == 4
    kept, labels = [], torch.zeros(2, 6, device=mesh.device_type)
    if dist.get_rank() == 0:  # Autograd then copies this rank's gradients, and takes over the other's.
        for parameter in model.parameters():
            parameter.register_hook(kept.append)
    for _ in range(3):
        output = model(torch.ones(2, 6)).tanh()
        if dist.get_rank() == 0:
            assert nn.functional.mse_loss(output, labels).exp().item() > 1
        output.sum().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 1.0).item() > 0


@pytest.mark.mesh((2,), pool="paths")
@pytest.mark.cpu_only
def test_a_read_in_a_steady_loop_is_not_paired_with_the_expected_collective(mesh):
    model, norms = twin_layers(fresh(mesh), plan={"*.weight": "S0"})
    for _ in range(3):
        assert model[1].weight.norm().item() == pytest.approx(norms[1])
    with pytest.raises(RuntimeError, match=PARTED):
        model[dist.get_rank()].weight.norm()
    with pytest.raises(RuntimeError, match=PARTED):
        model[1].weight.norm()


@pytest.mark.mesh((2,), pool="paths")
@pytest.mark.cpu_only
def test_a_rank_that_waits_in_the_programs_barrier(mesh):
    x = sw.shard(torch.ones(4), fresh(mesh), "S0")
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="rank 1: the program's own c10d::barrier"):
            x.sum()
    dist.barrier()
    with pytest.raises(RuntimeError, match=PARTED):
        x.sum()


@pytest.mark.mesh((2,), pool="paths")
@pytest.mark.cpu_only
def test_a_loader_that_ends_early_on_one_rank(mesh, tmp_path):
    model, _ = twin_layers(fresh(mesh), inputs="S0")
    everyone = dist.new_group()
    with pytest.raises(RuntimeError, match=PARTED) as caught:
        for _ in range(2 + dist.get_rank()):
            model(torch.ones(2, 6)).sum().backward()
        sw.save({"model": model}, tmp_path, group=everyone)
    caught.match("rank 0: .* for sw.save")


@pytest.mark.mesh((2,), pool="paths")
@pytest.mark.cpu_only
def test_an_exception_that_one_rank_catches_is_named_on_both(mesh):
    model = sw.parallelize(nn.Embedding(5, 4), fresh(mesh), inputs="S0")
    with pytest.raises(RuntimeError, match=f"(?s){PARTED}.*rank 1: .*had raised .index out of range"):
        for step in range(4):
            try:
                model(torch.full((4,), 7 if (step, dist.get_rank()) == (2, 1) else step)).sum()
            except IndexError:
                continue


@pytest.mark.mesh((2, 2), pool="paths")
@pytest.mark.cpu_only
def test_ranks_that_saw_nothing_wrong_hear_of_it(mesh):
    grid = sw.mesh(device="cpu", rows=2, columns=2)
    x, y = (sw.shard(torch.ones(4, 4), grid, words) for words in ("R,S0", "S0,R"))
    with pytest.raises(RuntimeError, match=PARTED):
        x.max() if dist.get_rank() == 0 else x.sum()
        y.sum()


@pytest.mark.mesh((2,), pool="paths")
@pytest.mark.gpu_only
@pytest.mark.sends
def test_a_group_with_only_nccl_compares_through_its_store(mesh):
    model, norms = twin_layers(fresh(mesh, "nccl"), plan={"*.weight": "S0"})
    with pytest.raises(RuntimeError, match=PARTED):
        model[dist.get_rank()].weight.norm()
    assert model[0].weight.norm().item() == pytest.approx(norms[0])


@pytest.mark.cpu_only
def test_a_steady_step_has_no_more_meetings_than_its_call_of_the_model(mesh):
    os.environ["SHARDWRIGHT_SHARED_MEMORY"] = "0"  # The profiler shows gloo's messages.
    mesh = fresh(mesh, "gloo")
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 6), nn.Tanh()) for _ in range(3)))
    sw.parallelize(model, mesh, {"*.0.weight": "S0", "*.0.bias": "S0", "*.1.weight": "S1"})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def extra_messages(rows):
        with torch.profiler.profile() as profile, sw.traffic() as log:
            model(torch.ones(rows, 6)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return sum(event.name in ("gloo:send", "gloo:all_reduce") for event in profile.events()) - len(log)

    first, _, _, steady, longer = map(extra_messages, (2, 2, 2, 2, 3))
    assert first > 6
    assert steady == 1
    assert 1 < longer <= 4


@pytest.mark.gpu_only
@pytest.mark.sends
def test_the_programs_own_sum_on_nccl_waits_for_a_meeting_too(mesh):
    own = fresh(mesh)
    x, flag = sw.shard(torch.ones(4, device="cuda"), own, "S0"), torch.ones((), device="cuda")
    assert x.sum().item() == 4
    with pytest.raises(RuntimeError, match=f"(?s){PARTED}.*rank 1: the program's own c10d::allreduce"):
        dist.all_reduce(flag, group=own.get_group()) if dist.get_rank() else x.mean()
    dist.all_reduce(flag, group=own.get_group())
    assert flag.item() == 2


@pytest.mark.gpu_only
@pytest.mark.sends
def test_an_asynchronous_sum_on_one_rank_pairs_with_none_of_ours(mesh):
    own = fresh(mesh)
    x, flag = sw.shard(torch.ones(4, device="cuda"), own, "S0"), torch.ones((), device="cuda")
    assert x.sum().item() == 4
    start = functools.partial(dist.all_reduce, flag, group=own.get_group(), async_op=True)
    early = start() if dist.get_rank() else None
    with pytest.raises(RuntimeError, match=PARTED):
        x.mean()
    (early or start()).wait()
    assert flag.item() == 2


def end_early(mesh):
    model = sw.parallelize(nn.Linear(4, 4), sw.mesh(dp=2), inputs="S0")
    for _ in range(3 - dist.get_rank()):
        model(torch.ones(2, 4)).sum().backward()
    atexit._run_exitfuncs()
    os._exit(0)


def test_a_rank_that_has_ended_is_named():
    assert "rank 1: has ended, after all_reduce over dp" in "\n".join(job(end_early, 2))
