"""Users' own kernels and operators."""

import collections

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from support import assert_same, check, randn, strict


class RawScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        assert x.data_ptr()
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


@torch.library.custom_op("custom_test::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


@torch.library.custom_op("custom_test::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(0)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("given", ["S0,S1", "S1,R", "S0[1@0+4@1],S1", "P,R"])
def test_local_map_sums_a_replicated_inputs_gradient(mesh, given):
    scale = sw.local_map(RawScale.apply, inputs=["S0,S1", "R,S0"], outputs=["S0,S1"])
    check(scale, mesh, (randn(5, 6), given), (randn(6), None))


def test_local_map_with_pending_results_and_other_values(mesh):
    mapped = sw.local_map(lambda a, b, n: (a @ b * n, "done"), inputs=["S1", "S0", None], outputs=["P", None])
    check(lambda a, b: mapped(a, b, 3)[0].tanh(), mesh, (randn(3, 5), "S1"), (randn(5, 2), "R"))
    x = sw.shard(randn(4, 4).to(mesh.device_type), mesh, "S0")
    with pytest.raises(ValueError, match="has 3 entries"):
        mapped(x, x)
    with pytest.raises(ValueError, match="no placements"):
        mapped(x, x, x)


@pytest.mark.mesh((3,), (2, 2))
def test_a_rule_in_one_line(mesh):
    strict()
    sw.register_rule(project, "... k, k n -> ... n", reduces="k")
    x, weight = randn(4, 5).to(mesh.device_type), randn(5, 2).to(mesh.device_type)
    assert sw.check_rule(project, mesh, x, weight) == 9**mesh.ndim


failures = []


@torch.library.custom_op("custom_test::fragile", mutates_args=())
def fragile(x: torch.Tensor) -> torch.Tensor:
    if failures:
        raise RuntimeError(failures.pop())
    return x * 2


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
    ],
)
def test_a_driver_that_is_short_of_memory_does_not_make_an_operator_gather(words):
    sw.register_rule(fragile, "a b -> a b")
    x = sw.shard(randn(4, len(words)), sw.virtual_mesh(tp=2), "S0")
    failures[:] = [words] * 2
    with pytest.raises(torch.OutOfMemoryError, match=words.split(" when")[0]):
        fragile(x)
    failures.clear()
    assert sw.placements(fragile(x)) == "S0"


def test_check_rule_finds_a_wrong_rule(mesh):
    x = randn(4, 6).to(mesh.device_type)
    sw.register_rule("custom_test::centre", "a b -> a b")
    with pytest.raises(AssertionError, match=r"wrong on \['S0'\]"):
        sw.check_rule(centre, mesh, x)
    with pytest.raises(AssertionError, match=r"wrong on \['S0'\]"):
        sw.check_rule(lambda x: collections.UserDict(result=centre(x)), mesh, x)
    sw.register_rule("custom_test::centre", "_ b -> _ b")
    assert sw.check_rule(centre, mesh, x) == 3


def test_check_rule_compares_python_numbers(mesh):
    x = randn(4, 6).to(mesh.device_type)
    for wrong in (
        lambda x: sw.local(x).sum().item(),
        lambda x: (x, {"rows": len(sw.local(x))}),
        sw.is_sharded,
    ):
        with pytest.raises(AssertionError, match="but should be"):
            sw.check_rule(wrong, mesh, x)


def test_check_rule_allows_for_rounding_and_no_more(mesh):
    x = torch.randn(8, 6).to(mesh.device_type)
    assert sw.check_rule(lambda x: (x - x.mean()).sum().item(), mesh, x * 1e4) == 3
    assert (
        sw.check_rule(lambda pair: torch.dropout(pair[0] @ pair[1].T, 0.5, True), mesh, [x.bfloat16()] * 2)
        == 9
    )
    with pytest.raises(AssertionError, match="is off by"):
        sw.check_rule(sw.local_map(lambda x: x * (1 + len(x) / 8), ["S0"], ["S0"]), mesh, x * 1e-9)


def test_a_result_that_is_wrong_on_one_rank_fails_on_all(mesh):
    def drifting(x):
        return sw.full(x) + (mesh.get_local_rank() if sw.is_sharded(x) else 0)

    with pytest.raises(AssertionError, match=r"wrong on \['R'\]"):
        sw.check_rule(drifting, mesh, randn(4).to(mesh.device_type))


@pytest.mark.parametrize(
    ("name", "notation", "message"),
    [
        ("custom_test::absent", "a -> a", "no operator"),
        ("custom_test::project", "m k", "no '->'"),
        ("custom_test::project", "m k -> m k", "takes 2 tensors"),
        ("custom_test::project", "m k, k n -> m z", "no operand has"),
    ],
)
def test_bad_rules(name, notation, message):
    with pytest.raises(RuntimeError, match=message):
        sw.register_rule(name, notation)


