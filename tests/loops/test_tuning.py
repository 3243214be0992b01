"""What fine-tuning does to a model keeps its split: adapters, prompts, new tokens, and loading by name."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from loops.rigs import assert_same_weights
from tiny import on_first_rank, transformer

import shardwright as sw
from support import assert_same, strict

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")


def pair(mesh, plan, inputs="S0", adapt=None, **changes):
    single = transformer(**changes).to(mesh.device_type)
    models = [
        single,
        sw.parallelize(copy.deepcopy(single), mesh, single.tp_plan if plan == "tp" else plan, inputs),
    ]
    for k, model in enumerate(models if adapt else ()):
        torch.manual_seed(1 + k * dist.get_rank())  # The first rank's adapters count.
        models[k] = peft.get_peft_model(model, copy.deepcopy(adapt))
    torch.manual_seed(2)
    ids = torch.randint(1, 67, (4, 6), device=mesh.device_type)
    return *models, ids, ids[sw.local_slices(ids.shape, mesh, inputs or "R")]


def lora():
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)


def train(model, ids, passes=1):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    for _ in range(passes):
        model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def test_late_adapters_are_summed_once_a_step_and_one_rank_may_save_them(mesh, tmp_path):
    single, model, ids, own = pair(mesh, {}, adapt=lora())
    with sw.traffic() as log:
        train(model, own, passes=3)
    train(single, ids, passes=3)
    assert_same_weights(model, single)
    assert sum(each.kind == "all_reduce" and each.bytes > 64 for each in log) == 1
    on_first_rank(lambda: model.save_pretrained(tmp_path))
    assert os.path.exists(tmp_path / "adapter_model.safetensors")


@pytest.mark.parametrize(("plan", "inputs"), [({"*": "F0"}, "S0"), ("tp", None)])
def test_adapters_are_exported_and_merged(mesh, tmp_path, plan, inputs):
    single, model, ids, own = pair(mesh, plan, inputs, lora())
    train(single, ids), train(model, own)
    for _ in range(2):
        sw.save_pretrained(model, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["README.md", "adapter_config.json", "adapter_model.safetensors"]
    torch.manual_seed(0)
    opened = peft.PeftModel.from_pretrained(transformer().to(mesh.device_type), tmp_path)
    assert_same(opened(ids).logits, single(ids).logits)
    before = sw.placements(model.base_model.model.model.layers[0].mlp.down_proj.weight)
    merged = model.merge_and_unload()
    assert sw.placements(merged.model.layers[0].mlp.down_proj.weight) == before != "R"
    assert_same(merged(own).logits, single(ids).logits)


def test_merging_keeps_embeddings_tied(mesh):
    single = transformer(tie_word_embeddings=True).to(mesh.device_type)
    model = peft.get_peft_model(sw.parallelize(copy.deepcopy(single), mesh, {"*": "F0"}), lora())
    merged, ids = model.merge_and_unload(), torch.randint(67, (2, 5), device=mesh.device_type)
    assert merged.config.tie_word_embeddings and merged.lm_head.weight is merged.model.embed_tokens.weight
    assert merged(ids).logits.isfinite().all()


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_a_learned_prompt_trains_and_generates_on_a_split_batch(mesh, kind):
    single, model, ids, own = pair(
        mesh, {}, adapt=getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    train(single, ids), train(model, own)
    assert_same_weights(model, single)
    assert sw.placements(model(input_ids=own).logits) == "S0"
    got, want = (
        each.generate(input_ids=rows, attention_mask=torch.ones_like(rows), max_new_tokens=2)
        for each, rows in ((model, own), (single, ids))
    )
    assert_same(got, want)


@pytest.mark.parametrize(("plan", "inputs", "tied"), [({"*": "F0"}, "S0", False), ("tp", None, True)])
@pytest.mark.parametrize("by_mean", [False, True])
def test_added_tokens_keep_the_tables_split(mesh, plan, inputs, tied, by_mean):
    single, model, ids, own = pair(mesh, plan, inputs, tie_word_embeddings=tied)
    before = sw.placements(model.lm_head.weight)
    for each in (single, model):
        torch.manual_seed(3)
        each.resize_token_embeddings(72, mean_resizing=by_mean)
    assert sw.placements(model.lm_head.weight) == sw.placements(model.model.embed_tokens.weight) == before
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    train(single, ids + 5), train(model, own + 5)
    assert_same_weights(model, single)


@pytest.mark.cpu_only
@pytest.mark.parametrize("nested", [False, True])
def test_4_bit_weights_leave_the_batch_split(mesh, tmp_path, nested):
    pytest.importorskip("bitsandbytes")
    sw.save_pretrained(transformer(hidden_size=192, intermediate_size=64, initializer_range=0.02), tmp_path)
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=nested)
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=bits, device_map="cpu"
        )
        for _ in range(2)
    ]
    sw.parallelize(models[1], mesh, inputs="S0")
    ids = torch.randint(1, 67, (4, 6))
    strict()
    for k, rows in enumerate((ids, ids.chunk(2)[dist.get_rank()])):
        torch.manual_seed(1)
        models[k] = peft.get_peft_model(models[k], lora()).train()
        train(models[k], rows)
    assert_same_weights(models[1], models[0])


def test_saved_activations_go_to_the_host_as_shards(mesh):
    single, model, ids, own = pair(mesh, {})
    logs = []
    for hooks in (torch.autograd.graph.save_on_cpu(pin_memory=True), torch.enable_grad()):
        with sw.traffic() as log, hooks:
            train(model, own)
        logs.append(log.bytes)
        train(single, ids)
    assert logs[0] <= logs[1]
    assert_same_weights(model, single)


@pytest.mark.mesh((2, 2))
def test_a_model_by_name_gets_the_plan_that_fits(mesh, tmp_path):
    single = transformer(tie_word_embeddings=True, eos_token_id=5).to(mesh.device_type)
    single.generation_config.max_new_tokens = 2
    sw.save_pretrained(single, tmp_path)
    ids = torch.randint(1, 67, (4, 6), device=mesh.device_type)
    own, weights = ids.chunk(2)[mesh.get_coordinate()[0]], sum(p.nbytes for p in single.parameters())
    for memory, words in ((None, "R,S1"), (3 * weights, "F0,S1"), (weights // 2, "F0,S1")):
        model = sw.from_pretrained(tmp_path, mesh, memory=memory)
        assert sw.placements(model.model.layers[0].mlp.down_proj.weight) == words
        assert_same(model(own).logits, single(ids).logits)
    assert_same(model.generate(own), single.generate(ids))

    kind = transformers.AutoModelForSequenceClassification
    with pytest.raises(sw.CheckpointError, match=r"nothing for score\.weight.*keep="):
        sw.from_pretrained(tmp_path, mesh, {}, model_class=kind)
    options = {"config": {"num_labels": 3}, "keep": ["score.*"], "dtype": torch.bfloat16}
    classifier = sw.from_pretrained(tmp_path, mesh, {"*": "F0,F0"}, model_class=kind, **options)
    logits = classifier(ids).logits
    assert (logits.shape, logits.dtype, bool(logits.isfinite().all())) == ((4, 3), torch.bfloat16, True)
    with pytest.raises(sw.CheckpointError, match="absent"):
        sw.from_pretrained(tmp_path / "absent", mesh)
