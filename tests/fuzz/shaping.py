"""Statements that view, overwrite or move elements.

Each family takes the Writer `w` and the Operand `x`, and lists functions that return a statement's text.
"""

import re

IN_PLACE = ["zero_", "neg_", "tanh_", "relu_", "abs_", "sigmoid_", "tril_", "triu_", "square_"]


def reshaped(x):
    first = x.divisor(x.numel)
    second = x.divisor(x.numel // first)
    return x.rng.choice([[first, -1], [first, second, -1], [-1], [-1, first]])


def distinct(x):
    return f"torch.tensor({x.rng.sample(range(x.length), min(x.length, 2))})"


def assignment(w, x):
    index = re.sub(r"a\d+", ":", w.index(x.shape))
    sign = w.rng.choice(["=", "=", "+="])
    return f"{x}{index} {sign} {w.like(eval(f'{x}{index}', w.scope).shape, x.kind)}"


def views(w, x):
    s, d, e, n = x.shape, x.dim, x.other_dim, x.length
    pick, between = w.rng.choice, w.rng.randint
    return [
        lambda: f"{x}.transpose({d}, {e})",
        lambda: f"{x}.permute({w.rng.sample(range(len(s)), len(s))})",
        lambda: f"{x}{w.index(s)}",
        lambda: f"{x}{w.index(s)}",
        lambda: f"{x}.select({d}, {between(0, max(n - 1, 0))})",
        lambda: f"{x}.view({reshaped(x)})",
        lambda: f"{x}.reshape({reshaped(x)})",
        lambda: f"{x}.flatten({min(d, e)}, {max(d, e)})",
        lambda: f"{x}.unflatten({d}, ({x.divisor(n)}, -1))",
        lambda: f"{x}.unsqueeze({d})",
        lambda: f"{x}.squeeze()",
        lambda: f"{x}.unsqueeze({d}).expand({[*s[:d], between(1, 3), *s[d:]]})",
        lambda: f"{x}.diagonal({between(-1, 1)}, {d}, {e})",
        lambda: f"{x}.unfold({d}, {between(1, max(n, 1))}, {between(1, 3)})",
        lambda: f"{x}.chunk({between(1, 3)}, {d})[{pick([0, -1])}]",
        lambda: f"{x}.unbind({d})[{between(0, max(n - 1, 0))}]",
        lambda: f"{x}.tensor_split({between(2, 4)}, {d})[1]",
        lambda: f"{x}.detach()",
        lambda: f"{x}.contiguous()",
        lambda: f"{x}.narrow({d}, {between(0, n) // 2}, {n // 2})",
        lambda: f"{x}.as_strided({[between(1, 2), between(1, 3)]}, {[between(3, 4), 1]})",
        lambda: f"{x}.movedim({d}, {e})",
        lambda: f"{x}.narrow({d}, {between(0, max(n - 1, 0))}, 1).expand({list(s)})",
        lambda: pick(
            [
                f"{x}.conj()",
                f"{x}.real",
                f"{x}.imag",
                f"torch.view_as_real({x})",
                f"torch.view_as_complex({x})",
            ]
        ),
    ]


def own_writes(w, x):
    """Writes that read the same tensor, at other elements or at the very same ones."""
    d, n, pick = x.dim, x.length, w.rng.choice
    i, j = w.rng.sample(range(n), 2)
    method, front = pick(["add_", "sub_", "mul_", "copy_"]), ":, " * d
    return [
        lambda: f"{x}.{method}({x})",
        lambda: f"{x}.select({d}, {i}).{method}({x}.select({d}, {j}))",
        lambda: f"{x}.narrow({d}, 0, {n // 2}).{method}({x}.narrow({d}, {n - n // 2}, {n // 2}))",
        lambda: f"{x}[{front}1::2].{method}({x}[{front}:{n - 1}:2])",
        lambda: f"{x}[{front}[{i}, {j}]] = {x}[{front}[{j}, {i}]]",
        lambda: f"torch._foreach_mul_([{x}.select({d}, {i}), {x}.select({d}, {j})], 2)",
        lambda: f"torch._foreach_mul_(list({x}.unbind({d})), 2)",
        lambda: f"torch.add({x}, {w.like(x.shape, x.kind)}, out={x})",
    ]


def writes(w, x):
    s, d, e, n, k = x.shape, x.dim, x.other_dim, x.length, x.kind
    pick, new, like, same = w.rng.choice, w.new, w.like, w.same
    return [
        lambda: f"{x}.{pick(['add_', 'sub_', 'mul_', 'copy_'])}({like(s, k)})",
        lambda: f"{x}.{pick(['add_', 'mul_', 'fill_'])}({pick([2, -1, 0, 3])})",
        lambda: f"{x}.{pick(IN_PLACE)}()",
        lambda: f"{x}{w.index(s)} = {pick([0, 1.5, -2])}",
        lambda: f"{x}{w.index(s)} {pick(['+=', '*='])} 2",
        lambda: assignment(w, x),
        lambda: f"{x}[{same(s, 'b')}] = {pick([0, 2])}",
        lambda: f"{x}.masked_fill_({like(s, 'b')}, {pick([0, 3])})",
        lambda: f"{x}.clamp_(-0.3, 0.7)",
        lambda: f"{x}.addcmul_({like(s)}, {like(s)}, value=0.5)",
        lambda: f"{x}.lerp_({like(s)}, 0.25)",
        lambda: f"{x}.index_add_({d}, {w.indices([3], n)}, {same(x.with_length(3), k)})",
        lambda: f"{x}.index_fill_({d}, {w.indices([2], n)}, 2)",
        lambda: f"{x}.index_copy_({d}, {distinct(x)}, {same(x.with_length(min(n, 2)), k)})",
        lambda: f"{x}.scatter_add_({d}, {w.indices(s, n)}, {same(s, k)})",
        lambda: f"{x}.scatter_({d}, {w.indices(x.with_length(1), n)}, 2)",
        lambda: f"{x}.index_put_(({w.indices([3], s[0])},), {like([3, *s[1:]], k)}, accumulate=True)",
        lambda: f"{x}.cumsum_({d})",
        lambda: f"{x}.{pick(['normal_()', 'uniform_()', 'bernoulli_(0.4)', 'exponential_()', 'random_(5)'])}",
        lambda: f"{x}.addmm_({same([s[0], 3])}, {same([3, s[1]])}, beta={pick([0, 1, 0.5])})",
        lambda: f"torch.{pick(['add', 'mul', 'maximum'])}({same(s, k)}, {like(s, k)}, out={x})",
        lambda: f"torch.sum({new([*s, 3])}, -1, out={x})",
        lambda: f"torch.mm({new([s[0], 4])}, {new([4, s[1]])}, out={x})",
        lambda: (
            f"torch._foreach_{pick(['add_', 'mul_', 'copy_'])}([{x}, {new(s)}], [{same(s, k)}, {same(s, k)}])"
        ),
        lambda: f"{x}.{pick([f'transpose_({d}, {e})', f'unsqueeze_({d})', 'squeeze_()'])}",
        lambda: f"{x}.fill_diagonal_(2)",
        lambda: f"{x}.data.{pick(['mul_(2)', 'add_(1)', 'zero_()'])}",
        lambda: f"{x}.fill_({new([], k)})",
        lambda: f"{x}.masked_scatter_({like(s, 'b')}, {new([x.numel], k)})",
    ]


def moves(w, x):
    s, d, e, n, k = x.shape, x.dim, x.other_dim, x.length, x.kind
    pick, between, same = w.rng.choice, w.rng.randint, w.same
    return [
        lambda: f"{x}.roll({between(-7, 7)}, {d})",
        lambda: f"{x}.roll({between(-7, 7)})",
        lambda: f"{x}.flip({x.dims})",
        lambda: f"{x}.rot90({between(1, 3)}, ({d}, {e}))",
        lambda: f"torch.cat([{x}, {same(x.with_length(between(0, 3)), k)}, {x}], {d})",
        lambda: f"torch.stack([{x}, {same(s, k)}], {d})",
        lambda: f"{x}.repeat({[between(1, 2) for _ in s]})",
        lambda: f"{x}.repeat_interleave(2, {d})",
        lambda: f"{x}.{pick(['tril', 'triu'])}({between(-2, 2)})",
        lambda: (
            f"F.pad({x}, {[between(-1, 2) for _ in range(2 * between(1, 2))]}, "
            f"{pick(['constant', 'reflect', 'replicate', 'circular'])!r})"
        ),
        lambda: f"F.pad({x}, (1, 2), value=2)",
        lambda: f"{x}.index_select({d}, {w.indices([between(0, 4)], n)})",
        lambda: (
            f"{x}.gather({d}, "
            f"{w.indices([between(min(m, 1), m) if j != d else between(1, 4) for j, m in enumerate(s)], n)})"
        ),
        lambda: (
            f"F.embedding({w.indices([between(1, 4), between(1, 3)], s[0])}, {x}, "
            f"padding_idx={pick([None, 0])}, scale_grad_by_freq={pick([False, False, True])})"
        ),
        lambda: (
            f"F.embedding_bag({w.indices([between(1, 4), between(1, 3)], s[0])}, {x}, "
            f"mode={pick(['sum', 'mean', 'max'])!r})"
        ),
        lambda: (
            f"{x}.scatter_reduce({d}, {w.indices(s, n)}, {same(s, k)}, "
            f"{pick(['sum', 'amax', 'mean', 'prod'])!r}, include_self={x.flag})"
        ),
        lambda: f"{x}[{same(s, 'b')}]",
        lambda: f"{x}.take({w.indices([3], x.numel)})",
        lambda: f"{x}.diff(dim={d})",
        lambda: f"torch.diag_embed({x}, {between(-1, 1)})",
        lambda: f"{x}.slice_scatter({same(x.with_length(n // 2), k)}, {d}, 0, {n // 2})",
        lambda: f"{x}.nonzero()",
        lambda: f"F.one_hot({x}.abs() % 4, {pick([4, -1])})",
    ]
