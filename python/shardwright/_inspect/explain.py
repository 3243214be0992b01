"""sw.explain and sw.visualize."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._core.errors import InputError
from .._core.job import progress
from .._core.mesh import mesh_name
from .._core.ops import ops
from .._core.placements import Placements, PlacementsLike, as_text
from .._core.tensors import is_sharded, local
from .._core.walker import map_tensors, tensors_in
from .._model.arguments import backward_roots
from .._model.blank import finish_buffers, mesh_of_model
from .._model.dry_run import WithoutValues, dry_run
from .._model.state import ParallelState, name_modules
from .table import table
from .traffic import Collective, traffic

#: What only a model's first call does.
ONCE = "shardwright::parallelize"


class Text(str):
    """Shows as it prints, at a prompt too."""

    __repr__ = str.__str__


@dataclasses.dataclass
class Row:
    """One module, without its children. Bytes are what this rank receives."""

    module: str
    parameters: dict[str, str] = dataclasses.field(default_factory=dict)
    output: str = ""
    forward_bytes: int = 0
    backward_bytes: int = 0
    collectives: list[Collective] = dataclasses.field(default_factory=list)
    fallbacks: list[str] = dataclasses.field(default_factory=list)
    rewrites: list[str] = dataclasses.field(default_factory=list)

    @property
    def bytes(self) -> int:
        return self.forward_bytes + self.backward_bytes


@dataclasses.dataclass(repr=False)
class Explanation:
    """What `sw.explain` found. It prints as a table, where numbered modules that behave alike share a line.

    Attributes:
        rows: One per module, the costliest first, with `module`, `parameters`, `output`, `forward_bytes`,
            `backward_bytes`, `bytes`, `collectives`, `fallbacks` and `rewrites`.
        mesh: The mesh, as text.
        parameter_bytes: What the parameters take on this rank.
        guesses: How many values Python read from meta tensors, and got as zero.
        staged: Whether the plan has a pipeline, which a direct call does not use.
    """

    rows: list[Row]
    mesh: str
    parameter_bytes: int
    guesses: int
    staged: bool = False

    @property
    def bytes(self) -> int:
        """What this rank receives in forward and backward together."""
        return sum(row.bytes for row in self.rows)

    def __repr__(self) -> str:
        alike = collections.defaultdict(list)
        for row in self.rows:
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", row.module)
            alike[(pattern, *_cells([row]))].append(row)
        cells: list[tuple[str, ...]] = [
            ("module", "forward", "backward", "collectives", "parameters", "output", "fallbacks", "rewrites")
        ]
        for (pattern, *_), rows in sorted(alike.items(), key=lambda item: -sum(row.bytes for row in item[1])):
            cells.append((f"{pattern} x{len(rows)}" if len(rows) > 1 else rows[0].module, *_cells(rows)))
        cells.append(("total", *_cells(self.rows)[:2], "", "", "", "", ""))
        shown = [
            [_printable(cell) for cell in column] for column in zip(*cells, strict=True) if any(column[1:])
        ]
        lines = [table(zip(*shown, strict=True), numeric=(1, 2))]
        lines.append(
            f"One rank of {self.mesh} receives these bytes, "
            f"and holds {ops.format_bytes(self.parameter_bytes)} of parameters."
        )
        lines += [
            f"No {kind}."
            for kind in ("fallbacks", "rewrites")
            if not any(getattr(r, kind) for r in self.rows)
        ]
        if self.guesses:
            lines.append(f"Reads of meta tensors, answered with zero: {self.guesses}.")
        if self.staged:
            lines.append(
                "This is a direct call. sw.step runs the plan's pipeline, with other traffic: "
                "put it in sw.traffic, or see the plan's predictions."
            )
        return "\n".join(lines)


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _counted(words: Iterator[str]) -> str:
    return ", ".join(word + f" x{n}" * (n > 1) for word, n in collections.Counter(words).items())


def _cells(rows: list[Row]) -> tuple[str, ...]:
    if not rows:
        return ("0 B", "0 B")
    layouts = rows[0].parameters
    return (
        ops.format_bytes(sum(row.forward_bytes for row in rows)),
        ops.format_bytes(sum(row.backward_bytes for row in rows)),
        _counted(f"{event.kind}@{event.axis}" for row in rows for event in row.collectives),
        " ".join(f"{name}={placements}" for name, placements in layouts.items()),
        rows[0].output,
        _counted(name for row in rows for name in row.fallbacks),
        _counted(name for row in rows for name in row.rewrites),
    )


def explain(model: nn.Module, /, *args: object, **kwargs: object) -> Explanation:
    """Runs forward and backward once, and reports each module's layouts and traffic.

    The model is left as it was. Every rank must call this, unless the mesh is a `sw.virtual_mesh`.

    Args:
        model: A parallelized model, which may be on the meta device.
        *args: Its arguments. Backward starts at the loss, or else at every result that takes a gradient.
        **kwargs: Its keyword arguments.

    Returns:
        An `Explanation`, which prints as a table.
    """
    mesh = mesh_of_model(model)
    if mesh is None:
        raise InputError(
            "this model is not parallelized. Call sw.parallelize on it first; "
            "sw.virtual_mesh(dp=2, tp=4) needs no other ranks."
        )
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    rows = {name: Row(name) for name in names.values()}
    mode = WithoutValues()
    finish_buffers(model)
    with contextlib.ExitStack() as stack:
        if any(parameter.is_meta for parameter in model.parameters()):
            args, kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs))
            stack.enter_context(mode)
        advance = stack.enter_context(progress("explaining", len(names) + sum(1 for _ in model.parameters())))
        for module, name in names.items():
            own = module.named_parameters(recurse=False)
            rows[name].parameters = {n: ops.placements(p) if is_sharded(p) else "plain" for n, p in own}
            stack.enter_context(
                nn.Module.register_forward_hook(module, _output_recorder(rows[name], advance))
            )
        trained = [p for p in model.parameters() if p.requires_grad]
        for parameter in trained:
            stack.enter_context(parameter.register_post_accumulate_grad_hook(lambda _: advance(1)))
        stack.enter_context(dry_run(model))
        name_modules(model)
        log = stack.enter_context(traffic())
        first_remark = ops.count_remarks()
        result = model(*args, **kwargs)
        in_forward = len(log)
        if trained and (roots := backward_roots(result)):
            # A scalar in any place, as in `(logits, loss)`, is what the program itself would start from.
            roots = [root for root in roots if root.dim() == 0][:1] or roots
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
        # A gradient's pending sum is paid when the optimizer first reads it.
        for module, name in names.items():
            ops.enter_module(name)
            for parameter in module.parameters(recurse=False):
                if parameter.grad is not None:
                    ops.settle(parameter.grad)
        remarks = list(zip(*ops.remarks_since(first_remark), strict=True))

    def row_of(name: str) -> Row:
        return rows.setdefault(name or names[model], Row(name))

    for k, event in enumerate(log):
        if event.op != ONCE:
            row = row_of(event.module)
            row.collectives.append(event)
            row.forward_bytes += event.bytes * (k < in_forward)
            row.backward_bytes += event.bytes * (k >= in_forward)
    for kind, text, name in remarks:
        (row_of(name).fallbacks if kind == "fallback" else row_of(name).rewrites).append(text)
    shown = [
        row for row in rows.values() if row.parameters or row.collectives or row.fallbacks or row.rewrites
    ]
    held = sum(local(parameter.detach()).nbytes for parameter in model.parameters())
    shown.sort(key=lambda row: -row.bytes)
    state = ParallelState.of(model)
    return Explanation(shown, mesh.partition("#")[0], held, mode.guesses, bool(state and state.pipeline))


def _output_recorder(row: Row, advance: Callable[[int], None]) -> Callable[..., None]:
    def record(module: nn.Module, args: object, output: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        tensors = tensors_in(output)
        row.output = row.output or (ops.describe(max(tensors, key=Tensor.numel)) if tensors else "")
        advance(1)

    return record


def visualize(
    what: Tensor | nn.Module | Sequence[int],
    mesh: DeviceMesh | None = None,
    placements: PlacementsLike | None = None,
) -> str:
    """Draws, as text, which rank holds which part of a tensor. It never communicates.

    Args:
        what: A sharded tensor, a model, whose split parameters are drawn, or a shape.
        mesh: For a shape: the mesh, which may be virtual.
        placements: For a shape: how it is spread over the mesh.
    """
    if isinstance(what, nn.Module):
        pictures = collections.defaultdict(list)
        for name, parameter in what.named_parameters():
            if is_sharded(parameter) and not Placements.of(parameter).is_whole:
                pictures[visualize(parameter)].append(_printable(re.sub(r"(?<![^.])\d+(?![^.])", "*", name)))
        parts = [f"{_counted(iter(names))}\n{picture}" for picture, names in pictures.items()]
        return Text("\n\n".join(parts) or "No parameter is split.")
    shape = list(what.shape if isinstance(what, Tensor) else what)
    if mesh is not None and placements is not None:
        return Text(ops.picture(shape, mesh_name(mesh), as_text(placements)).rstrip("\n"))
    if not isinstance(what, Tensor) or mesh is not None or placements is not None:
        raise InputError('a shape needs both a mesh and placements, as in sw.visualize((8, 4), mesh, "S0").')
    return Text(ops.picture(shape, ops.mesh_of(what), ops.placements(what)).rstrip("\n"))
