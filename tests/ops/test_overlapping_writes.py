"""Writes to a view whose elements are distinct, but which was taken of windows or of an expanded tensor."""

import math
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from support import check, randn


def overlapping(rng, shape):
    dim = rng.randrange(len(shape))
    return rng.choice(
        [
            f".unfold({dim}, {rng.randint(2, 3)}, 1)",
            f".unfold({dim}, 3, 2)",
            f".unsqueeze({dim}).expand({[*shape[:dim], 3, *shape[dim:]]})",
            f".narrow({dim}, 1, 1).expand({list(shape)})",
        ]
    )


def narrowing(rng, shape):
    dim, other = rng.sample(range(len(shape)), 2) if len(shape) > 1 else (0, 0)
    index = rng.randrange(shape[dim])
    steps = [f".select({dim}, {index})", f".unbind({dim})[{index}]", f"[{':, ' * dim}{index}::2]"]
    return rng.choice(
        steps + [f".diagonal(0, {dim}, {other})", f".transpose({dim}, {other})"] * (dim != other)
    )


def chain(rng, shape):
    """The text of views that first repeat elements, and end with each of them at most once."""
    places = torch.arange(math.prod(shape)).view(shape)
    text = "x" + overlapping(rng, shape)
    while (view := eval(text, {"x": places})).unique().numel() < view.numel():
        text += narrowing(rng, view.shape)
    return text


def values(shape, dtype):
    x = (torch.arange(math.prod(shape)).view(shape) % 7).to(dtype)
    if dtype.is_floating_point:
        x[x == 5] = math.nan
    return x * (1 + 2j) if dtype.is_complex else x


WRITES = ["v.fill_(9)", "v.neg_()", "v.add_(1); v.add_(2)", "v.zero_(); v.copy_(x.flatten()[-1] + 3)"]


@pytest.mark.mesh((3,), (2, 2))
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.complex64], ids=str)
@pytest.mark.parametrize("words", [("S0", "S1"), ("S1", "S1"), ("S2", "P"), ("P", "R")], ids=",".join)
def test_the_written_elements_change_and_no_others(mesh, words, dtype):
    placements = ",".join(words[: mesh.ndim])
    rng, shape = random.Random(f"{placements} {dtype}"), (5, 4, 6)
    for _ in range(25):
        program = f"v = {chain(rng, shape)}; {rng.choice(WRITES)}"
        whole = values(shape, dtype).to(mesh.device_type)
        one, ours = {"x": whole}, {"x": sw.shard(whole, mesh, placements)}
        exec(program, one)
        exec(program, ours)
        for name in "vx":
            torch.testing.assert_close(
                sw.full(ours[name]), one[name], rtol=0, atol=0, equal_nan=True, msg=f"{name} after {program}"
            )


@pytest.mark.mesh((3,), (2, 2))
@pytest.mark.parametrize("words", [("S0", "S1"), ("S1", "S1"), ("S2", "R")], ids=",".join)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_pass_through_such_writes(mesh, words, checkpointed):
    rng, shape = random.Random(str(words)), (5, 4, 6)
    last_replicas = [f"x.narrow({d}, 1, 1).expand{shape}.select({d}, -1)" for d in range(3)]
    for view in [*last_replicas, *(chain(rng, shape) for _ in range(15))]:
        if "unbind" in view:  # Autograd refuses writes to its results.
            continue

        def written(x, view=view):
            x = x * 2
            eval(view, {"x": x}).mul_(3)
            return x.sin()

        def program(x, written=written):
            return checkpoint(written, x, use_reentrant=False) if checkpointed else written(x)

        check(program, mesh, (randn(*shape), ",".join(words[: mesh.ndim])))


@pytest.mark.mesh((3,), (2, 2))
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.bool, True),
        (torch.uint8, 200),
        (torch.uint16, 60000),
        (torch.float16, 40000),
        (torch.float32, -0.0),
        (torch.complex128, complex(math.inf, 0)),
    ],
    ids=str,
)
def test_a_value_keeps_its_bits_however_many_ranks_write_it(mesh, dtype, value):
    for view in ("x.unfold(0, 5, 1)", "x.unfold(0, 3, 1)[:, 1]", "x.expand(3, 8).diagonal(2)"):
        one = torch.zeros(8, dtype=dtype, device=mesh.device_type)
        ours = sw.shard(one, mesh, ",".join(["S0"] * mesh.ndim))
        for x in (one, ours):
            eval(view, {"x": x}).fill_(value)
        assert sw.full(ours).view(torch.uint8).tolist() == one.view(torch.uint8).tolist(), view


@pytest.mark.mesh((3,), (2, 2))
def test_where_windows_disagree_one_of_their_values_is_written(mesh):
    x = sw.shard(torch.zeros(12, device=mesh.device_type), mesh, ",".join(["S0"] * mesh.ndim))
    numbers = 3.0 ** torch.arange(1, 8, device=mesh.device_type)
    x.unfold(0, 6, 1).copy_(numbers[:, None])
    for k, value in enumerate(sw.full(x).tolist()):
        assert value in numbers[max(k - 5, 0) : k + 1].tolist()
