"""Which of a pipeline's stages has each block and parameter of a plan, and which ranks have each stage."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..._compat.torch_private import own_parameters
from ..._core.errors import InputError
from ..._core.mesh import is_virtual, mesh_name, virtual_name
from ..._core.ops import ops
from ..._core.placements import Placements
from ..micro.facts import Handover
from ..spec import PlanSpec
from ..taps import Tap
from .stage import Stage


class StageMap:
    def __init__(self, mesh: DeviceMesh, spec: PlanSpec) -> None:
        self.device_mesh, self.mesh, self.spec = mesh, mesh_name(mesh), spec
        self.stage_mesh = _stage_mesh(mesh, spec)
        self.axis = [name == spec.pipeline_axis for name in spec.axes].index(True)
        self.size = mesh.size(self.axis)
        self.count = max((block.stage for block in spec.blocks.values()), default=0) + 1
        #: None for a parameter that all stages keep.
        self.stage_of = {name: self._stage_of(name) for name in spec.parameters}

    def _stage_of(self, name: str) -> int | None:
        if stage := self.spec.parameters[name].stage:
            return {"first": 0, "last": self.count - 1, "all": None}[stage]
        return next(
            (b.stage for prefix, b in self.spec.blocks.items() if name.startswith(prefix + ".")), None
        )

    def on_whole_mesh(self, shape: Sequence[int], placements: Placements, stage: int | None) -> Placements:
        owner = -1 if stage is None else stage % self.size
        words = ops.across_stages(shape, self.stage_mesh, str(placements), self.mesh, self.axis, owner)
        return Placements.parse(words)

    def placements(self) -> dict[str, Placements]:
        return {
            name: self.on_whole_mesh(entry.shape, entry.placements, self.stage_of[name])
            for name, entry in self.spec.parameters.items()
        }

    def check_handovers(self, handovers: Iterable[Handover]) -> tuple[frozenset[Tap], str | None]:
        """The taps that the stages must carry, and a block with an inner value that they cannot.

        It refuses any other output that skips the end of a stage, and any use of another rank's parameter.
        """
        stage_of = {name: block.stage for name, block in self.spec.blocks.items()}
        ends = {stage: name for name, stage in stage_of.items()}
        taps, leaking = set(), None
        for block, is_output, reader, tap, is_parameter in sorted(handovers, key=repr):
            stage = stage_of.get(reader, self.count - 1)
            if is_parameter:
                if (home := self.stage_of.get(block)) is not None and (home - stage) % self.size:
                    raise InputError(
                        f"stage {stage} of the pipeline needs a value or a parameter of another stage: it "
                        f'reads {block}. Let sw.plan choose the stages, or mark it with "stage": "all".'
                    )
            elif stage_of[block] < stage and tap and not reader:
                taps.add(tap)
            elif stage_of[block] < stage and not is_output:
                leaking = leaking or block
            elif stage_of[block] < stage and block != ends[stage - 1]:
                raise InputError(
                    f"stage {stage} of the pipeline needs a value or a parameter of another stage: it reads "
                    f"an output of {block}, and gets only those of {ends[stage - 1]}. Let sw.plan choose the "
                    "stages, for the arguments that sw.step gets."
                )
        return frozenset(taps), leaking

    def stages(self, model: nn.Module, device: torch.device, taps: frozenset[Tap]) -> list[Stage]:
        first = {name for name, entry in self.spec.parameters.items() if entry.stage == "first"}
        blocks = [
            (name, 0)
            for name, module in model.named_modules()
            if own_parameters(module)
            and next(module.children(), None) is None
            and all(own in first for own, _ in module.named_parameters(name))
        ]
        blocks += [(name, block.stage) for name, block in self.spec.blocks.items()]
        return [
            Stage(
                self.stage_mesh,
                device,
                skipped=[name for name, stage in blocks if stage < index],
                own=[name for name, stage in blocks if stage == index],
                is_last=index == self.count - 1,
                taps=taps,
            )
            for index in range(self.count)
        ]


def _stage_mesh(mesh: DeviceMesh, spec: PlanSpec) -> str:
    others = {name: size for name, size in spec.axes.items() if name != spec.pipeline_axis}
    if is_virtual(mesh):
        return virtual_name(others or {"stage": 1})
    if others:
        return mesh_name(mesh[tuple(others)])
    group = mesh.get_group(0).group_name
    return ops.define_mesh(["stage"], [1], [0], [group], [dist.get_rank()], mesh.device_type)
