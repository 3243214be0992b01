"""A linear layer whose operands need not move takes a short way, which must look like PyTorch's steps."""

import contextlib
import copy
import itertools
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import shardwright as sw
from support import assert_same, check, randn

#: The placements of input, weight and bias on one axis, with the input's last dim as S2.
RESTING = [("R", "R", "R"), ("R", "S0", "S0"), ("S2", "S1", "R"), ("S0", "R", "R"), ("S1", "F0", "F0")]
MOVING = [("S1", "S0", "S0"), ("P", "S0", "S0"), ("R", "S1", "R"), ("R", "S0", "R"), ("S2", "R", "S0")]


def by_steps():
    """Under hooks for saved tensors, a linear layer goes PyTorch's way."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)


def linear(x, *parameters):
    """A leaf as the input would go PyTorch's way."""
    return F.linear(x.clone(), *parameters)


def is_short(output):
    return output.grad_fn.name() == "LinearBackward"


def observe(mesh, operands, placements, trained, seed, seed_placements):
    leaves = [
        sw.shard(tensor, mesh, own).requires_grad_(wanted)
        for tensor, own, wanted in zip(operands, placements, trained, strict=False)
    ]
    seed = sw.shard(seed, mesh, seed_placements)
    with sw.traffic() as log:
        output = linear(*leaves)
        results = [output, *torch.autograd.grad(output, [own for own in leaves if own.requires_grad], seed)]
    layouts = [(sw.placements(own), own.stride()) for own in results]
    return (
        is_short(output),
        layouts,
        [event[:4] for event in log],
        [sw.local(own.detach()) for own in results],
    )


@pytest.mark.mesh((2,), (3,), (2, 2))
def test_both_ways_give_the_same_layouts_pieces_and_collectives(mesh):
    draw, short = random.Random(0), 0
    for _ in range(60):
        ways = [draw.choice(RESTING * 3 + MOVING) for _ in range(mesh.ndim)]
        placements = [list(own) for own in zip(*ways, strict=True)]
        rows, width, outputs = (
            draw.choice([(1, 1), (2, 5), (4, 6)]),
            draw.choice([2, 6, 7]),
            draw.choice([2, 7]),
        )
        shapes = [(*rows, width), (outputs, width), (outputs,)][: draw.choice([2, 3])]
        torch.manual_seed(0)
        *operands, seed = (randn(*shape).to(mesh.device_type) for shape in [*shapes, (*rows, outputs)])
        trained = draw.choice([(True, True, True)] * 3 + [(True, False, False), (False, True, False)])
        resting = {("R", "S0"): "S2", ("S0", "R"): "S0", ("S1", "F0"): "S1"}
        seeds = [draw.choice([resting.get(way[:2], "R")] * 4 + ["S1", "P"]) for way in ways]
        case = mesh, operands, placements, trained, seed, seeds
        with by_steps():
            was_short, *want, want_pieces = observe(*case)
        assert not was_short
        was_short, *got, pieces = observe(*case)
        short += was_short
        assert got == want, case[2:4]
        torch.testing.assert_close(pieces, want_pieces)
    assert short >= 10


@pytest.mark.parametrize("way", RESTING, ids="-".join)
@pytest.mark.parametrize("rows", [(6,), (2, 3), (2, 3, 2)], ids=str)
def test_values_and_both_derivatives_are_one_devices(mesh, way, rows):
    torch.manual_seed(0)
    own = {"S2": f"S{len(rows)}", "S1": f"S{len(rows) - 1}"}.get(way[0], way[0])
    operands = (randn(*rows, 5), own), (randn(7, 5), way[1]), (randn(7), way[2])
    assert is_short(check(linear, mesh, *operands).results[0])

    def slopes(*leaves):
        return torch.autograd.grad(linear(*leaves).relu_().square().sum(), leaves, create_graph=True)

    check(slopes, mesh, *operands)


