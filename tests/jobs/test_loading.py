"""Models from the meta device: initialising them, streaming safetensors in, and exporting them."""

import json
import random

import pytest
import torch
import torch.distributed as dist
from tiny import NET_PLANS, Net, assert_equal, on_first_rank, on_meta, transformer, wholes

import shardwright as sw

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.cpu_only


def blank_net(mesh, plan=NET_PLANS[0]):
    with torch.device("meta"):
        model = Net()
    return sw.parallelize(model, mesh, plan)


@pytest.mark.mesh((2,), (3,))
@pytest.mark.parametrize("name", [None, "LlamaForCausalLM", "GPT2LMHeadModel"])
def test_initialize_gives_the_single_device_values(mesh, name):
    model = on_meta(mesh, name) if name else blank_net(mesh)
    parameters = list(model.parameters())
    torch.manual_seed(5 + dist.get_rank())
    sw.initialize(model, None if name else Net)
    after = torch.rand(1)
    torch.manual_seed(5)
    assert_equal(wholes(model), wholes(transformer(name) if name else Net()))
    assert dist.get_rank() > 0 or after == torch.rand(1)
    assert all(a is b and sw.is_sharded(a) for a, b in zip(model.parameters(), parameters, strict=True))
    assert not any(map(sw.is_sharded, model.buffers()))


def test_initialize_follows_copied_layers_and_recurrent_ones(mesh):
    def build():
        encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16), 2)
        return torch.nn.Sequential(encoder, torch.nn.LSTM(8, 8)).eval()

    with torch.device("meta"):
        model = build()
    sw.initialize(sw.parallelize(model, mesh, {"*": "S0"}), build)
    torch.manual_seed(0)
    reference, x = build(), torch.randn(3, 2, 8)
    assert_equal(wholes(model), wholes(reference))
    torch.testing.assert_close(sw.full(model(x)[0]), reference(x)[0])


def test_what_is_left_unfilled_raises(mesh, tmp_path):
    model, ids = blank_net(mesh).double(), torch.arange(4)
    with pytest.raises(RuntimeError, match=r"nothing has filled gain, .* Call sw.initialize"):
        model(ids)
    with pytest.raises(sw.CheckpointError, match="has no values yet"):
        sw.save({"model": model}, tmp_path)
    with pytest.raises(ValueError, match="only the constructor of Net"):
        sw.initialize(model)
    with pytest.raises(ValueError, match="no values of the right shape for gain"):
        sw.initialize(model, lambda: Net(12))
    reference = Net().double().eval()
    model.load_state_dict(reference.state_dict())
    with pytest.raises(RuntimeError, match=r"nothing has filled ramp .*sw.meta_parameters"):
        model(ids)
    model.ramp.copy_(reference.ramp)
    torch.testing.assert_close(sw.full(model.eval()(ids)), reference(ids))


@pytest.mark.mesh((1,), (2,), (3,))
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_streamed_model_generates_the_same_fifty_tokens(mesh, tmp_path, name):
    reference = transformer(name).eval()
    on_first_rank(lambda: reference.save_pretrained(tmp_path, max_shard_size="10KB"))
    model = on_meta(mesh, name).eval()
    assert sw.load_pretrained(model, tmp_path) == []
    assert_equal(wholes(model), wholes(reference))
    prompt = torch.randint(1, 67, (1, 4))
    for sample in (False, True):
        results = []
        for candidate in (reference, model):
            torch.manual_seed(3)
            results.append(
                candidate.generate(prompt, max_new_tokens=50, do_sample=sample, return_dict_in_generate=True)
            )
        assert results[0].sequences.size(1) == 54
        assert_equal(sw.full(results[1].sequences), results[0].sequences)
        keys = results[1].past_key_values.layers[0].keys
        whole = results[0].past_key_values.layers[0].keys
        torch.testing.assert_close(sw.local(keys), whole.chunk(mesh.size(), 1)[mesh.get_rank()])


@pytest.mark.mesh((2, 2))
def test_any_stored_tensor_reaches_any_layout(mesh, tmp_path):
    chance = random.Random(0)
    # The last three are larger than what is read at a time: in all, by the row, and in one dim.
    shapes = [(), (0, 6), (6,), (6, 1, 12), (600, 1200), (6, 300_000), (600_000,)] * 3
    values = {
        f"t{k}": torch.randn(shape).to(chance.choice([torch.float32, torch.bfloat16]))
        for k, shape in enumerate(shapes)
    }
    on_first_rank(lambda: safetensors.save_file(values, tmp_path / "weights.safetensors"))
    model = torch.nn.ParameterDict(
        {key: torch.empty(value.shape, device="meta") for key, value in values.items()}
    )
    plan = {}
    for key, value in values.items():
        words = ["R", *(f"S{d}" for d in range(value.dim()))]
        grouped = [f"S{d}/3" for d in range(value.dim()) if value.size(d) > 1]
        plan[key] = [chance.choice(words + grouped), chance.choice(words)]
    sw.load_pretrained(sw.parallelize(model, mesh, plan), tmp_path)
    assert_equal(wholes(model), {key: value.float() for key, value in values.items()})


