"""A bfloat16 Llama's training step under each strategy: by shardwright, and by its peer."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw

sys.path.append(str(Path(__file__).parents[1] / "parallel"))
from llama import PLAN, Decoder, by_hand

DTYPE = torch.bfloat16


class Size(NamedTuple):
    width: int
    layers: int
    words: int
    batch: tuple[int, int]


SMALL, LARGE = Size(128, 4, 256, (2, 16)), Size(2048, 8, 32000, (8, 1024))
#: So few tokens that the GPU waits for the host.
SHORT = LARGE._replace(batch=(1, 64))


class Llama(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embed = nn.Embedding(size.words, size.width)
        self.decoder = Decoder(size.width, size.layers)
        self.norm, self.head = nn.RMSNorm(size.width), nn.Linear(size.width, size.words, bias=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.norm(self.decoder(self.embed(tokens))))
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class SavesOnCpu(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *batch: Tensor) -> Tensor:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return self.model(*batch)


class Trainer:
    """One step returns the loss over all ranks' tokens, which a data-parallel peer has to average by hand."""

    def __init__(self, model: nn.Module, batch: Tensor, averages: bool = False) -> None:
        self.model, self.batch, self.averages = model, batch, averages
        # A fused step cannot mix DTensors with plain tensors.
        kinds = dict.fromkeys(map(type, model.parameters()))
        groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
        self.optimizer = torch.optim.AdamW(groups, 1e-4, fused=True)

    def through(self, wrap: Callable[[nn.Module], Any]) -> "Trainer":
        self.model = wrap(self.model)
        return self

    def __call__(self) -> Tensor:
        loss = self.model(*self.batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss = loss.detach()
        if self.averages:
            dist.all_reduce(loss, dist.ReduceOp.AVG)
        return loss


Contests = dict[str, dict[str, Callable[[], Trainer]]]


class Contenders:
    """Each method makes one, from the same weights. In a contest, the peer comes first."""

    def __init__(self, mesh: DeviceMesh, size: Size) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.whole = Llama(size).to(DTYPE)
        batches = torch.randint(size.words, (mesh.size(), 2, *size.batch)).cuda()
        self.mesh, self.shared, self.own = mesh, batches[0], batches[dist.get_rank()]

    def fresh(self) -> Llama:
        return copy.deepcopy(self.whole)

    def plain(self) -> Trainer:
        return Trainer(self.fresh(), self.shared)

    def megatron(self) -> Trainer:
        model = self.fresh()
        model.decoder = by_hand(model.decoder)
        return Trainer(model, self.shared)

    def dtensor(self) -> Trainer:
        styles = {
            key.removesuffix(".weight"): ColwiseParallel() if word == "S0" else RowwiseParallel()
            for key, word in PLAN.items()
        }
        model = self.fresh()
        parallelize_module(model.decoder.layers, self.mesh, styles)
        return Trainer(model, self.shared)

    def ddp(self) -> Trainer:
        options = {"gradient_as_bucket_view": True, "broadcast_buffers": False, "bucket_cap_mb": 25}
        model = DistributedDataParallel(self.fresh(), **options)
        if dist.get_backend() == "fake":  # Its all-reduce returns no result for DDP's own hook.
            model.register_comm_hook(None, noop_hook)
        return Trainer(model, self.own, True)

    def fsdp2(self, **options: Any) -> Trainer:
        model = self.fresh()
        for module in (*model.decoder.layers, model):
            fully_shard(module, mesh=self.mesh, **options)
        return Trainer(model, self.own, True)

    def ours(self, plan: dict[str, str], inputs: str | None = None, **options: Any) -> Trainer:
        model = sw.parallelize(self.fresh(), self.mesh, plan, inputs, **options)
        return Trainer(model, self.own if inputs else self.shared)

    def strategies(self, with_dtensor: bool = False) -> Contests:
        def ours(plan: dict[str, str], inputs: str | None = None) -> dict[str, Callable[[], Trainer]]:
            return {
                "shardwright": lambda: self.ours(plan, inputs),
                "compiled": lambda: self.ours(plan, inputs).through(partial(sw.compile, fullgraph=True)),
            }

        if self.mesh.size() == 1:
            return {"One rank": {"plain": self.plain, **ours(PLAN)}}
        others = {"DTensor": self.dtensor} if with_dtensor else {}
        return {
            "Tensor parallel": {"by hand": self.megatron, **ours(PLAN), **others},
            "Data parallel": {"DDP": self.ddp, **ours({}, "S0")},
            "ZeRO-3": {"FSDP2": self.fsdp2, **ours({"*": "F0"}, "S0")},
        }

    def inductor(self) -> Contests:
        torch.compiler.reset()  # Otherwise a second size would make all sizes symbolic.
        contenders = {
            "by hand under torch.compile": lambda: self.megatron().through(torch.compile),
            "shardwright under torch.compile": lambda: self.ours(PLAN).through(torch.compile),
            "by hand, eager": self.megatron,
        }
        return {"Tensor parallel": contenders}

    def offloading(self) -> Contests:
        state = ["parameters", "optimizer"]
        return {
            "Offloading": {
                "plain": self.plain,
                "activations": lambda: self.ours({}, offload="activations"),
                "save_on_cpu": lambda: self.plain().through(SavesOnCpu),
                "optimizer": lambda: self.ours({}, offload="optimizer"),
                "parameters and optimizer": lambda: self.ours({"*": "F0"}, "S0", offload=state),
                "FSDP2 with CPUOffloadPolicy": lambda: self.fsdp2(offload_policy=CPUOffloadPolicy()),
            }
        }
