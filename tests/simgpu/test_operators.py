"""The simulation's operators, with plain PyTorch: values equal the CPU's, under CUDA's rules."""

import copy
import threading

import pytest
import simgpu
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]
aten = torch.ops.aten


def on_gpu(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def test_values_and_copies():
    x = torch.randn(5, 7)
    y = x.cuda()
    assert_close((y.t()[1:] @ y).tanh().half().cpu(), (x.t()[1:] @ x).tanh().half())
    assert_close(torch.add(y, 1, out=y.new_empty(0)).cpu(), x + 1)
    assert_close(y.flatten().cumsum(0).cpu(), x.flatten().cumsum(0))
    assert_close(y[y > 0].cpu(), x[x > 0])
    assert (y > 0).int().histc(2, 0, 1).tolist() == [(x <= 0).sum(), (x > 0).sum()]
    assert_close(y.t().to("cuda:1", torch.float64).cpu(), x.t().double())
    assert_close(x.pin_memory().to("cuda", non_blocking=True).cpu(), x)


def test_long_rows_are_ranked():
    x = torch.randn(256, 4096)
    assert_close(x.cuda().topk(4).values.cpu(), x.topk(4).values)
    assert_close(x[:4].cuda().sort().values.cpu(), x[:4].sort().values)


def test_the_rules_of_cuda():
    x = on_gpu(3)
    assert (x + torch.tensor(2.0)).tolist() == [3, 3, 3] and x[torch.tensor([0])].item() == 1
    for message, action in [
        ("same device", lambda: x + torch.ones(3)),
        ("same device", lambda: x + x.to("cuda:1")),
        ("same device", lambda: x.index_select(0, torch.tensor(0))),
        ("to numpy", x.numpy),
        ("not implemented for 'Long'", lambda: x.long()[None] @ x.long()[:, None]),
        ("'cuda' device type for generator", lambda: x.exponential_(generator=torch.Generator())),
        ("device-side assert", lambda: x[torch.tensor([3], device="cuda")]),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            action()
    assert ["device-side assert" in fault for fault in simgpu.take_faults()] == [True]


def test_the_host_cannot_read_device_memory():
    with open("/proc/self/maps") as maps:
        ranges = [(*(int(end, 16) for end in line.split()[0].split("-")), line.split()[1]) for line in maps]
    address = on_gpu(3).data_ptr()
    assert [rights for begin, end, rights in ranges if begin <= address < end] in (["---p"], [])


def test_the_generator_is_a_seed_and_an_offset():
    torch.cuda.init()
    generator, host_state = torch.cuda.default_generators[0], torch.get_rng_state()
    # What any GPU prints for these seeds.
    for seed, draw, numbers in [
        (0, torch.rand, [0.3990, 0.5167, 0.0249]),
        (42, torch.randn, [0.1940, 2.1614, -0.1721]),
    ]:
        generator.manual_seed(seed)
        assert draw(3, device="cuda").tolist() == pytest.approx(numbers, abs=1e-4)
    assert generator.get_offset() == 4
    first = torch.randperm(50, device="cuda"), F.dropout(on_gpu(64))
    generator.set_offset(4)
    assert_close((torch.randperm(50, device="cuda"), F.dropout(on_gpu(64))), first)
    assert torch.equal(torch.get_rng_state(), host_state)


def test_attention_takes_the_fused_kernels():
    half = "cudnn" if torch.cuda.get_device_capability() == (9, 0) else "flash"
    for dtype, kernel, heads, mask in [
        (torch.bfloat16, half, 2, None),
        (torch.float32, "efficient", 4, None),
        (torch.float32, "efficient", 4, torch.randn(2, 1, 13, 13)),
    ]:
        inputs, results = [torch.randn(2, h, 13, 16).to(dtype) for h in (4, heads, heads)], []
        for device, precision in (("cpu", torch.float32), ("cuda", dtype)):
            leaves = [t.to(device, precision, copy=True).requires_grad_() for t in inputs]
            options = {"is_causal": True} if mask is None else {"attn_mask": mask.to(device)}
            with simgpu.counting() as counts:
                out = F.scaled_dot_product_attention(*leaves, enable_gqa=heads < 4, **options)
                results.append(
                    [t.float().cpu() for t in (out, *torch.autograd.grad(out.sin().sum(), leaves))]
                )
        assert counts[f"kernel._scaled_dot_product_{kernel}_attention_backward"] == 1, counts
        assert_close(*results, atol=1e-5 if dtype == torch.float32 else 5e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("kernel", "words"), [("FLASH_ATTENTION", 32), ("EFFICIENT_ATTENTION", 64), ("CUDNN_ATTENTION", 64)]
)
def test_each_head_of_attention_drops_by_its_own_offset(kernel, words):
    query = on_gpu(2, 3, 8, 8, dtype=torch.bfloat16)
    value = torch.eye(8).to(query).repeat(2, 3, 1, 1).requires_grad_()
    generator = torch.cuda.default_generators[0]
    generator.set_offset(8)
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        kept = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
        assert generator.get_offset() == 8 + 6 * words
        generator.set_offset(8 + 4 * words)
        alone = F.scaled_dot_product_attention(*(t[1:, 1:2] for t in (query, query, value)), dropout_p=0.5)
    assert torch.equal(alone, kept[1:, 1:2]) and not torch.equal(alone, kept[1:, 2:])
    assert 0.3 < kept.count_nonzero() / kept.numel() < 0.7
    kept.sum().backward()
    assert torch.equal(value.grad[..., 0], kept.sum(2))


def test_efficient_attention_moves_the_generator_by_a_multiple_of_four():
    query, generator = on_gpu(1, 3, 5, 8), torch.cuda.default_generators[0]
    generator.set_offset(0)
    F.scaled_dot_product_attention(query, query, query, dropout_p=0.5)
    assert generator.get_offset() == 3 * 5 * 5 + 1


def on_both(layer, x, loss):
    results = []
    for device in ("cpu", "cuda"):
        moved, leaf = copy.deepcopy(layer).to(device), x.to(device, copy=True).requires_grad_()
        (total := loss(moved, leaf)).backward()
        found = (total, leaf.grad, *(p.grad for p in moved.parameters()), *moved.buffers())
        results.append([t.cpu() for t in found])
    return results


def test_batch_norm_equals_the_cpu():
    def loss(layer, x):
        return layer(x).sin().sum() + layer.eval()(x).cos().sum()

    assert_close(*on_both(nn.BatchNorm2d(3), x := torch.randn(4, 3, 2, 2), loss))
    mean, variance = torch.batch_norm_update_stats(x.cuda().half(), None, None, 0.1)
    assert_close((variance.cpu(), mean.cpu()), torch.var_mean(x.half().float(), (0, 2, 3), correction=0))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_equals_the_cpu(kind):
    layer = kind(3, 4, 2, bidirectional=True).double()
    assert_close(*on_both(layer, torch.randn(5, 2, 3).double(), lambda layer, x: layer(x)[0].sin().sum()))
    assert len({p.untyped_storage().data_ptr() for p in layer.cuda().parameters()}) == 1


def test_cudnns_convolutions_equal_the_cpus():
    x, weight, bias, addend = map(torch.randn, [(2, 3, 5, 5), (3, 3, 3, 3), (3,), (2, 3, 3, 3)])
    operands, one, two = (x.cuda(), weight.cuda()), [1, 1], [2, 2]
    found = [
        aten.cudnn_convolution(*operands, one, two, one, 1, False, False, False),
        aten.cudnn_convolution_transpose(*operands, one, one, two, one, 1, False, False, False),
        aten.cudnn_convolution_relu(*operands, bias.cuda(), two, one, one, 1),
        aten.cudnn_convolution_add_relu(*operands, addend.cuda(), 2, bias.cuda(), two, one, one, 1),
    ]
    biased = F.conv2d(x, weight, bias, 2, 1)
    plain = [F.conv2d(x, weight, None, 2, 1), F.conv_transpose2d(x, weight, None, 2, 1, 1)]
    assert_close([t.cpu() for t in found], [*plain, biased.relu(), (biased + 2 * addend).relu()])


def test_a_product_takes_a_scale_for_each_row():
    left, right = (torch.randn(rows, 16).to(torch.float8_e4m3fn) for rows in (8, 32))
    scales = torch.rand(8, 1), torch.rand(1, 32)
    found = torch._scaled_mm(
        left.cuda(), right.cuda().t(), *(s.cuda() for s in scales), out_dtype=torch.bfloat16
    )
    assert_close(found.cpu(), ((left.float() * scales[0]) @ (right.float().t() * scales[1])).bfloat16())


def test_backward_runs_on_the_device_thread():
    x, threads = on_gpu(3, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads and threads != [threading.get_ident()]


def test_waits_and_transfers_are_counted():
    x = on_gpu(4)
    with simgpu.counting() as counts:
        x.sum().item()
        x.nonzero()
        torch.ones(2).cuda()
    wanted = {"sync.stream": 3, "copy.d2h": 1, "bytes.copy.h2d": 8, "bytes.copied": 0}
    assert {name: counts[name] for name in wanted} == wanted


def test_each_copy_is_counted_once():
    x, y, half, both = on_gpu(4), on_gpu(4), on_gpu(4).half(), on_gpu(2, 4)
    for copied, action in [
        (16, x.clone),
        (8, x.half),
        (16, lambda: torch.mul(x, 0.5, out=y)),
        (0, lambda: (torch.mul(x, 0.5, out=x), torch.mul(x, x, out=y), x * 0.5)),
        (16, lambda: x.to("cuda:1")),
        (32, lambda: torch.cat([x, y])),
        (32, lambda: torch.stack([x, y], out=both)),
        (32, lambda: torch._foreach_copy_([x, y], list(both))),
        (24, lambda: torch._foreach_copy_([x, half], list(both))),
        (32, lambda: torch._chunk_cat([x, y], 0, 2)),
        (32, lambda: torch.split_with_sizes_copy(both.view(-1), [4, 4], out=[x, y])),
    ]:
        with simgpu.counting() as counts:
            action()
        assert counts["bytes.copied"] == copied, counts
