"""The allocator in a job: beside a send that has not been received, and in a capture that NCCL watches."""

import contextlib

import pytest
import simgpu
import torch
import torch.distributed as dist

pytestmark = [pytest.mark.gpu_only, pytest.mark.simulated]
MIB = 2**20


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def meet_on_the_host():
    dist.all_reduce(torch.zeros(1))


@contextlib.contextmanager
def behind_a_send():
    """Leaves 2 x 64 MiB freed behind a send, which rank 1 receives only after the block."""
    message, side, rank = torch.ones(4, device="cuda"), torch.cuda.Stream(), dist.get_rank()
    transfer = (dist.send, dist.recv)[rank]
    transfer(message, 1 - rank)  # The first message makes the connection, for which the host waits.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    if rank == 0:
        recorded = block(64)
        with torch.cuda.stream(side):
            owned = block(64)
            transfer(message, 1)
        recorded.record_stream(side)
        del recorded, owned
    try:
        yield
    finally:
        meet_on_the_host()
        if rank == 1:
            transfer(message, 0)
        torch.cuda.synchronize()


@contextlib.contextmanager
def room_for(mib):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + mib * MIB
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.allocator("native", "caching", "async")
def test_allocating_never_waits_for_a_send(mesh):
    with room_for(280), behind_a_send():
        with simgpu.counting() as counts:
            blocks = [block(64), block(64)]
        assert counts["stream.wait"] == counts.total_of("sync.") == 0
        assert torch.cuda.current_stream().query()
        blocks[0][:8].zero_()


@pytest.mark.allocator("caching", "async")
def test_once_memory_has_run_out_the_stream_waits_and_the_host_does_not(mesh):
    with room_for(160), behind_a_send():
        with simgpu.counting() as counts:
            block(128)
        assert counts.total_of("sync.") == 0
        assert torch.cuda.current_stream().query() == (dist.get_rank() == 1)


def add_in_a_graph(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(100):
            x = x + 1
    return graph, x


@pytest.mark.allocator("native", "async")
def test_a_graphs_nodes_are_not_registered_with_nccl(mesh):
    dist.all_reduce(x := torch.zeros(1024, device="cuda"))
    torch.cuda.memory._record_memory_history(stacks="python")
    with simgpu.counting() as counts:
        graph, result = add_in_a_graph(x)
    snapshot = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(None)
    graph.replay()
    assert result.eq(100).all()
    assert [event["action"] for event in snapshot["device_traces"][x.device.index]].count("alloc") >= 100
    if torch.cuda.get_allocator_backend() == "native":  # Its pool has memory, and shows that NCCL listens.
        assert counts["nccl.register"] > 0 or torch.__version__ < "2.16"
    else:
        assert (counts["graph.allocate"], counts["nccl.register"]) == (100, 0)
        # A job that starts after the capture registers the private segments of a snapshot.
        assert {segment["segment_pool_id"] for segment in snapshot["segments"]} == {(0, 0)}
