"""Seeded random programs on random layouts equal the single-device values and gradients."""

import functools
import random
import re

import pytest
import torch
import torch.nn.functional as F

import shardwright as sw
from support import assert_same, check, randn

MESHES = pytest.mark.mesh((2,), (3,), (2, 2))
PROGRAMS = 60


def random_placements(rng, shape, mesh, pending=True):
    """Any owners for any runs: uneven, empty, interleaved and out of order."""
    words = []
    for ranks in mesh.shape:
        kind = rng.choice(["R", "S", "S", "runs", "runs", *(["P"] if pending else [])]) if shape else "R"
        dim = rng.randrange(len(shape)) if shape else 0
        if kind == "runs" and shape[dim] > 0:
            cuts = sorted(
                rng.randint(0, shape[dim]) for _ in range(rng.choice([ranks - 1, ranks - 1, ranks + 1]))
            )
            lengths = [end - begin for begin, end in zip([0, *cuts], [*cuts, shape[dim]], strict=True)]
            runs = "+".join(f"{length}@{k % ranks}" for k, length in enumerate(lengths) if length)
            words.append(f"S{dim}[{runs}]")
        else:
            words.append(kind if kind in "RP" else f"S{dim}")
    return ",".join(words)


def random_step(rng, x):
    """The text of one statement on `x`. `new(*shape)` stands for a further operand."""
    dim, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    n, shape = x.shape[dim], list(x.shape)
    start = rng.randrange(n)
    part = "[" + ":, " * dim + f"{start}:{rng.randint(start + 1, n)}:{rng.randint(1, 2)}]"
    broadcast = [rng.choice([size, size, 1]) for size in shape][rng.randrange(x.dim()) :]
    longer = [*shape[:dim], rng.randint(1, 4), *shape[dim + 1 :]]
    divisor = rng.choice([k for k in range(1, x.numel() + 1) if x.numel() % k == 0])
    picks = [rng.randrange(n) for _ in range(rng.randint(1, 5))]
    index = f"torch.tensor({picks}, device=x.device)"
    return rng.choice(
        [
            f"x = x {rng.choice('+-*')} new(*{broadcast})",
            f"x = x @ new({shape[-1]}, {rng.randint(1, 5)}) if x.dim() > 1 else x.neg()",
            f"x = F.linear(x, new(3, {shape[-1]}), new(3))",
            f"x = x.{rng.choice(['tanh()', 'clone()', 'mul(0.5)', 'add(1)', 'square()', 'contiguous()'])}",
            f"x = x.{rng.choice(['sum', 'mean', 'amax', 'logsumexp', 'prod'])}({dim}, keepdim=True)",
            f"x = x - x.{rng.choice(['sum()', 'mean()', 'norm()', 'max()', 'var(correction=0)'])}",
            f"x = x.{rng.choice(['softmax', 'log_softmax', 'cumsum', 'flip', 'logcumsumexp'])}({dim})",
            f"x = x.max({dim}, keepdim=True).values",
            f"x = x.transpose({dim}, {other})",
            f"x = x.reshape({divisor}, -1)",
            f"x = x.unsqueeze({dim}).expand(*{[*shape[:dim], 2, *shape[dim:]]}).flatten({dim}, {dim + 1})",
            f"x = x{part}",
            f"x = x.select({dim}, {start}).unsqueeze({other})",
            f"x = x.roll(({rng.randint(-9, 9)}, 1), ({dim}, {other}))",
            f"x = x.roll({rng.randint(-9, 9)})",
            f"x = torch.cat([new(*{longer}), x, x{part}], {dim})",
            f"x = torch.cat(x.split(2, {dim})[::-1], {dim})",
            f"x = torch.stack([x, new(*{shape})], {dim}).flatten({dim}, {dim + 1})",
            f"x = F.pad(x, (1, {rng.randint(-1, 2)}), value={rng.choice([0, 0.5])})",
            f"x = F.layer_norm(x, {shape[dim:]}, new(*{shape[dim:]}), new(*{shape[dim:]}), 0.1)",
            f"x = x.index_select({dim}, {index})",
            f"x = x[{':, ' * dim}{index}]",
            f"x = x.index_add({dim}, {index}, x.index_select({dim}, {index}))",
            f"x = x.unfold({dim}, {rng.randint(1, n)}, {rng.randint(1, 3)}).sum(-1)",
            f"x = x.repeat(*{[rng.randint(1, 2) for _ in shape]})",
            "x = x.tril() if x.dim() > 1 else x",
            "x = F.dropout(x.contiguous(), 0.3)",
            f"x = x.clone(); x{part}.mul_(2).add_(1)",
            f"x = x.clone(); x.select({dim}, {start}).zero_()",
            f"x = x.clone(); x{part} = new()",
            f"y = x.clone(); x = y.transpose({dim}, {other}); y.add_(new(*{broadcast}))",
            f"y = x.clone(); x = y.select({dim}, {start})[None]; y.mul_(3)",
        ]
    )


