"""sw.compile on Python modules and exported programs."""

import contextlib
import copy
import fnmatch
import inspect
import io
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from compiled import MLP, MLP_PLAN, forward_part, pair, same_step
from torch import nn

import shardwright as sw
from support import assert_same


def batch(mesh, *shape):
    return torch.randn(shape or (4, 6), device=mesh.device_type)


@contextlib.contextmanager
def one_warning(cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(w.message) for w in caught if "runs eagerly" in str(w.message)]
    assert len(ours) == 1 and cause in ours[0], ours


def test_the_result_is_the_same_model(mesh):
    model = sw.parallelize(MLP(), mesh, MLP_PLAN)
    compiled = sw.compile(model, fullgraph=True)
    assert isinstance(compiled, MLP) and list(compiled.state_dict()) == list(model.state_dict())
    assert all(p is q for p, q in zip(compiled.parameters(), model.parameters(), strict=True))
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    assert not compiled.eval().training and not model.training
    twin, x = copy.deepcopy(compiled), batch(mesh)
    with torch.no_grad():
        twin.down.bias.add_(1)
    assert_same(twin(x), sw.full(compiled(x=x)) + 1)
    assert len(sw.graphs(twin)) == len(sw.graphs(compiled)) == 1


def test_buffers_dropout_modes_and_new_shapes(mesh):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(0.3), nn.Linear(8, 2))
    reference, compiled = pair(model, mesh, fullgraph=True)
    for rows, training in [(5, True), (5, True), (8, True), (5, False), (5, True)]:
        reference.train(training), compiled.train(training)
        same_step(reference, compiled, batch(mesh, rows, 6), placements="S0", mesh=mesh)
    assert len(sw.graphs(compiled)) == 3
    with torch.inference_mode():
        same_step(reference.eval(), compiled.eval(), batch(mesh))


def test_transformers_model_with_keywords_and_its_output_class(mesh):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    sizes |= (
        {"attn_pdrop": 0} if mesh.device_type == "cuda" else {}
    )  # Split heads draw their own masks there.
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False)).train()
    reference, compiled = pair(model, mesh, {"*.attn.c_proj.weight": "S0", "*.wte.*": "S0"}, fullgraph=True)
    for seed in range(2):
        ids, outputs = torch.randint(32, (2, 6), device=mesh.device_type), []
        for candidate in (reference, compiled):
            torch.manual_seed(seed)
            outputs.append(candidate(input_ids=ids, labels=ids))
            outputs[-1].loss.backward()
        assert type(outputs[0]) is type(outputs[1])
        assert_same(outputs[1].logits, outputs[0].logits)
    for (name, p), q in zip(compiled.named_parameters(), reference.parameters(), strict=True):
        assert_same(p.grad, q.grad, name)
        if fnmatch.fnmatch(name, "*.c_attn.weight"):
            assert sw.placements(p) == "S1/3"


def test_one_marked_weight_lays_out_the_other(mesh):
    for plan, options, wanted in [
        ({"up.weight": "S0"}, {}, ["S0", "S0", "S1", "R"]),
        ({"down.weight": "S1", "up.bias": "R"}, {}, ["S0", "R", "S1", "R"]),
        ({"up.weight": "S0"}, {"propagate": False}, ["S0", "R", "R", "R"]),
    ]:
        reference, compiled = pair(MLP(), mesh, plan, fullgraph=True, **options)
        same_step(reference, compiled, batch(mesh))
        assert [sw.placements(p) for p in compiled.parameters()] == wanted


class Branching(MLP):
    def forward(self, x):
        y = super().forward(x)
        return y.sin() if x.sum() > 0 else y.cos()


class Masking(MLP):
    def forward(self, x):
        return super().forward(x)[x[:, 0] > 0]


