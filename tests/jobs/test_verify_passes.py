"""sw.verify raises no false alarm."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from plans import ConvNet, Transformer, tensor_parallel, tokens
from tiny import GPT2_PLAN, NET_PLANS, Net, transformer
from torch import nn

import shardwright as sw
from shardwright._compat.torch_private import script_module


def passes(model, *args, **kwargs):
    report = sw.verify(model, *args, **kwargs)
    assert report.ok and report.first is None and report.rows, report
    return report


def compared(report):
    """The modules that were compared in both directions."""
    return {row.module for row in report.rows if row.forward and row.backward}


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


@pytest.mark.parametrize("precision", ["float16", "autocast", "tf32"])
def test_precisions(mesh, precision):
    """The keys' bias has no gradient but rounding errors."""
    torch.manual_seed(0)
    model = Transformer(depth=1, dropout=0.1).to(
        getattr(torch, precision) if "float" in precision else torch.float32
    )
    model.blocks[0].out.register_forward_hook(lambda _, __, y: y - y.mean((0, 1)))
    sw.parallelize(model, mesh, tensor_parallel())
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    try:
        with torch.autocast(mesh.device_type, enabled=precision == "autocast"):
            report = passes(model, *tokens())
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert compared(report) == {name for name, _ in model.named_modules()} - {"blocks"}


@pytest.mark.mesh((3,))
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.cpu_only
def test_ties_dropout_and_statistics_on_ranks_that_are_seeded_apart(mesh, mode):
    torch.manual_seed(0)
    model, ids = sw.parallelize(Net(), mesh, NET_PLANS[1]), torch.randint(11, (7,))
    model.gain.requires_grad_(False)
    torch.manual_seed(dist.get_rank())
    with mode():
        assert bool(compared(passes(model, ids))) == (mode is contextlib.nullcontext)
        passes(model.eval(), ids)


@pytest.mark.mesh((2, 2))
@pytest.mark.cpu_only
def test_uneven_padded_batches_and_narrow_messages(mesh):
    torch.manual_seed(0)
    narrow = {"reduce_dtype": torch.bfloat16, "gather_dtype": torch.bfloat16}
    model = sw.parallelize(
        Transformer(depth=1), mesh, tensor_parallel("F0,") | {"*": "F0,R"}, "S0,R", 0, **narrow
    )
    torch.manual_seed(row := mesh.get_local_rank(0))
    passes(model, *tokens(1 + 2 * row, 8 - 3 * row))


@pytest.mark.cpu_only
def test_split_sequences_and_images(mesh):
    torch.manual_seed(0)
    passes(sw.parallelize(Transformer(depth=1), mesh, {"*": "F0"}, "S1"), *tokens(2, 4))
    model = sw.parallelize(ConvNet(), mesh, inputs={"images": "S2"})
    passes(model, torch.randn(2, 3, 4, 6), torch.randint(5, (2,)))


@pytest.mark.filterwarnings("ignore:.*no sharding rule")
def test_writes_in_place_and_modules_that_are_called_twice(mesh):
    def forward(self, x):
        seen = []
        y = self.linear(x)
        self.relu(y)
        self.shift(y.view(2, 3, 8), seen)
        y = self.linear(y)
        y += seen[0].flatten(0, 1)
        y = self.attention(y, y, y, need_weights=False)[0] @ self.linear.weight
        return {
            "rows": self.lstm(sw.reshard(y, "S0"))[0].softmax(-1),
            "best": y.argmax(-1),
            "count": len(seen),
        }

    torch.manual_seed(0)
    shift = Lambda(lambda self, y, seen: seen.append(y.clone().add_(self.b)), b=nn.Parameter(torch.randn(8)))
    parts = {"linear": nn.Linear(8, 8), "relu": nn.ReLU(True), "lstm": nn.LSTM(8, 4), "shift": shift}
    model = Lambda(forward, attention=nn.MultiheadAttention(8, 2, dropout=0.2), **parts)
    sw.parallelize(model, mesh, {"linear.*": "S0"})
    x = torch.randn(6, 8, requires_grad=True)
    report = passes(model, x)
    assert compared(report) == {"", "attention", *parts} and x.grad is None
    assert bool(report.unchecked) == (mesh.device_type == "cuda")


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.cpu_only
def test_values_that_are_not_finite(mesh, value):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4), nn.LayerNorm(4))
    x = torch.randn(3, 4)
    x[1, 2] = value
    passes(sw.parallelize(model, mesh, {"0.*": "S0", "2.weight": "S1"}), x)


