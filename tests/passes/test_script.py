"""TorchScript: as a front end, with hand-written collectives, and as the format of a saved rank."""

import copy
import dataclasses
import warnings
import zipfile

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from compiled import MLP, MLP_PLAN, forward_part, same_step
from ranks import SIMULATED
from serving import run_rank
from torch import nn
from torch.jit._fuser import optimized_execution
from torch.jit._script import script as jit_script
from torch.jit._serialization import load as jit_load
from torch.jit._trace import trace as jit_trace

import shardwright as sw
from support import assert_same


def batch(mesh):
    return torch.randn(4, 6, device=mesh.device_type)


def network(mesh):
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 6)
    return nn.Sequential(*layers).to(mesh.device_type)


@pytest.mark.parametrize("traced", [False, True])
def test_a_script_module_runs_on_sharded_parameters_and_compiles(mesh, traced):
    reference = network(mesh)
    model = copy.deepcopy(reference)
    script = jit_trace(model, batch(mesh), check_trace=False) if traced else jit_script(model)
    script.load_state_dict(reference.state_dict())
    sw.parallelize(script, mesh, {"0.*": "S0", "4.weight": "S1"})
    compiled = sw.compile(script, fullgraph=True)
    # TorchScript optimises a graph after its first calls.
    for candidate in [script] * 4 + [compiled] * 2:
        same_step(reference, candidate, batch(mesh))
    assert len(sw.graphs(compiled)) == 1 and "float32[4,6] varies" in forward_part(compiled)
    if not traced:
        same_step(reference.eval(), compiled.eval(), batch(mesh))


def test_the_operators_work_in_scripted_code(mesh):
    def rows(x: torch.Tensor, mesh: str):
        split = torch.ops.shardwright.reshard(torch.ops.shardwright.shard(x, mesh, "S1") * 2, "S0")
        return torch.ops.shardwright.placements(split), torch.ops.shardwright.local(split)

    x = batch(mesh)
    placements, piece = jit_script(rows)(x, sw.mesh_name(mesh))
    assert placements == "S0"
    assert_same(piece, 2 * x.chunk(2)[dist.get_rank()])


class Branching(nn.Linear):
    def forward(self, x):
        y = F.linear(x, self.weight, self.bias)
        return y.sin() if bool(y.sum() > 0) else y.cos()


class Counting(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return F.linear(x, self.weight, self.bias) * self.calls


@pytest.mark.parametrize(("kind", "cause"), [("Branching", "on the host"), ("Counting", "assigns")])
def test_scripted_state_and_branches_are_never_frozen(mesh, kind, cause):
    reference = globals()[kind](6, 4).to(mesh.device_type)
    script = sw.parallelize(jit_script(copy.deepcopy(reference)), mesh, {"weight": "S0"})
    compiled, x = sw.compile(script), 10 * batch(mesh)
    with pytest.warns(UserWarning, match=cause):
        for sign in (1, -1, 1):
            same_step(reference, compiled, sign * x)
    with pytest.raises(RuntimeError, match=cause):
        sw.compile(script, fullgraph=True)(x)


def gate(x):
    return (x * 2 + 1).tanh() * x


def test_a_script_that_runs_often_is_not_fused_over_sharded_tensors(mesh):
    script, x = jit_script(gate), batch(mesh)
    for _ in range(4):
        assert_same(script(sw.shard(x, mesh, "S0")), gate(x))


class Megatron(nn.Module):
    """One rank's own code. The last two sums must stay as they are."""

    def __init__(self, mesh):
        super().__init__()
        self.mesh, self.group = sw.mesh_name(mesh), str(mesh.get_group().group_name)
        self.bias, self.table = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(2, 6))
        torch.manual_seed(dist.get_rank())
        self.weight = nn.Parameter(torch.randn(6, 6) / 4)

    def forward(self, x, rounds: int, scatter: bool):
        for _ in range(rounds):
            product = F.linear(torch.ops.shardwright.sum_gradient(x, self.mesh, "tp"), self.weight)
            x = (torch.ops.shardwright.all_reduce(product, self.mesh, "tp") + self.bias).tanh()
        if scatter:
            x = self.bias + torch.ops.shardwright.reduce_scatter(x @ self.weight.t(), self.mesh, "tp", 0)
        else:
            x = torch.ops.shardwright.all_reduce(x[:2] @ self.weight, self.mesh, "tp").view(1, 2, 6)
            x += self.bias.to(x.dtype)
        shared = torch.ops.shardwright.all_reduce(F.linear(x, self.weight), self.mesh, "tp")
        x = (shared + self.bias) * shared
        return torch.ops.shardwright.all_reduce(F.linear(x, self.weight), self.mesh, "tp") + self.table

    @torch.jit.export
    def functional(self, x):
        pending = torch.ops._c10d_functional.all_reduce(F.linear(x, self.weight), "sum", self.group)
        return torch.ops._c10d_functional.wait_tensor(pending) + self.bias


