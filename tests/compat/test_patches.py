"""Each patch is in place, guards what it is for, and leaves the rest alone."""

import importlib
import inspect
import pkgutil
import sys
import types
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from compiled import MLP, MLP_PLAN, pair, same_step
from tiny import assert_equal, on_meta, transformer, wholes

import shardwright as sw
from shardwright._compat import patches
from shardwright._compile import inductor


@pytest.mark.parametrize("patch", patches.PATCHES, ids=lambda patch: patch.target)
def test_the_target_exists_and_is_patched(patch):
    sw.virtual_mesh(tp=2)
    pytest.importorskip(patch.target.replace(":", ".").partition(".")[0])
    found = pkgutil.resolve_name(patch.target)
    if patch.adds:
        askers = ("default_planner", "planner_helpers", "utils")
        sources = [inspect.getsource(importlib.import_module(f"{patches.DCP}.{name}")) for name in askers]
        assert found is patches.applied[patch.target].function
        assert any(patch.target.rpartition(".")[2] in source for source in sources)
    else:
        replaced = any(row.replace for row in patches.PATCHES if row.target == patch.target)
        assert (found is patches.applied.get(patch.target)) == replaced


def test_a_library_that_has_moved_a_target_still_imports_and_warns(tmp_path, monkeypatch):
    sw.virtual_mesh(tp=2)
    (tmp_path / "moved_library.py").write_text("def kept():\n    return 1\n")
    rows = [patches.Patch(f"moved_library:{name}", "", lambda old: old() + 1) for name in ("gone", "kept")]
    monkeypatch.setattr(patches, "PATCHES", rows)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="moved_library may not take sharded tensors.*gone"):
        library = importlib.import_module("moved_library")
    del sys.modules["moved_library"]
    assert library.kept == 2
    assert type(library.__loader__) is importlib.machinery.SourceFileLoader


def test_a_method_takes_a_sharded_tensor_through_its_class_and_under_grad(mesh):
    x = sw.shard(torch.arange(4.0, device=mesh.device_type), mesh, "S0")
    assert torch.Tensor.tolist(x) == [0, 1, 2, 3]
    assert torch.Tensor.new_tensor(x, [1]).dtype == x.dtype
    assert torch.func.grad(lambda t: (t * t.new_tensor(3)).sum())(x).tolist() == [3] * 4


def test_torch_compile_goes_on_where_inductor_fails(mesh):
    x = sw.shard(torch.ones(4, device=mesh.device_type), mesh, "S0")
    with pytest.MonkeyPatch.context() as patch, pytest.warns(match="without Inductor.*division by zero"):
        patch.setattr(inductor, "inductor_compile", lambda *_: 1 / 0)
        assert torch.compile(lambda t: t * 2)(x).tolist() == [2] * 4


def test_code_that_is_wrong_on_one_rank_is_used_on_none(mesh):
    def faulty(graph, *_):
        return lambda *inputs: [result + mesh.get_rank() for result in graph(*inputs)]

    x = sw.shard(torch.ones(4, device=mesh.device_type), mesh, "S0")
    with pytest.MonkeyPatch.context() as patch, pytest.warns(match="without Inductor.*other values"):
        patch.setattr(inductor, "inductor_compile", faulty)
        assert torch.compile(lambda t: t.mul_(3) + 1)(x).tolist() == [4] * 4
    assert x.tolist() == [3] * 4


def test_one_rank_alone_may_compile_a_metric_of_replicas(mesh):
    x = sw.shard(torch.ones(4, device=mesh.device_type), mesh, "R").requires_grad_()
    if mesh.get_rank() == 0:
        with torch.no_grad():
            assert torch.compile(lambda t: t.sum() * 3)(x).item() == 12


def test_compiling_leaves_dynamo_as_it_was(mesh):
    def settings():
        config, log = torch._dynamo.config, torch._dynamo.metrics_context.log
        return config.skip_nnmodule_hook_guards, set(config.ignore_logging_functions), list(log.filters)

    before = settings()
    same_step(*pair(MLP(), mesh, MLP_PLAN), torch.randn(4, 6, device=mesh.device_type))
    assert settings() == before


def test_dynamos_settings_reach_only_the_captures_of_sw_compile(mesh):
    seen = []

    @torch.compiler.assume_constant_result
    def look():
        seen.append(torch._dynamo.config.skip_nnmodule_hook_guards)
        return 2

    x = torch.ones(2, device=mesh.device_type)
    sw.compile(lambda t: t * look())(x)
    torch.compile(lambda t: t + look(), backend="eager")(x)
    assert seen == [False, True]


def test_to_empty_on_a_part_or_a_wrapper_fills_nothing(mesh):
    model = on_meta(mesh)
    model.lm_head.to_empty(device=mesh.device_type)
    torch.nn.Sequential(model).to_empty(device=mesh.device_type)
    assert all(map(torch.ops.shardwright.is_blank, model.parameters()))


def test_a_plain_model_saves_a_sharded_state(mesh, tmp_path):
    plain, model = transformer(), sw.parallelize(transformer(), mesh, transformer().tp_plan)
    plain.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert_equal(wholes(type(plain).from_pretrained(tmp_path)), wholes(model))


def test_a_save_of_plain_tensors_is_not_compared(mesh, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*replica")
        dcp.save({"own": torch.full((2,), float(dist.get_rank()))}, checkpoint_id=tmp_path)
    assert list(dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata) == ["own"]


def test_a_save_of_adapters_alone_is_compared(mesh, tmp_path):
    model = sw.parallelize(MLP(), mesh)
    model.adapter = torch.nn.Parameter(torch.full((2,), 1 + dist.get_rank() / 1024))
    for k, save in enumerate((dcp.save, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result())):
        with pytest.warns(UserWarning, match="first replica of adapter"):
            save({"adapter": model.adapter.detach()}, checkpoint_id=tmp_path / str(k))


def test_one_rank_may_hold_all_that_is_compared(mesh, tmp_path):
    x = sw.shard(torch.ones(2, device=mesh.device_type), mesh, "R")
    dcp.save({"step": 1} if dist.get_rank() else {"x": x}, checkpoint_id=tmp_path)
    sw.load(state := {"x": None, "step": 0}, tmp_path)
    assert (state["x"].tolist(), state["step"]) == ([1, 1], 1)


@pytest.mark.mesh((2, 2))
@pytest.mark.cpu_only
def test_a_background_save_is_refused_a_meshs_group_only_for_sharded_tensors(mesh, tmp_path):
    options = {"checkpoint_id": tmp_path / str(mesh.get_coordinate()[0]), "process_group": mesh.get_group(1)}
    assert list(dcp.async_save({"x": torch.ones(2)}, **options).result().state_dict_metadata) == ["x"]
    with pytest.raises(ValueError, match="would use a mesh's group"):
        dcp.async_save({"x": sw.shard(torch.ones(2), mesh, "R,S0")}, **options)


def test_safetensors_of_other_tensors_with_several_blocks_are_left_alone(tmp_path):
    sw.virtual_mesh(tp=2)
    writer = dcp.FileSystemWriter(
        tmp_path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS
    )
    items = [types.SimpleNamespace(index=dcp.metadata.MetadataIndex("x", [k])) for k in range(2)]
    assert writer.prepare_local_plan(dcp.SavePlan(items)).items == items
