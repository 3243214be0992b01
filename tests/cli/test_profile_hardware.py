import sys

import pytest

from shardwright_cli.collectives import KINDS, layouts, members, message_sizes

QUICK = ("profile", "hardware", "--backend", "gloo", "--max-size", "64k", "--samples", 3, "--timeout", 120)


@pytest.fixture(scope="module")
def profiled(module_shell):
    """Three ranks, so that no message divides evenly."""
    done = module_shell.start(*QUICK, "--ranks", 3)
    assert done.returncode == 0, done.stderr
    return module_shell, done


@pytest.mark.parametrize(("ranks", "per_node"), [(1, 1), (7, 7), (12, 4), (18, 6), (64, 8)])
def test_each_layout_puts_every_rank_in_one_group(ranks, per_node):
    found = layouts(ranks, per_node)
    for size in (n for n in range(2, ranks + 1) if ranks % n == 0):
        assert (size, 1) in found and (size, ranks // size) in found
    for size, stride in found:
        groups = members(ranks, size, stride)
        assert sorted(rank for group in groups for rank in group) == list(range(ranks))
        assert all(len(group) == size and group[1] - group[0] == stride for group in groups)


def test_message_sizes_end_at_the_largest():
    assert message_sizes(2**14) == [4096, 6144, 8192, 12288, 16384]


def test_a_profile_shows_progress_and_holds_every_collective(profiled):
    shell, done = profiled
    assert done.stderr.count("[2/3] collectives in groups of 3") == 1
    assert "median spread" in done.stdout
    assert [file.name for file in shell.folder.glob("hardware*")] == ["hardware.json"]
    profile = shell.read("hardware.json")
    assert (profile["format"], profile["version"], profile["ranks"]) == ("shardwright-hardware", 1, 3)
    assert [(curve["kind"], curve["size"]) for curve in profile["collectives"]] == [(k, 3) for k in KINDS]
    assert all(curve["bandwidth"] > 0 and len(curve["spread"]) == 9 for curve in profile["collectives"])
    assert profile["single_flops"] > 0 and profile["overlap_slowdown"] >= 1


def test_a_profile_of_cpus_prices_the_operators_that_it_saw_at_some_size(profiled):
    costs = {own["name"]: own for own in profiled[0].read("hardware.json")["operators"]}
    assert {"mm", "convolution_backward", "max_pool2d_with_indices", "view", "update", "other"} <= set(costs)
    assert "ones_like" not in costs  # It only ever makes the loss's gradient.
    assert costs["view"]["latency"] > 0 == costs["view"]["slowdown"] < costs["mm"]["slowdown"]


def test_a_profile_predicts_between_its_samples(profiled):
    shell, _ = profiled
    curve = shell.read("hardware.json")["collectives"][1]
    size = f"{sum(curve['bytes'][-2:]) // 2}b"
    found = shell.json("estimate", "hardware.json", "--collective", curve["kind"], "--size", size)
    assert found["seconds"] == pytest.approx(sum(curve["seconds"][-2:]) / 2)


def test_a_profile_serves_the_search_within_what_it_measured(profiled, config):
    shell, _ = profiled
    search = ("search", shell.write("config.json", config), "--memory", "80g", "--batch", 6, "--hardware")
    profile = shell.read("hardware.json")
    assert shell.json(*search, "hardware.json")["plan"]["ranks"] == 3
    assert "covers one node of 3 ranks" in shell.refuses(*search, "hardware.json", "--gpus", 6)
    wider = shell.write("wider.json", profile | {"between": {"latency": 1e-5, "bandwidth": 1e9}})
    assert shell.json(*search, wider, "--gpus", 6)["plan"]["ranks"] == 6
    profile["collectives"][2]["bandwidth"] = -1
    assert "bad.json: key 'collectives[2].bandwidth' is -1" in shell.refuses(
        *search, shell.write("bad.json", profile)
    )


def test_galvatrons_files_from_torchrun_feed_its_search(shell, problem):
    loopback = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback, "--no-python")
    shell.run(*QUICK, "--format", "galvatron", "--output", "out", launcher=torchrun)
    problem["profiles"] |= {
        "allreduce": "out/allreduce_bandwidth_1nodes_2gpus_per_node.json",
        "p2p": "out/p2p_bandwidth_1nodes_2gpus_per_node.json",
        "sp_time": "out/sp_time_1nodes_2gpus_per_node.json",
        "overlap": "out/overlap_coefficient.json",
    }
    name = shell.write("problem.json", problem | {"num_gpus_per_node": 2, "memory_constraint_gb": 80})
    assert shell.json("search", name, "--cost-model", "galvatron")["plan"]["world_size"] == 2


def test_a_failure_leaves_the_old_profile(shell):
    shell.write("hardware.json", [1])
    assert "SHARDWRIGHT_PYTHON" in shell.refuses(*QUICK, SHARDWRIGHT_PYTHON="./absent")
    assert "--backend gloo" in shell.refuses(
        "profile", "hardware", "--backend", "nccl", CUDA_VISIBLE_DEVICES=""
    )
    assert "at least 64 KiB" in shell.refuses(*QUICK, "--max-size", "1k")
    assert "cannot write absent/a.json" in shell.refuses(*QUICK, "--output", "absent/a.json")
    assert [shell.read(file) for file in shell.folder.iterdir()] == [[1]]


@pytest.mark.gpu
@pytest.mark.hardware
def test_a_gpu_multiplies_faster_in_half_precision(shell):
    import torch

    shell.run(
        "profile", "hardware", "--ranks", torch.cuda.device_count(), "--max-size", "16m", "--samples", 3
    )
    profile = shell.read("hardware.json")
    assert profile["half_flops"] > profile["single_flops"] > 1e12
    assert profile["memory_bytes"] == torch.cuda.mem_get_info(0)[1]
