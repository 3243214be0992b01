"""Which GPU sw.mesh gives each rank, and how it refuses a launch that cannot work."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from gpu.launching import free_port, launch
from torch.distributed.device_mesh import init_device_mesh

import shardwright as sw
from shardwright._core.devices import take_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

TWO = {"CUDA_VISIBLE_DEVICES": "0,1"}
ONE = {"CUDA_VISIBLE_DEVICES": "0"}
GLOO = "cpu:gloo,cuda:gloo"


def torchrun(size):
    return {"LOCAL_RANK": list(range(size)), "LOCAL_WORLD_SIZE": size}


def place(device=None, backend=None, chosen=None, bound=None, first=None, timeout=None):
    """Where this rank's pieces lie, once a collective has worked there."""
    rank = int(os.environ["RANK"])
    if chosen:
        torch.cuda.set_device(chosen[rank])
    if backend:
        dist.init_process_group(backend, device_id=bound and torch.device("cuda", bound[rank]))
        # The first rank serves the store, and so must not be refused and go while others still connect.
        store = dist.distributed_c10d._get_default_store()
        store.set(f"joined {rank}", "")
        if rank == 0:
            store.wait([f"joined {other}" for other in range(dist.get_world_size())])
    if first:
        sw.mesh(dp=-1, device=first)
    mesh = sw.mesh(tp=-1, device=device, timeout=timeout)
    whole = sw.full(sw.from_local(torch.ones(3, device=mesh.device_type), mesh, "P"))
    assert whole.tolist() == [mesh.size()] * 3
    return whole.device.index


WORKING = {
    "by LOCAL_RANK": ({"LOCAL_RANK": [3, 1]}, {"timeout": 60}, [3, 1]),
    "by rank": ({}, {}, [0, 1]),
    "by rank in a plain group": ({}, {"backend": "undefined"}, [0, 1]),
    "on two machines": (TWO | {"NCCL_HOSTID": list("aabb")}, {}, [0, 1, 0, 1]),
    "as bound": (torchrun(2), {"backend": "nccl", "bound": [2, 0]}, [2, 0]),
    "one visible each": (torchrun(2) | {"CUDA_VISIBLE_DEVICES": [2, 1]}, {}, [0, 0]),
    "shared between host ids": (torchrun(2) | ONE | {"NCCL_HOSTID": list("ab")}, {}, [0, 0]),
    "shared over gloo": (torchrun(2) | ONE, {"backend": GLOO, "device": "cuda"}, [0, 0]),
    "as selected": (torchrun(2), {"backend": GLOO, "device": "cuda", "chosen": [3, 2]}, [3, 2]),
    "after a CPU mesh": (torchrun(2), {"first": "cpu", "device": "cuda"}, [0, 1]),
    "on the CPU in a gloo group": (torchrun(2), {"backend": "gloo"}, [None, None]),
    "on the CPU for lack of GPUs": (torchrun(2) | ONE, {}, [None, None]),
    "on the CPU without any": ({"CUDA_VISIBLE_DEVICES": ""}, {}, [None, None]),
}


@pytest.mark.parametrize("name", WORKING)
def test_each_rank_gets_its_gpu(name):
    variables, arguments, expected = WORKING[name]
    assert launch(place, len(expected), variables, **arguments) == expected