@pytest.mark.parametrize("kind", ["Branching", "Masking"])
def test_what_depends_on_values_is_never_frozen(mesh, kind):
    x = batch(mesh, 5, 6)
    with one_warning("Data-dependent" if kind == "Branching" else "shape"):
        reference, compiled = pair(globals()[kind](), mesh, MLP_PLAN)
        for sign in (1, -1, 1):
            same_step(reference, compiled, sign * x)
    with pytest.raises(RuntimeError, match="cannot run as one graph"):
        sw.compile(compiled, fullgraph=True)(x)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def test_a_python_counter_counts_and_the_cache_is_bounded(mesh):
    reference, compiled = pair(Counting(6, 4), mesh)
    with one_warning("keep changing"), torch._dynamo.config.patch(recompile_limit=3):
        for _ in range(6):
            same_step(reference, compiled, batch(mesh))
    assert compiled.calls == 6 and len(sw.graphs(compiled)) <= 6


def doubled_through_numpy(piece):
    assert not sw.is_sharded(piece)
    return piece * 2 + torch.from_numpy(piece.detach().cpu().numpy().round()).to(piece.device)


def test_local_map_runs_on_the_pieces_at_every_call(mesh):
    reference, compiled = pair(MLP(sw.local_map(doubled_through_numpy, ["S1"], ["S1"])), mesh, MLP_PLAN)
    with one_warning("eagerly"):
        for _ in range(2):
            same_step(reference, compiled, 5 * batch(mesh))


class TwoHeads(MLP):
    def forward(self, x):
        y = super().forward(F.dropout(x, 0.5)).tanh()
        return y.square().mean(), y


def test_any_use_of_the_outputs_gets_the_right_gradients(mesh):
    reference, compiled = pair(TwoHeads(torch.sin), mesh, MLP_PLAN, fullgraph=True)

    def twice(model, x):
        return torch.autograd.grad(model(x)[0], x, create_graph=True)[0].square().sum()

    def retained(model, x):
        loss = model(x)[0]
        loss.backward(retain_graph=True)
        return loss

    losses = [lambda m, x: m(x)[0], lambda m, x: m(x)[1].sum(), lambda m, x: m(x)[0] + m(2 * x)[1].sum()]
    for seed, loss in enumerate([*losses, losses[1], losses[1], twice, retained]):
        x, gradients = batch(mesh), []
        for model in (reference, compiled):
            torch.manual_seed(seed)
            leaf = x.clone().requires_grad_()
            loss(model, leaf).backward()
            gradients.append([leaf.grad, *(p.grad for p in model.parameters())])
        for want, got in zip(*gradients, strict=True):
            assert_same(got, want, f"loss {seed}")

    loss, y = compiled(batch(mesh))
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_logging_traffic_again_does_not_compile_again(mesh):
    compiled = pair(MLP(), mesh, MLP_PLAN, fullgraph=True)[1]
    for _ in range(3):
        with sw.traffic():
            compiled(batch(mesh))
    assert len(sw.graphs(compiled)) == 1


def test_a_batch_norm_runs_forward_twice_before_backward(mesh):
    models, x = pair(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), mesh, fullgraph=True), batch(mesh)
    for model in models:
        (model(x).sin().sum() + model(2 * x).cos().sum()).backward()
    for want, got in zip(*(model.parameters() for model in models), strict=True):
        assert_same(got.grad, want.grad)


def test_gradients_can_be_summed_inside_the_graph(mesh):
    reference, compiled = pair(MLP(), mesh, fullgraph=True, reduce_gradients=True)
    same_step(reference, compiled, batch(mesh), placements="S0", mesh=mesh)
    compiled.zero_grad()
    loss = compiled(sw.shard(batch(mesh), mesh, "S0")).sin().sum()
    with sw.traffic() as log:
        loss.backward()
    assert len(log) == 1 and all(sw.placements(p.grad) == "R" for p in compiled.parameters())