def test_renamed_keys_are_followed(mesh, tmp_path):
    def through_files(saved, name, **options):
        on_first_rank(lambda: saved.save_pretrained(tmp_path / name))
        model = on_meta(mesh, name, **options)
        sw.load_pretrained(model, tmp_path / name)
        return wholes(model)

    gpt2 = transformer("GPT2LMHeadModel")
    assert_equal(through_files(gpt2.transformer, "GPT2LMHeadModel"), wholes(gpt2))
    assert_equal(through_files(gpt2, "GPT2Model"), wholes(gpt2.transformer))
    experts = transformer("MixtralForCausalLM", num_local_experts=11)
    assert_equal(through_files(experts, "MixtralForCausalLM", num_local_experts=11), wholes(experts))

    net = Net()
    old = {key.replace("qkv", "fused"): value.clone() for key, value in net.state_dict().items()}
    on_first_rank(lambda: safetensors.save_file(old | {"stray": torch.ones(1)}, tmp_path / "net.safetensors"))
    with sw.meta_parameters():
        model = sw.parallelize(Net(), mesh, NET_PLANS[0])
    with pytest.raises(sw.CheckpointError, match=r"nothing for qkv.weight.* not used: fused.bias"):
        sw.load_pretrained(model, tmp_path / "net.safetensors")
    assert sw.load_pretrained(model, tmp_path / "net.safetensors", rename={"fused": "qkv"}) == ["stray"]
    assert_equal(wholes(model), wholes(net))


def test_a_new_head_keeps_its_first_values(mesh, tmp_path):
    body = transformer()
    on_first_rank(lambda: body.save_pretrained(tmp_path))
    model = on_meta(mesh, "LlamaForSequenceClassification")
    with pytest.raises(sw.CheckpointError, match=r"score.weight would be left without values"):
        sw.load_pretrained(model, tmp_path, keep=["score.*"])
    sw.initialize(model)
    head = wholes(model.score)
    assert sw.load_pretrained(model, tmp_path, keep=["score.*"]) == ["lm_head.weight"]
    assert_equal((wholes(model.model), wholes(model.score)), (wholes(body.model), head))


def edit_index(change):
    def edit(folder):
        path = folder / "model.safetensors.index.json"
        path.write_bytes(change(path.read_text()).encode())

    return edit


def last_file(folder):
    return max(folder.glob("*.safetensors"))


FAULTS = {
    r"-of-\d+.safetensors is truncated": lambda f: last_file(f).write_bytes(last_file(f).read_bytes()[:-1]),
    r"-of-\d+.safetensors is missing": lambda f: last_file(f).unlink(),
    "Git LFS pointer": lambda f: last_file(f).write_text("version 1\noid sha256:0\nsize 9\n"),
    "damaged header": lambda f: last_file(f).write_bytes((9999).to_bytes(8, "little") + b"[" * 9999),
    "index.json is no JSON": edit_index(lambda text: text[:-9]),
    "outside its folder": edit_index(lambda text: text.replace('"model-0', '"../model-0')),
    r"but .* gives torch.float32 \[": lambda f: transformer(intermediate_size=8).save_pretrained(f),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_file_is_named_and_changes_nothing(mesh, tmp_path, cause):
    saved, model = transformer(), transformer()
    on_first_rank(lambda: (saved.save_pretrained(tmp_path, max_shard_size="10KB"), FAULTS[cause](tmp_path)))
    before = wholes(sw.parallelize(model, mesh, model.tp_plan))
    with pytest.raises(sw.CheckpointError, match=cause):
        sw.load_pretrained(model, tmp_path)
    assert_equal(wholes(model), before)


def test_files_that_passed_through_windows(mesh, tmp_path):
    saved = transformer()

    def write():
        saved.save_pretrained(tmp_path, max_shard_size="10KB")
        edit_index(lambda text: "\ufeff" + text.replace("\n", "\r\n"))(tmp_path)
        for path in list(tmp_path.iterdir()):
            path.rename(path.with_name(path.name.upper()))

    on_first_rank(write)
    model = on_meta(mesh)
    sw.load_pretrained(model, tmp_path)
    assert_equal(wholes(model), wholes(saved))
    with pytest.raises(sw.CheckpointError, match="absent does not exist"):
        sw.load_pretrained(model, tmp_path / "absent")


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "MixtralForCausalLM"])
def test_transformers_opens_an_export(mesh, tmp_path, name):
    transformers = pytest.importorskip("transformers")
    model = on_meta(mesh, name)
    for limit in (10**9, 9000, 10**9):
        sw.initialize(model)
        sw.save_pretrained(model, tmp_path, max_file_bytes=limit)
        opened, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        assert_equal(wholes(opened), wholes(model))
        index = tmp_path / "model.safetensors.index.json"
        files = (
            set(json.loads(index.read_text())["weight_map"].values())
            if limit == 9000
            else {"model.safetensors"}
        )
        assert {path.name for path in tmp_path.glob("*.safetensors")} == files
        dist.barrier()
