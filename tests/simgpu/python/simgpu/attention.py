"""The fused attention kernels, with the results that they have on a GPU.

Tensors are [batch, head, sequence, feature]. PyTorch's own code chooses among the kernels and, except for
cuDNN's, checks their arguments: see dry_runs.py.
"""

import functools
import math

import torch

from .draws import philox, reserve
from .routing import substitute


class Attention:
    def __init__(self, query, key, value, bias, dropout, numbers, diagonal, scale):
        """`diagonal` is that of the causal mask, or None. `numbers` draws dropout's, given a shape."""
        self.shares = query.size(1) // key.size(1)
        self.scale = query.size(3) ** -0.5 if scale is None else scale
        self.query = query.float()
        self.key, self.value = (t.float().repeat_interleave(self.shares, 1) for t in (key, value))
        self.scores = self.query @ self.key.mT * self.scale + (0 if bias is None else bias.float())
        if diagonal is not None:
            self.scores.masked_fill_(
                torch.ones(self.scores.shape[2:], dtype=torch.bool).triu(diagonal + 1), -math.inf
            )
        self.kept = 1
        if dropout > 0:
            self.kept = (numbers(*self.scores.shape) > dropout).float() / max(1 - dropout, 1e-30)

    def weights(self, logsumexp):
        return (self.scores - logsumexp[..., None]).exp()

    def forward(self):
        logsumexp = self.scores.logsumexp(3)
        logsumexp.masked_fill_(logsumexp == -math.inf, 0)
        return self.weights(logsumexp) * self.kept @ self.value, logsumexp

    def backward(self, gradient, out, logsumexp):
        """Like the kernels, this trusts the saved result and log-sum-exp."""
        gradient, weights = gradient.float(), self.weights(logsumexp)
        of_scores = weights * (gradient @ self.value.mT * self.kept - (gradient * out).sum(3, keepdim=True))
        shared = (of_scores.mT @ self.query * self.scale, (weights * self.kept).mT @ gradient)
        return (
            of_scores @ self.key * self.scale,
            *(t.unflatten(1, (-1, self.shares)).sum(2) for t in shared),
            of_scores,
        )


#: How far apart flash attention puts the generator offsets of two heads.
FLASH_WORDS = 32


def draw_state(dropout, words):
    seed, offset = reserve(None, math.ceil(words / 4) * 4) if dropout > 0 else (0, 0)
    return seed % 2**63, offset


def count_scores(query, key):
    return query.shape[:3].numel() * key.size(2)


def numbers_by_head(seed, offset, batch, heads, rows, columns):
    """Flash attention gives each head an offset, and spreads its scores over Philox's subsequences."""
    numbers = torch.empty(batch * heads, rows * columns, dtype=torch.float32)
    for k, head in enumerate(numbers):
        head.copy_(philox(seed, offset + k * FLASH_WORDS, 1, math.ceil(len(head) / 4)).flatten()[: len(head)])
    return numbers.view(batch, heads, rows, columns)


def numbers_by_score(seed, offset, *shape):
    """Efficient attention gives each score an offset of its own, in one subsequence."""
    count = math.prod(shape)
    return philox(seed, offset, math.ceil(count / 4), 1).flatten()[:count].view(shape)


def laid_out_like(like, values):
    order = [*sorted(range(3), key=lambda d: -like.stride(d) or -math.inf), 3]
    return torch.empty_permuted(values.shape, order, dtype=like.dtype).copy_(values)


def sequence_first(like, values):
    return torch.empty_permuted(values.shape, (0, 2, 1, 3), dtype=like.dtype).copy_(values)


def flash(query, key, value, dropout, state, causal, scale):
    numbers = functools.partial(numbers_by_head, *state)
    diagonal = key.size(2) - query.size(2) if causal else None
    return Attention(query, key, value, None, dropout, numbers, diagonal, scale)


