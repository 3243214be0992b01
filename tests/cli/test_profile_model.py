import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from shardwright_cli import sources
from shardwright_cli.messages import Refusal
from shardwright_cli.model import profile_subject

TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 500,
    "max_position_embeddings": 32,
    "rms_norm_eps": 1e-5,
    "attention_dropout": 0.0,
    "tie_word_embeddings": True,
}

OWN_MODEL = """
import torch
from torch import nn

def build():
    layers = [nn.TransformerEncoderLayer(32, 4, width, batch_first=True) for width in (64, 64, 256, 64)]
    return nn.Sequential(nn.Embedding(50, 32), *layers, nn.Linear(32, 50)), torch.zeros(2, 16).long()
"""


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.calls = nn.Linear(16, width), nn.Linear(width, 16), 0

    def forward(self, x):
        self.calls += 1
        return x + self.down(self.up(x).relu())


class EagerAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)


def profiled(module, *inputs, device="none", precision="fp32"):
    return profile_subject(sources.Subject("own", module, inputs, {}), "own.py", device, precision, samples=2)


def from_config(fields, device="none", precision="fp32"):
    subject = sources.from_config("config.json", fields, fields["model_type"], None)
    return profile_subject(subject, "config.json", device, precision, samples=1), subject.module


def parts(model):
    return [model["embedding"], *(model["types"][kind] for kind in model["layers"]), model["head"]]


def parameters(model):
    return sum(part["parameters"] for part in parts(model)) - model["tied_parameters"]


def matmul_flops(model):
    return sum(
        2 * m["rows"] * m["inner"] * m["columns"] * m["count"] for p in parts(model) for m in p["matmuls"]
    )


@pytest.mark.parametrize("device", ["none", "cpu"])
@pytest.mark.parametrize("batch", [1, 3])
def test_figures_are_per_sample_and_per_type(device, batch):
    model = profiled(nn.Sequential(*map(Block, (32, 32, 64, 32))), torch.randn(batch, 5, 16), device=device)
    assert model["layers"] == [0, 0, 1, 0]
    wide = model["types"][1]
    assert wide["parameters"] == 2 * 16 * 64 + 64 + 16
    assert wide["saved"] == {"whole": 5 * 16 * 4, "split": 5 * 64 * 4}
    assert (wide["input_bytes"], wide["forward_sums"], wide["backward_sums"]) == (5 * 16 * 4, 1, 1)
    assert ("forward_seconds" in wide) == (device == "cpu")


@pytest.mark.parametrize("seed", range(5))
def test_a_random_convolutional_net_has_torchs_flops_and_parameters(seed):
    torch.manual_seed(seed)
    widths = [4, *(4 * torch.randint(1, 4, (4,))).tolist()]
    stages = [
        nn.Sequential(
            nn.Conv2d(a, b, 3, 1 + seed % 2, 1, groups=1 + a // 8), nn.BatchNorm2d(b), nn.ReLU(inplace=True)
        )
        for a, b in itertools.pairwise(widths)
    ]
    net = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 7))
    images, before = torch.randn(2, 4, 32, 32), copy.deepcopy(net.state_dict())
    model = profiled(net, images, device="cpu")
    torch.testing.assert_close(net.state_dict(), before)
    with FlopCounterMode(display=False) as counter:
        net(images)
    assert matmul_flops(model) == counter.get_total_flops() / 2
    assert parameters(model) == sum(p.numel() for p in net.parameters())
    assert (len(model["layers"]), model["sequence"]) == (4, 1)


def test_only_one_layer_of_a_type_is_timed():
    blocks = [Block(32) for _ in range(4)]
    model = profiled(nn.Sequential(*blocks), torch.randn(8, 16), device="cpu")
    assert [block.calls for block in blocks] == [3 * 3, 0, 0, 0]
    assert [reading["samples"] for reading in model["types"][0]["backward_seconds"]] == [8, 4, 2]


def test_attention_written_out_is_recognised_with_its_scores_apart():
    layer = profiled(nn.Sequential(EagerAttention(), EagerAttention()), torch.randn(3, 100, 16))["types"][0]
    shape = {"heads": 2, "kv_heads": 2, "head_size": 8, "queries": 100, "keys": 100}
    assert layer["attentions"] == [shape | {"density": 1, "fused": False}]
    assert len(layer["matmuls"]) == 1
    assert layer["saved"]["split"] == 100 * 48 * 4


def test_a_product_sums_a_split_input_however_narrow():
    adapters = [nn.Sequential(Block(2), Block(2)) for _ in range(2)]
    layer = profiled(nn.Sequential(*adapters), torch.randn(3, 5, 16))["types"][0]
    assert (layer["forward_sums"], layer["backward_sums"]) == (2, 2)
    assert layer["saved"] == {"whole": 2 * 5 * 16 * 4, "split": 2 * 5 * 2 * 4}


