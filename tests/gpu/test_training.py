"""Ordinary programs on GPUs: inputs from the host, padded batches, mixed precision and side streams."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
from compiled import MLP, MLP_PLAN
from plans import Transformer, tensor_parallel, tokens
from tiny import GPT2_PLAN, transformer
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardwright as sw
from support import assert_same, strict

pytestmark = pytest.mark.gpu_only


def assert_same_gradients(model, single, tolerance=None):
    for (name, got), want in zip(model.named_parameters(), single.parameters(), strict=True):
        assert_same(got.grad, want.grad, name, tolerance)


@pytest.mark.parametrize("inputs", [None, "S0"])
def test_inputs_move_to_the_gpu(mesh, inputs):
    class Nested(MLP):
        def forward(self, batch, scale):
            return super().forward(batch["rows"][0]) * scale

    single, x, scale = Nested(), torch.randn(4, 6, requires_grad=True), torch.tensor(2.0)
    model = sw.parallelize(copy.deepcopy(single), mesh, MLP_PLAN, inputs)
    own = sw.local_slices(x.shape, mesh, inputs or "R")
    piece = x[own].detach().requires_grad_()
    got, want = model({"rows": [piece]}, scale=scale), single({"rows": [x]}, scale)
    assert_same(got, want.cuda())
    got.sum().backward()
    want.sum().backward()
    assert_same(piece.grad, x.grad[own])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("inputs", [None, "S0", "S1"])
def test_a_padded_batch_of_an_odd_length(mesh, dtype, compiles, inputs):
    strict()
    single = transformer(hidden_size=64, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.05)
    single.to("cuda", dtype).config.use_cache = False
    model = sw.parallelize(copy.deepcopy(single), mesh, {} if inputs == "S0" else single.tp_plan, inputs)
    model = sw.compile(model) if compiles else model
    ids = torch.randint(1, 67, (4, 13), device="cuda")
    mask = (torch.arange(13) < torch.tensor([[13], [5], [9], [12]])).long().cuda()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
    own = sw.local_slices(ids.shape, mesh, inputs or "R")
    got, want = model(**{key: tensor[own] for key, tensor in batch.items()}).loss, single(**batch).loss
    assert_same(got, want, tolerance=1e-4 if dtype == torch.float32 else 1e-2)
    got.backward()
    want.backward()
    assert_same_gradients(model, single)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("plan", "inputs", "rows"), [({}, "S0", 4), (GPT2_PLAN, None, 1)])
def test_gpt2_in_bfloat16_with_all_its_dropouts(mesh, plan, inputs, rows, compiles):
    strict()
    single = transformer("GPT2LMHeadModel", hidden_size=64, num_attention_heads=4, initializer_range=0.05)
    single.to("cuda", torch.bfloat16).config.use_cache = False
    model = sw.parallelize(copy.deepcopy(single), mesh, plan, inputs)
    model = sw.compile(model, fullgraph=True) if compiles else model
    # Under a compiler, transformers passes a mask, which flash attention does not take.
    kernel = SDPBackend.EFFICIENT_ATTENTION if compiles else SDPBackend.FLASH_ATTENTION
    ids, losses = torch.randint(1, 67, (rows, 16), device="cuda"), []
    for network, batch in ((model, ids[sw.local_slices(ids.shape, mesh, inputs or "R")]), (single, ids)):
        torch.manual_seed(1)
        with sdpa_kernel(kernel):
            losses.append(network(input_ids=batch, labels=batch).loss)
            losses[-1].backward()
    assert_same(*losses, tolerance=2e-3)
    # Rounding moves a gradient by a hundredth of its norm, and another mask by far more.
    for (name, got), want in zip(model.named_parameters(), single.parameters(), strict=True):
        assert (sw.full(got.grad) - want.grad).norm() <= 0.02 * want.grad.norm(), name


def test_under_autocast_sums_travel_in_half_precision(mesh):
    model, batch = sw.parallelize(Transformer(32, 2), mesh, tensor_parallel()), tokens()
    with sw.traffic() as log:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(*batch)
        loss.backward()
    assert [event.bytes for event in log if event.bytes >= 1024] == [8 * 8 * 32 * 2] * 8


@pytest.mark.allocator("native", "caching")
@pytest.mark.parametrize(("plan", "inputs"), [(tensor_parallel(), None), ({"*": "F0"}, "S0"), ({}, "S0")])
def test_steps_on_changing_streams(mesh, plan, inputs):
    single, batch = Transformer(32, 3).cuda(), [t.cuda() for t in tokens()]
    model = sw.parallelize(copy.deepcopy(single), mesh, plan, inputs)
    own = [t[sw.local_slices(t.shape, mesh, inputs or "R")] for t in batch]
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    for network, arguments in ((single, batch), (model, own)):
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        for stream in (main, main, side, side, main, side):
            optimizer.zero_grad()
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                loss = network(*arguments)
            main.wait_stream(stream)
            (2 * loss).backward()
            optimizer.step()
    assert_same_gradients(model, single)


@pytest.mark.allocator("native", "caching")
@pytest.mark.parametrize("declared", [False, True])
def test_a_write_after_evaluation_drops_a_gather_safely(mesh, declared):
    single = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(3))).cuda()
    model, x = sw.parallelize(copy.deepcopy(single), mesh, {"*": "F0"}), torch.randn(4, 128, device="cuda")
    with torch.no_grad():
        for _ in range(2):
            for _ in range(4):
                got = model(x) if declared else model.forward(x)
            assert_same(got, single(x))
            for parameter in (*model.parameters(), *single.parameters()):
                parameter.mul_(0.5)
            fresh = [torch.ones(128, 128, device="cuda") for _ in range(4)]
            assert all(tensor.eq(1).all() for tensor in fresh)


@pytest.mark.parametrize("compiles", [False, True])
def test_stored_blocks_with_frozen_unused_and_uneven_parameters(mesh, compiles):
    single = Transformer(20, 3, words=23).cuda()
    single.blocks[1].unused = nn.Parameter(torch.ones(3, device="cuda"))
    single.blocks[2].up.requires_grad_(False)
    model, batch = sw.parallelize(copy.deepcopy(single), mesh, {"*": "F0"}, "S0"), tokens(words=23)
    model = sw.compile(model, fullgraph=True) if compiles else model
    for network, rows in ((single, slice(None)), (model, sw.local_slices((8,), mesh, "S0"))):
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        for passes in (1, 1, 2, 2, 1):
            for _ in range(passes):
                network(*(t[rows].cuda() for t in batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
    for (name, got), want in zip(model.named_parameters(), single.parameters(), strict=True):
        assert_same(got, want, name)


def test_equal_replicas_stay_equal_bit_for_bit(mesh):
    def drifts(equal_replicas):
        """The hook rounds apart on each rank, as a kernel that adds with atomics may."""
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), MLP())
        sw.parallelize(model, mesh, {f"2.{k}": v for k, v in MLP_PLAN.items()}, equal_replicas=equal_replicas)
        noise = 1 + 1e-3 * dist.get_rank()
        model[0].register_forward_hook(lambda _, __, out: out.register_hook(lambda g: g * noise) and None)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.ones(4, 6)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        first = sw.local(model[0].weight).detach().clone()
        dist.broadcast(first, 0)
        apart = (first != sw.local(model[0].weight)).sum()
        dist.all_reduce(apart)
        return apart.item() > 0

    assert drifts(False)
    assert not drifts(True)


def test_a_compiled_backward_in_portions_serves_every_use(mesh):
    single, batch = Transformer(16, 2).to("cuda", torch.float64), [t.cuda() for t in tokens()]
    model = sw.compile(sw.parallelize(copy.deepcopy(single), mesh, {}, "S0"), fullgraph=True)
    outcomes = []
    for network, rows in ((single, slice(None)), (model, sw.local_slices((8,), mesh, "S0"))):
        loss, last = network(*(t[rows] for t in batch)), network.blocks[1].down.weight
        outcomes.append(list(torch.autograd.grad(loss, last, retain_graph=True)))
        outcomes[-1] += torch.autograd.grad(loss, network.embed.weight, retain_graph=True)
        loss.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss, network.blocks[0].up.weight, create_graph=True)
        (loss + slope.square().sum()).backward()
    for want, got in zip(*outcomes, strict=True):
        assert_same(got, want)
    assert_same_gradients(model, single)


@pytest.mark.mesh((4,))
@pytest.mark.parametrize("plan", [{}, {"*": "F0"}])
def test_half_precision_gradients_can_be_summed_in_float32(mesh, plan):
    model = nn.Linear(1, 4, bias=False, dtype=torch.bfloat16)
    sw.parallelize(model, mesh, plan, "S0", reduce_dtype=torch.float32)
    model(torch.tensor([[[256.0, 1.0, 0.5, 0.5][dist.get_rank()]]]).bfloat16()).sum().backward()
    assert sw.full(model.weight.grad).flatten().tolist() == [258.0] * 4


@pytest.mark.parametrize("settles_on_the_side", [False, True])
def test_two_streams_may_read_one_pending_sum(mesh, settles_on_the_side):
    single, x = MLP().cuda(), torch.randn(4, 6, device="cuda")
    tensor, data = (sw.parallelize(copy.deepcopy(single), mesh, plan) for plan in (MLP_PLAN, {}))
    for model, batch in ((single, x), (data, sw.shard(x, mesh, "S0"))):
        model(batch).sum().backward()
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    for pending, want in ((tensor(x), single(x)), (data.up.weight.grad, single.up.weight.grad)):
        side.wait_stream(main)
        with torch.cuda.stream(main if settles_on_the_side else side):
            twice = pending * 2
        with torch.cuda.stream(side if settles_on_the_side else main):
            positive = pending.relu()
        main.wait_stream(side)
        assert_same(twice, want * 2)
        assert_same(positive, want.relu())


def plain_branch_on_a_side_stream(mesh):
    single, x, side = MLP().cuda(), torch.randn(4, 6, device="cuda", requires_grad=True), torch.cuda.Stream()
    gradients = []
    for model in (sw.parallelize(copy.deepcopy(single), mesh, MLP_PLAN), single):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            branch = x.tanh()
        torch.cuda.current_stream().wait_stream(side)
        gradients += torch.autograd.grad(model(branch).square().sum(), x)
    assert_same(*gradients)


@pytest.mark.gpu
def test_a_gradient_may_be_the_first_to_meet_another_stream():
    assert not ranks.job(plain_branch_on_a_side_stream, 2, device="cuda")


def test_replicas_on_the_gpu_are_compared_by_value_and_a_difference_is_found(mesh):
    model, rank = sw.parallelize(MLP().bfloat16(), mesh, MLP_PLAN, "R"), dist.get_rank()
    buffer = torch.ones(25, device="cuda", dtype=torch.bfloat16)

    def calls():
        for _ in range(6):
            model(buffer[rank : rank + 24].view(4, 6))
            torch.cuda.synchronize()

    calls()
    buffer.add_(rank)
    with pytest.raises(RuntimeError, match=r"differed between ranks .* in a recent call"):
        calls()


def test_under_autocast_products_share_the_gather_of_a_split_sequence(mesh):
    class Gated(MLP):
        def __init__(self):
            super().__init__()
            self.norm, self.gate = nn.LayerNorm(6), nn.Linear(6, 16)

        def forward(self, x):
            normed = self.norm(x)
            return (x + self.down(self.up(normed) * self.gate(normed).sigmoid())).square().mean()

    single, x = Gated().cuda(), torch.randn(2, 64, 6, device="cuda")
    model = sw.parallelize(copy.deepcopy(single), mesh, MLP_PLAN | {"gate.*": "S0"})
    for network, batch in ((single, x), (model, sw.shard(x, mesh, "S1"))):
        with sw.traffic() as log:
            with torch.autocast("cuda", torch.bfloat16):
                loss = network(batch)
            loss.backward()
    assert_same_gradients(model, single, 2e-2)
    kinds = [(event.kind, event.bytes) for event in log if event.bytes >= x.numel()]
    assert sorted(kinds) == [("all_gather", x.numel())] * 3 + [("reduce_scatter", x.numel())] * 2
