"""The simulation's CUDA graphs, with plain PyTorch: a replay computes, and a capture keeps CUDA's rules."""

import copy
import re

import pytest
import ranks
import simgpu
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def test_only_a_replay_runs_the_kernels():
    x, pinned = torch.zeros(3, device="cuda"), torch.ones(3).pin_memory()
    graph, result = captured(lambda: x.add_(pinned.to("cuda", non_blocking=True)).square())
    assert x.tolist() == [0, 0, 0]
    graph.replay()
    pinned.fill_(2)
    graph.replay()
    assert (x.tolist(), result.tolist()) == ([3, 3, 3], [9, 9, 9])


def test_a_replayed_training_step_equals_the_eager_one():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.LayerNorm(8)).cuda()
    twin, batch = copy.deepcopy(model), torch.zeros(6, 4, device="cuda")

    def step(model):
        model(batch).sin().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.zero_grad()

    graph, _ = captured(lambda: step(model))
    for run in (graph.replay, lambda: step(twin)):
        torch.manual_seed(1)
        for _ in range(3):
            batch.normal_()
            run()
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_replay_draws_what_eager_code_would(dtype):
    value = torch.randn(1, 2, 8, 8, device="cuda", dtype=dtype, requires_grad=True)

    def draw():
        out = F.scaled_dot_product_attention(value, value, value, dropout_p=0.5)
        return out.detach(), *torch.autograd.grad(out.sum(), value), torch.empty_like(out).exponential_()

    graph, replayed = captured(draw)
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert_close(replayed, draw(), rtol=0, atol=0)


@pytest.mark.gpu_only
def test_a_graph_holds_collectives(mesh):
    x = torch.ones(4, device="cuda")

    def sums():
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
        return x + 1

    sums()
    graph, result = captured(sums)
    with simgpu.counting() as counts:
        graph.replay()
        graph.replay()
    assert result.tolist() == [65] * 4
    assert (counts["graph.launch"], counts["nccl.launches"], counts.total_of("sync.")) == (2, 4, 0)


def break_each_rule(mesh):
    x, side, earlier = torch.ones(3, device="cuda"), torch.cuda.Stream(), torch.cuda.Event()
    earlier.record()

    def fork(overwrite):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        if overwrite:
            x.zero_()

    for message, work in [
        ("not permitted when stream is capturing", lambda: x[0].item()),
        ("not permitted when stream is capturing", x.nonzero),
        ("not permitted when stream is capturing", torch.cuda.synchronize),
        ("not permitted when stream is capturing", earlier.synchronize),
        ("not permitted when stream is capturing|unless the CPU tensor is pinned", torch.ones(3).cuda),
        ("last recorded in a capturing stream", lambda: torch.cuda.current_stream().record_event().query()),
        ("uncaptured work", earlier.wait),
        ("legacy stream", lambda: torch.cuda.default_stream().wait_stream(torch.cuda.current_stream())),
        ("unjoined work", lambda: fork(overwrite=False)),
        ("race: zero_ writes", lambda: fork(overwrite=True)),
    ]:
        with pytest.raises(RuntimeError) as raised:
            captured(work)
        # The end of a broken capture raises too.
        assert re.search(message, f"{raised.value.__context__} {raised.value}")
        torch.cuda.set_stream(torch.cuda.default_stream())
    assert len(simgpu.take_faults()) == 1
    assert x.tolist() == [1, 1, 1]


def test_a_capture_refuses_what_a_gpu_refuses():
    """In a process of its own, since PyTorch does not clean up after a broken capture."""
    assert ranks.job(break_each_rule, 1, device="cuda") == []
