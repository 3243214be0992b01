"""Infinities, zeros, empty pieces and odd arguments."""

import math

import pytest
import torch
import torch.nn.functional as F

import shardwright as sw
from support import assert_same, check, randn, strict

SCALINGS = [
    "y / 2",
    "y / 0",
    "y / 0.0",
    "y * 3.0",
    "y * inf",
    "y * 1e308 * 0.5 > inf",
    "y / counts",
    "y / counts.long()",
    "y / counts[1]",
    "(1 / counts) * y",
    "y.clone().div_(0)",
    "y.clone().mul_(-inf)",
    "torch.ops.aten.div.Scalar(y, 0)",
    "torch.ops.aten.mul.Scalar(y, inf)",
    "torch.add(y, y, alpha=inf).abs()",
]


@pytest.mark.mesh((3,))
def test_a_pending_sum_meets_zero_and_infinity_as_one_number(mesh):
    counts = torch.tensor([2.0, 0, 1, 0], dtype=torch.float64, device=mesh.device_type)
    for text in SCALINGS:
        scale = eval(f"lambda y: {text}", {"torch": torch, "inf": math.inf, "counts": counts})
        check(
            lambda x, w, scale=scale: scale(x @ w), mesh, (randn(5, 6), "S1"), (randn(6, 4), "S0"), grad=False
        )


def test_a_pending_gradient_meets_zero_as_one_number(mesh):
    check(
        lambda x, w: (x / 0).nan_to_num(0, 1, 1) @ w + (x * math.inf) @ w,
        mesh,
        (randn(5, 6), "R"),
        (randn(6, 4), "S1"),
    )


def test_numbers_and_masks_leave_a_sum_pending(mesh):
    y = sw.shard(randn(4, 4).to(mesh.device_type), mesh, "P")
    mask = torch.ones(4, dtype=torch.bool, device=mesh.device_type)
    assert sw.placements((y * 0.5 / 3 * mask * 0).add(y, alpha=2)) == "P"


@pytest.mark.mesh((3,))
@pytest.mark.parametrize("values", [(), (1,), (1, 3), (2, 1)])
def test_a_rank_without_indices_accumulates_nothing(mesh, values):
    def program(table, index, value):
        return table.index_put((index,), value, True), table.clone().index_put_((index,), value, True)

    check(program, mesh, (randn(4, 3), "R"), (torch.tensor([2, 2]), "S0"), (randn(*values), "R"))


def test_circular_padding_repeats_what_cropping_leaves(mesh):
    x = randn(1, 2, 3).to(mesh.device_type)
    for amounts, order in (([-1, 3], [1, 2, 1, 2, 1]), ([3, -1], [1, 0, 1, 0, 1])):
        assert_same(F.pad(sw.shard(x, mesh, "S2"), amounts, "circular"), x[..., order])
    with pytest.raises(RuntimeError, match="nothing to repeat"):
        F.pad(sw.shard(x, mesh, "S2"), [-3, 1], "circular")


@pytest.mark.cpu_only
@pytest.mark.mesh((3,))
def test_transposed_convolutions(mesh):
    check(F.conv_transpose1d, mesh, (randn(2, 3, 3), "R"), (randn(3, 3, 2).permute(1, 2, 0), "S0"))
    weight = randn(2, 2, 3)
    weight[0, 0, 0] = math.inf
    check(F.conv_transpose1d, mesh, (randn(1, 2, 7), "S2"), (weight, "R"), grad=False)


@pytest.mark.cpu_only
def test_a_convolution_without_input_channels(mesh):
    check(F.conv2d, mesh, (randn(6, 0, 1, 1), "S3"), (randn(2, 0, 1, 1), "R"), (randn(2), "R"))


def test_complex_running_sums_keep_an_infinity(mesh):
    x = torch.complex(torch.tensor([math.inf, 1, 2, 3]), torch.ones(4))
    check(lambda x: torch.view_as_real(x.cumsum(0)), mesh, (x, "S0"), grad=False)


