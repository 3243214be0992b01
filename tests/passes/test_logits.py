"""A vocabulary's product and its cross entropy, a slice of rows at a time."""

import pytest
import torch
import torch.nn.functional as F
from compiled import pair, same_step
from torch import nn
from torch.utils.checkpoint import checkpoint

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


def loss_of(logits, y, **options):
    return F.cross_entropy(logits.reshape(-1, WORDS), y.flatten(), **options)


def under_autocast(head, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.linear(x, head.weight, head.bias).float()


def by_its_sizes(logits, y):
    rows, length, words = logits.shape
    logits /= 0.7
    return F.cross_entropy(logits.view(rows * length, words)[1:], y.reshape(rows * length)[1:])


def capped(z):
    return torch.tanh(z / 0.8) * 3


def written_unseen(head, x, y):
    weight = head.weight.detach() * 1
    logits = F.linear(x.detach(), weight, head.bias)
    weight.data.mul_(2)
    return loss_of(logits, y)


SLICED = {
    "functions": lambda m, x, y: F.cross_entropy(
        torch.flatten(torch.reshape(m.z(x), (3, 2, -1, WORDS)), 0, end_dim=2), y.flatten()
    ),
    "picked after a reshape": lambda m, x, y: F.cross_entropy(m.z(x).view(-1, WORDS)[:-1], y.flatten()[1:]),
    "autocast": lambda m, x, y: loss_of(under_autocast(m, x), y),
    "checkpoint": lambda m, x, y: checkpoint(lambda h: loss_of(m.z(h), y), x, use_reentrant=False),
    "matmul": lambda m, x, y: loss_of(m.bias + x @ m.weight.T, y),
    "two biases, scaled": lambda m, x, y: loss_of(-2.5 * (m.z(x) + m.bias), y),
    "transposed": lambda m, x, y: F.cross_entropy(
        m.z(x).transpose(1, 2)[..., 1:], y[:, 1:], reduction="none"
    ),
    "capped": lambda m, x, y: loss_of(capped(m.z(x)).float(), y, reduction="sum"),
}
WHOLE = {
    "bias after a factor": lambda m, x, y: loss_of(m.z(x) * 2 + m.bias, y),
    "wider bias": lambda m, x, y: loss_of(under_autocast(m, x) + m.bias * 300, y),
    "written through data": written_unseen,
    "capped twice": lambda m, x, y: loss_of(capped(capped(m.z(x))), y),
    "reciprocal": lambda m, x, y: loss_of(torch.div(2, m.z(x) + (m.bias + 9)), y),
    "rounded": lambda m, x, y: loss_of(m.z(x).div(1e9, rounding_mode="trunc"), y),
    "words picked": lambda m, x, y: F.cross_entropy(m.z(x).mT[:, 1:], y.clamp_max(9)),
    "rows as classes": lambda m, x, y: F.cross_entropy(m.z(x), y[:, :1].clamp_max(9).expand(3, WORDS)),
    "words mixed with rows": lambda m, x, y: loss_of(m.z(x).mT, y),
}


class Spelled(nn.Linear):
    def __init__(self, loss):
        super().__init__(6, WORDS)
        self.loss = loss

    def z(self, x):
        return F.linear(x, self.weight, self.bias)

    def forward(self, x, y):
        return self.loss(self, x, y)


def batch(mesh, length):
    labels = torch.randint(WORDS, (3, length), device=mesh.device_type)
    labels[0, :3] = -100
    return torch.randn(3, length, 6, device=mesh.device_type), labels


@pytest.mark.parametrize("form", SLICED)
@pytest.mark.parametrize(("plan", "rows"), [({"*": "F0"}, "S0"), ({"*": "S0"}, None)])
def test_other_spellings_are_made_in_slices(mesh, form, plan, rows):
    reference, compiled = pair(Spelled(SLICED[form]), mesh, plan, fullgraph=True)
    tolerance = 2e-2 if form == "autocast" else 2e-3
    same_step(reference, compiled, *batch(mesh, 90), placements=rows, mesh=mesh, tolerance=tolerance)
    assert "logit_totals_backward" in sw.graphs(compiled)[0]


@pytest.mark.parametrize("form", WHOLE)
def test_what_only_looks_alike_stays_whole(mesh, form):
    reference, compiled = pair(Spelled(WHOLE[form]), mesh, {}, fullgraph=True)
    same_step(reference, compiled, *batch(mesh, 10), tolerance=2e-2 if form == "wider bias" else None)
    assert "logit_totals" not in sw.graphs(compiled)[0]


def test_logits_of_any_length_are_made_in_slices(mesh):
    model = Spelled(lambda m, x, y: by_its_sizes(m.z(x), y))
    reference, compiled = pair(model, mesh, {"*": "S0"}, fullgraph=True)
    for length in (5, 6, 7):
        same_step(reference, compiled, *batch(mesh, length))
    assert "loss_in_slices" in sw.graphs(compiled)[1]


def test_capped_logits_have_a_second_derivative(mesh):
    reference, compiled = pair(Spelled(SLICED["capped"]), mesh, {"*": "S0"}, fullgraph=True)
    given = batch(mesh, 5)
    for model in (reference, compiled):
        (slope,) = torch.autograd.grad(model(*given), model.weight, create_graph=True)
        slope.square().sum().backward()
    assert "logit_totals" in sw.graphs(compiled)[0]
    assert_same(compiled.weight.grad, reference.weight.grad, tolerance=1e-3)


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
