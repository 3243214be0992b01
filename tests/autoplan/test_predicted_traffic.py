"""A plan's predicted traffic is what the busiest rank logs, and its arithmetic follows the rules' factors."""

import pytest
import torch
import torch.distributed as dist
from tiny import transformer
from torch import nn

import shardwright as sw
from support import cases, program_of


def assert_predicted(model, mesh, args=(), kwargs=None, **options):
    model.to(mesh.device_type)
    plan = sw.plan(model, mesh, args, kwargs=kwargs, **options)
    sw.parallelize(model, mesh, plan)
    for _ in range(2):
        model.zero_grad()
        with sw.traffic() as log:
            output = model(*args, **kwargs or {})
            loss = getattr(output, "loss", output)
            if loss.requires_grad:
                loss.backward()
            for parameter in model.parameters():
                if parameter.grad is not None:
                    sw.reshard(parameter.grad, sw.placements(parameter))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(1)  # as an update does, this outdates the gathered copies
    busiest = torch.tensor(log.bytes, device=mesh.device_type)
    dist.all_reduce(busiest, dist.ReduceOp.MAX)
    assert plan.predicted.traffic_bytes == pytest.approx(int(busiest), rel=0.02), f"{options}\n{log}"
    return plan


class Program(nn.Module):
    """A traffic case as a model, whose parameters make the program's operands."""

    def __init__(self, case):
        super().__init__()
        self.operands = nn.ParameterList()
        for spec in case["inputs"]:
            shape, dtype = spec["shape"], getattr(torch, spec["dtype"])
            values = torch.randint(spec["high"], shape) if "high" in spec else torch.randn(shape, dtype=dtype)
            self.operands.append(nn.Parameter(values, case["grad"] and values.is_floating_point()))
        self.program = program_of(case)

    def forward(self, one):
        results = self.program(*(operand * 1 for operand in self.operands))
        first = results[0] if isinstance(results, tuple) else results
        return (first * first).sum() * one


@cases("traffic")
def test_programs(mesh, case):
    pinned = {f"operands.{k}": ",".join(spec["placements"]) for k, spec in enumerate(case["inputs"])}
    one = torch.ones((), device=mesh.device_type)
    assert_predicted(Program(case), mesh, (one,), pinned=pinned, recompute=False)


def tensor_parallel(front=""):
    columns = dict.fromkeys(("*.[qkv]_proj.weight", "*.gate_proj.weight", "*.up_proj.weight"), front + "S0")
    return columns | dict.fromkeys(("*.o_proj.weight", "*.down_proj.weight"), front + "S1")


def text(mesh, rows=4):
    return dict.fromkeys(("input_ids", "labels"), torch.randint(1, 64, (rows, 32), device=mesh.device_type))


SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "use_cache": False}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.mesh((4,), (2, 2))
def test_llama(mesh):
    front = "F0," * (mesh.ndim - 1)
    batch = front.replace("F", "S")
    settings = (
        ("S0", {"*": front + "R"}, False),
        ("S0", {"*": front + "F0"}, False),
        ("S0", {"*": front + "F0"}, True),
        ("S1", {"*": front + "R"}, False),
        ("R", tensor_parallel(front) | {"*": front + "R"}, False),
        ("S1", tensor_parallel(front) | {"*": front + "R"}, False),
    )
    for inputs, pinned, keeps in settings if mesh.ndim == 1 else settings[1::2]:
        model = transformer(**SIZES, num_hidden_layers=4)
        if mesh.device_type == "cuda" and torch.__version__ < "2.12":
            model.bfloat16()  # There, grouped keys have no fused kernel in float32.
        options = {"inputs": batch + inputs, "pinned": pinned, "keep_gathered": keeps, "recompute": False}
        assert_predicted(model, mesh, kwargs=text(mesh), **options)


def mixtral(chosen=2):
    sizes = SIZES | {"intermediate_size": 512, "num_local_experts": 8, "num_experts_per_tok": chosen}
    model = transformer("MixtralForCausalLM", **sizes)
    # Without data, torch 2.11 multiplies groups only in bfloat16.
    return model.bfloat16() if torch.__version__ < "2.12" else model


def test_mixtral(mesh):
    for inputs, experts in (("R", "S0"), ("S0", "S0"), ("S0", "F0"), ("S0", "R")):
        pinned = {"*.experts.*": experts, "*": "R"}
        # The planner expects even routing, which is certain only if each token chooses all experts.
        model = mixtral(8 if inputs == experts else 2)
        assert_predicted(model, mesh, kwargs=text(mesh), inputs=inputs, pinned=pinned, recompute=False)


@pytest.mark.cpu_only
def test_experts_are_split_when_they_do_not_fit_and_the_network_is_slow(mesh):
    model = mixtral()
    limit = 0.6 * sum(parameter.nbytes for parameter in model.parameters())
    plan = assert_predicted(model, mesh, kwargs=text(mesh), parameter_memory=limit, recompute=False)
    assert {plan[name][0] for name in plan if ".experts." in name} == {"S"}


@pytest.mark.mesh((2,), (3,))
def test_resnet(mesh):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=5)
    batch = {"pixel_values": torch.randn(6, 3, 96, 64), "labels": torch.randint(5, (6,))}
    batch = {name: tensor.to(mesh.device_type) for name, tensor in batch.items()}
    for images, labels, parameters in (("S0", "S0", "R"), ("S0", "S0", "F0"), ("S2", "R", "R")):
        options = {"inputs": {"pixel_values": images, "labels": labels}, "pinned": {"*": parameters}}
        model = transformers.ResNetForImageClassification(config)
        assert_predicted(model, mesh, kwargs=batch, **options, keep_gathered=False, recompute=False)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its nonzero runs without data, so nothing is guessed")
def test_a_price_that_is_a_guess_is_announced():
    class Positive(nn.Linear):
        def forward(self, x):
            return super().forward(x)[x > 0].sum()

    with pytest.warns(UserWarning) as caught:
        sw.plan(Positive(4, 4), sw.virtual_mesh(x=2), torch.randn(8, 4), inputs="S0")
    assert any("cannot follow index on split tensors" in str(warning.message) for warning in caught)


def test_a_product_costs_the_same_under_any_name():
    with torch.library._scoped_library("priced", "FRAGMENT") as library:
        library.define("project(Tensor x, Tensor weight) -> Tensor")
        library.impl("project", nn.functional.linear, "CompositeExplicitAutograd")
        sw.register_rule("priced::project", "... k, n k -> ... n", reduces="k")

        class Wide(nn.Linear):
            def forward(self, x):
                return self.product(x, self.weight)

        seconds = []
        for product in (nn.functional.linear, torch.ops.shardwright.fused_linear, torch.ops.priced.project):
            model, x = Wide(8192, 8192, bias=False, device="meta"), torch.empty(4096, 8192, device="meta")
            model.product = product
            with torch.no_grad():
                seconds.append(sw.plan(model, 1, x, hardware="A100").predicted.step_seconds)
    assert seconds == pytest.approx([seconds[0]] * 3, rel=0.02)
    assert seconds[0] > 2 * 4096 * 8192 * 8192 / 312e12