STEPS = [
    lambda x, w: x @ w,
    lambda x, w: F.linear(x, w, w[0]),
    lambda x, w: x @ w.t() + w[:, 1],
    lambda x, w: x + w,
    lambda x, w: x * x.sum(0),
    lambda x, w: x.t().contiguous().view(3, 12).view(6, 6),
    lambda x, w: x.roll(2, 0),
    lambda x, w: x.softmax(1),
    lambda x, w: F.layer_norm(x, (6,), w[2]),
    lambda x, w: F.gelu(x @ w, approximate="tanh") @ w,
    lambda x, w: (x @ w).relu(),
    lambda x, w: x.clone().add_(w).relu_(),
    lambda x, w: torch.cat([x[4:], w[:4]]),
    lambda x, w: x - x.mean() + w.sum(),
    lambda x, w: F.dropout(x, 0.3),
    lambda x, w: x * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device),
]


@pytest.mark.mesh((2,), (2, 2), (4,))
def test_random_programs_match_one_device(mesh):
    generator = random.Random(mesh.size() + mesh.ndim)
    for trial in range(8):
        steps = generator.choices(STEPS, k=4)

        def program(x, w, steps=steps):
            for step in steps:
                x = step(x, w)
            return x

        options = {name: generator.random() < 0.7 for name, *_ in torch.ops.shardwright.passes()}
        compiled = sw.compile(program, fullgraph=True, reduce_gradients=trial % 2 == 0, **options)
        layouts = [",".join(generator.choices(["R", "S0", "S1"], k=mesh.ndim)) for _ in range(2)]
        for seed in range(2):
            plain = [batch(mesh, 6, 6).double().requires_grad_() for _ in layouts]
            sharded = [
                sw.shard(x.detach(), mesh, p).requires_grad_() for x, p in zip(plain, layouts, strict=True)
            ]
            outcomes = []
            for function, inputs in ((program, plain), (compiled, sharded)):
                torch.manual_seed(seed)
                result = function(*inputs)
                result.sin().sum().backward()
                outcomes.append([result, *(x.grad for x in inputs if x.grad is not None)])
            for want, got in zip(*outcomes, strict=True):
                assert_same(got, want, f"steps {[STEPS.index(s) for s in steps]} on {layouts}")


def test_exported_program(mesh):
    reference = nn.Sequential(MLP(), nn.BatchNorm1d(6)).to(mesh.device_type)
    program = torch.export.export(copy.deepcopy(reference), (batch(mesh),))
    sw.parallelize(program.module(), mesh, {"0.up.weight": "S0"})
    compiled = sw.compile(program, fullgraph=True)
    for _ in range(2):
        same_step(reference, compiled, batch(mesh))
    assert "shardwright::all_reduce" in forward_part(compiled)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_users_own_torch_compile_is_right(mesh, backend):
    reference = MLP().to(mesh.device_type)
    model = sw.parallelize(copy.deepcopy(reference), mesh, MLP_PLAN)
    torch.compiler.reset()
    same_step(reference, torch.compile(model, backend=backend, fullgraph=True), batch(mesh))


@pytest.mark.hardware
@pytest.mark.filterwarnings("error:.*(without Inductor|runs eagerly)")
def test_a_users_own_torch_compile_has_inductor_write_the_step_and_the_update(mesh):
    from torch._inductor import metrics

    reference = nn.Linear(6, 4, False, mesh.device_type)
    model = sw.parallelize(copy.deepcopy(reference), mesh, {"*": "F0"}, "S0")
    compiled, x = torch.compile(model, fullgraph=True), batch(mesh)
    steps = [torch.optim.Adam(own.parameters(), 0.1).step for own in (reference, model)]
    steps[1] = torch.compile(steps[1])
    with torch._inductor.config.patch(force_disable_caches=True):
        for index in range(3):
            metrics.reset()
            reference(x).square().sum().backward()
            compiled(x.chunk(2)[mesh.get_rank()]).square().sum().backward()
            before = metrics.ir_nodes_pre_fusion
            for step in steps:
                step()
            assert index > 0 or 0 < before < metrics.ir_nodes_pre_fusion
    assert_same(model.weight, reference.weight)


