"""sw.save(background=True): the state as it was at the call, and no error that goes unseen."""

import subprocess
import sys
import threading

import pytest
import ranks
import torch
import torch.distributed as dist
from tiny import NET_PLANS, Net, assert_equal, wholes

import shardwright as sw
from shardwright._checkpoint import save as saving


def trained(mesh):
    model = sw.parallelize(Net(), mesh, NET_PLANS[1])
    optimizer = torch.optim.Adam(model.parameters(), 0.1)

    def step():
        model(torch.arange(8, device=mesh.device_type)).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return {"model": model, "optimizer": optimizer, "losses": [1.0]}, step


def test_training_goes_on_while_the_state_of_the_call_is_written(mesh, tmp_path):
    (state, step), gate, write = trained(mesh), threading.Event(), saving._write
    sw.save(state, tmp_path)
    old = wholes(state["model"])
    step()
    expected = wholes(state["model"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "_write", lambda *arguments: gate.wait(60) and write(*arguments))
        future = sw.save(state, tmp_path, background=True)
        step()
        state["losses"].append(2.0)
        assert not future.done()
        earlier = Net()
        torch.distributed.checkpoint.load({"model": earlier}, checkpoint_id=tmp_path, no_dist=True)
        assert earlier.gain.equal(old["gain"])
        dist.barrier()
        gate.set()
        sw.load(state, tmp_path)
    assert future.done()
    assert_equal(wholes(state["model"]), expected)
    assert state["losses"] == [1.0]
    assert state["optimizer"].state[state["model"].gain]["step"] == 2


def test_a_failure_reaches_every_rank_once(mesh, tmp_path):
    state, _ = trained(mesh)
    (tmp_path / "file").touch()
    with pytest.raises(sw.CheckpointError, match="cannot save"):
        sw.save(state, tmp_path / "file", background=True).result()
    future = sw.save(state, tmp_path / "file", background=True)
    if dist.get_rank() == 0:
        assert future.exception()
    with pytest.raises(sw.CheckpointError, match="cannot save"):
        sw.save(state, tmp_path / "good")
    with pytest.raises(sw.CheckpointError, match="cannot be saved"):
        sw.save({"lock": threading.Lock()}, tmp_path / "good", background=True)
    sw.save(state, tmp_path / "good")


def test_replicas_that_are_far_apart_are_kept_aside(mesh, tmp_path):
    state, _ = trained(mesh)
    sw.local(state["model"].out.bias).data.add_(dist.get_rank())
    with pytest.raises(sw.CheckpointError, match=r"further apart.*diverged"):
        sw.save(state, tmp_path / "run", background=True).result()
    assert (sw.has_checkpoint(tmp_path / "run"), sw.has_checkpoint(tmp_path / "run.diverged")) == (
        False,
        True,
    )


def save_and_leave(mesh, folder):
    write = saving._write
    saving._write = lambda *arguments: threading.Event().wait(0.5) or write(*arguments)
    sw.save(trained(mesh)[0], folder, background=True)
    dist.destroy_process_group()
    assert sw.has_checkpoint(folder)


def test_the_end_of_the_job_waits_for_the_save(tmp_path):
    assert not ranks.job(save_and_leave, 2, folder=tmp_path)


def test_a_program_whose_last_save_fails_unseen_exits_with_an_error(tmp_path):
    (tmp_path / "file").touch()
    program = "import shardwright as sw; sw.save({'step': 1}, 'file', background=True)"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1
    assert "cannot save to" in done.stderr
