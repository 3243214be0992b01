"""A parallelized model among the other tools of a training script."""

import copy

import pytest
import torch
import torch.distributed as dist
from tiny import NET_PLANS, Net, assert_equal, on_meta, transformer, wholes

import shardwright as sw
from support import assert_same, strict


def pair(mesh, name="LlamaForCausalLM", inputs=None, **changes):
    reference = transformer(name, **changes).to(mesh.device_type)
    model = sw.parallelize(copy.deepcopy(reference), mesh, reference.tp_plan, inputs=inputs)
    return model, reference, torch.randint(1, 67, (4, 6), device=mesh.device_type)


def assert_same_gradients(model, reference, tolerance=None):
    for (name, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None), name
        if want.grad is not None:
            assert_same(got.grad, want.grad, name, tolerance)


@pytest.mark.mesh((3,), (2, 2))
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Qwen3ForCausalLM", "Phi3ForCausalLM"])
def test_a_models_own_tp_plan(mesh, name):
    model, reference, ids = pair(mesh, name, tie_word_embeddings=True)
    layer, others = model.model.layers[1], "R," * (mesh.ndim - 1)
    assert sw.placements(model.lm_head.weight) == others + "S0"
    assert sw.placements(layer.mlp.down_proj.weight) == others + "S1"
    assert sw.placements(layer.input_layernorm.weight) == others + "R"
    losses = [candidate(ids, labels=ids).loss for candidate in (model, reference)]
    assert_same(*losses)
    torch.autograd.backward(losses)
    assert_same_gradients(model, reference)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("inputs", ["S0,R", {"input_ids": "S0,R"}])
def test_each_data_parallel_rank_brings_its_own_prompts(mesh, inputs):
    reference = transformer().eval().to(mesh.device_type)
    plan = {name: f"F0,{style}" for name, style in reference.tp_plan.items()}
    model = copy.deepcopy(sw.parallelize(copy.deepcopy(reference), mesh, plan, inputs=inputs))
    assert sw.placements(model.model.layers[0].mlp.down_proj.weight) == "F0,S1"
    prompts = torch.randint(1, 67, (4, 3), device=mesh.device_type)
    own = prompts.chunk(2)[mesh.get_coordinate()[0]]
    for sample in (False, True):
        torch.manual_seed(1)
        got = model.generate(own, attention_mask=torch.ones_like(own), max_new_tokens=3, do_sample=sample)
        torch.manual_seed(1)
        assert_same(got, reference.generate(prompts, max_new_tokens=3, do_sample=sample))


def test_a_split_vocabulary_keeps_a_split_sequence(mesh):
    reference, ids, seen = transformer().to(mesh.device_type), torch.randint(67, (2, 8)), []
    plan = {"*.embed_tokens.weight": "S0", "*.up_proj.*": "S0", "*.gate_proj.*": "S0", "*.down_proj.*": "S1"}
    model = sw.parallelize(copy.deepcopy(reference), mesh, plan, inputs="S1")
    model.model.norm.register_forward_hook(lambda _, __, output: seen.append(sw.placements(output)))
    own = ids[sw.local_slices(ids.shape, mesh, "S1")]
    assert_same(model(own).logits, reference(ids.to(mesh.device_type)).logits)
    assert seen == ["S1"]


def test_different_prompts_for_one_replica_are_refused(mesh):
    model, _, ids = pair(mesh)
    model(ids)
    with pytest.raises(ValueError, match="input_ids differs between ranks"):
        model.generate(ids.roll(dist.get_rank()), max_new_tokens=1)


def test_styles_follow_the_kind_of_layer_and_mix_with_placements(mesh):
    plan = {
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "RowWise",
        "wte": "rowwise",
        "*.c_attn.weight": "S1/3",
    }
    model = sw.parallelize(transformer("GPT2LMHeadModel"), mesh, plan).transformer
    layers = (model.h[0].mlp.c_fc, model.h[0].mlp.c_proj, model.wte, model.h[0].attn.c_attn)
    found = [[sw.placements(p) for p in layer.parameters()] for layer in layers]
    assert found == [["S1", "S0"], ["S0", "R"], ["S0"], ["S1/3", "R"]]
    with pytest.raises(ValueError, match=r"'columnwise' .* one of colwise"):
        sw.parallelize(Net(), mesh, {"qkv": "columnwise"})
    with pytest.raises(ValueError, match="matches no module"):
        sw.parallelize(Net(), mesh, transformer().tp_plan)


