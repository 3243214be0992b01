"""Compiled code under ZeRO-2, where a parameter's gathered copy stays until the optimizer's step."""

import copy

import pytest
import torch
from compiled import MLP, same_step
from plans import Transformer, tokens
from torch.jit._serialization import load

import shardwright as sw
from support import assert_same


def keeping(model, mesh, **options):
    sw.parallelize(model, mesh, {"*": "F0"}, **options)
    for parameter in model.parameters():
        torch.ops.shardwright.keep_gathered(parameter)
    return model


def gathered_bytes(log):
    """Without the few that ranks exchange to compare their generators."""
    return sum(e.bytes for e in log if e.kind == "all_gather")


@pytest.mark.parametrize("autocast", [False, True])
def test_a_compiled_step_gathers_what_an_eager_one_does(mesh, autocast):
    original, batch = Transformer(depth=2), [tensor.to(mesh.device_type) for tensor in tokens()]
    plan = sw.plan(
        original, mesh, tokens(), inputs="S0", pinned={"*": "F0"}, keep_gathered=True, micro_batches=4
    )

    def train(compiles):
        model = sw.parallelize(copy.deepcopy(original), mesh, plan)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model = sw.compile(model, fullgraph=True) if compiles else model
        for _ in range(3):
            with sw.traffic() as log, torch.autocast(mesh.device_type, torch.bfloat16, autocast):
                loss = sw.step(model, *batch)
            optimizer.step()
            optimizer.zero_grad()
        return loss, gathered_bytes(log)

    (want, eager), (got, compiled) = train(False), train(True)
    assert_same(got, want, tolerance=3e-2 if autocast else None)
    assert 0 < compiled <= eager


def test_a_kept_copy_follows_writes_and_the_switch(mesh):
    reference, x = MLP().to(mesh.device_type), torch.randn(4, 6, device=mesh.device_type)
    compiled = sw.compile(keeping(copy.deepcopy(reference), mesh), fullgraph=True)

    def gathered_by_a_repeated_call():
        same_step(reference, compiled, x, placements="S0", mesh=mesh)
        rows = sw.shard(x, mesh, "S0")
        with sw.traffic() as log:
            compiled(rows)
        return gathered_bytes(log)

    for _ in range(2):
        assert gathered_by_a_repeated_call() == 0
        with torch.no_grad():
            reference.up.weight.mul_(2), compiled.up.weight.mul_(2)
    torch.ops.shardwright.keep_gathered(compiled.up.weight, False)
    assert gathered_by_a_repeated_call() == reference.up.weight.nbytes // 2

    loss = compiled(sw.shard(x, mesh, "S0")).sum()
    with torch.no_grad():
        compiled.down.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_saved_rank_holds_pieces_and_no_kept_copies(mesh, tmp_path):
    reference, x = MLP().to(mesh.device_type), torch.randn(4, 6, device=mesh.device_type)
    model, path = keeping(copy.deepcopy(reference), mesh), tmp_path / f"{mesh.get_rank()}.pt"
    sw.save_rank(model, path, rows := sw.shard(x, mesh, "S0"))
    with sw.traffic() as log:
        assert_same(load(path)([sw.local(rows)])[0], reference(x))
    assert gathered_bytes(log) >= sum(parameter.nbytes for parameter in reference.parameters()) // 2
