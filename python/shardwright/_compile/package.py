"""A saved rank as an AOTInductor package."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._compat.dynamo_private import load_package, trace_on_fakes, write_package
from .._compat.torch_private import DisableAutocast
from .._core.errors import InputError
from .flights import after_nodes, is_collective
from .inductor import OPTIONS, fault_of, first_fault
from .outcomes import are_alike, outcome_of


@contextlib.contextmanager
def package_of(saved: Any, pieces: Sequence[Tensor], mesh: str) -> Iterator[Path]:
    """A temporary file. Its code has given on these arguments what the rank's graph gives."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), DisableAutocast():
        path, fault = Path(folder) / "rank.pt2", ""
        try:
            write_package(_exported(saved, pieces), str(path), dict(OPTIONS))
            package = load_package(str(path))
        except Exception as error:
            fault = fault_of(error)
        _require_none(fault, mesh)
        want, got = (
            outcome_of(run, [t.clone() for t in pieces], [], None) for run in (saved.run, package.run)
        )
        _require_none("" if are_alike(want, got) else "its code gives other values", mesh)
        yield path


def _require_none(own: str, mesh: str) -> None:
    if fault := first_fault(own, mesh):
        raise InputError(f"AOTInductor cannot package this model, since {fault}. Save it to a .pt file.")


def _exported(saved: Any, pieces: Sequence[Tensor]) -> torch.export.ExportedProgram:
    examples = tuple(piece.contiguous().clone() for piece in pieces)
    module = trace_on_fakes(lambda *arguments: saved.run_traceably([*arguments]), examples)
    graph = module.graph
    # In a package each collective has finished when it returns.
    for node in graph.find_nodes(op="call_function", target=torch.ops.shardwright.wait.default):
        graph.erase_node(node)
    # Inductor keeps the order only of what depends on each other, and drops what nothing uses. So each
    # collective's operand, and at last each result, passes an operator that takes the last one's result too.
    last = None
    for node in [*filter(lambda node: is_collective(node.target), graph.nodes), graph.output_node()]:
        if last is not None:
            earlier = [last] if isinstance(last.meta["val"], Tensor) else list(last.users)
            with graph.inserting_before(node):
                node.update_arg(0, after_nodes(graph, node.args[0], earlier))
        last = node
    module.recompile()
    return torch.export.export(module, examples, strict=False)
