"""Running a model's stages under a schedule of torch.distributed.pipelining."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._core.errors import InputError, cause_of
from ..._core.job import from_all_ranks
from ..._core.ops import ops
from ..._core.placements import Placements, Replicate
from ..._core.tensors import full, is_sharded
from ..._core.walker import tensors_in
from ..._model.arguments import Arguments, map_arguments
from ..._model.blocks import forward_replaced
from ..._model.dry_run import dry_run, replaced
from ..._model.state import ParallelState, compiled_parts, uncompiled
from ..block_calls import without_dynamo
from ..micro.facts import Findings
from ..micro.sums import Sums
from ..taps import Tap
from .draws import Draws
from .stage import OutputSpecs, Stage
from .stage_map import StageMap

#: Each shape of batch has its own schedule, with its own buffers.
KEPT_SCHEDULES = 4


class _Prepared(NamedTuple):
    schedule: Any
    loss_dtype: torch.dtype
    #: The buffers that a step changes, and the coordinate of the rank that has their true values.
    buffers: dict[str, int]


class _Running(NamedTuple):
    model: nn.Module
    batches: list[Arguments]
    #: None for an uncut batch.
    sums: Sums | None
    draws: Draws
    #: Per stage, the numbers of the micro-batches that it has yet to run.
    turns: dict[int, Iterator[int]]

    def call(self, stage: int) -> object:
        index = next(self.turns[stage])
        with self.draws.micro_batch(index):
            args, kwargs = self.batches[index]
            return self.sums.run(self.model, index) if self.sums else self.model(*args, **kwargs)


class _Calling(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


class Pipeline:
    def __init__(self, stages: StageMap) -> None:
        self.map = stages
        self.prepared: collections.OrderedDict[str, _Prepared] = collections.OrderedDict()
        self.running: _Running | None = None

    def __deepcopy__(self, _: object) -> "Pipeline":
        return Pipeline(self.map)

    def step(
        self,
        model: nn.Module,
        state: ParallelState,
        batches: list[Arguments],
        findings: Findings,
        taps: frozenset[Tap],
    ) -> Tensor | None:
        """None, and no gradient, if on some stage the model does not run as it did in the trial."""
        self.group = self.map.device_mesh.get_group(self.map.axis)
        self.here = dist.get_rank(self.group)
        self.device = torch.empty(0, device=self.map.device_mesh.device_type).device
        batches = [self._on_stage(uncompiled(model), batch) for batch in batches]
        sums = Sums(findings, batches) if len(batches) > 1 else None
        names = [name for name, b in self.map.spec.blocks.items() if b.stage % self.map.size == self.here]
        # A stage is cut out of the model's forward as it runs, so only its unwatched blocks can be graphs.
        compiled = compiled_parts(model, [name for name in names if not (sums and name in sums.blocks)])
        model = uncompiled(model)
        blocks = {name: model.get_submodule(name) for name in self.map.spec.blocks}
        own, foreign = self._parameters(model)
        ops.enter_shared_random(self.map.mesh, True)
        try:
            with (
                replaced(model, own | foreign),
                self._calls_on_stage(state),
                contextlib.ExitStack() as scopes,
            ):
                prepared = self._prepare(model, batches, list(foreign.values()), taps)
                for block, forward in compiled.items():
                    scopes.enter_context(forward_replaced(block, forward))
                draws = Draws(self.device)
                scopes.enter_context(draws.attached({name: blocks[name] for name in names}))
                running = _Running(model, batches, sums, draws, {})
                if sums:
                    scopes.enter_context(sums.attached(model, blocks))
                if sums and findings.surveys:
                    with sums.survey():
                        self._run(prepared.schedule.eval, running)
                losses = self._run(prepared.schedule.step, running)
            return self._finish(model, own, losses, prepared, running)
        finally:
            ops.leave_shared_random()

    def _run(self, schedule: Callable[..., object], running: "_Running") -> list[Tensor]:
        losses: list[Tensor] = []
        self.running = running._replace(turns={stage: itertools.count() for stage in range(self.map.count)})
        try:
            # The stages take their micro-batches themselves; the schedule only counts them.
            counter = torch.zeros(len(running.batches), device=self.device)
            schedule(*((counter,) if self.here == 0 else ()), target=counter, losses=losses)
        except RuntimeError as error:
            # torch puts a list of the stage's inputs in the place of the model's own error.
            if error.__cause__ is not None and "failed to run forward" in str(error):
                raise error.__cause__ from error.__cause__.__cause__
            raise
        finally:
            self.running = None
        return losses

    def _on_stage(self, model: nn.Module, batch: Arguments) -> Arguments:
        def narrowed(name: str, tensor: Tensor) -> Tensor:
            if tensor.requires_grad:
                raise InputError(
                    f"a pipeline gives its inputs no gradient, but {name} needs one. Detach it, or compute "
                    "it inside the model."
                )
            if not is_sharded(tensor):
                return tensor
            if Placements.of(tensor)[self.map.axis] != Replicate():
                raise InputError(f"every stage needs {name}. Place it as R on the pipeline's axis.")
            return ops.stage_parameter(tensor, self.map.stage_mesh, self.map.axis)

        return map_arguments(model, batch, narrowed)

    @contextlib.contextmanager
    def _calls_on_stage(self, state: ParallelState) -> Iterator[None]:
        state.mesh = self.map.stage_mesh
        try:
            yield
        finally:
            state.mesh = self.map.mesh

    def _parameters(self, model: nn.Module) -> tuple[dict[Tensor, Tensor], dict[Tensor, Tensor]]:
        """This rank's parameters on the stage's mesh, and stand-ins without memory for the others."""
        own: dict[Tensor, Tensor] = {}
        foreign: dict[Tensor, Tensor] = {}
        parameters = dict(model.named_parameters())
        for name, entry in self.map.spec.parameters.items():
            parameter, stage = parameters[name], self.map.stage_of[name]
            if stage is None or stage % self.map.size == self.here:
                own[parameter] = ops.stage_parameter(parameter.detach(), self.map.stage_mesh, self.map.axis)
                own[parameter].requires_grad_(parameter.requires_grad)
                if entry.keep_gathered:
                    ops.keep_gathered(own[parameter])
            else:
                real = parameter.is_floating_point()
                one = torch.full((), math.nan if real else 0, dtype=parameter.dtype, device=self.device)
                foreign[parameter] = one.expand(parameter.shape).requires_grad_(real)
        return own, foreign

    def _prepare(
        self, model: nn.Module, batches: list[Arguments], foreign: list[Tensor], taps: frozenset[Tap]
    ) -> _Prepared:
        kind = f"{len(batches)} {sorted(taps, key=repr)} {_describe(model, batches[0])}"
        if kind not in self.prepared:
            stages = self.map.stages(model, self.device, taps)
            specs, buffers = self._rehearse(model, stages, batches[0], foreign)
            schedule = self._schedule(stages, specs, len(batches))
            self.prepared[kind] = _Prepared(schedule, specs[""][0].dtype, buffers)
            if len(self.prepared) > KEPT_SCHEDULES:
                self.prepared.popitem(last=False)
        self.prepared.move_to_end(kind)
        return self.prepared[kind]

    def _rehearse(
        self, model: nn.Module, stages: list[Stage], batch: Arguments, foreign: list[Tensor]
    ) -> tuple[OutputSpecs, dict[str, int]]:
        """Stage after stage runs forward once, leaving no trace. An error in one is raised by all."""
        specs: OutputSpecs = {}
        owners: dict[str, int] = {}
        for index, stage in enumerate(stages):
            report: list[Any] = [None, None, None]
            if index % self.map.size == self.here:
                spares = {buffer: buffer.clone() for buffer in model.buffers()}
                named = dict(model.named_buffers())
                try:
                    with dry_run(model, spares), without_dynamo():
                        report[0] = stage.rehearse(model, batch, specs, foreign)
                        report[1] = _changed_buffers(model, named)
                except Exception as error:
                    report[2] = f"{type(error).__name__}: {cause_of(error)}"
            axis = self.map.spec.pipeline_axis or ""
            report = from_all_ranks(report, self.group, "pipeline", axis)[index % self.map.size]
            if report[2] is not None:
                raise InputError(f"stage {index} of the pipeline cannot run. {report[2]}")
            specs |= report[0]
            owners = dict.fromkeys(report[1], index % self.map.size) | owners
        return specs, owners

    def _schedule(self, stages: list[Stage], specs: OutputSpecs, batches: int) -> Any:
        from torch.distributed import pipelining

        linked_stage = _stage_class(dist.ProcessGroup.unbox(ops.stage_link(self.map.mesh, self.map.axis)))

        def wrapped(index: int) -> Any:
            stage = stages[index]

            def forward(*received: Tensor) -> Any:
                running = self.running
                assert running is not None
                # torch 2.11 gives its buffers no gradient if a schedule's first run is an evaluation.
                received = tuple(piece.requires_grad_() for piece in received) if index else ()
                with torch.set_grad_enabled(not (running.sums and running.sums.surveying)):
                    call = functools.partial(running.call, index)
                    pieces = stage.forward(running.model, call, specs, received)
                return pieces[0] if stage.is_last else tuple(pieces)

            loss = torch.zeros(1, dtype=specs[""][0].dtype, device=self.device, requires_grad=True)
            return linked_stage(
                _Calling(forward),
                index,
                self.map.count,
                self.device,
                input_args=stage.examples(specs, stage.skipped)
                if index
                else (torch.zeros(1, device=self.device),),
                output_args=(loss,) if stage.is_last else stage.examples(specs, stage.skipped + stage.own),
                group=self.group,
            )

        own = [wrapped(index) for index in range(self.here, self.map.count, self.map.size)]
        options: Any = {"loss_fn": lambda loss, _: loss.sum() / batches, "scale_grads": False}
        # torch's interleaved 1F1B runs in rounds of equal length.
        if len(own) > 1 and batches % max(batches // self.map.size, 1):
            return pipelining.ScheduleLoopedBFS(own, batches, **options)
        if len(own) > 1:
            return pipelining.ScheduleInterleaved1F1B(own, batches, **options)
        # With fewer micro-batches than stages, torch's 1F1B refuses, and GPipe holds no more.
        if self.map.spec.schedule == "gpipe" or batches < self.map.count:
            return pipelining.ScheduleGPipe(own[0], batches, **options)
        return pipelining.Schedule1F1B(own[0], batches, **options)

    def _finish(
        self,
        model: nn.Module,
        own: dict[Tensor, Tensor],
        losses: list[Tensor],
        prepared: _Prepared,
        running: _Running,
    ) -> Tensor | None:
        """Hands the gradients to the model's parameters, and brings the stages to one loss and one state."""
        parameters = list(model.parameters())
        gradients = [own[parameter].grad if parameter in own else None for parameter in parameters]
        # Which stages have a gradient is known on the hosts, so the device is not waited for.
        flags = [
            bool(running.sums and running.sums.strayed),
            running.draws.drew,
            *(g is not None for g in gradients),
        ]
        strayed, drew, *holders = map(
            sum, zip(*ops.numbers_along([*map(int, flags)], self.map.mesh, self.map.axis), strict=True)
        )
        if strayed:
            return None
        if drew:
            running.draws.advance()
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for loss in losses:
            total += loss.detach()
        ops.copy_from_stage(total, self.map.mesh, self.map.axis, (self.map.count - 1) % self.map.size)
        with torch.no_grad():
            for parameter, gradient, stages in zip(parameters, gradients, holders, strict=True):
                if stages:
                    whole = ops.whole_mesh_gradient(
                        parameter.detach(), gradient, self.map.stage_mesh, self.map.axis
                    )
                    parameter.grad = whole if parameter.grad is None else parameter.grad.add_(whole)
            for name, owner in prepared.buffers.items():
                values = full(buffer := model.get_buffer(name))
                ops.copy_from_stage(values, self.map.mesh, self.map.axis, owner)
                if is_sharded(buffer):
                    buffer.copy_(values)
                torch.autograd.graph.increment_version(buffer)
        return total.to(prepared.loss_dtype)


