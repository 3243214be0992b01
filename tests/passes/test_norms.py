"""The pass that makes one kernel of an RMS norm, in running models."""

import pytest
import torch
from compiled import forward_part, pair, same_step
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from support import assert_same


def normed(x, eps=1e-3):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def after_a_write(x, weight):
    factor = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)
    return x.add_(weight) * factor


def with_its_mean(x, weight):
    mean = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(mean + 1e-3) * weight + mean


def adding_late(x, weight):
    mean = x.pow(2).mean(-1, keepdim=True)
    factor = mean.rsqrt()
    torch.ops.aten.add_.Scalar(mean, 0.5)
    return x * factor


FUSED = {
    "llama": lambda x, weight: weight * normed(x.float()).to(x.dtype),
    "gemma": lambda x, weight: (normed(x.float()) * (1 + weight.float())).type_as(x),
    "PyTorch's": lambda x, weight: nn.functional.rms_norm(x, [20], weight),
    "no weight": lambda x, weight: normed(x),
    "a factor for each row": lambda x, weight: normed(x) * weight[:6, None],
    "read twice": lambda x, weight: (y := normed(x)) * weight + y,
}
LEFT = {
    "written to": after_a_write,
    "its mean is read": with_its_mean,
    "eps comes late": adding_late,
    "columns": lambda x, weight: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-3),
    "cubes": lambda x, weight: x * torch.rsqrt(x.pow(3).mean(-1, keepdim=True) + 99.0),
    "another tensor": lambda x, weight: (x + 1) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3),
    "a tensor as eps": lambda x, weight: normed(x, weight[0].abs()),
    "a multiple of eps": lambda x, weight: x * x.pow(2).mean(-1, keepdim=True).add(0.5, alpha=3).rsqrt(),
    "transposed": lambda x, weight: normed(x.mT),
}


class Norm(nn.Module):
    def __init__(self, form, width=20):
        super().__init__()
        self.form, self.weight = (FUSED | LEFT)[form], nn.Parameter(torch.randn(width))

    def forward(self, x):
        return self.form(x * 2, self.weight)


@pytest.mark.mesh((2,))
@pytest.mark.parametrize("form", FUSED | LEFT)
def test_only_a_whole_rms_norm_becomes_one_call(mesh, form):
    reference, compiled = pair(Norm(form), mesh, fullgraph=True)
    with torch.no_grad():
        x = torch.randn(3, 6, 20, device=mesh.device_type)
        same_step(reference, compiled, x, placements="S0", mesh=mesh)
    assert (
        ("rms_norm" in forward_part(compiled)) == (form in FUSED) == ("rsqrt" not in forward_part(compiled))
    )


@pytest.mark.mesh((2,))
@pytest.mark.parametrize(("dtype", "rows"), [(torch.bfloat16, 2), (torch.float16, 2), (torch.bfloat16, 9)])
def test_half_precision_is_rounded_where_the_model_rounds_it(mesh, dtype, rows):
    reference, compiled = pair(Norm("llama", 2501).to(dtype), mesh, fullgraph=True)
    x = (300 * torch.randn(rows, 2501, device=mesh.device_type)).to(dtype)
    with torch.no_grad():
        got, want = sw.full(compiled(x)), reference(x)
    assert_same(got, want)
    assert (got != want).float().mean() < 0.01
    assert "rms_norm" in forward_part(compiled) and "_to_copy" not in forward_part(compiled)


@pytest.mark.mesh((2,))
def test_a_checkpoint_recomputes_the_very_norm_of_its_forward(mesh):
    def product(x, weight):
        rows = normed(x)
        return (rows * weight).sum(), rows

    compiled = sw.compile(lambda *both: checkpoint(product, *both, use_reentrant=False), fullgraph=True)
    x, weight = (sw.shard(own, mesh, "S0") for own in torch.randn(2, 64, 20, device=mesh.device_type))
    loss, rows = compiled(x, weight.requires_grad_())
    loss.backward()
    assert torch.equal(sw.full(weight.grad), sw.full(rows))


def test_the_call_treats_special_values_as_the_steps_do():
    x = torch.tensor([[0, 0], [1e30, 1], [torch.inf, 1], [torch.nan, 1], [1e-30, -1e-30]])
    for eps in (0.0, 1e-6):
        torch.testing.assert_close(
            torch.ops.shardwright.rms_norm(x, None, eps), normed(x, eps), equal_nan=True
        )
