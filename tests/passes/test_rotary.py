"""The pass that makes one call of rotary positions, in running models."""

import pytest
import torch
from compiled import forward_part, pair, same_step
from torch import nn


def turned(x, cut=4):
    return torch.cat([-x[..., cut:], x[..., :cut]], -1)


def after_a_write(x, cos, sin):
    straight = x * cos
    return straight + turned(x.mul_(2)) * sin


FUSED = {
    "llama": lambda x, cos, sin: x * cos + turned(x) * sin,
    "sines first": lambda x, cos, sin: x * cos + sin * turned(x),
    "one angle for all rows": lambda x, cos, sin: x * cos[0, 0, 0] + turned(x) * sin[0, 0, 0],
    "a part of each head": lambda x, cos, sin: (
        (own := x[..., :4]) * cos[..., :4] + turned(own, 2) * sin[..., :4]
    ),
    "twice": lambda x, cos, sin: (y := x * cos + turned(x) * sin) * sin + turned(y) * cos,
}
LEFT = {
    "unequal parts": lambda x, cos, sin: x * cos + turned(x, 3) * sin,
    "the other way": lambda x, cos, sin: x * cos + torch.cat([x[..., 4:], -x[..., :4]], -1) * sin,
    "not swapped": lambda x, cos, sin: x * cos + torch.cat([-x[..., :4], x[..., 4:]], -1) * sin,
    "pairs": lambda x, cos, sin: x * cos + torch.cat([-x[..., 1::2], x[..., ::2]], -1) * sin,
    "another tensor": lambda x, cos, sin: x * cos + turned(x + 1) * sin,
    "a multiple": lambda x, cos, sin: (x * cos).add(turned(x) * sin, alpha=2),
    "one angle for a row": lambda x, cos, sin: x * cos[..., :1] + turned(x) * sin[..., :1],
    "wider angles": lambda x, cos, sin: x * cos.double() + turned(x) * sin.double(),
    "written to": after_a_write,
}


class Heads(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.q = (FUSED | LEFT)[form], nn.Linear(6, 24)
        self.register_buffer("angles", torch.randn(2, 1, 5, 8))

    def forward(self, x):
        return self.form(self.q(x).view(2, 5, 3, 8).transpose(1, 2), self.angles.cos(), self.angles.sin())


@pytest.mark.mesh((2,))
@pytest.mark.parametrize("form", FUSED | LEFT)
def test_only_rotary_positions_become_one_call(mesh, form):
    reference, compiled = pair(Heads(form), mesh, {"q.*": "S0"} if form == "llama" else {}, fullgraph=True)
    same_step(reference, compiled, torch.randn(2, 5, 6, device=mesh.device_type))
    assert ("rotary" in forward_part(compiled)) == (form in FUSED) == ("neg" not in forward_part(compiled))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sizes", [(3, 1, 4), (4,), (1, 2, 1), (7, 3, 2, 4)])
def test_the_call_broadcasts_as_the_steps_do(dtype, sizes):
    x, (cos, sin) = torch.randn(2, 3, 4, 9, dtype=dtype)[..., 1:].transpose(0, 1), torch.randn(2, *sizes, 8)
    want = FUSED["llama"](x, cos, sin)
    torch.testing.assert_close(torch.ops.shardwright.rotary(x, cos, sin), want)
    with pytest.raises(RuntimeError, match="same even width"):
        torch.ops.shardwright.rotary(x, cos[..., :4], sin[..., :4])
