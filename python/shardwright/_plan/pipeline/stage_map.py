"""Which of a pipeline's stages has each block and parameter of a plan, and which ranks have each stage."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..._core.mesh import is_virtual, mesh_name, virtual_mesh
from ..._core.ops import ops
from .stage import Stage


class StageMap:
    def __init__(self, mesh: DeviceMesh, document: dict[str, Any]) -> None:
        self.device_mesh, self.mesh, self.document = mesh, mesh_name(mesh), document
        self.stage_mesh = _stage_mesh(mesh, document)
        self.axis = [axis["name"] for axis in document["mesh"]].index(document["pipeline_axis"])
        self.size = mesh.size(self.axis)
        self.count = document["blocks"][-1]["stage"] + 1 if document["blocks"] else 1
        #: None for a parameter that all stages keep.
        self.stage_of = {entry["name"]: self._stage_of(entry) for entry in document["parameters"]}

    def _stage_of(self, entry: dict[str, Any]) -> int | None:
        if "stage" in entry:
            return {"first": 0, "last": self.count - 1, "all": None}[entry["stage"]]
        return next(
            (b["stage"] for b in self.document["blocks"] if entry["name"].startswith(b["name"] + ".")), None
        )

    def on_whole_mesh(self, shape: Sequence[int], words: str, stage: int | None) -> str:
        owner = -1 if stage is None else stage % self.size
        return str(ops.across_stages(shape, self.stage_mesh, words, self.mesh, self.axis, owner))

    def placements(self) -> dict[str, str]:
        return {
            entry["name"]: self.on_whole_mesh(
                entry["shape"], entry["placements"], self.stage_of[entry["name"]]
            )
            for entry in self.document["parameters"]
        }

    def stages(self, model: nn.Module, device: torch.device) -> list[Stage]:
        first = {entry["name"] for entry in self.document["parameters"] if entry.get("stage") == "first"}
        first_only = [
            name
            for name, module in model.named_modules()
            if module._parameters
            and not module._modules
            and all(own in first for own, _ in module.named_parameters(name))
        ]
        blocks = [(name, 0) for name in first_only]
        blocks += [(block["name"], block["stage"]) for block in self.document["blocks"]]
        return [
            Stage(
                self.stage_mesh,
                device,
                skipped=[name for name, stage in blocks if stage < index],
                own=[name for name, stage in blocks if stage == index],
                is_last=index == self.count - 1,
            )
            for index in range(self.count)
        ]


def _stage_mesh(mesh: DeviceMesh, document: dict[str, Any]) -> str:
    others = {a["name"]: a["size"] for a in document["mesh"] if a["name"] != document["pipeline_axis"]}
    if is_virtual(mesh):
        return mesh_name(virtual_mesh(rank=0, **others or {"stage": 1}))
    if others:
        return mesh_name(mesh[tuple(others)])
    group = mesh.get_group(0).group_name
    return str(ops.define_mesh(["stage"], [1], [0], [group], [dist.get_rank()], mesh.device_type))
