"""CUDA's three fused attention kernels on split operands."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardwright as sw
from support import assert_same, check, strict

pytestmark = pytest.mark.gpu_only

KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS)


def operands(placements, heads=4, key_heads=4, length=13, batch=4):
    shapes = [(batch, count, length, 16) for count in (heads, key_heads, key_heads)]
    return [(torch.randn(shape).bfloat16(), placements) for shape in shapes]


def attention(kernel, **options):
    def attend(query, key, value):
        with sdpa_kernel(KERNELS[kernel]):
            grouped = query.size(1) != key.size(1)
            return F.scaled_dot_product_attention(query, key, value, enable_gqa=grouped, **options)

    return attend


def variants(kernel, length=13):
    """A length of 13 makes PyTorch pad the mask's rows."""
    mask = torch.rand(4, 1, length, length, device="cuda") < 0.6
    mask[..., 0] = True
    masks = [] if kernel == "flash" else [{"attn_mask": mask}, {"attn_mask": mask[:, :, :1], "scale": 0.2}]
    return [{}, {"is_causal": True}, *masks]


@each_kernel
@pytest.mark.parametrize("placements", ["S0", "S1"])
def test_a_split_batch_or_split_heads_move_nothing(mesh, kernel, placements):
    strict()
    for options in variants(kernel):
        outcome = check(attention(kernel, **options), mesh, *operands(placements))
        assert outcome.forward.bytes == outcome.backward.bytes == 0


@each_kernel
@pytest.mark.sends
@pytest.mark.mesh((2,), (4,))
@pytest.mark.parametrize("method", ["auto", "ring"])
def test_a_split_sequence(mesh, kernel, method):
    strict()
    os.environ["SHARDWRIGHT_ATTENTION"] = method
    for options in variants(kernel):
        check(attention(kernel, **options), mesh, *operands("S2"))
    if kernel != "efficient":
        check(attention(kernel, is_causal=True), mesh, *operands("S2", key_heads=1))


@pytest.mark.sends
@pytest.mark.mesh((4,))
def test_a_ring_brings_one_piece_of_the_keys_at_a_time(mesh):
    log = check(attention("flash"), mesh, *operands("S2", 1, 1, 16)).forward
    piece = 4 * 4 * 16 * 2
    assert log.bytes == 6 * piece
    assert max(event.bytes for event in log) <= 2 * piece


def test_heads_are_traded_for_the_sequence_in_eight_messages(mesh):
    outcome = check(attention("flash"), mesh, *operands("S2", length=16))
    assert [event.kind for event in (*outcome.forward, *outcome.backward)] == ["all_to_all"] * 8


@pytest.mark.mesh((4,))
def test_few_key_heads_leave_no_rank_idle(mesh):
    (result,) = check(attention("flash"), mesh, *operands("S1", 8, 2)).results
    assert sw.local(result).size(1) == 2


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
@pytest.mark.parametrize(("placements", "batch"), [("S0", 4), ("S0", 3), ("S0", 1), ("S1", 1)])
def test_dropout_draws_one_devices_mask_for_a_run_of_heads(mesh, kernel, placements, batch):
    strict()
    attend = attention(kernel, dropout_p=0.3)

    def then_draw(*tensors):
        return attend(*tensors), torch.rand(4, device="cuda")

    outcome = check(then_draw, mesh, *operands(placements, length=16, batch=batch))
    assert outcome.forward.bytes == outcome.backward.bytes == 0


@each_kernel
@pytest.mark.parametrize("placements", ["S0", "S1", "S2", "S0/2", "S1/2"])
def test_dropout_masks_are_independent_and_backward_uses_them(mesh, kernel, placements):
    """With equal scores and the identity for values, the result is the mask itself."""
    strict()
    zeros = torch.zeros(4, 4, 32, 32, device="cuda", dtype=torch.bfloat16)
    query, value = (sw.shard(t, mesh, placements) for t in (zeros, zeros + torch.eye(32).to(zeros)))
    result = attention(kernel, dropout_p=0.5)(query, query, value.requires_grad_())
    assert sw.placements(result) == placements
    result.backward(torch.ones_like(result))
    assert_same(value.grad, sw.full(result).sum(2)[..., None].expand_as(zeros))
    signs = (sw.full(result) > 0).flatten(0, 1).flatten(1) * 2.0 - 1
    assert signs.mean().abs() < 0.05
    assert (signs @ signs.T / signs.size(1)).fill_diagonal_(0).abs().max() < 0.2


@pytest.mark.parametrize("placements", ["S0", "S1"])
def test_a_compiled_step_draws_the_eager_steps_masks(mesh, placements):
    tensors = [sw.shard(t.cuda(), mesh, p).requires_grad_() for t, p in operands(placements, length=16)]

    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, dropout_p=0.3).float().square().sum()

    outcomes = []
    for program in (attend, *[sw.compile(attend, fullgraph=True)] * 2):
        torch.manual_seed(1)
        loss = program(*tensors)
        outcome = (loss, *torch.autograd.grad(loss, tensors), torch.rand(4, device="cuda"))
        outcomes.append([sw.full(t) for t in outcome])
    for outcome in outcomes[1:]:
        for got, want in zip(outcome, outcomes[0], strict=True):
            assert_same(got, want)


@pytest.mark.mesh((2, 2))
@pytest.mark.sends
@each_kernel
def test_two_axes(mesh, kernel):
    strict()
    for placements in ("S0,S1", "S0,S2", "S1,S2", "S2,S2"):
        for heads in (3, 4):
            check(attention(kernel, is_causal=True), mesh, *operands(placements, heads, heads))


@pytest.mark.captures
@pytest.mark.skipif(not hasattr(torch.Generator, "philox_state"), reason="needs a newer torch")
def test_a_cuda_graph_draws_the_eager_masks(mesh):
    tensors = [sw.shard(t.cuda(), mesh, p) for t, p in operands("S1", length=16)]

    def program():
        return attention("flash", dropout_p=0.3)(*tensors), torch.rand(4, device="cuda")

    torch.manual_seed(1)
    expected, graph = [[sw.local(t) for t in program()] for _ in range(2)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [sw.local(t) for t in program()]
    torch.manual_seed(1)
    for want in expected:
        graph.replay()
        torch.testing.assert_close(results, want)


@each_kernel
@pytest.mark.sends
def test_a_rings_result_lies_in_memory_as_one_devices(mesh, kernel):
    os.environ["SHARDWRIGHT_ATTENTION"] = "ring"
    tensors = [t.cuda() for t, _ in operands("S2", length=16)]
    result = attention(kernel)(*(sw.shard(t, mesh, "S2") for t in tensors))
    assert result.stride() == attention(kernel)(*tensors).stride()


@each_kernel
def test_backward_splits_heads_that_forward_had_whole(mesh, kernel):
    def attend(query, key, value, weight):
        return attention(kernel)(query, key, value) * weight

    check(attend, mesh, *operands("R", length=16), operands("S1", length=16)[0])