@pytest.mark.mesh((3,))
def test_uneven_all_to_all(mesh):
    counts, rank = [[1, 0, 2], [0, 0, 0], [3, 1, 1]], dist.get_rank()
    everyone = [randn(sum(row), 2).to(mesh.device_type) for row in counts]
    rows = everyone[rank].clone().requires_grad_()
    arrived, received = sw.all_to_all(rows, counts[rank], mesh, "tp")
    assert received == [row[rank] for row in counts]
    assert_same(arrived, torch.cat([t.split(row)[rank] for t, row in zip(everyone, counts, strict=True)]))
    (arrived * (rank + 1)).sum().backward()
    assert rows.grad[:, 0].tolist() == [q + 1 for q, n in enumerate(counts[rank]) for _ in range(n)]
    with pytest.raises(RuntimeError, match="coordinate 1"):
        sw.all_to_all(rows, [0, 0, 5] if rank == 1 else counts[rank], mesh, "tp")


def of_all_ranks(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def generator_states(mesh):
    on_gpu = [torch.cuda.get_rng_state().tolist()] if mesh.device_type == "cuda" else []
    return [torch.get_rng_state().tolist(), *on_gpu]


def dropped(x):
    return F.dropout(x, 0.5)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("seeded_apart", [False, True])
def test_shards_draw_their_own_numbers_and_replicas_equal_ones(mesh, seeded_apart):
    x = torch.ones(8, 32, device=mesh.device_type)
    torch.manual_seed(dist.get_rank() * seeded_apart)
    for given, result, groups in [
        ("S0,R", "S0,R", [0, 0, 2, 2]),
        ("S0,S1", "S0,S1", [0, 1, 2, 3]),
        ("R,R", "R,S0", [0, 1, 0, 1]),
        ("R,R", "R,R", [0, 0, 0, 0]),
    ]:
        mapped = sw.local_map(dropped, [given], [result], mesh)
        first, second = (of_all_ranks(sw.local(mapped(x)).tolist()) for _ in range(2))
        assert [first.index(mask) for mask in first] == groups
        assert not any(mask in first for mask in second)
    torch.manual_seed(0)
    got = sw.local_map(dropped, ["R,R"], ["R,R"], mesh)(x)
    torch.manual_seed(0)
    assert_same(got, dropped(x))


def test_generators_stay_in_step_whatever_a_shard_draws(mesh):
    x = sw.shard(torch.ones(3, 32, device=mesh.device_type), mesh, "S0")
    before = generator_states(mesh)
    sw.local_map(torch.tanh, ["S0"], ["S0"])(x)
    assert generator_states(mesh) == before
    sw.local_map(lambda x: dropped(dropped(x)) if dist.get_rank() else x, ["S0"], ["S0"])(x)
    assert before != generator_states(mesh) and of_all_ranks(generator_states(mesh))[0] == generator_states(
        mesh
    )
    assert torch.initial_seed() == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_repeats_the_draws_of_a_shard(mesh, reentrant):
    x = sw.shard(torch.ones(4, 32, device=mesh.device_type), mesh, "S0").requires_grad_()
    mapped = sw.local_map(dropped, ["S0"], ["S0"])
    y = checkpoint(lambda x: mapped(mapped(x)), x, use_reentrant=reentrant)
    after = generator_states(mesh)
    y.sum().backward()
    assert_same(x.grad, sw.full(y.detach()))
    assert generator_states(mesh) == after


@pytest.mark.gpu_only
@pytest.mark.sends
@pytest.mark.captures
def test_a_cuda_graph_draws_what_the_shards_draw_eagerly(mesh):
    x = sw.shard(torch.ones(4, 32, device="cuda"), mesh, "S0")

    def program():
        return sw.local(sw.local_map(dropped, ["S0"], ["S0"])(x)), torch.rand(4, device="cuda")

    program()
    torch.manual_seed(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        expected, graph = [program() for _ in range(2)], torch.cuda.CUDAGraph()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        results = program()
    torch.manual_seed(1)
    for want in expected:
        graph.replay()
        torch.testing.assert_close(results, want)
    first, second = of_all_ranks(results[0].tolist())
    assert first != second


def test_a_virtual_mesh_takes_a_function_that_draws():
    mapped = sw.local_map(dropped, ["S0,R"], ["P,R"], sw.virtual_mesh(rank=5, dp=4, tp=2))
    before = torch.get_rng_state()
    assert sw.local(mapped(torch.ones(8, 4))).shape == (2, 4)
    assert not torch.get_rng_state().equal(before)
