"""What Dynamo captures in its own way, or would freeze."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from compiled import MLP, MLP_PLAN, pair, same_step
from torch import nn
from torch.jit._script import script
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import shardwright as sw
from support import assert_same


def batch(mesh, rows=4):
    return torch.randn(rows, 6, device=mesh.device_type)


class Recomputing(MLP):
    def forward(self, x):
        return self.down(checkpoint(lambda x: self.activation(self.up(x)), x, use_reentrant=False))


def test_activation_checkpoints_follow_their_inputs(mesh):
    reference, compiled = pair(Recomputing(), mesh, {"up.weight": "S0"}, fullgraph=True)
    for _ in range(2):
        same_step(reference, compiled, batch(mesh))
    assert sw.placements(compiled.down.weight) == "S1"
    assert "_draws" not in sw.graphs(compiled)[-1] and "generator_state" not in sw.graphs(compiled)[-1]
    reference, compiled = pair(Recomputing(nn.BatchNorm1d(16)), mesh, MLP_PLAN)
    with pytest.warns(UserWarning, match="in backward"):
        for _ in range(2):
            same_step(reference, compiled, batch(mesh))


def test_dropout_under_checkpoints_stays_in_the_graph(mesh):
    blocks = nn.Sequential(Recomputing(nn.Dropout(0.5)), nn.Dropout(0.2), Recomputing(nn.Dropout(0.5)))
    reference, compiled = pair(blocks, mesh, {f"*.{k}": v for k, v in MLP_PLAN.items()}, fullgraph=True)
    for _ in range(3):
        same_step(reference, compiled, batch(mesh))
    gradients, x = [], batch(mesh)
    for model, seed in ((reference, 0), (compiled, mesh.get_rank())):
        model.zero_grad()
        torch.manual_seed(seed)
        loss = model(x).square().sum() + model(x).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        gradients.append(model[0].up.weight.grad)
    assert_same(gradients[1], gradients[0])


def test_a_selective_checkpoint_keeps_what_its_policy_names(mesh):
    class Selective(MLP):
        def forward(self, x):
            contexts = functools.partial(create_selective_checkpoint_contexts, self.kept)
            return checkpoint(
                lambda x: MLP.forward(self, x).tanh(), x, use_reentrant=False, context_fn=contexts
            )

    products = []
    for kept in ([], [torch.ops.aten.addmm.default]):
        Selective.kept = kept
        reference, compiled = pair(Selective(torch.sin), mesh, MLP_PLAN, fullgraph=True)
        for _ in range(2):
            same_step(reference, compiled, batch(mesh))
        backward = sw.graphs(compiled)[-1].split("\nreturn")[1]
        products.append(backward.count("mm(") + backward.count("fused_linear("))
        assert "aten::sin(" in backward
    assert products[0] == products[1] + 2


class Choosing(MLP):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, F.softplus, (super().forward(x),))


def test_an_exported_branch_is_taken_anew_at_every_call(mesh):
    reference, x = Choosing().to(mesh.device_type), batch(mesh)
    twin = Choosing().to(mesh.device_type)
    twin.load_state_dict(reference.state_dict())
    compiled = sw.compile(sw.parallelize(torch.export.export(twin, (x,)).module(), mesh, MLP_PLAN))
    with pytest.warns(UserWarning, match="on the host"), torch.no_grad():
        for sign in (1, -1, 1):
            same_step(reference, compiled, sign * x)


class Counting(MLP):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def test_fullgraph_takes_any_number_of_shapes_but_no_counter(mesh):
    with torch._dynamo.config.patch(recompile_limit=3):
        reference, compiled = pair(MLP(), mesh, MLP_PLAN, fullgraph=True)
        for rows in (1, 2, 3, 4, 5, 1, 2):
            same_step(reference, compiled, batch(mesh, rows))
            assert 1 <= len(sw.graphs(compiled)) <= 3
        reference, compiled = pair(Counting(), mesh, MLP_PLAN, fullgraph=True)
        with pytest.raises(RuntimeError, match="keep changing"):
            for _ in range(4):
                same_step(reference, compiled, batch(mesh))


class Checking(MLP):
    def forward(self, x):
        if x.dim() != 2:
            raise ValueError("wants a matrix")
        return super().forward(x)


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_wrong_call_raises_the_models_own_error(fullgraph):
    model = Checking()
    compiled = sw.compile(model, fullgraph=fullgraph)
    with pytest.raises(ValueError, match="wants a matrix"):
        compiled(torch.randn(6))
    with pytest.raises(TypeError, match="missing 1 required"):
        compiled()
    same_step(model, compiled, torch.randn(2, 6))
    assert len(sw.graphs(compiled)) == 1


@pytest.mark.parametrize("scripted", [False, True])
def test_a_call_under_a_dispatch_mode_freezes_nothing(mesh, scripted):
    reference = nn.Sequential(nn.Linear(6, 8), nn.Tanh()).to(mesh.device_type)
    model = script(copy.deepcopy(reference)) if scripted else copy.deepcopy(reference)
    compiled = sw.compile(sw.parallelize(model, mesh, {"0.*": "S0"}))
    with pytest.warns(UserWarning, match="dispatch mode"), FlopCounterMode(display=False) as counter:
        compiled(batch(mesh))
    assert counter.get_total_flops() == 2 * 4 * 6 * 8
    same_step(reference, compiled, batch(mesh))
    assert len(sw.graphs(compiled)) == 1


def test_hooks_that_come_and_go_are_noticed(mesh):
    reference, compiled = pair(MLP(), mesh, MLP_PLAN, fullgraph=True)

    def doubled(module, args, y):
        return 2 * y

    same_step(reference, compiled, batch(mesh))
    with reference.up.register_forward_hook(doubled), compiled.up.register_forward_hook(doubled):
        same_step(reference, compiled, batch(mesh))
    assert "weight=S1" in str(sw.explain(compiled, batch(mesh)))
    same_step(reference, compiled, batch(mesh))


def test_a_users_own_torch_compile_repeats_a_checkpoints_dropout(mesh):
    reference = Recomputing(nn.Dropout(0.5)).to(mesh.device_type)
    model = sw.parallelize(copy.deepcopy(reference), mesh, MLP_PLAN)
    torch.compiler.reset()
    same_step(reference, torch.compile(model), batch(mesh))


def test_a_compiled_loss_compares_its_labels_between_ranks(mesh):
    model, x = sw.parallelize(MLP().to(mesh.device_type), mesh, MLP_PLAN), batch(mesh)
    loss = sw.compile(lambda y, labels: (y - labels).square().mean(), fullgraph=True)
    loss(model(x), x).backward()
    with pytest.raises(RuntimeError, match="a compiled function took beside a model's"):
        for _ in range(8):
            loss(model(x), x + mesh.get_rank()).item()


@pytest.mark.mesh((2, 2))
@pytest.mark.cpu_only
def test_a_gather_of_empty_pieces_keeps_its_recorded_order(mesh):
    def program(x, weight):
        return weight @ x.repeat(2, 2, 2)

    x, weight = torch.randn(6, 3, 1).permute(1, 2, 0), torch.randn(3, 2)
    inputs = sw.shard(x, mesh, "S1[1@1],S1"), sw.shard(weight, mesh, "S0,P")
    got = sw.compile(program, fullgraph=True)(*(tensor.requires_grad_() for tensor in inputs))
    torch.testing.assert_close(sw.full(got), program(x, weight))


def test_a_constant_that_is_first_read_as_another_dtype(mesh):
    def program(x):
        return x * torch.view_as_complex(torch.tensor([[1.0, 2], [3, 4]]).to(x.device)).abs()

    x = torch.ones(2, device=mesh.device_type)
    torch.testing.assert_close(sw.full(sw.compile(program)(sw.shard(x, mesh, "S0"))), program(x))


@pytest.mark.filterwarnings("ignore:.*old values of a plain tensor")
@pytest.mark.parametrize(
    "write", ["y.clamp_(-0.3, 0.7)", "y.view(-1).sin_()", "y.mul_(y.exp())", "y.add_(1)"]
)
def test_what_a_write_to_a_plain_tensor_saves_is_not_frozen(mesh, write):
    program = eval(f"lambda x: (lambda y: {write})(sw.full(x).clone())", {"sw": sw})
    compiled = sw.compile(program)
    for _ in range(2):
        plain = batch(mesh).requires_grad_()
        x = sw.shard(plain.detach(), mesh, "S0").requires_grad_()
        (program(plain).sum() + sw.full(compiled(x)).sum()).backward()
        torch.testing.assert_close(sw.full(x.grad), plain.grad)


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_a_piece_that_dynamo_fails_on_repeats_no_earlier_write(mesh):
    def program(count):
        count.add_(1)
        torch._dynamo.graph_break()
        return count @ count.new_ones(5, 5)

    count = sw.shard(torch.zeros(1, 1, device=mesh.device_type), mesh, "R")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        sw.compile(program)(count)
    assert count.item() == 1
