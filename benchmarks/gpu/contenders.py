"""A bfloat16 Llama's training step under each strategy: by shardwright, and by its peer."""

import copy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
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


class Trainer:
    """One step returns the loss over all ranks' tokens, which a data-parallel peer has to average by hand."""

    def __init__(self, model: nn.Module, batch: Tensor, averages: bool = False) -> None:
        self.model, self.batch, self.averages = model, batch, averages
        # A fused step cannot mix DTensors with plain tensors.
        kinds = dict.fromkeys(map(type, model.parameters()))
        groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
        self.optimizer = torch.optim.AdamW(groups, 1e-4, fused=True)

    def __call__(self) -> Tensor:
        loss = self.model(*self.batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss = loss.detach()
        if self.averages:
            dist.all_reduce(loss, dist.ReduceOp.AVG)
        return loss


def contests(
    mesh: DeviceMesh, size: Size, with_dtensor: bool = False
) -> dict[str, dict[str, Callable[[], Trainer]]]:
    """For each strategy, what makes each contender. The peer comes first."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        whole = Llama(size).to(DTYPE)
    batches = torch.randint(size.words, (mesh.size(), 2, *size.batch)).cuda()
    shared, own = batches[0], batches[dist.get_rank()]

    def fresh() -> Llama:
        return copy.deepcopy(whole)

    def megatron() -> Trainer:
        model = fresh()
        model.decoder = by_hand(model.decoder)
        return Trainer(model, shared)

    def dtensor() -> Trainer:
        styles = {
            key.removesuffix(".weight"): ColwiseParallel() if word == "S0" else RowwiseParallel()
            for key, word in PLAN.items()
        }
        model = fresh()
        parallelize_module(model.decoder.layers, mesh, styles)
        return Trainer(model, shared)

    def ddp() -> Trainer:
        options = {"gradient_as_bucket_view": True, "broadcast_buffers": False, "bucket_cap_mb": 25}
        model = DistributedDataParallel(fresh(), **options)
        if dist.get_backend() == "fake":  # Its all-reduce returns no result for DDP's own hook.
            model.register_comm_hook(None, noop_hook)
        return Trainer(model, own, True)

    def fsdp2() -> Trainer:
        model = fresh()
        for module in (*model.decoder.layers, model):
            fully_shard(module, mesh=mesh)
        return Trainer(model, own, True)

    def ours(plan: dict[str, str], inputs: str | None) -> dict[str, Callable[[], Trainer]]:
        def make(then: Callable[[nn.Module], nn.Module]) -> Trainer:
            return Trainer(then(sw.parallelize(fresh(), mesh, plan, inputs)), own if inputs else shared)

        return {
            "shardwright": lambda: make(lambda model: model),
            "compiled": lambda: make(lambda model: sw.compile(model, True)),
        }

    if mesh.size() == 1:
        return {"One rank": {"plain": lambda: Trainer(fresh(), shared), **ours(PLAN, None)}}
    others = {"DTensor": dtensor} if with_dtensor else {}
    return {
        "Tensor parallel": {"by hand": megatron, **ours(PLAN, None), **others},
        "Data parallel": {"DDP": ddp, **ours({}, "S0")},
        "ZeRO-3": {"FSDP2": fsdp2, **ours({"*": "F0"}, "S0")},
    }
