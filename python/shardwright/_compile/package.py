"""A saved rank as an AOTInductor package.

An operator admits the arguments and tells whether all ranks have the example's shapes. If so, Inductor's code
for the rank's graph runs. If not, another operator runs the sized graphs on the same constants.
"""

import contextlib
import operator
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from .._compat.dynamo_private import load_package, trace_on_fakes, write_package
from .._compat.torch_private import DisableAutocast, FakeTensor, TorchDispatchMode, schema_of
from .._core.errors import InputError
from .flights import after_nodes, is_collective
from .inductor import OPTIONS, fault_of, first_fault
from .outcomes import Outcome, are_alike, outcome_of

#: Not even the number of a result's dims is the same for all arguments, as after squeeze(). So Inductor is
#: told the example's result shapes, and must hand on what the sized graphs give without a look at it.
UNCHECKED = {"size_asserts": False, "alignment_asserts": False, "aot_inductor.check_lowerbound": False}
#: Inductor would build a small tensor anew at each call, and so lose what the sized graphs write to it.
STORED = {"always_keep_tensor_constants": True}
OLDEST_TORCH = "2.13"


@contextlib.contextmanager
def package_of(saved: Any, pieces: Sequence[Tensor], mesh: str) -> Iterator[Path]:
    """A temporary file. It has given what `saved` gives on these arguments, and on twice their rows."""
    if torch.__version__ < OLDEST_TORCH:
        _require_none(f"before torch {OLDEST_TORCH} a package would hide its operators' errors", mesh)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), DisableAutocast():
        path, fault = Path(folder) / "rank.pt2", ""
        try:
            write_package(_exported(saved, pieces), str(path), OPTIONS | UNCHECKED | STORED)
            package = load_package(str(path))
        except Exception as error:
            fault = fault_of(error)
        _require_none(fault, mesh)
        is_right = are_alike(_outcome(saved, pieces), _outcome(package, pieces))
        _require_none("" if is_right else "its code gives other values", mesh)
        doubled = [torch.cat([piece, piece]) if piece.dim() else piece for piece in pieces]
        try:
            want = _outcome(saved, doubled)
        except (RuntimeError, IndexError, ValueError) as error:  # The model need not take these.
            fault = fault_of(error)
        if not first_fault(fault, mesh):
            is_right = are_alike(want, _outcome(package, doubled))
            _require_none("" if is_right else "its code gives other values for other sizes", mesh)
        yield path


def _outcome(module: Any, pieces: Sequence[Tensor]) -> Outcome:
    return outcome_of(module.run, [piece.clone() for piece in pieces], [], None)


def _require_none(own: str, mesh: str) -> None:
    if fault := first_fault(own, mesh):
        raise InputError(f"AOTInductor cannot package this model, since {fault}. Save it to a .pt file.")


class _WritesToFakes(TorchDispatchMode):
    """A tracer runs buffer.add_(1) for real, since no fake takes part. A view of the buffer is a fake."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if schema_of(func).is_mutable and isinstance(args[0], Tensor) and not isinstance(args[0], FakeTensor):
            args = torch.ops.aten.alias(args[0]), *args[1:]
        return func(*args, **(kwargs or {}))


def _exported(saved: Any, pieces: Sequence[Tensor]) -> torch.export.ExportedProgram:
    def run(*arguments: Tensor) -> Any:
        with _WritesToFakes():  # type: ignore[no-untyped-call]
            return saved.run_traceably([*arguments])

    # Only the two operators see the arguments, so any sizes do, except that export would fix a 0 or a 1.
    examples = tuple(piece.new_empty([2] * piece.dim()) for piece in pieces)
    module = trace_on_fakes(run, examples)
    _order_collectives(module.graph)
    for sized in module.graph.find_nodes(op="call_function", target=torch.ops.shardwright.run_sized.default):
        _branch_to(sized, module)
    module.recompile()
    free = torch.export.ShapesCollection()
    for example in examples:
        free[example] = [torch.export.Dim.DYNAMIC] * example.dim()
    return torch.export.export(module, examples, dynamic_shapes=free, strict=False)


def _order_collectives(graph: fx.Graph) -> None:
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


def _branch_to(sized: fx.Node, module: fx.GraphModule) -> None:
    """Leaves in the module only the admission, and a choice between this call and all the other nodes."""
    graph = module.graph
    (admit,) = graph.find_nodes(op="call_function", target=torch.ops.shardwright.admit.default)
    *copies, is_as_example = admit.users
    reads = graph.find_nodes(op="get_attr")
    constants = {node.target: node for node in reversed(reads)}
    for node in reads:
        node.replace_all_uses_with(constants[node.target])
    operands = [*graph.find_nodes(op="placeholder"), *copies, *constants.values()]
    stay = {*operands, admit, is_as_example, output := graph.output_node()}
    moved = [node for node in graph.nodes if node not in stay]
    others = [sized, *sized.users]
    with graph.inserting_before(output):
        # A branch may not return an operand or one tensor twice, and both must have the same strides.
        dense: Any = {"memory_format": torch.contiguous_format}
        given: Any = output.args[0]
        results = [graph.call_function(torch.ops.aten.clone.default, (node,), dense) for node in given]
        own = [node for node in moved if node.op != "get_attr" and node not in others]
        module.as_example = _part(operands, [*own, *results], results)
        module.otherwise = _part(operands, others, others[1:])
        branches = graph.get_attr("as_example"), graph.get_attr("otherwise")
        chosen = graph.call_function(torch.ops.higher_order.cond, (is_as_example, *branches, tuple(operands)))
        output.args = ([graph.call_function(operator.getitem, (chosen, k)) for k in range(len(results))],)
    for node in reversed([*moved, *results]):
        graph.erase_node(node)


def _part(operands: list[fx.Node], nodes: list[fx.Node], results: list[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    twins = {node: graph.placeholder(f"operand{k}") for k, node in enumerate(operands)}
    for node in nodes:
        twins[node] = graph.node_copy(node, twins.__getitem__)
    graph.output(tuple(twins[node] for node in results))
    return fx.GraphModule({}, graph)
