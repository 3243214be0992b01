"""Checks that read results. test_install.py runs them, in a process for each mode."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.multiprocessing

import shardwright.allocator  # noqa: F401 (installs it, here and in spawned processes)

SLEEP_CYCLES = 200_000_000
ELEMENTS = 2**20 if ranks.SIMULATED else 2**24


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Tanh(), torch.nn.Linear(512, 8)).double()


def train(model, device):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    generator = torch.Generator().manual_seed(1)
    for step in range(30):
        batch = torch.randn(500 + 97 * step, 64, generator=generator, dtype=torch.double).to(device)
        optimizer.zero_grad()
        (model(batch) - batch[:, :8]).square().mean().backward()
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def test_training_matches_the_cpu():
    torch.testing.assert_close(train(network().cuda(), "cuda"), train(network(), "cpu"))


def test_a_graph_replays_beside_other_allocations():
    source = torch.zeros(ELEMENTS, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = (source * 2 + 1).square()
    for value in range(4):
        bystander = torch.full_like(source, -1)
        source.fill_(value)
        graph.replay()
        assert result.eq((2 * value + 1) ** 2).all()
        assert bystander.eq(-1).all()
        torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.hardware
def test_compiled_graphs_run():
    model = network().cuda()
    compiled = torch.compile(copy.deepcopy(model), mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(5):
            batch = torch.randn(32, 64, dtype=torch.double, device="cuda")
            torch.testing.assert_close(compiled(batch).clone(), model(batch))


def test_a_full_device_keeps_its_values_and_recovers():
    tensors = []
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            tensors.append(torch.full((4 * ELEMENTS,), len(tensors), dtype=torch.int32, device="cuda"))
    freed = len(tensors[::2])
    del tensors[::2]
    large = torch.full(((freed - 2) * 4 * ELEMENTS,), -1, dtype=torch.int32, device="cuda")
    assert [(t.min().item(), t.max().item()) for t in tensors] == [
        (2 * i + 1,) * 2 for i in range(len(tensors))
    ]
    assert large.max() == -1


@pytest.mark.parametrize("recorded", [True, False])
def test_a_slow_reader_on_another_stream_is_not_overwritten(recorded):
    """Either the block is recorded on the reader, or the reader owns it and another stream wants it."""
    torch.cuda.empty_cache()
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    seen = torch.zeros(ELEMENTS, device="cuda")
    with torch.cuda.stream(main if recorded else side):
        source = torch.ones(ELEMENTS, device="cuda")
    side.wait_stream(main)
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLEEP_CYCLES)
        seen.copy_(source)
    if recorded:
        source.record_stream(side)
    del source
    overwriters = [torch.full((ELEMENTS,), 2.0, device="cuda") for _ in range(4)]
    torch.cuda.synchronize()
    assert seen.eq(1).all()
    assert all(tensor.eq(2).all() for tensor in overwriters)


def test_an_nccl_buffer_outlives_its_last_reference():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    gathered, source = torch.zeros(ELEMENTS, device="cuda"), torch.ones(ELEMENTS, device="cuda")
    dist.all_reduce(gathered)
    torch.cuda._sleep(SLEEP_CYCLES)
    work = dist.all_gather([gathered], source, async_op=True)
    del source
    torch.full((ELEMENTS,), 2.0, device="cuda")
    work.wait()
    assert gathered.eq(1).all()
    dist.destroy_process_group()


def add_one(tensor):
    tensor += 1
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.hardware
def test_another_process_writes_to_a_shared_tensor():
    tensor = torch.ones(ELEMENTS, device="cuda")
    child = torch.multiprocessing.get_context("spawn").Process(target=add_one, args=(tensor,), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert tensor.eq(2).all()