@pytest.mark.cpu_only
def test_all_ranks_may_pickle_into_one_file(mesh, tmp_path):
    whole = randn(300, 40)
    torch.save({"x": sw.shard(whole, mesh, "S0")}, tmp_path / "x.pt")
    torch.distributed.barrier()
    assert torch.equal(torch.load(tmp_path / "x.pt")["x"], whole)


@pytest.mark.cpu_only  # NCCL adds the parts by itself.
@pytest.mark.mesh((2,), (3,))
def test_complex_pending_sums_keep_an_infinity(mesh):
    x = torch.complex(torch.tensor([math.inf, 1, -math.inf]), torch.ones(3))
    for placements in ("R", "S0"):
        assert torch.equal(sw.full(sw.reshard(sw.shard(x, mesh, "P"), placements)), x)


@pytest.mark.cpu_only
def test_a_ring_passes_over_keys_whose_scores_are_all_minus_infinity(mesh):
    query, key, value = randn(1, 1, 4, 2).abs(), randn(1, 1, 4, 2), randn(1, 1, 4, 2)
    key[:, :, 2:, 0] = -math.inf
    check(F.scaled_dot_product_attention, mesh, (query, "S2"), (key, "S2"), (value, "S2"), grad=False)


@pytest.mark.cpu_only
def test_shuffling_no_pixels(mesh):
    check(lambda x: F.pixel_unshuffle(x, 2), mesh, (randn(1, 6, 8, 0), "S2"), grad=False)


@pytest.mark.parametrize("view", ["torch.view_as_complex(x)", "z.conj()", "z.conj().imag", "z.real[1:]"])
def test_strides_may_address_a_view_of_another_kind(mesh, view):
    def program(x, z):
        part = eval(view, {"torch": torch, "x": x, "z": z}).as_strided([2, 2], [3, 1])
        return part.mul_(2).resolve_conj().resolve_neg(), x, z

    z = torch.complex(randn(4, 3), randn(4, 3))
    for placements in ("R", "S0", "P"):
        check(program, mesh, (randn(4, 3, 2), placements), (z, placements), grad=False)


@pytest.mark.cpu_only
def test_empty_tensors_take_what_one_device_takes(mesh):
    check(lambda x: x.topk(0, 0), mesh, (randn(0, 2), "S0"), grad=False)
    check(lambda x: x.index_fill(0, torch.tensor([0]), 2), mesh, (randn(0, 2, 0), "S0"), grad=False)
    check(lambda x: x.softmax(1), mesh, (torch.zeros(0, 3, dtype=torch.int64), "S1"), grad=False)


def test_running_statistics_keep_an_infinity(mesh):
    def program(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True), mean, variance

    infinite = torch.tensor([math.inf, 1], dtype=torch.float64)
    check(program, mesh, (randn(6, 2), "S0"), (-infinite, "R"), (infinite, "R"), grad=False)


def test_a_view_that_lies_in_a_copy_draws_by_its_own_strides(mesh):
    check(lambda x: x[:, 1].normal_(), mesh, (randn(5, 3, 7), "S1"), grad=False)


@pytest.mark.cpu_only
@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_a_group_norm_has_one_devices_strides(mesh, order):
    x = randn(4, 4, 4, 4).permute(order)
    assert F.group_norm(sw.shard(x, mesh, "S3"), 2).stride() == F.group_norm(x, 2).stride()