def random_window(rng, dims):
    """The text of a window operator on [batch, 4 channels, space...]."""

    def each(low, high):
        return [rng.randint(low, high) for _ in range(dims)]

    kernel, stride, dilation, groups = each(1, 4), each(1, 3), each(1, 2), rng.choice([1, 1, 2, 4])
    half, ceil = [rng.randint(0, k // 2) for k in kernel], rng.random() < 0.5
    options = f"stride={stride}, padding={each(0, 3)}, dilation={dilation}, groups={groups}"
    extra = [rng.randrange(s) for s in stride]
    linear = ["linear", "bilinear", "trilinear"][dims - 1]
    size = rng.choice([f"size={each(1, 20)}", f"scale_factor={rng.choice([0.4, 0.7, 1.05, 1.5, 2, 3])}"])
    smooth = f"mode='{rng.choice([linear, 'bicubic']) if dims == 2 else linear}', align_corners={ceil}"
    mode = rng.choice(["constant", "reflect", "replicate", "circular"])
    return "x = " + rng.choice(
        [
            *[f"F.conv{dims}d(x, new(8, {4 // groups}, *{kernel}), new(8), {options})"] * 2,
            f"F.conv_transpose{dims}d(x, new(4, 2, *{kernel}), new({2 * groups}), "
            f"output_padding={extra}, {options})",
            f"F.max_pool{dims}d(x, {kernel}, {stride}, {half}, {dilation}, {ceil}, True)",
            f"F.avg_pool{dims}d(x, {kernel}, {stride}, {half}, {ceil}, {rng.random() < 0.5})",
            f"F.adaptive_avg_pool{dims}d(x, {each(1, 9)})",
            f"F.interpolate(x, {size}, mode='{rng.choice(['nearest', 'nearest-exact'])}')",
            f"F.interpolate(x, {size}, {smooth}, antialias={dims == 2 and rng.random() < 0.5})",
            f"F.pad(x, {[rng.randint(-1, 3) for _ in range(2 * dims)]}, '{mode}')",
            "F.batch_norm(x, None, None, new(4), new(4), True)",
            f"F.group_norm(x, {groups}, new(4), new(4))",
        ]
    )


def antialiases_one_column():
    """torch 2.11 does not: on one device, a column comes out unlike the same numbers as a row."""
    row = torch.arange(6.0).view(1, 1, 1, 6)
    as_row = F.interpolate(row, (1, 3), mode="bilinear", antialias=True)
    return F.interpolate(row.mT, (3, 1), mode="bilinear", antialias=True).allclose(as_row.mT)


def execute(lines, x, new):
    scope = {"torch": torch, "F": F, "x": x, "new": new}
    exec("\n".join(lines), scope)
    return scope["x"]


def check_lines(rng, mesh, lines, first):
    tensors = [first]
    execute(lines, first, lambda *shape: tensors.append(randn(*shape)) or tensors[-1])
    operands = [
        (t, None if k and rng.random() < 0.2 else random_placements(rng, t.shape, mesh))
        for k, t in enumerate(tensors)
    ]

    def program(x, *rest):
        others = iter(rest)
        return execute(lines, x, lambda *_: next(others))

    try:
        check(program, mesh, *operands, tolerance=1e-7)
    except Exception as error:
        raise AssertionError(f"{[(list(t.shape), p) for t, p in operands]}\n" + "\n".join(lines)) from error


@MESHES
@pytest.mark.gpu_only  # On the CPU, tests/fuzz writes these programs and more.
@pytest.mark.parametrize("seed", range(3))
def test_random_programs(mesh, seed):
    rng = random.Random(f"{seed} {mesh.shape}")
    for _ in range(PROGRAMS):
        first = x = randn(*(rng.randint(1, 7) for _ in range(rng.randint(1, 3))))
        lines = []
        while len(lines) < 4 and x.numel() < 2000:
            lines.append(random_step(rng, x))
            x = execute(lines[-1:], x, randn)
        check_lines(rng, mesh, lines, first)


@MESHES
@pytest.mark.parametrize("seed", range(2))
def test_random_windows(mesh, seed):
    rng = random.Random(f"{seed} {mesh.shape}")
    checked = 0
    while checked < PROGRAMS:
        dims = rng.randint(1, 3)
        x = randn(rng.randint(1, 3), 4, *(rng.randint(4, [24, 13, 7][dims - 1]) for _ in range(dims)))
        if dims > 1 and rng.random() < 0.3:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        lines = [random_window(rng, dims)]
        try:
            result = execute(lines, x, randn)
        except (RuntimeError, ValueError):
            continue  # The window does not fit, on one device either.
        if "antialias=True" in lines[0] and result.shape[-1] == 1 and not antialiases_one_column():
            continue
        # A dilated window may cover nothing but padding, and its index is then undefined.
        if not isinstance(result, tuple) or result[0].isfinite().all():
            check_lines(rng, mesh, lines, x)
            checked += 1


@MESHES
def test_long_convolutions_which_start_with_their_interior(mesh):
    rng = random.Random(str(mesh.shape))
    for _ in range(PROGRAMS // 2):
        kernel, groups = rng.randint(1, 4), rng.choice([1, 2])
        options = {"stride": rng.randint(1, 3), "padding": rng.randint(0, 3), "dilation": rng.randint(1, 2)}
        x, weight = randn(rng.randint(1, 2), 4, rng.randint(300, 400), 8), randn(6, 4 // groups, kernel, 2)
        if rng.random() < 0.5:
            x = x.contiguous(memory_format=torch.channels_last)
        placements = ",".join(["S2", *rng.choices(["R", "S0", "S1", "S2"], k=mesh.ndim - 1)])
        program = functools.partial(F.conv2d, groups=groups, **options)
        check(program, mesh, (x, placements), (weight, None), (randn(6), None))


def test_a_convolution_computes_its_interior_before_it_waits_for_halos(mesh):
    x, weight = randn(1, 2, 64, 4).to(mesh.device_type), randn(3, 2, 3, 3).to(mesh.device_type)
    compiled = sw.compile(lambda x: F.conv2d(x, weight, padding=1), fullgraph=True)
    for _ in range(2):
        assert_same(compiled(sw.shard(x, mesh, "S2")), F.conv2d(x, weight, padding=1))
    steps = re.findall(r"::(exchange|convolution|wait)\(", sw.graphs(compiled)[0])
    assert steps == ["exchange", "convolution", "wait", "convolution", "convolution"]