CUDA = {"device": "cuda"}
REFUSED = {
    "more ranks": (
        3,
        torchrun(3) | TWO,
        CUDA,
        "more ranks than GPUs, 3 for 2: ranks 0 and 2.*one rank for each",
    ),
    "more ranks, unnumbered": (2, ONE, {}, "more ranks than GPUs, 2 for 1.*LOCAL_RANK is not set"),
    "dealt out in turn": (
        3,
        TWO | {"NCCL_HOSTID": list("aba")},
        {},
        "LOCAL_RANK is not set, so ranks 0 and 2",
    ),
    "one LOCAL_RANK": (2, {"LOCAL_RANK": 1}, {}, "ranks 0 and 1 would share GPU 1.*check LOCAL_RANK"),
    "a bad LOCAL_RANK": (2, {"LOCAL_RANK": [0, -1]}, {}, "LOCAL_RANK is '-1' on rank 1"),
    "no GPU on one": (2, {"CUDA_VISIBLE_DEVICES": ["0", ""]}, {}, "rank 1 sees no GPU, but others do"),
    "no GPU at all": (2, {"CUDA_VISIBLE_DEVICES": ""}, CUDA, "rank 0 sees no GPU. Check"),
    "plain gloo": (2, torchrun(2), CUDA | {"backend": "gloo"}, "plain gloo.*cpu:gloo,cuda:nccl"),
    "no CPU backend": (2, torchrun(2), {"device": "cpu", "backend": "nccl"}, "no backend for a mesh on cpu"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_launch_that_cannot_work_is_refused_on_every_rank(name):
    size, variables, arguments, words = REFUSED[name]
    for outcome in launch(place, size, variables, **arguments):
        assert re.search(rf"Error: \[shardwright\] .*{words}", str(outcome)), outcome


def device_by_default():
    with pytest.warns(UserWarning, match="on the CPU, because there are more ranks than GPUs, 2 for 1"):
        return sw.mesh(tp=2).device_type


def test_falling_back_to_the_cpu_says_why():
    assert launch(device_by_default, 2, torchrun(2) | ONE) == ["cpu", "cpu"]


def own_mesh_on_gloo():
    dist.init_process_group("gloo")
    sw.mesh_name(init_device_mesh("cuda", (2,), backend_override={0: "gloo"}))


def test_a_mesh_of_the_programs_own_on_plain_gloo_is_refused():
    assert all("plain gloo" in str(outcome) for outcome in launch(own_mesh_on_gloo, 2, torchrun(2)))


def choice_in_an_unbound_group(chosen):
    """Older releases of torch connect NCCL at the first collective, and bind no GPU. Nor does gloo."""
    dist.init_process_group(GLOO)
    torch.cuda.set_device(chosen[dist.get_rank()])
    take_gpu(dist.distributed_c10d._get_default_store(), dist.get_rank(), 2, required=True)
    return torch.cuda.current_device()


def test_an_unbound_group_keeps_the_programs_choice_unless_ranks_would_share():
    assert launch(choice_in_an_unbound_group, 2, torchrun(2), chosen=[1, 0]) == [1, 0]
    assert launch(choice_in_an_unbound_group, 2, torchrun(2), chosen=[0, 0]) == [0, 1]
    for outcome in launch(choice_in_an_unbound_group, 2, torchrun(2) | ONE, chosen=[0, 0]):
        assert "more ranks than GPUs, 2 for 1" in outcome


def choice_without_peers(rank, world):
    take_gpu(dist.PrefixStore("job", dist.HashStore()), rank, world, required=True)
    return torch.cuda.current_device()


def test_a_rank_that_rehearses_alone_waits_for_no_other():
    assert launch(choice_without_peers, 1, TWO, rank=3, world=4) == [1]
    assert "LOCAL_RANK is not set" in launch(choice_without_peers, 1, TWO, rank=2, world=3)[0]
    assert "more ranks than" in launch(choice_without_peers, 1, TWO | {"LOCAL_RANK": 2}, rank=2, world=4)[0]


OUT_OF_MEMORY = """
import torch, torch.distributed as dist, shardwright as sw
mesh = sw.mesh(dp=2)
layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
model = sw.parallelize(layers, mesh, {"*.weight": "F0"}, inputs="S0")
try:
    for step in range(3):
        loss = model(torch.ones(2, 8)).sum()
        if step == 2 and dist.get_rank() == 1:
            layers[1].weight.register_hook(lambda _: torch.empty(2**28, device="cuda"))
        loss.backward()
        loss.item()
    print("went on")
finally:
    dist.destroy_process_group()
"""


def test_running_out_of_memory_on_one_rank_ends_the_job(tmp_path):
    (tmp_path / "train.py").write_text(OUT_OF_MEMORY)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), tmp_path / "train.py"]
    # The simulation reports the rank that has gone. With a folder of the job's own, that is no fault here.
    variables = {"SIMGPU_MEMORY_MIB": "256", "SIMGPU_FOLDER": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            output = job.communicate(timeout=120)[0]
        finally:
            job.terminate()  # torchrun passes it on to the ranks.
    assert job.returncode == 1 and "went on" not in output, output
    assert re.search(r"\[rank1\]: torch.OutOfMemoryError: CUDA out of memory.*GPU 1", output), output
