"""Long chains of views, and views whose base or own shape changes in place."""

import pytest
import torch

import shardwright as sw
from support import assert_same, check, randn

STEPS = {
    "slices": lambda x: x[1:],
    "transposes": lambda x: x.t()[:, 1:].t(),
    "reshapes": lambda x: x.view(-1)[4:].view(-1, 4),
}


def chain(x, step, count=70):
    for _ in range(count):
        x = STEPS[step](x)
    return x


@pytest.mark.mesh((3,), (2, 2))
@pytest.mark.parametrize("step", STEPS)
def test_a_long_chain_reads_and_writes_its_base(mesh, step):
    def program(x):
        base = x.clone()
        view = chain(base, step)
        view.mul_(3)
        base.add_(1)
        return base, view, view[2].mul_(2), view.softmax(0), view[:, 1:].tanh()

    for words in (["S0", "R"], ["P", "S0"]):
        check(program, mesh, (randn(90, 4), ",".join(words[: mesh.ndim])))


@pytest.mark.parametrize(
    "start", ["x[1]", "x.view(torch.int64)[0]", "torch.view_as_complex(x)[:, :, None][0]"]
)
def test_a_long_chain_may_start_at_a_copy_or_another_dtype(mesh, start):
    def program(x):
        view = chain(eval(start), "slices")
        view.zero_()
        x[:, -1] = 2
        return x, view

    for placements in ("S0", "S1"):
        check(program, mesh, (randn(2, 90, 2), placements), grad=False)


def test_a_long_chain_follows_its_base_to_another_layout(mesh):
    def program(x, y):
        base = torch.zeros_like(x)
        view = chain(base, "slices")
        base.copy_(y)
        view.mul_(2)
        return base, view

    check(program, mesh, (randn(90, 4), "R"), (randn(90, 4), "S1"), grad=False)


@pytest.mark.cpu_only
@pytest.mark.parametrize("tracked", [False, True])
def test_a_view_holds_a_bounded_number_of_its_ancestors(mesh, tracked):
    """Each ancestor that lives on holds the storage, and would be walked, copied and destroyed in turn."""
    base = sw.shard(randn(3000), mesh, "S0").requires_grad_(tracked).clone()
    view = chain(base, "slices", 2000)
    storage = sw.local(base.detach()).untyped_storage()
    assert torch._C._storage_Use_Count(storage._cdata) < 50
    assert_same(view, sw.full(base)[2000:])


@pytest.mark.cpu_only
def test_a_chain_that_cannot_be_shortened_has_a_limit(mesh):
    view = sw.shard(randn(4), mesh, "S0")
    with pytest.raises(RuntimeError, match=r"more than 1024 steps.*clone"):
        for _ in range(600):
            view = view.view(torch.int64).view(torch.float64)


def test_views_of_plain_tensors_stay_as_they_were(mesh):
    sw.shard(randn(4).to(mesh.device_type), mesh, "S0")[1:]
    assert not torch._C._is_view_replay_enabled()


def test_the_gradient_of_a_write_to_a_view_keeps_its_split(mesh):
    def program(x):
        base = x.clone()
        view = base.t()[1:].unsqueeze(0)
        view.mul_(2)
        base.tanh_()
        return view * 3

    assert check(program, mesh, (randn(8, 4), "S0")).backward.bytes == 0


@pytest.mark.parametrize(
    "text",
    [
        "v = x.select(2, 1); x.transpose_(0, 1)",
        "v = x[None, :, None]; x.unsqueeze_(0)",
        "v = x.unfold(0, 2, 1); x.unsqueeze_(0)",
        "v = x.view(-1); x.transpose_(0, 2); v = v[3:]; v.mul_(2)",
        "v = x.unsqueeze(1)\nwith torch.no_grad(): v.squeeze_()",
        "v = x[:, 1]\nwith torch.no_grad(): v.t_()",
        "v = torch.view_as_complex(x).imag[1:]; x.mul_(2)",
    ],
)
def test_a_view_keeps_its_gradient_through_a_reshape_in_place(mesh, text):
    def program(x):
        scope = {"torch": torch, "x": x.clone()}
        exec(text, scope)
        return scope["v"] * 2, scope["x"]

    for placements in ("R", "S0"):
        check(program, mesh, (randn(4, 4, 2), placements))


@pytest.mark.mesh((3,))
def test_a_gather_of_thin_pieces_keeps_its_order_in_memory(mesh):
    query, keys = (torch.randn(3, 3, rows, 3, device=mesh.device_type) for rows in (2, 6))
    attend = torch.nn.functional.scaled_dot_product_attention
    assert_same(attend(sw.shard(query, mesh, "S3"), keys, keys), attend(query, keys, keys))
