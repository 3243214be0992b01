"""sw.explain and sw.visualize."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core.job import progress
from .._core.mesh import mesh_name
from .._core.ops import ops
from .._core.tensors import Placements, as_text, is_sharded, local
from .._model.blank import mesh_of_model
from .._model.dry_run import WithoutValues, without_effects
from .._plan.step import PlannedModel
from .traffic import Collective, module_names, traffic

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
    """It prints as a table, in which numbered modules that behave alike share a line."""

    rows: list[Row]  #: the costliest first
    mesh: str
    parameter_bytes: int  #: on this rank
    guesses: int  #: how many values Python read from meta tensors
    staged: bool = False  #: the plan has a pipeline, which a direct call does not use

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    def __repr__(self) -> str:
        alike = collections.defaultdict(list)
        for row in self.rows:
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", row.module)
            alike[(pattern, *_cells([row]))].append(row)
        table: list[tuple[str, ...]] = [
            ("module", "forward", "backward", "collectives", "parameters", "output", "fallbacks", "rewrites")
        ]
        for (pattern, *_), rows in sorted(alike.items(), key=lambda item: -sum(row.bytes for row in item[1])):
            table.append((f"{pattern} x{len(rows)}" if len(rows) > 1 else rows[0].module, *_cells(rows)))
        table.append(("total", *_cells(self.rows)[:2], "", "", "", "", ""))
        shown = [
            [_printable(cell) for cell in column] for column in zip(*table, strict=True) if any(column[1:])
        ]
        widths = [max(map(len, column)) for column in shown]
        lines = [
            "  ".join(
                f"{cell:{'>' if k in (1, 2) else '<'}{widths[k]}}" for k, cell in enumerate(line)
            ).rstrip()
            for line in zip(*shown, strict=True)
        ]
        lines.append(
            f"One rank of {self.mesh} receives these bytes, "
            f"and holds {_size(self.parameter_bytes)} of parameters."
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


def _size(count: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def _counted(words: Iterator[str]) -> str:
    return ", ".join(word + f" x{n}" * (n > 1) for word, n in collections.Counter(words).items())


def _cells(rows: list[Row]) -> tuple[str, ...]:
    if not rows:
        return ("0 B", "0 B")
    layouts = rows[0].parameters
    return (
        _size(sum(row.forward_bytes for row in rows)),
        _size(sum(row.backward_bytes for row in rows)),
        _counted(f"{event.kind}@{event.axis}" for row in rows for event in row.collectives),
        " ".join(f"{name}={placements}" for name, placements in layouts.items()),
        rows[0].output,
        _counted(name for row in rows for name in row.fallbacks),
        _counted(name for row in rows for name in row.rewrites),
    )


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Explanation:
    """Runs forward and, if the result needs gradients, backward, and reports what each module did.

    The model is left as it was. On a real mesh every rank must call this; a virtual one needs no others.
    """
    mesh = mesh_of_model(model)
    if mesh is None:
        raise ValueError(
            "[shardwright] this model is not parallelized. Call sw.parallelize on it first; "
            "sw.virtual_mesh(dp=2, tp=4) needs no other ranks."
        )
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    rows = {name: Row(name) for name in names.values()}
    mode = WithoutValues()
    with contextlib.ExitStack() as stack:
        if any(parameter.is_meta for parameter in model.parameters()):
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            stack.enter_context(mode)
        stack.callback(module_names.update, {module: module_names.get(module, "") for module in names})
        module_names.update(names)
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
        stack.enter_context(without_effects(model))
        log = stack.enter_context(traffic())
        first_remark = ops.count_remarks()
        result = model(*args, **kwargs)
        in_forward = len(log)
        _backward(result, trained)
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
    planned = PlannedModel.of(model)
    return Explanation(shown, mesh.partition("#")[0], held, mode.guesses, bool(planned and planned.pipeline))


def _output_recorder(row: Row, advance: Any) -> Any:
    def record(module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        row.output = row.output or (ops.describe(max(tensors, key=Tensor.numel)) if tensors else "")
        advance(1)

    return record


def _backward(result: Any, parameters: list[nn.Parameter]) -> None:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    roots = [
        t for t in tree_leaves(result if loss is None else loss) if isinstance(t, Tensor) and t.requires_grad
    ]
    roots = [root for root in roots if root.dim() == 0][:1] or roots
    if roots and parameters:
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])


def visualize(
    what: Tensor | nn.Module | Sequence[int],
    mesh: DeviceMesh | None = None,
    placements: Placements | None = None,
) -> str:
    """Draws which rank holds what: of a sharded tensor, of a model's split parameters, or of a shape under
    `placements` on `mesh`. It never communicates."""
    if isinstance(what, nn.Module):
        pictures = collections.defaultdict(list)
        for name, parameter in what.named_parameters():
            if is_sharded(parameter) and not set(ops.placements(parameter)) <= set("R,"):
                pictures[visualize(parameter)].append(_printable(re.sub(r"(?<![^.])\d+(?![^.])", "*", name)))
        parts = [f"{_counted(iter(names))}\n{picture}" for picture, names in pictures.items()]
        return Text("\n\n".join(parts) or "No parameter is split.")
    shape = list(what.shape if isinstance(what, Tensor) else what)
    if mesh is not None and placements is not None:
        return Text(ops.picture(shape, mesh_name(mesh), as_text(placements)).rstrip("\n"))
    if not isinstance(what, Tensor) or mesh is not None or placements is not None:
        raise ValueError(
            '[shardwright] a shape needs both a mesh and placements, as in sw.visualize((8, 4), mesh, "S0").'
        )
    return Text(ops.picture(shape, ops.mesh_of(what), ops.placements(what)).rstrip("\n"))
