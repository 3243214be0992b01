"""Gradients of the values that a compiled model stores or returns, and of the inputs that it writes to."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from compiled import MLP, MLP_PLAN, pair
from torch.jit._script import script

import shardwright as sw
from support import assert_same, check, randn


class Keeping(MLP):
    """The loss depends on `hidden` both through `result` and past it, and not on `spare`."""

    def forward(self, x):
        self.hidden = self.up(F.dropout(x, 0.2))
        self.spare = x.cos() * self.down.bias
        result = self.down(self.hidden.tanh())
        return result.square().mean() + self.hidden.sin().sum(), result


def retained(model, loss, result):
    model.hidden.retain_grad(), result.retain_grad()
    (loss + result.sum()).backward()
    return [model.hidden.grad, result.grad]


def hooked(model, loss, result):
    seen = []
    for value in (model.hidden, result):
        value.register_hook(lambda gradient: seen.append(gradient) or gradient.tanh())
    model.spare.register_hook(seen.append)
    loss.backward()
    assert len(seen) == 2
    return seen


def asked(model, loss, result):
    first = torch.autograd.grad(loss, model.hidden, retain_graph=True)
    second = torch.autograd.grad(result.sum(), [model.hidden, model.up.weight], retain_graph=True)
    assert torch.autograd.grad(loss, model.spare, retain_graph=True, allow_unused=True) == (None,)
    loss.backward()
    return [*first, *second]


def named(model, loss, result):
    loss.backward(inputs=[model.hidden, *model.parameters()])
    return [model.hidden.grad]


def penalized(model, loss, result):
    (gradient,) = torch.autograd.grad(loss, model.hidden, create_graph=True)
    (loss + gradient.square().sum()).backward()
    return [gradient]


def forgotten(model, loss, result):
    vars(model).pop("hidden").register_hook(lambda gradient: 3 * gradient)
    loss.backward()
    return []


def test_inner_values_get_one_devices_gradients(mesh):
    models = pair(Keeping(), mesh, MLP_PLAN, fullgraph=True)
    for seed, use in enumerate([retained, hooked, asked, named, penalized, forgotten]):
        x, outcomes = torch.randn(4, 6, device=mesh.device_type), []
        for model in models:
            torch.manual_seed(seed)
            model.zero_grad()
            outcomes.append([*use(model, *model(x)), *(p.grad for p in model.parameters())])
        for want, got in zip(*outcomes, strict=True):
            assert_same(got, want, use.__name__)

    compiled = models[1]
    loss, _ = compiled(x)
    with sw.traffic() as log:
        loss.backward()
    assert {event.op for event in log} <= {"shardwright::compile", "gradient"}

    loss, _ = compiled(x)
    compiled.hidden.retain_grad()
    (gradient,) = torch.autograd.grad(loss, compiled.up.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="second backward cannot reach"):
        gradient.square().sum().backward()


def twice_over(x: torch.Tensor):
    y = x.tanh()
    return y, y, y.exp()


class Repeating(torch.nn.Module):
    def forward(self, x):
        return twice_over(x)


def test_outputs_keep_their_identity_and_are_freed_without_backward():
    x = torch.randn(3, requires_grad=True)
    first, second, last = sw.compile(script(Repeating()), fullgraph=True)(x)
    assert first is second
    assert_same(torch.autograd.grad(last.sum(), first, retain_graph=True)[0], x.tanh().exp())
    gone = weakref.ref(first), weakref.ref(last)
    del first, second, last
    gc.collect()
    assert [ref() for ref in gone] == [None, None]


def clamping(x, weight):
    with torch.no_grad():
        weight.clamp_(-1, 1)
    y = x @ weight
    return y, y.square().mean()


def reshaping(x, weight):
    row = x[0]
    with torch.no_grad():
        row.unsqueeze_(0)
    return row, row @ weight


def accumulating(x, weight):
    total = torch.ones(4, 3, dtype=torch.complex128, device=x.device)
    return total.addcmul_(x, weight[0], value=0.5).real, x.sum()


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
@pytest.mark.parametrize("program", [clamping, reshaping, accumulating])
def test_writes_keep_the_gradients_of_first_and_second_order(mesh, program):
    compiled = sw.compile(program)

    def penalty(x, weight):
        y, z = (compiled if sw.is_sharded(x) else program)(x, weight)
        loss = y.sin().sum() + z.sum()
        return loss + sum(g.square().sum() for g in torch.autograd.grad(loss, [x, weight], create_graph=True))

    check(penalty, mesh, (randn(4, 3), "S0"), (randn(3, 3), "R"))


def test_an_input_follows_what_is_written_to_it_or_to_a_returned_view(mesh):
    def adding(total, weight):
        total.add_(weight * 2)
        return weight.sin()

    total, weight = (sw.shard(torch.ones(4, 3, device=mesh.device_type), mesh, "S0") for _ in range(2))
    with pytest.warns(UserWarning, match="need a gradient to an input"):
        sw.compile(adding)(total, weight.requires_grad_())
    total.sum().backward()
    assert_same(weight.grad, torch.full((4, 3), 2.0, device=mesh.device_type))

    total = total.detach()
    with pytest.warns(UserWarning, match="view of an input"):
        sw.compile(lambda x: x.unfold(0, 3, 1))(total)[0].zero_()
    assert total.sum().item() == 9


def test_strides_of_a_view_never_reach_other_memory_than_on_one_device(mesh):
    def strided(view):
        return view.as_strided([2, 3], [4, 1]) * 2

    x = randn(6, 4).to(mesh.device_type)
    sharded = sw.shard(x, mesh, "S0")
    with pytest.warns(UserWarning, match="as_strided"):
        assert_same(sw.compile(strided)(sharded[:, 1:]), strided(x[:, 1:]))
    assert_same(sw.compile(strided, fullgraph=True)(sharded), strided(x))
    view = sw.compile(lambda x: (x + 1)[:, 1:])(sharded)
    with pytest.raises(RuntimeError, match="Clone that view first"):
        strided(view)
    rows = sw.compile(lambda x: (x + 1)[1:3])(sharded)
    assert_same(strided(rows), strided((x + 1)[1:3]))
    for past in ([3, 3], [4, 1]), ([1], [1], 0):
        with pytest.raises(RuntimeError, match="Clone that view first"):
            rows.as_strided(*past)
    assert_same(strided(view.clone()), strided((x + 1)[:, 1:].clone()))


def test_a_size_that_depends_on_values_may_broadcast(mesh):
    def shifted(x, mask, y):
        return x[mask] + y

    x, y = (randn(size).to(mesh.device_type) for size in (4, 3))
    compiled = sw.compile(shifted)
    with pytest.warns(UserWarning, match="a shape depends on a tensor's values"):
        for mask in ([1, 0, 1, 1], [0, 0, 1, 0]):
            mask = torch.tensor(mask, device=x.device).bool()
            assert_same(compiled(sw.shard(x, mesh, "S0"), mask, y), shifted(x, mask, y))


def test_a_rank_with_an_empty_piece_also_reports_a_write_before_backward(mesh):
    x = sw.shard(randn(4, 3).to(mesh.device_type), mesh, "S0[4@0]").requires_grad_()
    y = sw.compile(torch.exp, fullgraph=True)(x)
    loss = y.sum()
    y.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
