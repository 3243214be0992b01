"""PyTorch's memory interface over the installed allocator. test_install.py runs these checks, in a process
for each mode."""

import gc
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch.cuda import _memory_viz

import shardwright.allocator

COMMAND = os.environ.get("SHARDWRIGHT_COMMAND", os.path.join(os.path.dirname(sys.executable), "shardwright"))
MIB = 2**20
SETTINGS = os.environ["SHARDWRIGHT_ALLOCATOR"]
CACHING = SETTINGS.startswith("caching")


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.fixture(autouse=True)
def empty_device():
    torch.cuda.init()
    yield
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def test_the_environment_installs_it():
    assert torch.cuda.get_allocator_backend() == ("shardwright" if CACHING else "shardwright_async")


def test_a_late_install_changes_nothing():
    before = torch.cuda.get_allocator_backend()
    with pytest.raises(RuntimeError, match="before the first use of CUDA"):
        shardwright.allocator.install("async" if CACHING else "caching")
    assert torch.cuda.get_allocator_backend() == before


def test_statistics_and_empty_cache():
    tensor = block(100 * MIB - 1)
    assert torch.cuda.memory_allocated() == 100 * MIB
    assert torch.cuda.memory_stats()["requested_bytes.large_pool.current"] == 100 * MIB - 1
    assert "Allocated memory" in torch.cuda.memory_summary()
    del tensor
    assert torch.cuda.max_memory_allocated() == 100 * MIB
    assert torch.cuda.memory_reserved() >= 100 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_it_recovers_from_out_of_memory():
    kept = block(100 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"100 MiB live, .* cached and .* pending.*Try"):
        block(torch.cuda.mem_get_info()[1])
    assert block(100 * MIB).data_ptr() != kept.data_ptr()


def test_the_memory_fraction():
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(0.1)
    try:
        block(total // 20)
        with pytest.raises(torch.OutOfMemoryError, match="memory fraction"):
            block(total // 8)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_snapshot_opens_in_the_viewer_and_replays(tmp_path):
    torch.cuda.memory._record_memory_history(stacks="python")
    tensors = [block(256 * MIB) for _ in range(8)]
    del tensors[::2]
    tensors.append(block(768 * MIB))  # stitched, in caching mode
    tensors[0].record_stream(torch.cuda.Stream())
    del tensors[0]
    path = tmp_path / "snapshot.pickle"
    torch.cuda.memory._dump_snapshot(str(path))
    torch.cuda.memory._record_memory_history(None)

    snapshot = pickle.loads(path.read_bytes())
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    live = [block for block in blocks if block["state"] == "active_allocated"]
    assert sorted(block["size"] // MIB for block in live) == [256, 256, 256, 768]
    assert all(block["frames"][0]["name"] == "block" for block in live)
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "768.0MiB" in _memory_viz.trace(snapshot)
    assert "<html>" in _memory_viz.trace_plot(snapshot)

    command = [COMMAND, "replay", path, "--json"]
    (device,) = json.loads(subprocess.check_output(command, timeout=60))["devices"]
    assert (device["allocations"], device["peak_live_bytes"]) == (9, 2048 * MIB)


def test_the_profiler_sees_allocations():
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tensor = block(8 * MIB)
    (event,) = (event for event in profile.function_events if event.name == "aten::empty")
    assert event.device_memory_usage == tensor.nbytes


def test_a_mem_pool_keeps_its_blocks_apart():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        address = block(64 * MIB).data_ptr()
    assert block(64 * MIB).data_ptr() != address
    assert [segment["address"] for segment in pool.snapshot()] == [address]
    del pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_a_graphs_memory_lasts_as_long_as_the_graph():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(64 * MIB).zero_()
    graph.replay()
    graph.replay()
    if CACHING:
        torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() >= 64 * MIB
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 64 * MIB


def test_relaunching_a_graph_that_leaves_an_allocation():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = block(64 * MIB).zero_()
    graph.replay()
    if "auto_free_on_launch=false" in SETTINGS:
        with pytest.raises(RuntimeError, match="leaves 1 allocation"):
            graph.replay()
    else:
        graph.replay()
        assert torch.cuda.memory_allocated() // MIB == output.nbytes // MIB


def test_a_pool_returns_to_a_checkpoint():
    pool, device = torch.cuda.MemPool(), torch.cuda.current_device()
    with torch.cuda.use_mem_pool(pool):
        tensor = block(4 * MIB)
    address, state = tensor.data_ptr(), torch._C._cuda_getCheckpointState(device, pool.id)
    del tensor
    assert torch._C._cuda_checkPoolLiveAllocations(device, pool.id, set())
    torch._C._cuda_setCheckpointPoolState(device, state, [], [])
    assert torch._C._cuda_checkPoolLiveAllocations(device, pool.id, {address})
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)


def test_compiled_graph_trees_record_and_replay():
    """The machinery of mode="reduce-overhead", less its code generator."""
    from torch._inductor import cudagraph_trees

    def model(inputs):
        return [(inputs.pop() * 2).sin()]

    def branch(inputs):
        return [inputs.pop().cos()]

    example, device = torch.zeros(MIB, device="cuda"), torch.cuda.current_device()
    options = {"device_index": device, "is_backward": False, "is_inference": True, "stack_traces": [None]}
    first, *followers = (
        cudagraph_trees.cudagraphify_impl(function, [example], (), **options)
        for function in (model, model, branch)
    )
    addresses = []
    for follower in [followers[0]] * 3 + [followers[1]] * 3:  # the change of path restores a checkpoint
        torch.compiler.cudagraph_mark_step_begin()
        addresses.append(follower(first([example]))[0].data_ptr())
    assert addresses[1] == addresses[2]
    assert addresses[4] == addresses[5]
    assert cudagraph_trees.get_manager(device, create_if_none_exists=False).debug_checkpointing_counter > 0
    cudagraph_trees.reset_cudagraph_trees()
