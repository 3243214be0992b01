"""Compiled graphs, micro-batches and pipelines, whose modules cannot be watched one by one.

Their results and gradients are compared with those of the eager call, which is compared with one device.
"""

import contextlib
import zlib
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.closeness import Precision, nudge
from ..._core.ops import ops
from ..._core.tensors import full, local
from ..._core.walker import map_leaves
from ..._model.arguments import find_loss
from ..._plan.step import step as planned_step
from .borders import is_dense
from .findings import Finding, Findings
from .ranks import Ranks
from .recording import Trace, dense_buffers
from .shelf import Shelf
from .step import Step, backward_from


class Shortcut:
    def __init__(
        self,
        step: Step,
        trace: Trace,
        ranks: Ranks,
        shelf: Shelf,
        eager: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        self.step, self.trace, self.ranks, self.shelf, self.eager = step, trace, ranks, shelf, eager
        self.precision = max([Precision(), *trace.precision.values(), *trace.summed.values()])

    def compiled(self, model: nn.Module) -> list[Finding]:
        def call(model: nn.Module) -> Any:
            args, kwargs = self.step.fresh_arguments()
            output = model(*args, **kwargs)
            backward_from(output, contextlib.nullcontext)
            return output

        return self._compare("compiled", lambda: call(model), lambda: call(self.step.model))

    def planned(self, model: nn.Module) -> list[Finding]:
        def in_parts() -> Tensor:
            args, kwargs = self.step.fresh_arguments()
            return planned_step(model, *args, **kwargs).reshape(())

        def at_once() -> Tensor:
            args, kwargs = self.step.fresh_arguments()
            loss = find_loss(self.step.model(*args, **kwargs))
            assert loss is not None
            backward_from(loss, contextlib.nullcontext)
            return loss.reshape(())

        return self._compare("in sw.step", in_parts, at_once)

    def _results(self, run: Callable[[], object], seed: int = 0) -> Generator[tuple[str, Tensor], None, None]:
        copied = dict(self.step.model.named_parameters()) if seed else self.trace.written
        with self.step.rehearsed(copied) as parameters:
            for name, parameter in parameters.items() if seed else ():
                nudge(local(parameter.detach()), self.precision, seed * zlib.crc32(name.encode()))
                ops.mark_written(parameter)
            results: dict[str, Tensor] = {}
            map_leaves(Tensor, lambda path, tensor: results.setdefault(f"output{path}", tensor), run())
            yield from ((what, tensor.detach()) for what, tensor in results.items() if is_dense(tensor))
            yield from ((f"buffer {name}", buffer) for name, buffer in dense_buffers(self.step.model))
            for name, parameter in reversed(parameters.items()):
                if parameter.requires_grad:
                    gradient, parameter.grad = parameter.grad, None
                    yield f"gradient of {name}", torch.zeros_like(parameter) if gradient is None else gradient

    def _compare(self, how: str, fast: Callable[[], object], slow: Callable[[], object]) -> list[Finding]:
        findings = Findings(self.ranks, self.shelf)
        with contextlib.closing(self._results(fast)) as results:
            kept = self.ranks.survey({what: self.shelf.keep(tensor) for what, tensor in results})

        def expected(seed: int) -> None:
            with self.eager(), contextlib.closing(self._results(slow, seed)) as results:
                for what, tensor in results:
                    key, backward = (what,), what.startswith("gradient")
                    finding = Finding("", f"{what}, {how},", backward, self.precision, next(findings.clock))
                    if what not in kept:
                        findings.refute(key, finding, "is missing")
                    elif findings.needs(key):
                        findings.compare(
                            key, finding, kept[what], kept[what].whole(), full(tensor).to_dense()
                        )

        expected(0)
        return findings.calibrate(expected)
