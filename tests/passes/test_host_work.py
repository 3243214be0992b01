"""What stays inside a compiled model although it needs the host or a rank's own piece."""

import copy
import warnings

import pytest
import torch
from compiled import MLP_PLAN, graphs_of_torch_compile
from tiny import transformer
from torch import nn

import shardwright as sw
from support import assert_same, strict


def by_rows(rows):
    return rows.softmax(1)


def by_columns(rows):
    """Gives the whole tensor's shape, but other values."""
    return rows.softmax(0)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Mapping(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.up, self.down, self.kind, self.scale = nn.Linear(6, 16), nn.Linear(16, 6), kind, 1.0
        self.register_buffer("shift", torch.randn(16))
        self.register_buffer("calls", torch.zeros(()))

    def function(self, rows):
        if self.kind in ("captures", "aliases"):
            return rows + self.shift
        if self.kind == "draws":
            return nn.functional.dropout(rows)
        if self.kind == "branches":
            return rows * 1 if len(rows) == 5 else rows.view(len(rows), -1) * self.scale
        if self.kind == "sums":
            return (rows + self.shift).sum(0, keepdim=True)
        if self.kind == "reads values":
            return rows * rows.detach().abs().max().tolist()
        if self.kind == "fails whole":
            return rows.view(2, 16).exp()
        return Doubling.apply(by_rows(rows)) * self.scale

    def forward(self, x):
        mapped = sw.local_map(by_rows, ["S0"], "S0") if self.kind == "made inside" else self.mapped
        if self.kind == "called after a break":
            mapped = sw.local_map(by_columns, ["S0"], "S0")
            torch._dynamo.graph_break()
        if self.kind == "defined inside":
            mapped = sw.local_map(lambda rows: rows.softmax(0), ["S0"], "S0")
        self.calls += 1
        if self.kind != "aliases":
            return self.down(mapped(self.up(x)))
        h = 2 * self.up(x)
        part, other = h[:, :8], mapped(h * 1)
        h.add_(other)
        return self.down(torch.cat([part, part], 1))


def mapping_pair(mesh, kind, compiler=sw.compile, **options):
    """The eager model gives each shard its own numbers too, so it is the reference."""
    models = [first := Mapping(kind), copy.deepcopy(first)]
    for model in models:
        model.mapped = sw.local_map(model.function, ["S0"], "S0")
        sw.parallelize(model, mesh, MLP_PLAN)
    return models[0], compiler(models[1], **options)


def assert_steps_alike(eager, compiled, x):
    found = []
    for model in (eager, compiled):
        torch.manual_seed(3)
        model.zero_grad()
        (y := model(x)).square().sum().backward()
        found.append([y, model.up.weight.grad, torch.rand(2), model.calls])
    for want, got in zip(*found, strict=True):
        assert_same(got, sw.full(want))


@pytest.mark.parametrize("kind", ["plain", "made inside", "captures", "draws", "branches"])
def test_local_map_stays_in_the_graph(mesh, kind):
    eager, compiled = mapping_pair(mesh, kind, fullgraph=True)
    for _ in range(5):
        assert_steps_alike(eager, compiled, torch.randn(5, 6))
        eager.shift = compiled.shift = torch.randn_like(eager.shift)
    graphs = sw.graphs(compiled)
    assert len(graphs) == (1 if kind in ("plain", "made inside") else 2)
    assert ("softmax" in graphs[0]) == (len(graphs) == 1)
    eager.scale = compiled.scale = 3.0
    for rows in (5, 7, 8):
        assert_steps_alike(eager, compiled, torch.randn(rows, 6))


def test_views_follow_a_write_across_the_pieces(mesh):
    eager, compiled = mapping_pair(mesh, "aliases", fullgraph=True)
    for _ in range(6):
        assert_steps_alike(eager, compiled, x := torch.randn(4, 6))
        with torch.no_grad():
            assert_same(compiled(x), sw.full(eager(x)))


def test_splits_propagate_in_a_graph_with_work_on_the_host(mesh):
    model = Mapping("captures")
    model.mapped = sw.local_map(model.function, ["S0"], "S0")
    sw.compile(sw.parallelize(model, mesh, {"up.weight": "S0"}), fullgraph=True)(torch.randn(4, 6))
    assert sw.placements(model.up.bias) == "S0"


@pytest.mark.parametrize("kind", ["sums", "fails whole"])
def test_a_function_that_suits_only_shards_ends_the_graph(mesh, kind):
    eager, compiled = mapping_pair(mesh, kind)
    with pytest.warns(match="runs eagerly"):
        assert_steps_alike(eager, compiled, torch.randn(4, 6))
    assert_steps_alike(eager, compiled, torch.randn(4, 6))
    assert len(sw.graphs(compiled)) >= 2


@pytest.mark.parametrize("kind", ["plain", "made inside", "draws"])
def test_local_map_stays_in_the_graph_of_torch_compile(mesh, kind):
    with graphs_of_torch_compile() as graphs:
        eager, compiled = mapping_pair(mesh, kind, torch.compile)
        for rows, count in ((5, 1), (5, 1), (7, 2), (8, 2)):
            assert_steps_alike(eager, compiled, torch.randn(rows, 6))
            assert [graph.count("linear(") for graph in graphs] == [2] * count


@pytest.mark.parametrize(
    "kind", ["sums", "fails whole", "reads values", "called after a break", "defined inside"]
)
def test_torch_compile_runs_on_the_shards_what_it_cannot_hold(mesh, kind):
    with graphs_of_torch_compile():
        eager, compiled = mapping_pair(mesh, kind, torch.compile)
        for _ in range(2):
            assert_steps_alike(eager, compiled, torch.randn(4, 6))


def test_a_mixture_is_one_graph_of_torch_compile(mesh):
    strict()
    one = transformer("MixtralForCausalLM", num_local_experts=4, use_cache=False).to(mesh.device_type)
    model = sw.parallelize(copy.deepcopy(one), mesh, {"*.experts.*": "S0"}, inputs="S0")
    ids = torch.randint(1, 67, (4, 24), device=mesh.device_type)
    own = ids[sw.local_slices(ids.shape, mesh, "S0")]
    one(ids, labels=ids).loss.backward()
    with graphs_of_torch_compile() as graphs:
        torch.compile(model)(own, labels=own).loss.backward()
    for ours, theirs in zip(model.parameters(), one.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)
    assert len(graphs) == 1


@pytest.mark.parametrize("plan", [{}, {"*.experts.*": "S0"}], ids=["whole", "split"])
def test_a_compiled_mixture_routes_as_an_eager_one_does(mesh, plan):
    strict()
    one = transformer("MixtralForCausalLM", num_local_experts=4, use_cache=False).to(mesh.device_type)
    eager, other = (sw.parallelize(copy.deepcopy(one), mesh, plan, inputs="S0") for _ in range(2))
    compiled = sw.compile(other, fullgraph=True)
    for _ in range(6):
        ids, logs = torch.randint(1, 67, (4, 24), device=mesh.device_type), []
        own = ids[sw.local_slices(ids.shape, mesh, "S0")]
        for model, rows in ((one, ids), (eager, own), (compiled, own)):
            model.zero_grad()
            with sw.traffic() as log, warnings.catch_warnings():
                warnings.filterwarnings("error", ".*shardwright")
                model(rows, labels=rows).loss.backward()
            logs.append(sum(event.bytes for event in log))
        for ours, theirs in zip(compiled.parameters(), one.parameters(), strict=True):
            assert_same(ours.grad, theirs.grad)
    assert logs[2] <= 1.05 * logs[1], logs
    assert len(sw.graphs(compiled)) >= 3
