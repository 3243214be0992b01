"""Statements that compute new values.

Each family takes the Writer `w` and the Operand `x`, and lists functions that return a statement's text.
"""

UNARY = ["tanh", "sin", "neg", "abs", "relu", "sigmoid", "clone", "square", "sign", "floor"]
CASTS = ["double", "long", "bool", "float", "nan_to_num"]
WITH_A_NUMBER = ["{} * 0.5", "{} + 1", "2 - {}", "{} / 4", "{} // 2", "{} % 2", "{} * 0", "{} * 3", "{} ** 2"]
OVER_DIMS = ["sum", "sum", "mean", "amax", "amin", "logsumexp", "nansum", "nanmean", "any", "all"]
OVER_ALL = ["sum", "mean", "max", "min", "norm", "prod", "argmax", "count_nonzero", "median", "any"]
REDUCTIONS = ["mean", "sum", "none"]


def cross_entropy(w, x):
    s, pick = x.shape, w.rng.choice
    target = w.new([s[0], *s[2:]], "i", low=0, high=max(s[1], 1))
    weight = w.new([s[1]]) + ".detach().abs() + 0.1" if pick([False, True]) else None
    return (
        f"F.cross_entropy({x}, {target}, weight={weight}, ignore_index={pick([-100, 0, 1])}, "
        f"label_smoothing={pick([0, 0, 0.1])}, reduction={pick(REDUCTIONS)!r})"
    )


