"""The two operators behind a sliced cross entropy, on one device. A GPU runs them with kernels of our own."""

import pytest
import torch

import shardwright  # noqa: F401 (defines the operators)

ops = torch.ops.shardwright
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def operands(device, dtype, rows, words):
    """Small whole numbers, so that the product is exact in any dtype."""
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randint(-2, 3, size).to(device, dtype) for size in ((rows, 8), (words, 8), (words,))
    )
    target = torch.randint(words, (rows,))
    target[:3] = torch.tensor([-1, 0, words - 1])
    return x, weight, bias, target.to(device)


def plainly(x, weight, bias, target, scale=1.0, cap=0.0):
    logits = torch.nn.functional.linear(x, weight, bias) * scale
    logits = logits.tanh() * cap if cap else logits
    return logits.logsumexp(1), logits.gather(1, target.clamp(min=0)[:, None])[:, 0].masked_fill(
        target < 0, 0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(("words", "scale", "cap"), [(1, 1, 0), (4099, 1, 0), (9000, 0.5, 0), (40, 0.1, 7)])
def test_totals_and_gradients_are_those_of_the_plain_steps(device, dtype, words, scale, cap):
    *given, target = operands(device, dtype, 11, words)
    exact = [own.double().requires_grad_() for own in given]
    want = plainly(*exact, target, scale, cap)
    got = ops.logit_totals(*given, target, 4, scale, cap)
    torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-5, atol=1e-5)

    seeds = torch.randn(2, 11, device=device, dtype=got[0].dtype)
    gradients = ops.logit_totals_backward(*seeds, *given, target, got[0], 4, True, scale, cap)
    for own, expected in zip(gradients, torch.autograd.grad(want, exact, list(seeds.double())), strict=True):
        assert own.dtype == dtype
        assert (own - expected).norm() <= max(2 * torch.finfo(dtype).eps, 1e-5) * expected.norm()


@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan, 3e38])
@pytest.mark.parametrize("places", [slice(5, 6), slice(None)], ids=["one", "all"])
def test_special_logits_give_the_plain_totals(device, special, places):
    x, weight, bias, target = operands(device, torch.float32, 4, 16)
    bias[places] = special
    got = ops.logit_totals(x, weight, bias, target, 0)
    torch.testing.assert_close(got, plainly(x, weight, bias, target), equal_nan=True)
