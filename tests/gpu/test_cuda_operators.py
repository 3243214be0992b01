"""The operators that only CUDA uses, under every layout of their input, beside one device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import shardwright as sw
from support import assert_same, check, strict

pytestmark = pytest.mark.gpu_only

aten = torch.ops.aten
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def splits(dims):
    return ["R", *(f"S{dim}" for dim in range(dims))]


@each_dtype
@pytest.mark.sends
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last], ids=["rows", "channels"])
def test_convolution(mesh, dtype, memory):
    strict()
    x, weight = (torch.randn(shape).to(dtype, memory_format=memory) for shape in ((3, 4, 9, 8), (4, 4, 3, 3)))
    bias = torch.randn(4).to(dtype)
    for of_x, of_weight in [*((p, "R") for p in splits(4)), ("R", "S0"), ("S1", "S1")]:
        operands = (x, of_x), (weight, of_weight), (bias, "R")
        check(lambda *t: F.conv2d(*t, stride=2, padding=1), mesh, *operands)
        check(lambda *t: F.conv_transpose2d(*t, stride=2), mesh, *operands)
        check(
            lambda x, w: torch.cudnn_convolution(x, w, [1, 1], [1, 1], [1, 1], 1, False, False, False),
            mesh,
            *operands[:2],
            grad=False,
        )


@each_dtype
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(mesh, dtype, training):
    strict()

    def through(kernel):
        def normalise(x, weight, bias):
            mean, variance = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda")
            return kernel(x, weight, bias, mean, variance, training, 0.1, 1e-5)[0], mean, variance

        return normalise

    kernels = [aten.native_batch_norm, lambda *arguments: [torch.batch_norm(*arguments, True)]]
    kernels += [aten.cudnn_batch_norm] * (dtype != torch.bfloat16)
    x, weight, bias = torch.randn(3, 4, 5, 6).to(dtype), torch.randn(4), torch.randn(4)
    for kernel in kernels:
        for placements in splits(4):
            tolerance = 1e-4 if dtype == torch.float32 else 3e-2
            check(through(kernel), mesh, (x, placements), (weight, "R"), (bias, "R"), tolerance=tolerance)


@each_dtype
def test_norms_softmax_and_dropout(mesh, dtype):
    strict()
    x, weight = torch.randn(3, 5, 16).to(dtype), torch.randn(16).to(dtype)
    programs = [
        lambda x, weight: F.rms_norm(x, (16,), weight),
        lambda x, weight: F.rms_norm(x, (5, 16)) * weight,
        lambda x, weight: F.layer_norm(x, (16,), weight, weight),
        lambda x, weight: F.log_softmax(x * weight, 2, dtype=torch.float32).to(dtype),
        lambda x, weight: F.dropout(x, 0.3) * weight,
        lambda x, weight: torch.native_dropout(x * weight, 0.7, True),
    ]
    for program in programs:
        for placements in splits(3):
            check(program, mesh, (x, placements), (weight, "R"))


def test_rms_norm_keeps_for_backward_what_one_device_keeps(mesh):
    def kept(layer, x):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            layer(x.requires_grad_())
        return sizes

    layer = nn.RMSNorm(64, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(32, 64).to(layer.weight)
    assert kept(sw.parallelize(copy.deepcopy(layer), mesh, {}), sw.shard(x, mesh, "S0")) == kept(layer, x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(("plan", "placements"), [({}, "S1"), ({"*": "F0"}, "S1"), ({"*": "S0"}, "S0")])
def test_recurrent_layers(mesh, kind, plan, placements):
    strict()
    single = kind(6, 8, 2, bidirectional=True).cuda()
    model, x = sw.parallelize(copy.deepcopy(single), mesh, plan), torch.randn(5, 3, 6, device="cuda")
    outcomes = []
    for layer, batch in ((single, x), (model, sw.shard(x, mesh, placements))):
        results = tree_leaves(layer(batch))
        sum(result.sin().sum() for result in results).backward()
        outcomes.append([*results, *(p.grad for p in layer.parameters())])
    for want, got in zip(*outcomes, strict=True):
        assert_same(got, want)
    assert sw.placements(outcomes[1][0]) == ("S1" if placements == "S1" else "R")


OPTIMIZERS = [torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD]
if torch.__version__ >= "2.16":
    OPTIMIZERS.append(torch.optim.Adagrad)  # torch 2.11 fuses it only on the CPU.


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}], ids=["fused", "foreach"])
def test_optimizers_with_a_loss_scale(mesh, kind, options):
    """The second step overflows on one rank alone, and all must skip it."""
    strict()
    single = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 1)).cuda()
    model = sw.parallelize(copy.deepcopy(single), mesh, {"0.weight": "S0", "2.weight": "F0"})
    x = torch.randn(4, 6, device="cuda")
    for layers, batch in ((single, x), (model, sw.shard(x, mesh, "S0"))):
        optimizer, scaler = kind(layers.parameters(), 0.01, **options), torch.amp.GradScaler()
        for step in range(3):
            scaler.scale(layers(batch).square().mean()).backward()
            if step == 1:
                layers[0].weight.grad[-1, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 2**15
    for got, want in zip(model.parameters(), single.parameters(), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("by_rows", [False, True])
def test_fp8_products_keep_their_splits(mesh, by_rows):
    strict()
    x, weight = (torch.randn(shape).to(torch.float8_e4m3fn).cuda() for shape in ((32, 64), (32, 64)))
    scales = [torch.rand(shape if by_rows else (), device="cuda") for shape in ((32, 1), (1, 32))]
    want = torch._scaled_mm(x, weight.T, *scales, out_dtype=torch.bfloat16)
    for of_x, of_weight, of_result in (("S0", "R", "S0"), ("R", "S0", "S1"), ("S1", "S1", "P")):
        left, right = sw.shard(x, mesh, of_x), sw.shard(weight, mesh, of_weight).T
        with sw.traffic() as log:
            got = torch._scaled_mm(left, right, *scales, out_dtype=torch.bfloat16)
        assert (sw.placements(got), log.bytes) == (of_result, 0)
        assert_same(got, want)


def test_pivots_are_never_tried_with_zeros(mesh):
    factors, pivots = torch.linalg.lu_factor(torch.randn(4, 5, 5))
    check(torch.lu_unpack, mesh, (factors, "S0"), (pivots, "S0"), grad=False)
    check(torch.linalg.lu_solve, mesh, (factors, "S0"), (pivots, "S0"), (factors, "S0"), grad=False)
