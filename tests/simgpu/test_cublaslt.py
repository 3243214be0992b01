"""What `fused_linear` asks of cuBLASLt, by the simulation's counters."""

import functools

import pytest
import simgpu
import torch
import torch.nn.functional as F

import shardwright  # noqa: F401 (defines the operator)

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]
# cublasLtReductionScheme_t
NO_SPLIT, IN_FLOAT32, ANY = 0, 2, 7


def operands(rows, dtype=torch.bfloat16):
    return [torch.randn(shape, device="cuda", dtype=dtype) for shape in ((rows, 64), (256, 64), (256,))]


def fused(x, weight, bias):
    return torch.ops.shardwright.fused_linear(x, weight, bias, "relu")


def test_a_new_row_count_costs_one_product_and_no_wait():
    fused(*operands(32))
    new = operands(41)
    for queries in (1, 0):
        with simgpu.counting() as counts:
            fused(*new)
        assert counts["cublaslt.heuristic"] == queries
        assert counts["kernel.cublasLtMatmul"] == counts.total_of("kernel.") == 1
        assert counts.total_of("sync.") == 0


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_pytorchs_limits_on_reductions_are_obeyed(name, dtype, request):
    given, setting = operands(43, dtype), f"allow_{name}_reduced_precision_reduction"
    allow = functools.partial(setattr, torch.backends.cuda.matmul, setting)
    request.addfinalizer(lambda: allow(True))
    for allowed, mask in [(True, ANY), (False, IN_FLOAT32), ((False, False), NO_SPLIT)]:
        allow(allowed)
        with simgpu.counting() as counts:
            fused(*given)
        assert counts[f"cublaslt.reduction_mask.{mask}"] == counts["cublaslt.heuristic"] == 1


def test_a_first_call_can_be_captured():
    given, graph = operands(47, torch.float32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fused(*given)
    given[0].normal_()
    graph.replay()
    torch.testing.assert_close(result, F.linear(*given).relu(), atol=1e-4, rtol=1e-4)
