"""Unmodified transformers models, trained for two steps beside one device."""

import copy
import fnmatch

import pytest
import torch

import shardwright as sw
from support import assert_same, cases, private_shard, strict


def step(model, inputs, optimizer, seed):
    torch.manual_seed(seed)
    optimizer.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss, norm


def build(name, config, mesh):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    return kind(kind.config_class(**config)).train().to(mesh.device_type)


def train_both(reference, plan, inputs, sharded, mesh):
    model = sw.parallelize(copy.deepcopy(reference), mesh, plan)
    optimizers = [torch.optim.AdamW(m.parameters(), 1e-3, eps=1e-4) for m in (reference, model)]
    for seed in range(2):
        want_loss, want_norm = step(reference, inputs, optimizers[0], seed)
        with sw.traffic() as log:
            loss, norm = step(model, sharded, optimizers[1], seed)
        assert_same(loss, want_loss, "loss")
        assert_same(norm, want_norm, "gradient norm", 5e-3)
    state = model.state_dict()
    for name, value in reference.state_dict().items():
        assert_same(state[name], value, name, 3e-4)
    return log


@cases("models")
def test_training_matches_one_device(mesh, case):
    strict()
    # In CUDA's attention kernels, split heads draw masks of their own.
    splits_heads = mesh.device_type == "cuda" and "attn_pdrop" in case["config"] and case["plan"]
    reference = build(case["model"], case["config"] | ({"attn_pdrop": 0} if splits_heads else {}), mesh)
    # The plans spell some names in several ways, for several versions of transformers.
    names = [name for name, _ in reference.named_parameters()]
    plan = {glob: placements for glob, placements in case["plan"].items() if fnmatch.filter(names, glob)}
    inputs, sharded = {}, {}
    for name, spec in case["inputs"].items():
        values = (
            torch.randint(1, spec["high"], spec["shape"]) if "high" in spec else torch.randn(spec["shape"])
        )
        inputs[name] = values.to(mesh.device_type)
        sharded[name] = private_shard(inputs[name], mesh, ",".join(spec["placements"]))
    log = train_both(reference, plan, inputs, sharded, mesh)
    if mesh.device_type == "cpu":
        assert 0 < log.bytes <= 1.05 * case["step_bytes"] + 1024, log


@pytest.mark.mesh((2,), (3,))
@pytest.mark.parametrize("tokens", ["R", "S0"])
def test_split_experts_never_move(mesh, tokens):
    strict()
    config = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 512, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4, "use_cache": False}
    reference = build("MixtralForCausalLM", config, mesh)
    ids = torch.randint(32, (3, 4), device=mesh.device_type)
    inputs = {"input_ids": ids, "labels": ids}
    sharded = {name: sw.shard(ids, mesh, tokens) for name in inputs}
    log = train_both(reference, {"*.experts.*": "S0"}, inputs, sharded, mesh)
    # Each token goes to two experts. Its gate, up and hidden gradient are summed once, as are its result and
    # its own gradient. Split tokens travel twice more, and the other parameters' gradients are summed.
    routed, dense = (
        2 * ids.numel(),
        sum(p.numel() for n, p in reference.named_parameters() if "experts" not in n),
    )
    summed = routed * (3 * 512 + 2 * 16) + (routed * 2 * 16 + dense if tokens == "S0" else 0)
    ring_share = 2 * (mesh.size() - 1) / mesh.size()
    assert 0 < log.bytes <= ring_share * 4 * summed + (256 if mesh.device_type == "cpu" else 4096), log


def test_generation_matches_one_device(mesh):
    config = {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    reference = build("GPT2LMHeadModel", config, mesh).eval()
    plan = {"*.c_attn.weight": "S1/3", "*.c_attn.bias": "S0/3", "*.c_proj.weight": "S0", "*.wte.weight": "S0"}
    model = sw.parallelize(copy.deepcopy(reference), mesh, plan)
    prompt = torch.randint(1, 64, (2, 5), device=mesh.device_type)
    for options in ({}, {"do_sample": True}, {"num_beams": 2}):
        results = []
        for candidate in (model, reference):
            torch.manual_seed(3)
            with torch.inference_mode():
                results.append(candidate.generate(prompt, max_new_tokens=4, pad_token_id=0, **options))
        assert_same(*results, str(options))