class Functional(Megatron):
    def forward(self, x):
        return self.functional(x)


def test_hand_written_collectives_are_promoted_in_loops_and_branches(mesh):
    x = batch(mesh)
    reference = Megatron(mesh).to(mesh.device_type)
    script = jit_script(copy.deepcopy(reference))
    compiled = sw.compile(script)
    text = sw.graphs(compiled)[0]
    assert (text.count("shardwright::fused_linear"), text.count("aten::add")) == (3, 2), text
    assert "fused_linear" not in str(script.graph) + sw.graphs(sw.compile(script, promote_linear=False))[0]
    assert all(p is q for p, q in zip(compiled.parameters(), script.parameters(), strict=True))
    for rounds, scatter in [(0, True), (3, False), (2, True), (1, False)]:
        with optimized_execution(not SIMULATED):  # The simulation cannot run the fuser's machine code.
            same_step(reference, compiled, x, rounds, scatter)


def test_pytorchs_functional_collectives_are_promoted_too(mesh):
    x = batch(mesh)
    reference = Functional(mesh).to(mesh.device_type)
    compiled = sw.compile(jit_script(copy.deepcopy(reference)))
    assert "aten::add" not in sw.graphs(compiled)[0]
    with torch.no_grad():
        same_step(reference, compiled, x)


def test_a_moved_bias_that_differs_between_ranks_is_refused(mesh):
    for kind, arguments in ((Megatron, (1, True)), (Functional, ())):
        torch.manual_seed(0)
        script, x = jit_script(kind(mesh).to(mesh.device_type)), torch.ones(4, 6, device=mesh.device_type)
        compiled = sw.compile(script)
        with optimized_execution(False), torch.no_grad():
            compiled(x, *arguments)
            # On GPUs the ranks compare without waiting, and so a few steps late.
            with pytest.raises(RuntimeError, match="promote_linear=False"):
                for _ in range(8):
                    script.bias.add_(1 + dist.get_rank())
                    compiled(x, *arguments).cpu()


class Spellings(Megatron):
    """Only the first sum can be promoted."""

    def __init__(self, mesh):
        super().__init__(mesh)
        self.register_buffer("shift", torch.ones(6))

    def summed(self, x):
        return torch.ops.shardwright.all_reduce(x @ self.weight.transpose(0, 1), self.mesh, "tp")

    def forward(self, x):
        first = self.summed(x) + self.bias.view(1, 1, -1)
        rounded = self.summed(x) + self.bias.to(torch.int64)
        column = self.summed(x).view(-1, 1) + self.bias
        early = self.summed(x)
        self.shift.add_(1)
        return first, rounded, column, early + self.shift


def test_other_spellings_are_promoted_only_where_the_result_stays(mesh):
    x = batch(mesh)
    reference = Spellings(mesh).to(mesh.device_type)
    compiled = sw.compile(jit_script(copy.deepcopy(reference)))
    assert sw.graphs(compiled)[0].count("shardwright::fused_linear") == 1
    same_step(reference, compiled, x)


