"""A vocabulary's product and its cross entropy, a slice of rows at a time."""

import pytest
import torch
import torch.nn.functional as F
from compiled import pair, same_step
from torch import nn

import shardwright as sw
from support import assert_same

pytestmark = pytest.mark.filterwarnings("error:.*(runs eagerly|has no sharding rule)")

WORDS = 4099


class Head(nn.Linear):
    def __init__(self, form):
        super().__init__(6, WORDS)
        self.form = form
        self.register_buffer("shares", torch.rand(WORDS))

    def frozen(self, x):
        return F.linear(x, self.weight.detach(), self.bias)

    def forward(self, x, labels):
        hidden = x * 1
        with torch.set_grad_enabled(self.form != "frozen"):
            logits = (
                super().forward(hidden[:, :]) if self.form != "overwritten" else self.frozen(hidden[:, :])
            )
        if self.form == "overwritten":
            hidden += 1
        if self.form == "shifted":
            rows = logits.float()[..., :-1, :].contiguous().view(-1, WORDS)
            return F.cross_entropy(rows, labels[:, 1:].flatten(), self.shares)
        if self.form == "smoothed":
            return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return (losses, logits) if self.form == "kept" else losses


@pytest.mark.parametrize("form", ["shifted", "by token", "kept", "smoothed", "frozen", "overwritten"])
@pytest.mark.parametrize(("plan", "rows"), [({}, "S0"), ({"*": "S0"}, None), ({"*": "F0"}, "S1")])
def test_logits_that_only_a_loss_reads_are_made_in_slices(mesh, form, plan, rows):
    reference, compiled = pair(Head(form), mesh, plan, fullgraph=True)
    labels = torch.randint(WORDS, (3, 100), device=mesh.device_type)
    labels[0, :60] = -100
    x = torch.randn(3, 100, 6, device=mesh.device_type)
    same_step(reference, compiled, x, labels, placements=rows, mesh=mesh, tolerance=2e-3)
    assert ("logit_totals_backward" in sw.graphs(compiled)[0]) == (form in ("shifted", "by token"))


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="this torch has no chunked loss")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("rows", "words"), [("S0", "R"), ("R", "S0")])
@pytest.mark.parametrize(("count", "classes"), [(37, 300), (1, 1)])
def test_pytorchs_chunked_loss_keeps_its_splits(mesh, reduction, rows, words, count, classes):
    with torch.device(mesh.device_type):
        whole = [torch.randn(count, 64), torch.randn(classes, 64) / 8, torch.randn(classes)]
        labels, shares = torch.randint(classes, (count,)), torch.rand(classes)
    labels[1::5] = -100
    split = [sw.shard(t, mesh, word) for t, word in zip(whole, (rows, words, words), strict=True)]
    options = {"weight": shares, "reduction": reduction}
    chunks = nn.LinearCrossEntropyOptions(batch_chunk_size=8)
    x, weight, bias = (t.requires_grad_() for t in whole)
    (want := F.cross_entropy(F.linear(x, weight, bias), labels, **options)).sin().sum().backward()
    x, weight, bias = (t.requires_grad_() for t in split)
    with sw.traffic() as log:
        own = sw.shard(labels, mesh, rows)
        got = F.linear_cross_entropy(x, weight, own, linear_bias=bias, options=chunks, **options)
    got.sin().sum().backward()
    assert log.bytes < 1000
    assert_same(got, want)
    for ours, theirs in zip(split, whole, strict=True):
        assert_same(ours.grad, theirs.grad, tolerance=1e-3)
    if mesh.device_type == "cpu":
        with pytest.raises(IndexError, match="out of bounds"):
            F.linear_cross_entropy(x, weight, own + classes, options=chunks)