@substitute("_scaled_dot_product_flash_attention")
def flash_forward(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    state = draw_state(dropout, query.shape[:2].numel() * FLASH_WORDS)
    out, logsumexp = flash(query, key, value, dropout, state, causal, scale).forward()
    saved = torch.tensor(state, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return (
        laid_out_like(query, out),
        logsumexp.contiguous(),
        None,
        None,
        query.size(2),
        key.size(2),
        *saved,
        query.new_empty(0),
    )


@substitute("_scaled_dot_product_flash_attention_backward")
def flash_backward(gradient, query, key, value, out, logsumexp, *rest, scale=None):
    *_, dropout, causal, state, _ = rest
    gradients = flash(query, key, value, dropout, state.tolist(), causal, scale).backward(
        gradient, out, logsumexp
    )
    return tuple(map(laid_out_like, (query, key, value), gradients))


def top_left(query, key, value, bias, dropout, state, causal, scale):
    numbers = functools.partial(numbers_by_score, *state)
    return Attention(query, key, value, bias, dropout, numbers, 0 if causal else None, scale)


@substitute("_scaled_dot_product_efficient_attention")
def efficient_forward(query, key, value, bias, saves, dropout=0.0, causal=False, *, scale=None):
    state = draw_state(dropout, count_scores(query, key))
    out, logsumexp = top_left(query, key, value, bias, dropout, state, causal, scale).forward()
    padded = torch.constant_pad_nd(logsumexp, (0, -query.size(2) % 32), math.inf)
    return (
        sequence_first(query, out),
        padded[..., : None if saves else 0].contiguous(),
        *map(torch.tensor, state),
    )


@substitute("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    gradient,
    query,
    key,
    value,
    bias,
    out,
    logsumexp,
    seed,
    offset,
    dropout,
    wanted,
    causal=False,
    *,
    scale=None,
):
    if out.size(2) > 1 and out.stride(2) != out.size(1) * out.size(3):
        raise RuntimeError("efficient attention's backward would misread a result with these strides")
    attention = top_left(query, key, value, bias, dropout, (int(seed) % 2**63, int(offset)), causal, scale)
    *gradients, of_bias = attention.backward(gradient, out, logsumexp[..., : query.size(2)])
    padded = torch.constant_pad_nd(of_bias.to(query.dtype), (0, -key.size(2) % 16))
    return *(sequence_first(query, t) for t in gradients), padded[
        ..., : key.size(2)
    ] if bias is not None and wanted[3] else None


def cudnn(query, key, value, *rest):
    if query.itemsize != 2 or any(t.stride(3) != 1 for t in (query, key, value)):
        raise RuntimeError("cuDNN attention needs fp16 or bf16, and a contiguous last dimension")
    if key.size(2) == 1:
        raise RuntimeError("cuDNN attention does not take one key")
    return top_left(query, key, value, *rest)


@substitute("_scaled_dot_product_cudnn_attention")
def cudnn_forward(query, key, value, bias, saves, dropout=0.0, causal=False, debug=False, *, scale=None):
    state = draw_state(dropout, count_scores(query, key))
    out, logsumexp = cudnn(query, key, value, bias, dropout, state, causal, scale).forward()
    saved = logsumexp[..., None].contiguous() if saves else None
    return (
        laid_out_like(query, out),
        saved,
        None,
        None,
        query.size(2),
        key.size(2),
        *map(torch.tensor, state),
        None,
    )


@substitute("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(gradient, query, key, value, out, logsumexp, seed, offset, bias, *rest, scale=None):
    *_, dropout, causal = rest
    if query.size(2) == 1:
        raise RuntimeError("some releases of cuDNN have no backward for one query")
    attention = cudnn(query, key, value, bias, dropout, (int(seed), int(offset)), causal, scale)
    return tuple(
        map(laid_out_like, (query, key, value), attention.backward(gradient, out, logsumexp[..., 0]))
    )
