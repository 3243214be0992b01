"""What outlives a job: resuming on other ranks, and being killed. Each job here is a pool of its own."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from plans import Transformer, tokens
from ranks import job
from tiny import NET_PLANS, Net, assert_equal, wholes

import shardwright as sw


def training_state(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "generator": torch.default_generator,
    }


def train(state, steps):
    losses = []
    for _ in range(steps):
        state["optimizer"].zero_grad()
        loss = state["model"](torch.randint(11, (16,)))
        loss.backward()
        state["optimizer"].step()
        state["schedule"].step()
        losses.append(loss.item())
    return losses


def first_half(mesh, folder):
    state = training_state(sw.parallelize(Net().double(), mesh, NET_PLANS[0]))
    train(state, 3)
    sw.save(state | {"position": dist.get_rank()}, folder)


def second_half(mesh, folder, expected):
    torch.manual_seed(99)
    with sw.meta_parameters():
        model = Net().double()
    state = training_state(sw.parallelize(model, mesh, NET_PLANS[1]))
    with pytest.raises(sw.CheckpointError, match="position differed between the 2 ranks"):
        sw.load(state | {"position": 0}, folder)
    sw.load(state, folder)
    assert train(state, 3) == pytest.approx(expected, rel=1e-9)


def test_resuming_on_more_ranks_or_none_continues_the_single_device_run(tmp_path):
    torch.manual_seed(0)
    expected = train(training_state(Net().double()), 6)[3:]
    assert not job(first_half, 2, folder=tmp_path)
    assert not job(second_half, 3, folder=tmp_path, expected=expected)
    state = training_state(Net().double())
    sw.load(state, tmp_path)
    assert train(state, 3) == pytest.approx(expected, rel=1e-9)


def numbered(model, number):
    for tensor in model.state_dict().values():
        tensor.fill_(number)
    return {"model": model, "number": number}


def save_and_die(mesh, folder, victim, event, count):
    """The victim is killed just before its `count`-th call of the built-in function named `event`."""
    model = sw.parallelize(Net(), mesh, NET_PLANS[0])
    sw.save(numbered(model, 1), folder)
    state, calls = numbered(model, 2), []

    def watch(frame, kind, function):
        if (
            kind == "c_call"
            and function.__name__ == event
            and function.__module__ in ("posix", "zlib", "_pickle")
        ):
            calls.append(event)
            if len(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch if dist.get_rank() == victim else None)
    sw.save(state, folder)


@pytest.mark.parametrize(
    ("victim", "event", "count", "survivor"),
    [
        (1, "dumps", 1, 1),  # before the ranks have met
        (0, "mkdir", 1, 1),
        (0, "crc32", 1, 1),  # before a first block
        (1, "crc32", 3, 1),  # between blocks
        (1, "fsync", 1, 1),  # with its data written but not flushed to disk
        (0, "fsync", 2, 1),  # in the manifest
        (0, "fsync", 3, 1),  # in the metadata
        (0, "replace", 1, 1),
        (0, "fsync", 6, 2),  # just after the commit
        (0, "unlink", 2, 2),  # half-way through removing the earlier save
    ],
)
def test_killing_a_rank_in_a_save_leaves_a_whole_checkpoint(tmp_path, victim, event, count, survivor):
    errors = job(save_and_die, 2, folder=tmp_path, victim=victim, event=event, count=count)
    assert f"rank {victim}: the process died" in errors
    assert any("all_gather for sw.save failed" in error for error in errors)
    state = {"model": Net(), "number": 0}
    sw.load(state, tmp_path)
    assert state["number"] == survivor
    assert_equal(wholes(state["model"]), wholes(numbered(Net(), survivor)["model"]))
    sw.save(state, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2, "the next save removes what the dead one left"


def get_lost(stalls):
    time.sleep(30) if stalls else os.kill(os.getpid(), signal.SIGKILL)


def lose_a_rank(mesh, stalls):
    mesh = sw.mesh(tp=2, timeout=1)
    x = sw.shard(torch.ones(4), mesh, "S0")
    dist.barrier()
    if dist.get_rank() == 1:
        get_lost(stalls)
    x.sum()


@pytest.mark.parametrize("stalls", [False, True])
def test_a_lost_rank_makes_the_others_name_the_collective(stalls):
    errors = "\n".join(job(lose_a_rank, 2, stalls=stalls))
    assert "all_reduce over tp for aten::sum" in errors
    assert "failed on rank 0" in errors


def lose_a_stage(mesh, stalls):
    mesh, model, batch = sw.mesh(pp=2, timeout=10), Transformer(), tokens()
    sw.parallelize(model, mesh, sw.plan(model, mesh, batch, micro_batches=2))
    sw.step(model, *batch)
    if dist.get_rank() == 1:
        model.head.register_forward_pre_hook(lambda *_: get_lost(stalls))
    sw.step(model, *batch)


@pytest.mark.parametrize("stalls", [False, True])
def test_a_lost_stage_makes_the_others_name_the_pipeline(stalls):
    errors = "\n".join(job(lose_a_stage, 2, stalls=stalls))
    assert "the pipeline over pp failed on rank 0" in errors
    assert ("Timed out" in errors) == stalls
