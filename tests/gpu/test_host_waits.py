"""PyTorch's own check that the host never waits, which unlike the simulation's counters works on any GPU."""

import pytest
import torch
from gpu.test_counts import trainer
from plans import Transformer, tensor_parallel, tokens

import shardwright as sw

pytestmark = [pytest.mark.gpu_only, pytest.mark.sends]


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("plan", "inputs"),
    [({}, "S0"), ({"*": "F0"}, "S0"), (tensor_parallel(), None), (tensor_parallel(), "S1")],
)
def test_a_steady_step_does_not_wait(mesh, plan, inputs, compiles):
    model = sw.parallelize(Transformer(), mesh, plan, inputs)
    step = trainer(sw.compile(model, fullgraph=True) if compiles else model, *tokens(), autocast=True)
    for _ in range(4):
        step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
        with pytest.raises(RuntimeError, match="synchronizing"):
            torch.ones((), device="cuda").item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