def test_it_saves_only_what_backward_needs_and_notices_writes(mesh):
    x, weight = (sw.shard(randn(4, 4).to(mesh.device_type), mesh, own) for own in ("R", "S0"))
    hidden = x.requires_grad_() * 2
    output = F.linear(hidden, weight)
    assert is_short(output)
    hidden.zero_()
    output.sum().backward(retain_graph=True)
    weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    loss = F.linear(x, weight).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_an_inference_tensor_as_input_loses_no_gradient(mesh):
    weight, bias = (sw.shard(randn(*shape).to(mesh.device_type), mesh, "S0") for shape in ((4, 4), (4,)))
    with torch.inference_mode():
        x = sw.shard(randn(2, 3, 4).to(mesh.device_type), mesh, "R")
    F.linear(x, weight, bias.requires_grad_()).sum().backward()
    assert sw.full(bias.grad).eq(6).all()
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        F.linear(x, weight.requires_grad_())


@pytest.mark.parametrize("rows", [(6,), (2, 3)], ids=str)
@pytest.mark.parametrize("twice", [False, True])
def test_new_data_between_forward_and_backward_counts_as_on_one_device(mesh, rows, twice):
    def program(x, weight):
        hidden = x * 2
        loss = F.linear(hidden, weight).square().sum()
        hidden.data, weight.data = hidden.data * 5, weight.data * 3
        return torch.autograd.grad(loss, (x, weight), create_graph=twice)

    torch.manual_seed(0)
    check(program, mesh, (randn(*rows, 4), "R"), (randn(6, 4), "S0"))


def test_kept_gradients_are_still_summed_together(mesh):
    def second_step():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).to(mesh.device_type)
        sw.parallelize(model, mesh, {}, "S0")
        for _ in range(2):
            model.zero_grad(set_to_none=False)
            with sw.traffic() as log:
                model(torch.ones(2, 3, 4, device=mesh.device_type)).sum().backward()
        return [event[:4] for event in log]

    with by_steps():
        want = second_step()
    assert second_step() == want


@pytest.mark.parametrize("leaf", [False, True])
def test_later_steps_and_leaves_communicate_as_after_pytorchs_steps(mesh, leaf):
    def traffic():
        torch.manual_seed(0)
        shapes = (2, 3, 4), (6, 4), (6,), (8, 6), (8, 6)
        x, weight, bias, *later = (
            sw.shard(torch.randn(shape, device=mesh.device_type), mesh, own).requires_grad_()
            for shape, own in zip(shapes, ["R"] + ["S0"] * 4, strict=True)
        )
        arrivals = []
        for k, tensor in enumerate((x, weight, bias)):
            tensor.register_post_accumulate_grad_hook(lambda _, k=k: arrivals.append(k))
        with sw.traffic() as log:
            hidden = F.linear(x if leaf else x * 2, weight, bias)
            with torch.autocast(mesh.device_type, torch.bfloat16):
                loss = sum(F.linear(hidden, own).sum() for own in later)
            loss.backward()
        return arrivals, [event[:3] for event in log]

    with by_steps():
        want = traffic()
    assert traffic() == want


def test_a_checkpoint_may_find_its_input_summed_meanwhile(mesh):
    def program(x, weight):
        hidden = x * 2
        return checkpoint(lambda h: F.linear(h, weight).tanh(), hidden, use_reentrant=False), hidden.tanh()

    torch.manual_seed(0)
    check(program, mesh, (randn(2, 3, 4), "P"), (randn(6, 4), "S0"))


@pytest.mark.parametrize(
    ("plan", "inputs"),
    [({"0.*": "S0", "2.weight": "S1", "4.*": "S0"}, None), ({}, "S0"), ({"*": "F0"}, "S0")],
    ids=["tensor", "data", "zero"],
)
@pytest.mark.parametrize("bias", [True, False])
def test_one_rank_alone_may_count_its_operations(mesh, plan, inputs, bias):
    torch.manual_seed(0)
    layers = [(nn.Linear(*sizes, bias), nn.Tanh()) for sizes in itertools.pairwise((6, 8, 8, 4))]
    reference = nn.Sequential(*itertools.chain(*layers)).to(mesh.device_type, torch.float64)
    model = sw.parallelize(copy.deepcopy(reference), mesh, plan, inputs)
    x = randn(4, 3, 6).to(mesh.device_type)
    for step in range(6):
        with FlopCounterMode(display=False) as expected:
            reference(x).square().mean().backward()
        watches = step % 3 == dist.get_rank()
        with FlopCounterMode(display=False) if watches else contextlib.nullcontext() as counter:
            model(x.chunk(2)[dist.get_rank()] if inputs else x).square().mean().backward()
        assert not watches or counter.get_total_flops() == expected.get_total_flops()
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(got.grad, want.grad)