@pytest.mark.hardware
def test_inductor_gets_the_ranks_graph(mesh):
    from torch._inductor import metrics

    # Products and collectives alone need no C++ compiler, which would take most of a minute.
    model = nn.Sequential(nn.Linear(6, 8, False), nn.Linear(8, 6, False), nn.Linear(6, 8, False))
    reference, compiled = pair(
        model, mesh, {"[02].weight": "S0", "1.weight": "S1"}, inductor=True, fullgraph=True
    )
    metrics.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        for _ in range(2):
            same_step(reference, compiled, batch(mesh))
    assert metrics.ir_nodes_pre_fusion > 0


@pytest.mark.cpu_only
def test_inductor_keeps_the_fused_epilogues(mesh):
    reference, compiled = pair(MLP(), mesh, MLP_PLAN, inductor=True, fuse_epilogue=True, fullgraph=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without Inductor")
        same_step(reference, compiled, batch(mesh))
    with torch.profiler.profile() as profile:
        same_step(reference, compiled, batch(mesh))
    names = {event.name for event in profile.events()}
    assert "shardwright::fused_linear_forward" in names and any("CompiledFxGraph" in name for name in names)


def test_passes_print_their_graphs_and_can_be_switched_off(mesh):
    reference, compiled = pair(MLP(), mesh, {"up.weight": "S0"}, verbose=True, simplify=False)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        same_step(reference, compiled, batch(mesh))
    headings = [line for line in printed.getvalue().splitlines() if line.startswith("#")]
    names = ["propagate", "promote_linear", "drop_repeats", "scatter_sums", "bundle_parameters"]
    names += ["fuse_norms", "fuse_rotary", "merge_sums", "share_results", "overlap"]
    assert headings == [f"# {when} {name}" for name in names for when in ("before", "after")]


def test_bad_calls_are_refused_and_lose_nothing(mesh):
    with pytest.raises(TypeError, match=r"no option 'promote'.*promote_linear"):
        sw.compile(MLP(), promote=False)
    with pytest.raises(TypeError, match="True or False"):
        sw.compile(MLP(), inductor="no")
    with pytest.raises(TypeError, match="cannot compile a dict"):
        sw.compile({})
    reference, compiled = pair(MLP(), mesh, MLP_PLAN)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compiled(batch(mesh, 4, 5))
    same_step(reference, compiled, batch(mesh))
    assert len(sw.graphs(compiled)) == 1


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(4, 6), MLP()

    def forward(self, ids):
        return self.mix(self.table(ids)).sum()


@pytest.mark.cpu_only
@pytest.mark.parametrize("propagate", [False, True])
def test_an_error_on_one_rank_is_raised_there_as_in_eager_code(mesh, propagate):
    model = sw.parallelize(Lookup(), mesh, {"mix.up.weight": "S0"})
    compiled = sw.compile(model, propagate=propagate)
    if mesh.get_rank() == 0:
        # The other rank stays away, so any collective after the error would never end.
        with pytest.raises(IndexError, match="out of range"), sw.traffic() as log:
            compiled.forward(torch.tensor([1, 4]))
        assert not log


@pytest.mark.mesh((2,), (3,), (2, 2))
def test_stored_parameters_are_gathered_for_each_use_and_not_kept(mesh):
    plan = {"*": "F0"} if mesh.ndim == 1 else {"up.*": "F0,S0", "down.weight": "F0,S1"}
    reference, compiled = pair(MLP(), mesh, plan, fullgraph=True)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (reference, compiled)]
    for _ in range(3):
        same_step(reference, compiled, batch(mesh), placements="S0" + ",R" * (mesh.ndim - 1), mesh=mesh)
        for optimizer in optimizers:
            optimizer.step()
    assert all(sw.local(p.grad).shape == sw.local(p).shape for p in compiled.parameters())
    assert "all_gather" in sw.graphs(compiled)[-1].split("\nreturn")[1]


def test_a_model_without_a_mesh_compiles_too():
    reference = nn.Sequential(nn.Linear(6, 8), nn.SiLU(True), nn.Linear(8, 2))
    compiled = sw.compile(copy.deepcopy(reference), fullgraph=True)
    for _ in range(2):
        same_step(reference, compiled, torch.randn(3, 6))
    assert not sw.is_sharded(compiled(torch.randn(3, 6)))