def _stage_class(link: dist.ProcessGroup) -> Any:
    """A stage whose messages the schedule posts to `link`, which logs them and names their failures."""
    from torch.distributed.pipelining import PipelineStage

    def linked(name: str) -> Callable[..., list[dist.P2POp]]:
        def method(stage: Any, *args: Any, **kwargs: Any) -> list[dist.P2POp]:
            messages: list[dist.P2POp] = getattr(PipelineStage, name)(stage, *args, **kwargs)
            for message in messages:
                message.group = link
            return messages

        return method

    names = ("get_fwd_recv_ops", "get_fwd_send_ops", "get_bwd_recv_ops", "get_bwd_send_ops")
    return type("LinkedStage", (PipelineStage,), {name: linked(name) for name in names})


def _describe(model: nn.Module, batch: Arguments) -> str:
    """All that decides what the stages send, in a form on which all ranks agree."""
    tensors = [(ops.describe(t), is_sharded(t) and ops.placements(t)) for t in tensors_in(batch)]
    flags = [
        (name, value)
        for name, value in (*enumerate(batch[0]), *batch[1].items())
        if isinstance(value, bool | None)
    ]
    device = next(model.parameters()).device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return repr((tensors, flags, list(batch[1]), [module.training for module in model.modules()], autocast))


def _changed_buffers(model: nn.Module, before: dict[str, Tensor]) -> list[str]:
    """All buffers of each module that has changed one: the others may change with other data."""
    changed = (name for name, now in model.named_buffers() if name in before and not now.equal(before[name]))
    modules = {name.rpartition(".")[0] for name in changed}
    return [name for name in before if name.rpartition(".")[0] in modules]
