"""sw.compile on what people run: shapes that vary, generation, blocks and adapters."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from compiled import MLP, MLP_PLAN, pair, same_step
from torch import nn

import shardwright as sw
from shardwright._compile import function
from support import assert_same

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:.*(runs eagerly|has no sharding rule)")


def llama(mesh, **more):
    sizes = {"vocab_size": 41, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.3, "pad_token_id": 0, "eos_token_id": None}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | more)).to(mesh.device_type)


def test_a_shape_is_recorded_only_once_it_comes_often(mesh):
    reference, compiled = pair(MLP(), mesh, MLP_PLAN, fullgraph=True)

    def graphs_after(*sizes):
        for rows in sizes:
            x = torch.randn(rows, 6, device=mesh.device_type)
            same_step(reference, compiled, x, placements="S0", mesh=mesh)
        return len(sw.graphs(compiled))

    assert graphs_after(*range(2, 30)) == 2
    assert sw.graphs(compiled)[1].startswith("# for any shape")
    assert graphs_after(7) == 2
    assert graphs_after(7, 7) == 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(function, "MAX_VARIANTS", 1)
        kept = sw.graphs(compiled)
        assert graphs_after(9, 9, 9) == 3 and sw.graphs(compiled) == kept
        patch.setattr(function, "IDLE_CALLS", 2)
        assert graphs_after(9) == 3 and sw.graphs(compiled) != kept


@pytest.mark.parametrize(("by_heads", "key_heads"), [(True, 6), (True, 3), (False, 6)])
def test_generation_runs_from_a_few_graphs(mesh, by_heads, key_heads):
    one = llama(mesh, num_attention_heads=6, num_key_value_heads=key_heads, hidden_size=48).eval()
    plan = (one.tp_plan,) if by_heads else ({}, "S0")
    model = sw.compile(sw.parallelize(copy.deepcopy(one), mesh, *plan))
    for length, options in ((5, {}), (9, {"do_sample": True}), (3, {}), (6, {"num_beams": 2})):
        prompts = torch.randint(1, 41, (2, length), device=mesh.device_type)
        own = prompts if by_heads else prompts.chunk(2)[dist.get_rank()]
        tokens = []
        for candidate, given in ((one, prompts), (model, own)):
            torch.manual_seed(length)
            tokens.append(sw.full(candidate.generate(given, max_new_tokens=6, **options)))
        assert torch.equal(*tokens)
        if length == 3:
            assert 2 <= len(sw.graphs(model)) <= 4
            (decoding,) = [text for text in sw.graphs(model)[1:] if "any shape" not in text]
            # A rank's part of the cache, which has room for 64 tokens.
            caches = set(re.findall(r"^input .*\[(\d),(\d),64,8\]", decoding, re.MULTILINE))
            heads = (key_heads + 1 - dist.get_rank()) // 2
            assert caches == {("2", str(heads)) if by_heads else ("1", "6")}
            assert "aten::clone" not in decoding.partition("index_copy_")[2].partition("attention")[0]


class Grouped(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.query, self.keys = form, nn.Linear(6, 48), nn.Linear(6, 16)

    def forward(self, x, mask):
        queries = x[:, : 2 if self.form == "two tokens" else 1]
        query = self.query(queries).unflatten(2, (6, 8)).transpose(1, 2)
        keys = self.keys(x).unflatten(2, (2, 8)).transpose(1, 2).clone()
        repeated = keys[:, :, None].expand(3, 2, 3, 5, 8).reshape(3, 6, 5, 8)
        if self.form == "overwritten":
            keys.zero_()
        return F.scaled_dot_product_attention(query, repeated, repeated, mask, scale=0.7)


@pytest.mark.parametrize("form", ["one token", "two tokens", "overwritten", "a mask for each head"])
def test_one_token_attends_without_copies_of_grouped_keys(mesh, form):
    reference, compiled = pair(Grouped(form), mesh, {"*": "S0"}, fullgraph=True)
    x = torch.randn(3, 5, 6, device=mesh.device_type)
    same_step(reference, compiled, x, torch.randn(3, 6 if "head" in form else 1, 1, 5, device=x.device))
    assert ("[3,1,3,5,8]" in sw.graphs(compiled)[0]) == (form != "one token")


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.9, "temperature": 0.1},
        {"top_k": 50, "top_p": 0.5, "repetition_penalty": 1.2},
        {"min_p": 0.9},
    ],
    ids=str,
)
def test_sampling_keeps_the_vocabulary_split(mesh, options):
    one = llama(mesh, vocab_size=50000).eval()
    model = sw.parallelize(copy.deepcopy(one), mesh, one.tp_plan)
    prompts, tokens = torch.randint(1, 41, (1, 5), device=mesh.device_type), []
    for candidate in (one, model):
        torch.manual_seed(1)
        with sw.traffic() as log:
            found = candidate.generate(prompts, max_new_tokens=3, do_sample=True, **{"top_k": 0, **options})
        tokens.append(sw.full(found))
    assert torch.equal(*tokens)
    assert log.bytes < 50000


@pytest.mark.mesh((2,), (2, 2))
@pytest.mark.parametrize("share", [0.05, 0.5, 0.93])
def test_top_p_drops_what_a_stable_sort_would(mesh, share):
    scores = (3 * torch.randn(4, 5000, device=mesh.device_type)).bfloat16().float()
    scores[1], scores[2, 50:], scores[3] = scores[1].round(), -torch.inf, -scores[3].abs()
    ordered, places = scores.sort(stable=True)
    dropped = ordered.softmax(1).double().cumsum(1) <= 1 - share
    dropped[:, -1] = False
    got = transformers.TopPLogitsWarper(share)(
        None, sw.shard(scores, mesh, "S1" if mesh.ndim == 1 else "S0,S1")
    )
    assert sw.full(got).equal(scores.masked_fill(dropped.scatter(1, places, dropped), -torch.inf))


@pytest.mark.parametrize("masked", [True, False])
def test_prompts_of_unlike_length_are_padded_in_front(mesh, masked):
    one = llama(mesh).eval()
    prompts = [torch.randint(1, 41, (1, length), device=mesh.device_type) for length in (6, 3)]
    want = torch.cat([one.generate(prompt, max_new_tokens=4)[:, -4:] for prompt in prompts])
    model = sw.parallelize(one, mesh, inputs={"input_ids": "S0"}, pad={"input_ids": 7})
    own = prompts[dist.get_rank()]
    mask = {"attention_mask": torch.ones_like(own)} if masked else {}
    got = sw.full(model.generate(own, max_new_tokens=4, **mask))
    assert torch.equal(got[:, -4:], want) and got[1, :3].tolist() == [7] * 3


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("part", ["blocks", "checkpointed blocks", "adapters"])
def test_blocks_and_adapters_compile_whole(mesh, part):
    one = llama(mesh, use_cache=False).train()
    model = sw.parallelize(copy.deepcopy(one), mesh, {"*": "F0"}, "S0")
    if part == "adapters":
        peft, adapted = pytest.importorskip("peft"), []
        for base in (one, model):
            torch.manual_seed(1)
            config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
            adapted.append(peft.get_peft_model(base, config))
        one, model = adapted[0], (compiled := sw.compile(adapted[1], fullgraph=True))
    else:
        if part != "blocks":
            model.gradient_checkpointing_enable()
        model.model.layers[0] = compiled = sw.compile(model.model.layers[0], fullgraph=True)
    for _ in range(2):
        ids = torch.randint(1, 41, (4, 5), device=mesh.device_type)
        own = ids.chunk(2)[dist.get_rank()]
        one(input_ids=ids, labels=ids).loss.backward()
        model(input_ids=own, labels=own).loss.backward()
    for got, want in zip(model.parameters(), one.parameters(), strict=True):
        if want.requires_grad:
            assert_same(got.grad, want.grad)
    assert len(sw.graphs(compiled)) == 1


def test_a_rank_makes_only_its_rows_of_a_mask(mesh):
    one = llama(mesh, use_cache=False)
    model = sw.compile(sw.parallelize(copy.deepcopy(one), mesh, inputs="S1"), fullgraph=True)
    ids = torch.randint(1, 41, (1, 256), device=mesh.device_type)
    mask = torch.arange(256, device=mesh.device_type)[None] < 200
    own, rows = (tensor.chunk(2, 1)[dist.get_rank()] for tensor in (ids, mask))
    assert_same(model(own, rows, labels=own).loss, one(ids, mask, labels=ids).loss)
    assert "128,256]" in sw.graphs(model)[0] and "256,256]" not in sw.graphs(model)[0]


class Scaled(MLP):
    def __init__(self):
        super().__init__()
        self.factor = 1.0
        self.register_buffer("shift", torch.zeros(16))

    def forward(self, x):
        return self.down(self.up(x) * self.factor + self.shift)


@pytest.mark.parametrize("what", ["number", "plain tensor"])
def test_a_compiled_model_compares_what_it_reads(mesh, what):
    model, x = sw.compile(sw.parallelize(Scaled(), mesh, MLP_PLAN), fullgraph=True), torch.ones(2, 6)
    for _ in range(3):
        model(x)
    if what == "number":
        model.factor = 2.0 + dist.get_rank()
    else:
        model.shift.fill_(1 + dist.get_rank())
    with pytest.raises(RuntimeError, match=f"a {what} that .* differs between ranks"):
        model(x)


def test_torch_compile_calls_the_model_itself_as_it_is_now(mesh):
    model, x, seen = sw.parallelize(MLP(), mesh, MLP_PLAN), torch.ones(2, 6), []
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    model.register_forward_hook(lambda module, *_: seen.append(module))
    before, forward = compiled(x), model.forward
    model.forward = lambda x: forward(x) + 1
    assert_same(compiled(x), sw.full(before) + 1)
    assert seen == [model] * 2 and not hasattr(compiled.forward, "__func__")
