"""Rows and elements that are chosen by values stay with their owners, or travel alone."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from ranks import SIMULATED
from tiny import transformer
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from support import assert_same, check, randn, strict

WIDTH = 16


def unsorted(x, order):
    return torch.empty_like(x).index_copy_(0, order, x * 2)


def assigned(x, index, values):
    x = x * 1
    x[index] = values
    return x


def placements_for(mesh, rng, dims):
    words = [f"S{d}" for d in range(dims)] + ["S0", "S0", "S0/2", "S0[3@1+1@0]", "R", "P"]
    return ",".join(rng.choice(words) for _ in range(mesh.ndim))


@pytest.mark.mesh((2,), (3,), (2, 2))
def test_picks_on_any_layout_equal_one_devices(mesh):
    rng = random.Random(0)
    for _ in range(25):
        rows, count = rng.choice([4, 8, 40]), rng.choice([0, 4, 60])
        index, order = torch.randint(rows, (count,)), torch.randperm(rows)
        index = index.sort().values if rng.random() < 0.5 else index
        x, picked, whole = (
            (randn(size, WIDTH), placements_for(mesh, rng, 2) if size else None)
            for size in (rows, count, rows)
        )
        split = rng.choice([None, ",".join(["S0"] * mesh.ndim), ",".join("R" * mesh.ndim)])
        check(lambda x, k: x[k - len(x)], mesh, x, (index, split))
        check(lambda x, k: x.t()[:, k], mesh, x, (index, split))
        check(lambda x, k, y: x.index_add(0, k, y, alpha=2), mesh, x, (index, split), picked)
        check(lambda x, k, y: x.index_put((k,), y, True), mesh, x, (index, split), picked)
        check(assigned, mesh, x, (order, split), whole)
        check(unsorted, mesh, x, (order, split))
        for write in (torch.index_copy, torch.index_add):
            check(
                lambda x, k, y, write=write: write(x.t(), 1, k, y.t()).view(-1),
                mesh,
                x,
                (order, split),
                whole,
            )


@pytest.mark.mesh((2,), (3,), (2, 2))
def test_masks_on_any_layout_equal_one_devices(mesh):
    strict()
    rng = random.Random(0)
    for _ in range(15):
        x = randn(4, 6, WIDTH), "S0," * (mesh.ndim - 1) + rng.choice(["S0", "S1", "S2", "S1/2", "S0[4@1]"])
        mask = torch.rand(4, 6) < rng.choice([0, 0.05, 0.5, 1]), rng.choice([None, x[1].replace("S2", "R")])
        source = randn(int(mask[0].sum()) + 4, WIDTH), ",".join([rng.choice(["S0", "S1", "R"])] * mesh.ndim)
        check(lambda x, m: x[m], mesh, x, mask)
        check(lambda x, m: x.masked_select(m[..., None]), mesh, x, mask)
        check(lambda x, m: (x * m[..., None]).nonzero(), mesh, x, mask)
        check(lambda x, m, y: x.masked_scatter(m[..., None], y), mesh, x, mask, source)
        check(assigned, mesh, x, mask, (randn(WIDTH), None))


def test_a_bad_index_or_too_few_values_raise_on_every_rank(mesh):
    x = sw.shard(randn(4, WIDTH).to(mesh.device_type), mesh, "S0")
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        x[torch.tensor([0, 4], device=x.device)]
    with pytest.raises(RuntimeError, match="source < number of ones"):
        x.masked_scatter(x == x, x[:3])


def test_an_index_that_has_changed_is_read_again(mesh):
    x = randn(4, WIDTH).to(mesh.device_type)
    rows, index = sw.shard(x, mesh, "S0"), sw.shard(torch.tensor([3, 0], device=x.device), mesh, "R")
    assert_same(rows[index], x[[3, 0]])
    index.data.clamp_(1, 2)
    assert_same(rows[index], x[[2, 1]])
    sw.local_map(lambda piece: piece.data.fill_(0) + 1, ["R"], ["R"])(index)
    assert_same(rows[index], x[[0, 0]])


def test_a_checkpoint_adds_picks_as_forward_did(mesh):
    def added(x, y):
        return sw.local(torch.zeros_like(x).index_add(0, torch.tensor([0, 3], device=x.device), y)).sin()

    x, y = (sw.shard(randn(rows, WIDTH).to(mesh.device_type), mesh, "S0").requires_grad_() for rows in (4, 2))
    checkpoint(added, x, y, use_reentrant=False).sum().backward()
    assert_same(y.grad, sw.full(y).cos())


def test_a_row_is_assigned_through_windows_that_overlap(mesh):
    def program(x, mask, row):
        x = x * 1
        x.unfold(1, 2, 1)[:, mask] = row
        return x

    check(program, mesh, (randn(4, 8), "S0"), (torch.arange(7) % 4 == 0, None), (randn(2), None), grad=False)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize(("tokens", "experts"), [("R,S0", "F0,S0"), ("S0,R", "S0,F0"), ("S0,S0", "S0,S0")])
def test_experts_on_two_axes(mesh, tokens, experts):
    ends = torch.tensor([3, 3, 20, 32], dtype=torch.int32)
    operands = (torch.randn(32, 16), tokens), (torch.randn(4, 16, 16), experts), (ends, None)
    check(torch._grouped_mm, mesh, *operands)


def test_a_shuffle_moves_only_the_rows_that_change_owner(mesh):
    order = torch.randperm(256)
    outcome = check(lambda x, k: x[k], mesh, (randn(256, WIDTH), "S0"), (order, None))
    assert outcome.forward.bytes == int((order[:128] >= 128).sum()) * WIDTH * 8


def test_features_that_fill_their_own_rows_stay(mesh):
    is_image = torch.zeros(4, 8, 1, dtype=torch.bool)
    is_image[0, 2:5] = True  # The second rank has no image.
    operands = (randn(4, 8, WIDTH), "S0"), (is_image, "S0"), (randn(3, WIDTH), "S0[3@0]")
    outcome = check(torch.masked_scatter, mesh, *operands)
    assert sw.placements(outcome.results[0]) == "S0"
    assert outcome.forward.bytes == outcome.backward.bytes == 8


@pytest.mark.mesh((2,), (3,))
@pytest.mark.parametrize("placements", ["S0", "S1", "S2"])
@pytest.mark.parametrize("packed", [False, True])
def test_ctc_takes_whole_samples(mesh, placements, packed):
    strict()
    frames, lengths, targets = (
        torch.tensor([12, 9, 12, 7]),
        torch.tensor([4, 0, 2, 1]),
        torch.randint(1, 5, (4, 4)),
    )
    if packed:
        targets = targets[torch.arange(4) < lengths[:, None]]
    outcome = check(
        lambda scores, *rest: F.ctc_loss(scores.log_softmax(-1), *rest),
        mesh,
        (randn(12, 4, 5), placements),
        *((tensor, "S0") for tensor in (targets, frames, lengths)),
    )
    assert placements != "S1" or max(outcome.forward.bytes, outcome.backward.bytes) < 256


def test_packed_sequences_attend_on_their_own_ranks(mesh):
    def apart(x):
        return torch.cat([F.scaled_dot_product_attention(p, p, p) for p in x.split(8, 2)], 2)

    outcome = check(apart, mesh, (torch.randn(1, 2, 32, 8), "S2"))
    assert outcome.forward.bytes == outcome.backward.bytes == 0


def test_pooling_transposed_tokens_keeps_the_batch(mesh):
    outcome = check(lambda x: F.adaptive_avg_pool1d(x.mT, 1), mesh, (randn(4, 6, 8), "S0"))
    assert outcome.forward.bytes == outcome.backward.bytes == 0
    images = randn(4, 3, 3, 6).permute(0, 3, 1, 2).to(mesh.device_type)
    assert F.adaptive_avg_pool2d(sw.shard(images, mesh, "S0"), 1).stride() == (6, 1, 6, 6)


@pytest.mark.mesh((2,), (3,), (2, 2))
@pytest.mark.parametrize("experts", ["R", "F0", "S0", "S0[8@1]", "grouped_gemm"])
@pytest.mark.parametrize("chosen", [1, 2])
def test_only_routed_tokens_travel(mesh, experts, chosen):
    sizes = {"hidden_size": 48, "intermediate_size": 256, "num_hidden_layers": 1, "use_cache": False}
    one = transformer("MixtralForCausalLM", **sizes, num_local_experts=8, num_experts_per_tok=chosen)
    one, front = one.to(mesh.device_type), "R," * (mesh.ndim - 1)
    model = sw.parallelize(copy.deepcopy(one), mesh, {"*.experts.*": front + experts})
    whole = torch.randint(1, 32, (12, 32), device=mesh.device_type)
    tokens = sw.shard(whole, mesh, ",".join(["S0"] * mesh.ndim))
    with sw.traffic() as log:
        (loss := model(tokens, labels=tokens).loss).backward()
    (expected := one(whole, labels=whole).loss).backward()
    assert_same(loss, expected)
    for got, want in zip(model.parameters(), one.parameters(), strict=True):
        assert_same(got.grad, want.grad)
    with torch.no_grad():
        assert_same(model(tokens).logits, one(whole).logits)
    moves = [event for event in log if event.kind == "all_to_all" and event.bytes > 1024]
    # The CPU's sort, which the simulation runs too, may shuffle the tokens of one expert.
    shuffled = chosen == 1 and (mesh.device_type == "cpu" or SIMULATED)
    assert shuffled or len(moves) <= (0 if experts in ("R", "F0") else 4) * mesh.ndim, log
    gathers = [event for event in log if event.kind == "all_gather" and event.bytes >= whole.numel() * 32]
    assert experts == "F0" or not gathers, log


@pytest.mark.mesh((2,), (3,), (2, 2))
@pytest.mark.parametrize("word", ["S1", "Z1", "S1[40@1]"])
def test_a_few_entries_are_scattered_where_they_fall(mesh, word):
    index = torch.stack([torch.randperm(40)[:4] for _ in range(3)])

    def program(x, index, values):
        return x.scatter(1, index, values), x.clone().scatter_(-1, index[:, :2], 7.0)

    outcome = check(
        program, mesh, (randn(3, 40), "S0," * (mesh.ndim - 1) + word), (index, None), (randn(3, 4), None)
    )
    assert outcome.forward.bytes == 0