@pytest.mark.mesh((3,))
def test_autocast(mesh):
    model, reference, ids = pair(mesh)
    with torch.autocast(mesh.device_type, torch.bfloat16):
        outputs = [candidate(ids, labels=ids) for candidate in (model, reference)]
    assert outputs[0].logits.dtype == torch.bfloat16
    assert_same(outputs[0].loss, outputs[1].loss, tolerance=1e-2)
    torch.autograd.backward([output.loss for output in outputs])
    assert_same_gradients(model, reference, 5e-2)


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_skips_the_step_on_all(mesh, fused):
    model, reference, ids = pair(mesh)
    for candidate in (model, reference):
        optimizer = torch.optim.AdamW(candidate.parameters(), 1e-2, eps=1e-3, fused=fused)
        scaler = torch.amp.GradScaler(mesh.device_type, 1024.0)
        for overflows in (False, True, False):
            optimizer.zero_grad()
            scaler.scale(candidate(ids, labels=ids).loss).backward()
            if overflows and (candidate is reference or dist.get_rank() == 1):
                sw.local(candidate.lm_head.weight.grad)[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
    torch.testing.assert_close(wholes(model), wholes(reference), rtol=1e-3, atol=1e-4)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("adapters_first", [False, True])
def test_lora(mesh, tmp_path, adapters_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=2, target_modules=["up_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(model, config)

    base = transformer().to(mesh.device_type)
    reference, ids = adapted(copy.deepcopy(base)), torch.randint(1, 67, (4, 6), device=mesh.device_type)
    if adapters_first:
        model = sw.parallelize(adapted(base), mesh, base.tp_plan, inputs="S0,R")
        assert sw.placements(base.model.layers[0].mlp.up_proj.lora_B["default"].weight) == "R,S0"
    else:
        model = adapted(sw.parallelize(base, mesh, base.tp_plan, inputs="S0,R"))
    own = ids.chunk(2)[mesh.get_coordinate()[0]]
    losses = [model(input_ids=own, labels=own).loss, reference(input_ids=ids, labels=ids).loss]
    assert_same(*losses)
    torch.autograd.backward(losses)
    assert_same_gradients(model, reference)
    model.save_pretrained(tmp_path, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    saved = peft.load_peft_weights(str(tmp_path), str(ids.device))
    assert_equal(saved, peft.get_peft_model_state_dict(reference))
    torch.testing.assert_close(wholes(model.merge_and_unload()), wholes(reference.merge_and_unload()))


@pytest.mark.mesh((3,))
def test_a_models_own_save_pretrained(mesh, tmp_path):
    model, reference, _ = pair(mesh, tie_word_embeddings=True)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert "lm_head" not in (tmp_path / "model.safetensors.index.json").read_text()
    assert_equal(wholes(type(model).from_pretrained(tmp_path)), wholes(reference))
    with pytest.raises(sw.CheckpointError, match="has no values yet"):
        on_meta(mesh).save_pretrained(tmp_path)


def test_a_models_own_save_pretrained_warns_of_replicas_that_differ(mesh, tmp_path):
    model = sw.parallelize(transformer(), mesh)
    sw.local(model.model.norm.weight.data).add_(dist.get_rank() * 2**-10)
    with pytest.warns(UserWarning, match=r"first replica of.*model\.norm\.weight"):
        model.save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path).model.norm.weight.eq(1).all()


def test_to_empty_keeps_rebuilt_buffers_and_fills_nothing(mesh):
    model = on_meta(mesh).to_empty(device=mesh.device_type)
    assert_equal(wholes(model.model.rotary_emb), wholes(transformer().model.rotary_emb))
    with pytest.raises(RuntimeError, match="nothing has filled"):
        model(torch.ones(1, 2, dtype=torch.int64, device=mesh.device_type))


def test_adapters_from_different_seeds_take_the_first_ranks_values(mesh):
    peft = pytest.importorskip("peft")
    model, reference, ids = pair(mesh)
    model(ids)
    outputs = []
    for base, seed in ((reference, 0), (model, dist.get_rank())):
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))
        outputs.append(sw.full(adapted(input_ids=ids).logits))
    torch.testing.assert_close(*outputs)


def test_the_profiler_shows_a_collectives_cause(mesh):
    x = sw.shard(torch.ones(4, 4, device=mesh.device_type), mesh, "S0")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        x.sum()
    assert "shardwright: all_reduce over tp for aten::sum" in [event.name for event in profile.events()]


def test_a_copy_is_independent_and_a_cast_keeps_the_layouts(mesh):
    strict()
    model, reference, ids = pair(mesh)
    with sw.traffic() as log:
        twin = copy.deepcopy(model).to(torch.float64)
    assert not log
    model.lm_head.weight.data.zero_()
    assert [sw.placements(p) for p in twin.parameters()] == [sw.placements(p) for p in model.parameters()]
    assert_same(twin(ids).logits, reference.double()(ids).logits, tolerance=1e-6)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("placements", ["S0,S1", "S0,S0", "R,P", "S1/3,R", "F0,S0"])
def test_to_and_from_dtensor(mesh, placements):
    whole = torch.randn(5, 6, device=mesh.device_type, requires_grad=True)
    converted = sw.to_dtensor(sw.shard(whole, mesh, placements))
    assert_same(converted.full_tensor(), whole)
    back = sw.from_dtensor(converted * 2)
    assert_same(back.clone(), whole * 2)
    back.square().sum().backward()
    assert_same(whole.grad, 8 * whole)


def test_ddp_and_fsdp_are_refused(mesh):
    from torch.distributed import fsdp

    for wrap in (
        torch.nn.parallel.DistributedDataParallel,
        torch.nn.DataParallel,
        fsdp.FullyShardedDataParallel,
        lambda model: fsdp.fully_shard(model, mesh=mesh),
    ):
        with pytest.raises(RuntimeError, match=r"parallelized already.*data-parallel axis"):
            wrap(sw.parallelize(Net(), mesh, NET_PLANS[0]))
    ordinary = fsdp.fully_shard(torch.nn.Linear(4, 4, device=mesh.device_type), mesh=mesh)
    assert ordinary.weight.to_local().shape == (2, 4)
    for wrapped in (ordinary, torch.nn.parallel.DistributedDataParallel(Net().to(mesh.device_type))):
        with pytest.raises(RuntimeError, match="needs the model without it"):
            sw.parallelize(wrapped, mesh)