def test_layers_that_read_their_values_are_profiled_on_shared_weights():
    class Gated(Block):
        def forward(self, x):
            return super().forward(x) if self.up(x).isfinite().all() else x

    with torch.device("meta"):
        net = nn.Sequential(*(Gated(32) for _ in range(3)))
    model = profiled(net, torch.randn(2, 16), device="cpu")
    assert model["layers"] == [0, 0, 0] and matmul_flops(model) == 3 * 3 * 2 * 16 * 32
    assert parameters(model) == sum(p.numel() for p in net.parameters())


def test_layers_that_forward_does_not_call_are_refused():
    class Bypass(nn.Sequential):
        def forward(self, x):
            return self[1].forward(self[0].forward(x))

    with pytest.raises(Refusal, match="calls none of the model's layers"):
        profiled(Bypass(Block(4), Block(4)), torch.randn(2, 16))


def test_autocasts_copies_of_weights_are_not_activations():
    model = profiled(nn.Sequential(Block(4096), Block(4096)), torch.randn(1, 16), precision="amp_bf16")
    assert model["types"][0]["saved"] == {"whole": 16 * 2, "split": 4096 * 2}


def test_a_module_that_reads_its_values_needs_a_device():
    class Picky(nn.Linear):
        def forward(self, x):
            return y if (y := super().forward(x)).isfinite().all() else x

    with pytest.raises(Refusal, match="use --device cpu"):
        profiled(Picky(4, 4), torch.ones(2, 4))
    assert matmul_flops(profiled(Picky(4, 4), torch.ones(2, 4), device="cpu")) == 32


@pytest.mark.parametrize(
    "fields",
    [
        TINY,
        TINY | {"model_type": "mixtral", "num_local_experts": 4},
        {"model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 16},
        {
            "model_type": "bart",
            "d_model": 32,
            "encoder_layers": 2,
            "decoder_layers": 2,
            "encoder_layerdrop": 0.5,
        },
        {"model_type": "vit", "num_hidden_layers": 2},
    ],
    ids=lambda fields: fields["model_type"],
)
def test_a_config_has_all_its_parameters_counted_once(fields):
    model, module = from_config(fields, precision="bf16")
    assert parameters(model) == sum(p.numel() for p in module.parameters())
    assert all(layer["attentions"] for layer in model["types"])


def test_shapes_give_the_memory_that_a_real_pass_saves():
    derived, measured = (from_config(TINY, device)[0] for device in ("none", "cpu"))
    assert derived["layers"] == measured["layers"] == [0, 0, 0]
    for key in ("saved", "attentions", "matmuls"):
        assert derived["types"][0][key] == measured["types"][0][key]
    assert (derived["types"][0]["forward_sums"], derived["types"][0]["backward_sums"]) == (2, 2)


def test_a_traced_config_plans_as_the_config_itself_does(shell, config):
    shell.write(
        "config.json", {key.upper(): value for key, value in config.items()} | {"Attention_Dropout": 0.0}
    )
    assert "6.74B parameters, 32 layers" in shell.run("profile", "model", "config.json", "--device", "none")
    cluster = ("--gpu", "A100", "--gpus", 8, "--batch", 64)
    traced, derived = (
        shell.json("search", name, *cluster)["throughput"] for name in ("model.json", "config.json")
    )
    assert 0.8 < traced / derived < 1  # transformers fuses fewer operators than the formulas assume


def test_a_users_module_is_measured_and_planned(shell):
    (shell.folder / "own.py").write_text(OWN_MODEL)
    report = shell.run(
        "profile", "model", "own.py:build", "--device", "cpu", "--precision", "fp32", "--samples", 2
    )
    assert "4 layers of 2 types, sequence 16" in report and "from shapes" not in report
    assert shell.read("model.json")["layers"] == [0, 0, 1, 0]
    plan = shell.json("search", "model.json", "--gpu", "A100", "--gpus", 2, "--batch", 4)["plan"]
    assert sum(run["count"] for run in plan["layers"]) == 4


def test_bad_sources_say_what_to_give(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own.py").write_text("def build(): return 3")
    for source, words in (
        ("own.py:build", "returns .module, inputs."),
        ("absent.py:build", "runs by itself"),
    ):
        with pytest.raises(Refusal, match=words):
            sources.from_function(f"{tmp_path}/{source}")
    with pytest.raises(Refusal, match=r"config\.json: key 'model_type' is 'novel'"):
        from_config({"model_type": "novel"})


@pytest.mark.gpu
def test_a_config_is_measured_on_a_gpu():
    model, _ = from_config(TINY, "cuda", "bf16")
    assert model["layers"] == [0, 0, 0] and model["types"][0]["attentions"][0]["fused"]
    assert all(part["backward_seconds"][0]["seconds"] > 0 for part in parts(model))