@pytest.mark.parametrize("program", ["F.dropout(x.unfold(0, 5, 1), 0.3)", "x.unfold(1, 2, 1).nan_to_num()"])
def test_results_of_windows_have_one_devices_strides(mesh, program):
    function, x = eval(f"lambda x: {program}", {"F": F}), randn(7, 3).to(mesh.device_type)
    for placements in ("S0", "S1"):
        assert function(sw.shard(x, mesh, placements)).stride() == function(x).stride()
        check(function, mesh, (x, placements))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_rank_without_columns_of_a_bag_knows_the_bags_for_backward(mesh, mode):
    ids, incoming = torch.randint(4, (3, 2), device=mesh.device_type), randn(3, 2).to(mesh.device_type)
    plain = randn(4, 2).to(mesh.device_type).requires_grad_()
    table = sw.shard(plain.detach(), mesh, "S1[2@1]").requires_grad_()
    F.embedding_bag(ids, plain, mode=mode).backward(incoming)
    F.embedding_bag(ids, table, mode=mode).backward(sw.shard(incoming, mesh, "S1"))
    assert_same(table.grad, plain.grad)


def test_a_convolutions_bias_has_a_gradient_on_a_rank_without_input_channels(mesh):
    check(F.conv1d, mesh, (randn(2, 2, 5), "S1[2@1]"), (randn(3, 2, 2), "S1[2@1]"), (randn(3), "R"))


def test_one_hot_is_contiguous_and_circular_padding_no_view(mesh):
    ids = torch.randint(4, (3, 4), device=mesh.device_type)
    assert F.one_hot(sw.shard(ids, mesh, "S0").t(), 4).is_contiguous()
    x = sw.shard(randn(1, 4, 4).to(mesh.device_type), mesh, "S1").requires_grad_()
    assert F.pad(x, [1, 0], "circular")._base is None


@pytest.mark.parametrize(
    "program",
    ["F.layer_norm(x, [4], w)", "F.rms_norm(x, [4], w)", "F.group_norm(x, 2, w)", "F.max_pool2d(x * w, 1)"],
)
def test_a_split_gradient_meets_what_a_whole_forward_saved(mesh, program):
    function = eval(f"lambda x, w: {program}", {"F": F})
    incoming = randn(2, 4, 4).to(mesh.device_type)
    plain = [randn(*shape).to(mesh.device_type).requires_grad_() for shape in ((2, 4, 4), (4,))]
    wanted = torch.autograd.grad(function(*plain), plain, incoming)
    for dim in range(3):
        whole = [sw.shard(x.detach(), mesh, "R").requires_grad_() for x in plain]
        got = torch.autograd.grad(function(*whole), whole, sw.shard(incoming, mesh, f"S{dim}"))
        for ours, theirs in zip(got, wanted, strict=True):
            assert_same(ours, theirs)


def test_padding_by_nothing_keeps_the_order_in_memory(mesh):
    x = sw.shard(randn(4, 6).to(mesh.device_type), mesh, "S0").t()
    assert F.pad(x, [0, 0]).stride() == x.stride()


@pytest.mark.cpu_only
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_convolution_over_a_split_sequence_has_one_devices_strides(mesh, channels_last):
    x, weight = randn(7, 2, 7), randn(2, 3, 2).mT if channels_last else randn(2, 2, 3)
    got = F.conv1d(sw.shard(x, mesh, "S2"), weight, padding=2)
    assert got.stride() == F.conv1d(x, weight, padding=2).stride()
    assert_same(got, F.conv1d(x, weight, padding=2))


def test_a_flipped_split_on_many_ranks_moves_each_piece_once():
    size = 11
    wide = sw.virtual_mesh(tp=size + 1)
    flipped = sw.shard(torch.ones(3 * (size + 1)), wide, "S0").flip(0)
    with sw.traffic() as log:
        sw.full(flipped)
        sw.reshard(sw.shard(torch.ones(3 * (size + 1)), wide, "P"), sw.placements(flipped))
    assert [(event.kind, event.bytes) for event in log] == [
        (kind, 12 * size) for kind in ("all_gather", "reduce_scatter")
    ]


@pytest.mark.cpu_only
def test_batch_norm_reads_an_input_whose_order_is_in_doubt(mesh):
    x = randn(7, 2, 4, 1).permute(0, 2, 3, 1)
    gradient, weight = randn(*x.shape), randn(4)

    def of_weight(x, weight):
        y = F.batch_norm(x, None, None, weight.requires_grad_(), None, True)
        return torch.autograd.grad(y, weight, gradient)[0]

    assert_same(of_weight(x, sw.shard(weight, mesh, "S0")), of_weight(x.contiguous(), weight))


