"""torch.ops.shardwright.fused_linear beside F.linear and an activation."""

import functools

import pytest
import torch
import torch.nn.functional as F

import shardwright  # noqa: F401

fused_linear = torch.ops.shardwright.fused_linear
ACTIVATIONS = {"none": lambda y: y, "relu": torch.relu, "gelu_tanh": lambda y: F.gelu(y, approximate="tanh")}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def operands(leading, width, depth=8, **options):
    torch.manual_seed(0)
    shapes = [(*leading, depth), (width, depth), (width,)]
    return [torch.randn(shape, **options).requires_grad_() for shape in shapes]


@each_activation
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("leading", "width"), [((), 3), ((0,), 8), ((2, 5), 13), ((256,), 256)])
def test_values_and_gradients(leading, width, autocast, device, activation):
    for inputs in (operands(leading, width, device=device), operands(leading, width, device=device)[:2]):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            got = fused_linear(*inputs, activation=activation)
            want = ACTIVATIONS[activation](F.linear(*inputs))
        seed = torch.randn_like(want)
        results = [(y, *torch.autograd.grad(y, inputs, seed, retain_graph=True)) for y in (got, want)]
        for a, b in zip(*results, strict=True):
            limit = (3e-2 if autocast else 1e-5) * (b.abs().max().item() if b.numel() else 0)
            torch.testing.assert_close(a, b, rtol=0, atol=limit)


@each_activation
def test_second_derivatives(activation):
    inputs = operands((2,), 3, 2, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda *tensors: fused_linear(*tensors, activation), inputs)


def test_meta_tensors_get_shapes():
    y = fused_linear(*operands((2, 5), 7, device="meta", dtype=torch.float16), "gelu_tanh")
    assert (y.shape, y.dtype, y.is_meta) == ((2, 5, 7), torch.float16, True)


def test_bad_operands_are_refused():
    x, weight, bias = operands((2,), 3)
    for arguments, message in [
        ((x, weight, bias, "gelu"), "no activation 'gelu'"),
        ((x, weight.t()), r"Pass \[..., in\]"),
        ((x, weight, bias[:1]), r"Pass \[..., in\]"),
        ((x, weight, bias.double()), "another dtype"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            fused_linear(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_training_epilogues_on_a_gpu(dtype, activation):
    ops = torch.ops.shardwright
    x, weight, bias = (t.detach() / 4 for t in operands((2048,), 1024, 256, device="cuda", dtype=dtype))
    second, dy = torch.randn_like(weight).t() / 8, torch.randn_like(x)
    # The first call of a shape times both ways, and the second takes the faster.
    for _ in range(2):
        y, aux = ops.fused_linear_forward(x, weight, bias, activation)
        relu = activation == "relu"
        slope = ops.fused_linear_input_gradient(
            dy, second, y if relu else aux, aux if relu else None, activation
        )
        before = F.linear(x.float(), weight.float(), bias.float())
        product = dy.float() @ second.float()
        wanted = (
            product * (y > 0) if relu else torch.ops.aten.gelu_backward(product, before, approximate="tanh")
        )
        got = [y, *slope, *ops.fused_linear_weight_gradient(dy, y)]
        want = [
            ACTIVATIONS[activation](before),
            wanted,
            wanted.sum(0),
            dy.float().t() @ y.float(),
            dy.float().sum(0),
        ]
        for a, b in zip(got, want, strict=True):
            torch.testing.assert_close(a.float(), b, rtol=0, atol=2e-2 * b.abs().max().item())


def test_complex_gradients_and_forward_mode_match_linear():
    operands = [torch.randn(s, dtype=torch.complex128, requires_grad=True) for s in ((2, 3), (4, 3), (4,))]
    x, weight, tangent = torch.randn(3, 5, 5)
    outcomes = [
        (
            torch.autograd.grad(linear(*operands).abs().sum(), operands),
            torch.func.jvp(functools.partial(linear, weight=weight), (x,), (tangent,)),
        )
        for linear in (torch.ops.shardwright.fused_linear, F.linear)
    ]
    torch.testing.assert_close(*outcomes)
