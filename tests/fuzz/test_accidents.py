"""With plain tensors alone: where one device disagrees with itself. A release of PyTorch may mend one."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fuzz.accidents import OtherFormulas, UnfusedAttention, UnwrittenMemory, accident_behind
from fuzz.running import run

INF = math.inf


def alike(a, b):
    return torch.allclose(a.double(), b.double(), atol=1e-5, equal_nan=True)


def gradient(function, values):
    x = torch.tensor(values, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0]


def overwritten_product(x):
    product = x.prod(0)
    product.data.zero_()
    return product


@pytest.mark.parametrize(
    ("function", "values"),
    [(lambda x: x.prod(0), [INF, 2]), (lambda x: x.min() * math.nan, [1, 2]), (overwritten_product, [3, 2])],
)
def test_a_mode_that_changes_nothing_changes_gradients(function, values):
    with OtherFormulas():
        other = gradient(function, values)
    assert not alike(gradient(function, values), other)


def test_batch_norm_misreads_a_gradient():
    x, incoming = torch.randn(2, 1, 6, 3).transpose(3, 1), torch.randn(2, 3, 6, 1)

    def of_bias(x):
        bias = torch.zeros(3, requires_grad=True)
        return torch.autograd.grad(F.batch_norm(x, None, None, torch.ones(3), bias, True), bias, incoming)[0]

    assert alike(of_bias(x.clone(memory_format=torch.contiguous_format)), incoming.sum((0, 2, 3)))
    if alike(of_bias(x), incoming.sum((0, 2, 3))):
        pytest.skip("this torch has mended it")


def test_equal_numbers_deviate_only_in_a_single_column():
    columns = torch.full((3, 2), 0.1, dtype=torch.float64)
    assert columns.std(0)[0] == 0 < columns[:, :1].std(0)[0]


def test_a_last_bit_turns_a_complex_logarithm_by_a_whole_circle():
    def angle(step):
        terms = torch.tensor([1 + 2j, 1 + step - 4j], dtype=torch.complex128)
        return terms.logcumsumexp(0)[1].imag.item()

    assert angle(-1e-14) - angle(1e-14) == pytest.approx(2 * math.pi)


def test_a_real_and_a_complex_scalar_share_their_gradient():
    x, z = torch.tensor(1.0, requires_grad=True), torch.tensor(1j, requires_grad=True)
    loss = ((x + z) * 1).real
    loss.backward(retain_graph=True)
    loss.backward()
    if x.grad == 2:
        pytest.skip("this torch has mended it")
    assert x.grad == 3


def test_circular_padding_reads_unwritten_memory():
    with UnwrittenMemory(99.0):
        assert 99 in F.pad(torch.zeros(1, 2, 2), [2, -1], "circular")


def test_results_that_reach_into_their_operands_storage():
    x = torch.arange(6.0)
    assert x[:2].slice_scatter(torch.zeros(1), 0, 0, 1).as_strided([1], [1], 5) == 5
    torch.ones(3, out=x[:0])
    assert x.tolist() == [1, 1, 1, 3, 4, 5]


def test_a_scatter_into_overlapping_windows_also_writes_outside_its_slice():
    windows = torch.zeros(3).unfold(0, 2, 1)
    assert windows.clone().select_scatter(torch.ones(2), 1, 0).tolist() == [[1, 0], [1, 0]]
    assert windows.select_scatter(torch.ones(2), 1, 0).tolist() == [[1, 1], [1, 0]]


def test_a_median_along_an_expanded_dim_reads_its_neighbours():
    x = torch.tensor([3.0, 2, 1])[:1].expand(3)
    assert (x.clone().median(0).values, x.median(0).values) == (3, 2)


def test_multinomial_fills_up_with_classes_that_cannot_be_drawn():
    weights = torch.tensor([0.0, 0, 1, 0])
    assert weights[torch.multinomial(weights, 2)].tolist() == [1, 0]


def test_strides_past_a_view_have_gradients_only_after_a_write():
    def past(x, writes):
        view = x[:1].as_strided([2], [1])
        with torch.no_grad():
            x.mul_(1) if writes else None
        return view

    assert gradient(lambda x: past(x, False), [1, 2]).tolist() == [1, 0]
    assert gradient(lambda x: past(x, True), [1, 2]).tolist() == [1, 1]


def test_whether_a_norm_of_equal_numbers_ties_depends_on_its_formula():
    rows = torch.linspace(1, 2, 50, dtype=torch.float64)[:, None].repeat(1, 7)
    assert F.layer_norm(rows, [7]).unique().tolist() == [0]
    assert len((rows - rows.mean(1, keepdim=True)).unique()) > 1


def test_whether_a_sum_cancels_depends_on_its_order():
    terms = torch.tensor([0.1, 0.2, -0.1, -0.2], dtype=torch.float64)
    assert sum(terms) != 0 and sum(terms[[0, 2, 1, 3]]) == 0


def test_the_sign_of_a_sum_of_zeros_depends_on_the_kernel():
    zeros = torch.tensor([-0.0, -0.0])
    assert zeros.sum().signbit() != (zeros[0] + zeros[1]).signbit()


def test_layer_norms_gradient_is_nan_or_infinite_by_arrangement():
    weight, incoming = torch.tensor([INF, 1, 1, 1], dtype=torch.float64), torch.tensor([1.0, 2, 3, 5])
    fused = gradient(lambda x: F.layer_norm(x, [4], weight) * incoming, [1, 2, 4, 8])
    spelt = gradient(lambda x: (x - x.mean()) / x.var(correction=0).sqrt() * weight * incoming, [1, 2, 4, 8])
    assert not (fused.isfinite() | spelt.isfinite()).any()
    assert not alike(fused, spelt)


def test_interpolation_multiplies_an_infinity_by_a_weight_of_zero():
    """Resizing to the same size copies, and the same samples of a larger size do not."""
    x = torch.tensor([[[1.0, INF]]])
    assert F.interpolate(x, 2, mode="linear", align_corners=True)[0, 0, 0] == 1
    assert F.interpolate(x, 3, mode="linear", align_corners=True)[0, 0, 0].isnan()


def test_a_convolution_multiplies_an_infinity_by_padding_or_not():
    """The two compute the same sums."""
    x, weight = torch.ones(1, 1, 3, dtype=torch.float64), torch.tensor([[[INF, 1, INF]]], dtype=torch.float64)
    assert F.conv1d(x, weight, padding=1)[0, 0, 0].isnan()
    assert F.conv_transpose1d(x, weight, padding=1)[0, 0, 0].isinf()


def test_attention_notices_nan_by_the_number_of_keys():
    query = torch.full((1, 1, 1, 2), math.nan, dtype=torch.float64)
    keys = [torch.ones(1, 1, count, 2, dtype=torch.float64) for count in (1, 2, 3, 16)]
    assert len({F.scaled_dot_product_attention(query, k, k).isnan().all().item() for k in keys}) == 2


def test_a_hidden_write_to_attentions_result_changes_gradients_by_the_kernel():
    def attend(x):
        result = F.scaled_dot_product_attention(*[x.view(1, 1, 2, 2)] * 3)
        result.data.zero_()
        return result

    with UnfusedAttention():
        unfused = gradient(attend, [1, 0, 0.5, 2])
    assert not alike(gradient(attend, [1, 0, 0.5, 2]), unfused)


def test_circular_padding_that_overlaps_itself_has_a_gradient_that_its_values_deny():
    x = torch.randn(2, 2, 2, 3, dtype=torch.float64, requires_grad=True)
    assert not torch.autograd.gradcheck(
        lambda x: F.pad(x, [1, 2, -1, 2], "circular"), x, raise_exception=False
    )


def test_only_the_elements_that_an_accident_reaches_are_excused():
    spec = {
        "name": "a0",
        "shape": [6, 4],
        "dtype": "f",
        "seed": 1,
        "param": False,
        "place": "R",
        "grad": False,
    }
    lines = ["a0[0, 0] = inf", "v0 = F.layer_norm(a0, [4])", "v1 = a0 * 2"]
    program = {"inputs": [spec], "lines": lines, "outs": ["v0", "v1"], "values": "normal"}
    program |= {"backward": None, "compile": None}
    expected = run(program)

    def excused(name, index, value):
        got = expected | {name: np.copy(expected[name])}
        got[name][index] = value
        return accident_behind(program, expected, got, 1e-8)

    assert excused("v0", (0, 1), INF) == "KindOfNonFinite"
    assert not excused("v0", (0, 1), 0.5)
    assert not excused("v0", (1, 1), math.nan)
    assert not excused("v1", (0, 0), math.nan)
