"""Running a model as its Plan says, beyond the placements of its parameters."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.distributed.device_mesh import DeviceMesh

from .._core.mesh import mesh_name
from .._core.ops import ops
from .._core.tensors import full, is_sharded
from .._model.arguments import Arguments, map_arguments, micro_batch, require_loss
from .._model.inputs import ModelCalls
from .block_calls import PlannedForward, planned_forwards
from .pipeline.schedule import Pipeline
from .pipeline.stage_map import StageMap
from .spec import Plan


class PlannedModel:
    """Creating one checks the plan and changes nothing; `attach` changes the model."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh, plan: Plan) -> None:
        self.mesh = mesh_name(mesh)
        self.document = document = plan.to_dict()
        document.pop("predicted", None)
        facts = [
            f"{key} {item}"
            for key, value in document.items()
            for item in (value if isinstance(value, list) else [value])
        ]
        if (k := ops.first_difference(facts, self.mesh)) >= 0:
            raise ValueError(
                f"[shardwright] the ranks pass different plans; this one has {facts[k:][:1]}. "
                "Load the same file on every rank."
            )
        plan.check(model, mesh)
        self.inputs = {entry["name"]: entry for entry in document["inputs"]}
        self.pipeline = Pipeline(StageMap(mesh, document)) if document["pipeline_axis"] else None
        self.placements = self.pipeline.map.placements() if self.pipeline else dict(plan)

    @staticmethod
    def of(model: nn.Module) -> "PlannedModel | None":
        owners = (getattr(hook, "__self__", None) for hook in model._forward_pre_hooks.values())
        return next((owner for owner in owners if isinstance(owner, PlannedModel)), None)

    @staticmethod
    def detach(model: nn.Module) -> None:
        if (earlier := PlannedModel.of(model)) is not None:
            earlier.handle.remove()
            for forward in planned_forwards(model):
                forward.remove()

    def attach(self, model: nn.Module, calls: ModelCalls) -> None:
        self.calls = calls
        self.handle = model.register_forward_pre_hook(self.before, with_kwargs=True)
        for block in self.document["blocks"]:
            move = functools.partial(self.moved, words=block["input"]) if "input" in block else None
            if move or block["recompute"]:
                PlannedForward(model.get_submodule(block["name"]), block["recompute"], move)
        for entry in self.document["parameters"]:
            if entry.get("keep_gathered") and not self.pipeline:
                ops.keep_gathered(model.get_parameter(entry["name"]))

    @_disable_dynamo
    def before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        def place(name: str, tensor: Tensor) -> Tensor:
            entry = self.inputs.get(name)
            return (
                self.moved(tensor, entry["placements"])
                if entry and len(entry["shape"]) == tensor.dim()
                else tensor
            )

        return map_arguments(model, (args, kwargs), place)

    def moved(self, tensor: Tensor, words: str) -> Tensor:
        """Within a step of a pipeline, tensors lie on the stage's mesh."""
        mesh = self.calls.mesh
        if self.pipeline and mesh == self.mesh:
            words = self.pipeline.map.on_whole_mesh(tensor.shape, words, None)
        if ops.placements(tensor) == words if is_sharded(tensor) else set(words) <= set("R,"):
            return tensor
        result: Tensor = ops.shard(tensor, mesh, words)
        return result


def step(model: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    """Forward and backward under any plan. Returns, on every rank, the mean of the micro-batches' losses, and
    adds its gradient to the parameters'. Without gradients enabled, it only computes the loss."""
    planned = PlannedModel.of(model)
    count = planned.document["micro_batches"] if planned else 1
    batches = [micro_batch(model, (args, kwargs), k, count) for k in range(count)]
    if planned and planned.pipeline and torch.is_grad_enabled():
        return planned.pipeline.step(model, planned.calls, batches)
    losses = []
    for own_args, own_kwargs in batches:
        loss = require_loss(model(*own_args, **own_kwargs)) / count
        if torch.is_grad_enabled():
            loss.backward()
        losses.append(full(loss.detach()))
    return sum(losses[1:], losses[0])
