"""What runs eagerly warns once, and names the program's line."""

import copy
import inspect
import warnings

import pytest
import torch
from compiled import MLP, MLP_PLAN, graphs_of_torch_compile, pair, same_step
from torch import nn

import shardwright as sw


def item(model, h):
    h = h + 1
    return h / h.abs().max().item()  # here


def mask(model, h):
    h = h + 1
    return h + h[h > 0.5].mean()  # here


def branch(model, h):
    h = h + 1
    return h * 2 if h.sum() > 0 else h  # here


def cond(model, h):
    h = h + 1
    return torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,))  # here


def state(model, h):
    h = h + 1
    model.calls += 1  # here
    return h * model.calls


class Ending(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.mlp, self.end, self.calls = MLP(), end, 0

    def forward(self, x):
        return self.end(self, self.mlp(x))


class Viewing(MLP):
    def forward(self, x):  # here
        return super().forward(x), x[1:]


PLAN = {f"mlp.{name}": word for name, word in MLP_PLAN.items()}


def assert_names_once(caught, function):
    lines, first = inspect.getsourcelines(function)
    (number,) = [first + k for k, line in enumerate(lines) if line.endswith("# here\n")]
    (warning,) = [own for own in caught if "runs eagerly" in str(own.message)]
    assert f'File "{__file__}", line {number}, in {function.__name__}.' in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, number)


def warnings_of_steps(mesh, reference, compiled, sizes=(4, 4, 5, 1)):
    with warnings.catch_warnings(record=True) as caught, torch._dynamo.config.patch(recompile_limit=3):
        warnings.simplefilter("always")
        for rows in sizes:
            same_step(reference, compiled, torch.randn(rows, 6, device=mesh.device_type))
    return caught


@pytest.mark.parametrize("end", [item, mask, branch, cond, state])
def test_the_warning_names_the_line(mesh, end):
    assert_names_once(warnings_of_steps(mesh, *pair(Ending(end), mesh, PLAN)), end)


def test_the_error_of_fullgraph_names_the_line(mesh):
    _, compiled = pair(Ending(item), mesh, PLAN, fullgraph=True)
    with pytest.raises(RuntimeError, match=r'test_culprits.py", line \d+, in item\.'):
        compiled(torch.ones(4, 6, device=mesh.device_type))


def test_torch_compile_warns_once_for_all_shapes(mesh):
    reference = Ending(item).to(mesh.device_type)
    with graphs_of_torch_compile(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardwright._compile.dynamo._named_lines", set())
        compiled = torch.compile(sw.parallelize(copy.deepcopy(reference), mesh, PLAN))
        assert_names_once(warnings_of_steps(mesh, reference, compiled, (4, 4, 5, 5, 5)), item)


def test_without_a_line_at_fault_it_names_forward(mesh):
    assert_names_once(warnings_of_steps(mesh, *pair(Viewing(), mesh, MLP_PLAN)), Viewing.forward)


def test_for_pytorchs_own_code_it_names_the_call(mesh):
    model = sw.parallelize(MLP(), mesh, MLP_PLAN)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    model(torch.ones(4, 6, device=mesh.device_type)).sum().backward()

    def train():
        sw.compile(optimizer.step)()  # here

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train()
    assert_names_once(caught, train)


@pytest.mark.cpu_only
def test_a_capture_that_dynamo_cannot_clear_away_runs_eagerly(mesh):
    def product(values, rows):
        return rows @ values.nonzero().unsqueeze_(0)

    arguments = torch.ones(4, 1, 4, 1), torch.ones(4, 16, dtype=torch.int64)
    with pytest.warns(match="runs eagerly"):
        result = sw.compile(product)(*(sw.shard(own, mesh, "R") for own in arguments))
    assert torch.equal(sw.full(result), product(*arguments))