def convolution(w, x):
    channels, dims, between = x.shape[1], len(x.shape) - 2, w.rng.randint
    groups, kernel = x.divisor(channels), [between(1, 3) for _ in range(dims)]
    stride, padding = [between(1, 3) for _ in range(dims)], [between(0, 2) for _ in range(dims)]
    options, each = f"stride={stride}, padding={padding}, dilation={between(1, 2)}", between(1, 2)
    name, shape = "conv", [each * groups, channels // groups, *kernel]
    if w.rng.random() < 0.3:
        name, shape = "conv_transpose", [channels, each, *kernel]
    elif w.rng.random() < 0.2:
        options = f"padding='same', dilation={between(1, 2)}"
    weight, bias = w.new(shape), w.rng.choice([None, 1]) and w.new([each * groups])
    return f"F.{name}{dims}d({x}, {weight}, {bias}, {options}, groups={groups})"


def attention(w, x):
    s = x.shape
    keys, heads = w.rng.randint(1, 6), w.rng.choice([s[1], s[1], x.divisor(s[1])])
    shape = [s[0], heads, keys, s[3]]
    options = [
        lambda: "",
        lambda: ", is_causal=True",
        lambda: f", attn_mask={w.same([s[0], 1, s[2], keys], 'b')}",
        lambda: f", attn_mask={w.new([s[2], keys])}",
        lambda: ", dropout_p=0.2",
        lambda: ", scale=0.3",
    ]
    option = w.rng.choice(options)()
    operands = f"{x}, {w.same(shape)}, {w.same(shape)}"
    return f"F.scaled_dot_product_attention({operands}, enable_gqa={heads != s[1]}{option})"


def pointwise(w, x):
    s, k = x.shape, x.kind
    pick, like = w.rng.choice, w.like
    return [
        lambda: f"{x} {pick('+-*')} {like(s, k)}",
        lambda: f"{x} {pick('+-*')} {like(s, pick('ffibc'))}",
        lambda: f"{x} / ({like(s)}.abs() + 1)",
        lambda: f"{x}.{pick(UNARY + CASTS)}()",
        lambda: pick(WITH_A_NUMBER).format(x),
        lambda: f"torch.div({x}, 2, rounding_mode={pick(['trunc', 'floor'])!r})",
        lambda: f"{x} {pick(['>', '<=', '=='])} {pick([lambda: '0.25', lambda: like(s, k)])()}",
        lambda: f"torch.where({like(s, 'b')}, {x}, {pick([lambda: '1.5', lambda: like(s, k)])()})",
        lambda: f"{x}.masked_fill({like(s, 'b')}, 2)",
        lambda: f"torch.{pick(['maximum', 'minimum', 'atan2', 'complex'])}({x}, {like(s)})",
        lambda: f"torch.add({x}, {like(s, k)}, alpha=2)",
        lambda: f"torch.addcmul({x}, {like(s)}, {like(s)})",
        lambda: f"F.{pick(['gelu', 'silu', 'softplus'])}({x})",
        lambda: f"torch.{pick(['zeros_like', 'ones_like'])}({x})",
        lambda: f"{x}.new_{pick(['zeros', 'ones'])}({pick([s, x.with_length(2)])})",
        lambda: f"MOVE({x}, {w.place(s, k)!r})",
        lambda: f"MOVE({x}, {w.place(s, k)!r})",
        lambda: f"WHOLE({x})",
    ]


def reductions(w, x):
    s, d, n = x.shape, x.dim, x.length
    pick, between, like, same = w.rng.choice, w.rng.randint, w.like, w.same
    return [
        lambda: f"{x}.{pick(OVER_DIMS)}({x.dims}, keepdim={x.flag})",
        lambda: f"{x}.{pick(OVER_ALL)}()",
        lambda: f"{x}.{pick(['var', 'std'])}({x.dims}, correction={between(0, 1)}, keepdim={x.flag})",
        lambda: f"{x}.{pick(['prod', 'argmax', 'argmin'])}({d}, keepdim={x.flag})",
        lambda: f"{x}.{pick(['max', 'min', 'median', 'cummax', 'cummin', 'mode'])}({d})[{between(0, 1)}]",
        lambda: f"{x}.sum({d}, dtype=torch.{pick(['float64', 'int64', 'float32'])})",
        lambda: f"torch.linalg.vector_norm({x}, {pick([0, 1, 2, 3, 'inf', '-inf', -1])}, {x.dims}, {x.flag})",
        lambda: f"{x}.{pick(['softmax', 'log_softmax', 'cumsum', 'cumprod', 'logcumsumexp'])}({d})",
        lambda: f"{x}.sort(dim={d}, stable=True, descending={x.flag})[{between(0, 1)}]",
        lambda: f"{x}.detach().topk({between(0, n)}, {d}, {x.flag})[0]",
        lambda: f"F.layer_norm({x}, {s[d:]}, {same(s[d:])}, {same(s[d:])}, 0.1)",
        lambda: f"F.rms_norm({x}, {s[d:]}, {same(s[d:])}, 0.1)",
        lambda: f"F.normalize({x}, dim={d}, eps=0.1)",
        lambda: f"{x}.sum_to_size({[pick([m, 1]) for m in s]})",
        lambda: f"{x}.trace()",
        lambda: cross_entropy(w, x),
        lambda: (
            f"F.{pick(['mse_loss', 'l1_loss', 'smooth_l1_loss', 'binary_cross_entropy_with_logits'])}({x}, "
            f"{same(s)}, reduction={pick(REDUCTIONS)!r})"
        ),
        lambda: f"F.cosine_similarity({x}, {like(s)}, {d}, 0.1)",
        lambda: f"torch.fft.{pick(['fft', 'rfft', 'ifft'])}({x}, dim={d})",
    ]


def products(w, x):
    s, d, n, k = x.shape, x.dim, x.length, x.kind
    pick, between, new, like, same = w.rng.choice, w.rng.randint, w.new, w.like, w.same
    last = s[-1] if s else 1
    return [
        lambda: f"{x} @ {same([last, between(1, 5)], k)}",
        lambda: f"{same([between(1, 4), s[-2] if len(s) > 1 else last], k)} @ {x}",
        lambda: f"{x} @ {x}.mT",
        lambda: f"{x} @ {same([last], k)}",
        lambda: (lambda m: f"F.linear({x}, {new([m, last])}, {new([m])})")(between(1, 5)),
        lambda: (lambda m: f"{x} @ {new([last, m])} + {new([m])}")(between(1, 5)),
        lambda: (lambda m: f"F.linear({x}, {new([m, last])}, {new([m])}).relu()")(between(1, 5)),
        lambda: (
            f"torch.addmm({like([s[0], 3])}, {x}, {new([last, 3])}, beta={pick([0, 1, 0.5])}, "
            f"alpha={pick([1, 2])})"
        ),
        lambda: f"torch.baddbmm({like([*s[:2], 2])}, {x}, {new([s[0], last, 2])}, beta={pick([0, 1, 0.5])})",
        lambda: f"torch.tensordot({x}, {new([n, 2])}, ([{d}], [0]))",
        lambda: f"torch.einsum('...i,...j->ij', {x}, {same(s, k)})",
        lambda: f"checkpoint(lambda p, q: (p @ q).tanh() @ q.mT, {x}, {new([last, 3])}, use_reentrant=False)",
        lambda: f"torch.linalg.inv({x} @ {x}.mT + 3 * torch.eye({s[-2]}))",
    ]


def windows(w, x):
    s = x.shape
    pick, between, new = w.rng.choice, w.rng.randint, w.new
    return [
        lambda: convolution(w, x),
        lambda: convolution(w, x),
        lambda: convolution(w, x),
        lambda: (
            f"F.{pick(['max', 'avg'])}_pool{len(s) - 2}d({x}, {between(2, 3)}, {between(1, 2)}, "
            f"{between(0, 1)}, ceil_mode={x.flag})"
        ),
        lambda: f"F.adaptive_{pick(['max', 'avg'])}_pool{len(s) - 2}d({x}, {between(1, 5)})",
        lambda: (
            f"F.interpolate({x}, size={[between(1, 8) for _ in s[2:]]}, "
            f"mode={pick(['nearest', 'area', ['linear', 'bilinear', 'trilinear'][len(s) - 3]])!r})"
        ),
        lambda: (
            f"F.batch_norm({x}, {new([s[1]])}.detach(), {new([s[1]])}.detach().abs_(), {new([s[1]])}, "
            f"{new([s[1]])}, {x.flag}, 0.3, 0.1)"
        ),
        lambda: f"F.group_norm({x}, {x.divisor(s[1])}, {new([s[1]])}, {new([s[1]])}, 0.1)",
        lambda: f"F.instance_norm({x}, eps=0.1)",
        lambda: f"F.unfold({x}, 2, padding={between(0, 1)}, stride={between(1, 2)})",
        lambda: f"F.pixel_{pick(['shuffle', 'unshuffle'])}({x}, 2)",
        lambda: attention(w, x),
        lambda: attention(w, x),
    ]


def draws(w, x):
    s, d = x.shape, x.dim
    pick = w.rng.choice
    return [
        lambda: f"F.dropout({x}, 0.3)",
        lambda: f"torch.{pick(['rand_like', 'randn_like'])}({x})",
        lambda: f"torch.randint_like({x}, 7)",
        lambda: f"torch.bernoulli({x}.detach().sigmoid())",
        lambda: f"torch.normal({x}.detach(), 1.0)",
        lambda: f"torch.multinomial({x}.detach().softmax(-1), 2, {x.flag})",
        lambda: f"F.{pick(['dropout1d', 'dropout2d', 'alpha_dropout'])}({x}, 0.3, True)",
        lambda: f"F.gumbel_softmax({x}, dim={d})",
        lambda: f"{x} + torch.randn({s})",
    ]