@pytest.mark.cpu_only
def test_batch_norm_reads_a_gradient_whose_order_is_in_doubt(mesh):
    x, gradient = randn(1, 12, 1, 2), randn(24).as_strided((1, 12, 1, 2), (12, 1, 24, 12))

    def of_input(x, gradient):
        return torch.autograd.grad(F.batch_norm(x.requires_grad_(), None, None, training=True), x, gradient)[
            0
        ]

    assert_same(of_input(sw.shard(x, mesh, "S1"), gradient), of_input(x, gradient.contiguous()))


@pytest.mark.cpu_only
def test_another_operand_decides_between_the_dims_of_windows(mesh):
    windows = randn(6, 2, 3, 4).unfold(0, 2, 1)
    other = randn(4, 2, 2, 3, 5).permute(4, 2, 3, 0, 1)
    assert (windows + sw.shard(other, mesh, "S0")).stride() == (windows + other).stride()


@pytest.mark.mesh((3,))
@pytest.mark.cpu_only
def test_queries_may_be_windows_that_overlap(mesh):
    def attend(x, keys):
        return F.scaled_dot_product_attention(x[None].unfold(2, 3, 1), keys, keys, is_causal=True)

    check(attend, mesh, (randn(1, 6), "S1"), (randn(1, 1, 2, 3), "R"))


@pytest.mark.mesh((2,), (3,))
def test_strides_that_stay_within_a_sample_keep_the_batch(mesh):
    x = randn(4, 12, 2), "S0"
    windows = check(lambda x: (x * 2).as_strided((4, 5, 3, 2), (24, 4, 2, 1), 1), mesh, x)
    assert windows.forward.bytes == 0
    check(lambda x: (x * 2).as_strided((8, 3, 2), (12, 2, 1)), mesh, x)
    check(lambda x: (x * 2).as_strided((3, 30), (24, 1)), mesh, x)


def test_a_weights_gradient_gathers_neither_of_two_unlike_splits(mesh):
    x, weight = randn(64, 32).to(mesh.device_type), randn(32, 32).to(mesh.device_type)
    sharded = sw.shard(weight, mesh, "R").requires_grad_()
    with sw.traffic() as log:
        (sw.shard(x, mesh, "S0") @ sharded).backward(sw.shard(x, mesh, "S0[30@0+34@1]"))
    assert log.bytes <= 2 * x[0].nbytes
    assert_same(sharded.grad, x.T @ x)


def test_a_tangent_keeps_the_split_beside_a_weight_without_one(mesh):
    strict()
    outcome = check(
        lambda x, w: torch.func.jvp(lambda x: F.linear(x, w, w[0]), (x,), (x,))[1],
        mesh,
        (randn(6, 4), "S0"),
        (randn(4, 4), "R"),
        grad=False,
    )
    assert outcome.forward.bytes == 0


def test_overlapping_windows_are_laid_out_in_the_order_of_their_clone(mesh):
    windows = randn(6, 3).to(mesh.device_type).unfold(0, 5, 1)
    assert sw.shard(windows, mesh, "S0").stride() == windows.clone().stride()


def test_a_pending_sum_is_paid_before_it_is_repeated(mesh):
    x = randn(7, 2)
    outcome = check(lambda x: x.repeat(3, 1), mesh, (x, "P"))
    assert sw.placements(outcome.results[0]) == "R"
    assert 0 < outcome.forward.bytes <= 2 * x.nbytes


def test_masked_windows_lie_in_memory_as_one_devices(mesh):
    def program(x, mask):
        return x.unfold(0, 6, 1).masked_fill(mask, 2).as_strided([5, 2], [3, 1])

    check(program, mesh, (randn(7, 2, 6), "R"), (torch.arange(6)[:, None] % 2 == 1, "S0"), grad=False)