def test_capturing_a_parallelized_model_names_the_right_order(mesh):
    model, x = sw.parallelize(MLP().to(mesh.device_type), mesh, MLP_PLAN), batch(mesh)
    for capture in (jit_script, lambda m: jit_trace(m, x), lambda m: torch.export.export(m, (x,))):
        with pytest.raises(RuntimeError, match="Do that first"):
            capture(model)


class Turning(nn.LayerNorm):
    """Takes a reduce-scatter, an all-to-all and a gather."""

    turns = False

    def forward(self, x):
        return super().forward(sw.reshard(sw.reshard(x, "S0").tanh(), "S1") if self.turns else x.tanh())


@pytest.mark.sends
def test_a_saved_rank_runs_in_cpp_and_refuses_another_rank_or_mesh(mesh, tmp_path):
    rank, x = dist.get_rank(), batch(mesh)
    reference = nn.Sequential(MLP(), Turning(6), MLP(), MLP()).to(x.device).eval()
    model = sw.parallelize(copy.deepcopy(reference), mesh, {f"*.{glob}": p for glob, p in MLP_PLAN.items()})
    model[1].turns = True
    sw.save_rank(model, tmp_path / f"model{rank}.pt", batch(mesh))
    torch.save([x.cpu()], tmp_path / f"in{rank}.pt")
    dist.barrier()

    loaded = jit_load(tmp_path / f"model{rank}.pt")
    assert_same(loaded([x])[0], reference(x))
    assert_same(loaded([x[:2]])[0], reference(x[:2]))
    with pytest.raises((RuntimeError, ValueError), match="Give each rank its own file"):
        jit_load(tmp_path / f"model{1 - rank}.pt")

    def run(mesh_text):
        return run_rank(mesh_text, tmp_path, x.is_cuda)

    done = run("tp=2")
    assert done.returncode == 0, done.stderr
    assert_same(torch.load(tmp_path / f"out{rank}.pt")[0], reference(x).cpu())
    if x.is_cuda:  # The refusals are the same.
        return
    done = run("dp=2")
    assert done.returncode == 1 and "saved for the mesh tp=2" in done.stderr, done.stderr
    (tmp_path / "in1.pt").unlink(missing_ok=True)
    done = run("tp=2")
    assert done.returncode == 1 and "rank 1 cannot start: cannot read" in done.stderr, done.stderr


def test_a_saved_rank_has_a_version(tmp_path):
    model, x = MLP().eval(), torch.randn(2, 6)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        sw.save_rank(model, tmp_path / "new.pt", x=x)
    assert_same(jit_load(tmp_path / "new.pt")([x])[0], model(x))
    with (
        zipfile.ZipFile(tmp_path / "new.pt") as source,
        zipfile.ZipFile(tmp_path / "later.pt", "w") as target,
    ):
        for name in source.namelist():
            data = source.read(name)
            # The state is a tuple that starts with the version, as a one-byte integer, and the mesh's name.
            target.writestr(
                name, data.replace(b"(K\x03X", b"(K\x04X", 1) if name.endswith("/data.pkl") else data
            )
    with pytest.raises((RuntimeError, ValueError), match="saved in format 4"):
        jit_load(tmp_path / "later.pt")


