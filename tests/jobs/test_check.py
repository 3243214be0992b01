"""SHARDWRIGHT_CHECK."""

import os

import pytest
import torch
import torch.distributed as dist
from tiny import NET_PLANS, Net, transformer

import shardwright as sw

pytestmark = pytest.mark.cpu_only
HERE = r"at .*test_check.py:\d+"


@pytest.mark.mesh((3,))
def test_different_paths_are_named_with_ranks_and_lines(mesh):
    x = sw.shard(torch.ones(6), mesh, "S0")
    with sw.check_ranks(), pytest.raises(RuntimeError, match="took different paths") as caught:
        x.exp() if dist.get_rank() == 1 else x.sum()
    caught.match(rf"ranks 0,2: aten::sum\(float32\[6@tp\]\) {HERE}")
    caught.match(rf"rank 1: aten::exp\(float32\[6@tp\]\) {HERE}")
    with sw.check_ranks(), pytest.raises(RuntimeError, match="took different paths"):
        x * (1 + dist.get_rank())
    with (
        sw.check_ranks(),
        pytest.raises(RuntimeError, match="rank 0: all_gather over tp for shardwright::full"),
    ):
        sw.full(x) if dist.get_rank() == 0 else x.sum()
    assert x.sum().item() == 6


@pytest.mark.mesh((2, 2))
def test_a_forgotten_seed_raises_on_every_rank(mesh):
    x = sw.shard(torch.ones(4, 3), mesh, "S0,R")
    torch.manual_seed(dist.get_rank() == 3)
    noise = torch.randn(3)
    cause = r"in aten::add.*operand 'other' \(float32\[3\]\) should be replicated"
    with sw.check_ranks(), pytest.raises(RuntimeError, match=cause) as caught:
        x + noise
    caught.match(rf"rank 3: values with the hash \w+ {HERE}")
    with (
        sw.check_ranks(),
        pytest.raises(RuntimeError, match=r"in sw.shard\(float32\[3\]\), the whole tensor"),
    ):
        sw.shard(noise, mesh, "S0,S0")


def test_a_save_on_one_rank_is_another_path(mesh, tmp_path):
    with sw.check_ranks(), pytest.raises(RuntimeError, match=rf"rank 0: sw.save {HERE}"):
        sw.load({}, tmp_path) if dist.get_rank() else sw.save({}, tmp_path)


def test_a_replicated_model_fed_different_batches(mesh):
    model = sw.parallelize(torch.nn.Linear(3, 3), mesh)
    model(torch.ones(2, 3))
    with sw.check_ranks(), pytest.raises(RuntimeError, match="should be replicated"):
        torch.nn.functional.linear(torch.full((2, 3), float(dist.get_rank())), model.weight)


def test_a_rank_that_never_comes(mesh):
    # A group of its own, since the ranks are out of step on it afterwards.
    own = torch.distributed.DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("alone",))
    x = sw.shard(torch.ones(4), own, "S0")
    if dist.get_rank() == 0:
        cause = f"rank 0 came to aten::sum.* {HERE}, but rank 1 did not within 0.2"
        with sw.check_ranks(timeout=0.2), pytest.raises(RuntimeError, match=cause):
            x.sum()
    dist.barrier()


def test_the_environment_turns_it_on(mesh):
    os.environ["SHARDWRIGHT_CHECK"] = " True\r"
    try:
        x = sw.shard(torch.ones(4), sw.mesh(checked=2), "S0")
        with pytest.raises(RuntimeError, match="should be replicated"):
            x + torch.full((4,), dist.get_rank())
        os.environ["SHARDWRIGHT_CHECK_TIMEOUT"] = "soon"
        with pytest.raises((RuntimeError, ValueError), match="must be a number of seconds"):
            sw.mesh(checked=2)
    finally:
        os.environ["SHARDWRIGHT_CHECK"] = os.environ["SHARDWRIGHT_CHECK_TIMEOUT"] = ""
        sw.mesh(checked=2)


@pytest.mark.parametrize("kind", ["net", "llama"])
def test_a_correct_job_passes(mesh, tmp_path, kind):
    ids = torch.randint(1, 11, (2, 4))
    torch.manual_seed(dist.get_rank())
    model = Net() if kind == "net" else transformer(num_hidden_layers=1)
    with sw.check_ranks():
        sw.parallelize(model, mesh, NET_PLANS[0] if kind == "net" else model.tp_plan)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        loss = model(ids[0]) if kind == "net" else model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if dist.get_rank() == 0:
            assert loss.exp().item() > 1
        sw.save({"model": model, "optimizer": optimizer}, tmp_path)
        sw.load({"model": model, "optimizer": optimizer}, tmp_path)