@pytest.mark.cpu_only
def test_a_local_map_that_has_no_meaning_on_one_device_is_named(mesh):
    def swap(rows, gain):
        arrived, counts = sw.all_to_all(rows, [1, 1], mesh, "tp")
        return sw.all_to_all(arrived * gain, counts, mesh, "tp")[0]

    def forward(self, x):
        x = sw.local_map(swap, ["S0", "S0"], ["S0"])(self.linear(x), self.gain)
        return sw.local_map(lambda x: x.view(2, 4).tanh(), ["S0"], ["S0"], mesh)(x)

    torch.manual_seed(0)
    model = Lambda(forward, linear=nn.Linear(4, 4), gain=nn.Parameter(torch.randn(2, 4)))
    report = passes(sw.parallelize(model, mesh, {"gain": "S0"}), torch.randn(4, 4))
    assert len(report.unchecked) == 2 and "collectives of its own" in str(report)
    assert compared(report) == {"", "linear"}


@pytest.mark.mesh((1, 2))
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.cpu_only
def test_a_pipeline_with_recomputation(mesh, dropout):
    torch.manual_seed(0)
    model = Transformer(depth=2, dropout=dropout)
    stages = {"embed.weight": "all", "norm.weight": "last", "norm.bias": "last"}
    document = {"format": "shardwright-model-plan", "version": 1, "inputs": []}
    document["mesh"] = [{"name": "dp", "size": 1}, {"name": "tp", "size": 2}]
    document |= {"pipeline_axis": "tp", "micro_batches": 2, "schedule": "1f1b"}
    document["blocks"] = [{"name": f"blocks.{k}", "stage": k, "recompute": True} for k in range(2)]
    document["parameters"] = [
        {"name": name, "shape": [*p.shape], "placements": "R"}
        | ({"stage": stages[name]} if name in stages else {})
        for name, p in model.named_parameters()
    ]
    report = passes(sw.parallelize(model, mesh, sw.Plan(document)), *tokens())
    assert any("sw.step" in text for text in report.unchecked) == bool(dropout)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*runs the batch uncut")
def test_a_planned_step_with_running_statistics_is_compared(mesh):
    torch.manual_seed(0)
    model, batch = ConvNet(), (torch.randn(4, 3, 4, 4), torch.arange(4))
    sw.parallelize(model, mesh, sw.plan(model, mesh, batch, micro_batches=2))
    assert not passes(model, *batch).unchecked


@pytest.mark.cpu_only
def test_compiled_and_scripted_parts(mesh):
    torch.manual_seed(0)
    scripted = script_module(nn.Sequential(nn.Linear(6, 4), nn.Tanh()))
    model = sw.parallelize(nn.Sequential(nn.Linear(4, 6), nn.Dropout(), scripted), mesh, {"0.*": "S0"})
    model[0] = sw.compile(model[0], fullgraph=True)
    assert compared(passes(model, torch.randn(3, 4))) == {"", "0", "1", "2"}
    assert len(sw.graphs(model[0])) == 1


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "MixtralForCausalLM"])
@pytest.mark.cpu_only
def test_transformers(mesh, name):
    torch.manual_seed(0)
    changes = (
        {"num_local_experts": 4, "intermediate_size": 32, "output_router_logits": True}
        if "Mixtral" in name
        else {}
    )
    model = transformer(name, num_hidden_layers=1, **changes).bfloat16()
    if "Llama" in name:
        model.gradient_checkpointing_enable()
    sw.parallelize(model, mesh, GPT2_PLAN if "GPT2" in name else model.tp_plan)
    ids = torch.randint(67, (2, 8))
    passes(model, ids, attention_mask=(torch.arange(8) < torch.tensor([[8], [5]])).long(), labels=ids)


@pytest.mark.cpu_only
def test_adapters_that_are_added_later(mesh):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = sw.parallelize(transformer(num_hidden_layers=1), mesh, {"*": "F0"}, inputs="S0")
    config = peft.LoraConfig(r=2, lora_dropout=0.1, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    torch.manual_seed(dist.get_rank())
    ids = torch.randint(67, (1 + dist.get_rank(), 6))
    assert any("lora_A" in name for name in compared(passes(model, input_ids=ids, labels=ids)))