class Remembering(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.trained, self.served = [1], [1]

    def forward(self, x):
        calls = self.trained if self.training else self.served
        calls.append(1)
        return F.linear(x, self.weight, self.bias) * len(calls)


def test_a_list_that_changes_under_another_name_is_not_frozen():
    reference = Remembering(6, 4)
    compiled = sw.compile(jit_script(copy.deepcopy(reference)))
    with pytest.warns(UserWarning, match="list that may change"):
        for _ in range(3):
            same_step(reference, compiled, torch.randn(2, 6))


class Moody(Megatron):
    def __init__(self, mesh):
        super().__init__(mesh)
        self.drop, self.calls = nn.Dropout(1.0), 0

    def forward(self, x, gain: float = 2.0, shift: float = 0.0):
        self.calls += 1
        y = torch.ops.shardwright.all_reduce(F.linear(x, self.weight), self.mesh, "tp") + self.bias
        return self.drop(y) * gain + shift + (1.0 if self.training else 0.0)


def test_a_promoted_module_has_the_mode_and_the_attributes_of_the_original(mesh, tmp_path):
    reference, x = Moody(mesh).to(mesh.device_type), batch(mesh)
    compiled = sw.compile(script := jit_script(copy.deepcopy(reference)))
    assert isinstance(compiled, torch.jit.ScriptModule) and "fused_linear" in sw.graphs(compiled)[0]
    changes = [
        (script, lambda m: m.eval()),
        (script, lambda m: m.drop.train()),
        (compiled, lambda m: m.eval()),
        (script, lambda m: m.train()),
        (compiled, lambda m: m.eval()),
        (script, lambda m: setattr(m, "bias", nn.Parameter(torch.ones_like(m.bias)))),
    ]
    with optimized_execution(not SIMULATED):
        for module, change in changes:
            change(module)
            change(reference)
            assert_same(compiled(x, shift=3.0), reference(x, shift=3.0))
        assert script.calls == compiled.calls == len(changes)
        compiled.save(str(path := tmp_path / f"{dist.get_rank()}.pt"))
        for other in (jit_load(path), copy.deepcopy(compiled)):
            assert "fused_linear" in str(other.graph)
            assert_same(other(x, 4.0), reference(x, 4.0))


def test_a_promoted_module_keeps_its_hooks(mesh):
    reference = Functional(mesh).to(mesh.device_type)
    script = jit_script(copy.deepcopy(reference))
    for module in (reference, script):
        nn.Module.register_forward_hook(module, lambda module, args, y: 2 * y)
    with torch.no_grad():
        same_step(reference, sw.compile(script), batch(mesh))


@dataclasses.dataclass
class Request:
    x: torch.Tensor


class Serving(nn.Sequential):
    def forward(self, request):
        return super().forward(request.x)


def test_saving_leaves_the_model_as_it_was_and_finds_tensors_in_objects(tmp_path):
    model = Serving(nn.Linear(6, 8), nn.BatchNorm1d(8))
    model.register_forward_hook(lambda module, args, y: None)
    reference = copy.deepcopy(model)
    sw.save_rank(model, tmp_path / "model.pt", Request(torch.randn(4, 6)))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    x = torch.randn(4, 6)
    assert_same(jit_load(tmp_path / "model.pt")([x])[0], reference(Request(x)))
    sw.save_rank(torch.export.export(model[0], (x,)), tmp_path / "model.pt", x)
    assert_same(jit_load(tmp_path / "model.pt")([2 * x])[0], model[0](2 * x))


class Averaging(nn.Linear):
    mean = torch.zeros(())

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean()
        return super().forward(x - self.mean)


def test_what_a_saved_graph_would_lose_is_refused(tmp_path):
    path, x = tmp_path / "model.pt", torch.randn(2, 6)
    for model in (Counting(6, 4), Averaging(6, 4)):
        with pytest.raises(ValueError, match="changes Python state"):
            sw.save_rank(model, path, x)
    for hook in (lambda module, args: 2 * args[0], lambda module, args: args[0].mul_(2)):
        with (model := MLP()).register_forward_pre_hook(hook), pytest.raises(ValueError, match="a hook"):
            sw.save_rank(model, path, x)
    with pytest.raises(TypeError, match="cannot save a function"):
        sw.save_rank(lambda x: x + 1, path, x)
    with pytest.raises(FileNotFoundError, match=r"cannot write .*model\.pt"):
        sw.save_rank(MLP(), tmp_path / "absent" / "model.pt", x)
    assert not path.exists()
