"""PyTorch's private names stand in one module, and PyTorch still has them."""

import ast
import datetime
import functools
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from shardwright._compat import dynamo_private
from shardwright._compat import torch_private as private

SOURCE = Path(__file__).parents[2] / "python"
PRIVATE = re.compile(r"_(?!shardwright)[A-Za-z]\w*")
#: Of named tuples, pickle, os, transformers, accelerate, Lightning and torchao.
NOT_TORCHS = {
    *("_asdict", "_fields", "_make", "_replace", "_Unpickler", "_exit"),
    *("_from_config", "_hf_peft_config_loaded", "_keys_to_ignore_on_load_missing"),
    *("_init_weights", "_keys_to_ignore_on_save", "_tied_weights_keys", "_weight_conversions"),
    *("_raise_exceptions_for_missing_entries", "_n_gpu", "_save", "_train_batch_size"),
    *("_dataloaders", "_is_accelerate_prepared", "_subclass_zeros"),
    *("_convert_stateful_objects_in_state", "_num_nodes", "_SubprocessScriptLauncher"),
    *("_can_compile_fullgraph", "_prepare_cache_for_generation"),
}


def private_names(source):
    """Those that the file imports from torch, or uses without defining them."""
    used, own = set(), set(NOT_TORCHS)
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names) | ast.ImportFrom(names=names, level=0):
                paths = [f"{getattr(node, 'module', '')}.{name.name}".strip(".").split(".") for name in names]
                if parts := [p for path in paths if path[0] == "torch" for p in path if PRIVATE.fullmatch(p)]:
                    used.add(f"import {parts[0]}")
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.FunctionDef(name):
                own.add(name)
            case ast.Attribute(attr=name) | ast.keyword(str(name)):
                used.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_]):
                used.add(name)
            case ast.Subscript(ast.Call(ast.Name("vars")), ast.Constant(str(name))):
                used.add(name)
    return sorted(name for name in used - own if PRIVATE.fullmatch(name.removeprefix("import ")))


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch import _inductor",
        "torch._C.Graph",
        "module._buffers",
        "self._modules",
        "getattr(op, '_schema')",
        "vars(module)['_buffers']",
        "DeviceMesh(_rank=0)",
    ],
)
def test_the_scan_finds_each_way_to_a_private_name(line):
    assert private_names(line)


def test_no_other_module_uses_a_private_name():
    found = {path.name: names for path in SOURCE.rglob("*.py") if (names := private_names(path.read_text()))}
    assert sorted(found) == ["dynamo_private.py", "torch_private.py"], found


def test_every_import_and_dotted_name_resolves():
    paths = set()
    for node in ast.walk(ast.parse("".join(path.read_text() for path in SOURCE.rglob("*_private.py")))):
        if isinstance(node, ast.ImportFrom) and not node.level:
            module = importlib.import_module(node.module)
            for name in node.names:
                assert hasattr(module, name.name) or pkgutil.resolve_name(f"{node.module}.{name.name}")
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", path := ast.unparse(node)):
            paths.add(path)
    if hasattr(dist, "set_timeout"):
        paths.remove("dist.distributed_c10d._set_pg_timeout")
    known = [path.split(".") for path in paths if path.partition(".")[0] in vars(private)]
    assert ["torch", "_C", "_swap_tensor_impl"] in known
    for first, *rest in known:
        functools.reduce(getattr, rest, vars(private)[first])


def test_the_names_on_tensors_and_operators():
    x = torch.ones(4)
    sharded = sw.shard(x, sw.virtual_mesh(tp=2), "S0")
    assert private.has_sharded_key(sharded) and not private.has_sharded_key(x)
    assert private.versions([x]) != private.versions([x.add_(1)])
    custom = torch.library.custom_op(
        "compat::same", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    names = map(private.operator_name, (torch.ops.aten.mm, torch.ops.aten.mm.default, custom))
    assert list(names) == ["aten::mm", "aten::mm", "compat::same"]
    assert private.schema_of(torch.ops.aten.mm.default).name == "aten::mm"
    assert "mul" in dynamo_private.trace_on_fakes(lambda y: x * y, [torch.ones(4)]).code


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_names_on_modules():
    norm, rnn = nn.BatchNorm1d(2), nn.RNN(2, 2)
    assert private.own_parameters(norm)["weight"] is norm.weight
    assert private.own_buffers(norm)["running_var"] is norm.running_var
    assert private.convert_tensors(norm, torch.Tensor.double, True).weight.dtype == torch.float64
    assert private.rnn_weights(rnn)[0] is rnn.weight_ih_l0
    assert private.is_state_dict(norm.state_dict()) and not private.is_state_dict({})
    identity = nn.Identity()
    private.set_forward_hooks(identity, {0: lambda _, args: args[0] + 1}, {1: lambda _, __, y: 2 * y})
    assert identity(1) == 4
    assert (list(private.forward_pre_hooks(identity)), list(private.forward_hooks(identity))) == ([0], [1])
    assert isinstance(private.script_object(private.script_module(nn.ReLU())), private.CppModule)


def test_the_names_on_what_is_in_force():
    assert not (private.has_saved_tensors_hooks() or private.is_under_dispatch_mode() or private.is_tracing())
    with torch.autograd.graph.save_on_cpu(), private.FakeTensorMode():
        assert private.has_saved_tensors_hooks() and private.is_under_dispatch_mode()
    errors = dynamo_private.dynamo_errors()
    for name in (
        "TorchDynamoException",
        "FailOnRecompileLimitHit",
        "TorchRuntimeError",
        "Unsupported",
        "UserError",
    ):
        assert issubclass(getattr(errors, name), Exception)


@pytest.mark.cpu_only
def test_the_names_on_groups(mesh):
    assert isinstance(private.default_store(), private.Store)
    private.set_group_timeout(datetime.timedelta(seconds=240), mesh.get_group(0))
    alone = private.mesh_without_groups(torch.arange(4).view(2, 2), ("a", "b"), 2)
    assert list(alone.get_coordinate()) == [1, 0]
