"""Small models for the tests of jobs, and their plans on a mesh of one axis."""

import pytest
import torch
from torch import nn

import shardwright as sw

GPT2_PLAN = {
    "*.c_attn.weight": "S1/3",
    "*.c_attn.bias": "S0/3",
    "*.c_proj.weight": "S0",
    "*wte.weight": "S0",
}
NET_PLANS = [
    {"embed.weight": "S0", "qkv.*": "S0/3", "out.weight": "S1"},
    {"embed.weight": "S1", "qkv.weight": "F0", "out.weight": "S0", "gain": "S0"},
]


class Net(nn.Module):
    """It has ties, a grouped layer, dropout, buffers of both kinds, and first values of its own making."""

    def __init__(self, width=10):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.gain = nn.Parameter(torch.randn(width))
        self.norm = nn.BatchNorm1d(width)
        self.out = nn.Linear(width, width)
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("ramp", torch.linspace(1, 2, width), persistent=False)
        nn.init.trunc_normal_(self.out.weight, std=0.3)

    def forward(self, ids):
        q, k, v = self.qkv(self.embed(ids) * self.ramp).chunk(3, -1)
        hidden = nn.functional.dropout(self.norm(q * k.sigmoid() + v) * self.gain, 0.2, self.training)
        return nn.functional.cross_entropy(self.head(self.out(hidden)), ids)


def transformer(name="LlamaForCausalLM", **changes):
    kind = getattr(pytest.importorskip("transformers"), name)
    config = {"vocab_size": 67, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 6}
    config |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    if "GPT2" not in name:
        config |= {"intermediate_size": 20, "num_key_value_heads": 3}
    return kind(kind.config_class(**config | changes))


def on_meta(mesh, name="LlamaForCausalLM", **changes):
    with torch.device("meta"):
        model = transformer(name, **changes)
    return sw.parallelize(model, mesh, GPT2_PLAN if "GPT2" in name else model.tp_plan)


def wholes(model):
    return {
        name: sw.full(t.detach()).cpu().clone()
        for name, t in [*model.named_parameters(), *model.named_buffers()]
    }


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def on_first_rank(work):
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        work()
    torch.distributed.barrier()
