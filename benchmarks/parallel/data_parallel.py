"""Data parallelism beside DDP, and F0 parameters beside FSDP2."""

import copy

import torch
import torch.distributed as dist
from llama import Decoder
from measure import Step, check_agreement, peak_bytes, race, report, start
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw

WIDTH, BATCH = 512, (4, 64)


class Trainer:
    def __init__(self, model: nn.Module, batch: Tensor) -> None:
        self.model, self.batch = model, batch
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def __call__(self) -> None:
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def piece_of_weight(self) -> Tensor:
        return piece([*self.model.parameters()][2])

    def resident(self) -> list[Tensor]:
        states = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return [piece(tensor) for tensor in (*self.model.parameters(), *states)]


def piece(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else sw.local(tensor)).detach()


def main() -> None:
    mesh = start("cpu")
    whole = Decoder(WIDTH).to(mesh.device_type)
    batch = torch.randn(mesh.size(), *BATCH, WIDTH)[dist.get_rank()].to(mesh.device_type)
    split = sw.from_local(batch, mesh, "S0")

    shared = DeviceMesh.from_group(dist.new_group(backend="shardwright"), "cpu")

    def ddp(ranks: DeviceMesh) -> nn.Module:
        options = {"gradient_as_bucket_view": True, "static_graph": True, "broadcast_buffers": False}
        return DistributedDataParallel(copy.deepcopy(whole), process_group=ranks.get_group(), **options)

    def fsdp(ranks: DeviceMesh) -> nn.Module:
        model = copy.deepcopy(whole)
        for module in (*model.layers, model):
            fully_shard(module, mesh=ranks)
        return model

    for workload, peer, make, plan in (("Data parallel", "DDP", ddp, {}), ("F0", "FSDP2", fsdp, {"*": "F0"})):
        ours = sw.parallelize(copy.deepcopy(whole), mesh, plan)
        trainers = {f"{peer} on gloo": Trainer(make(mesh), batch), peer: Trainer(make(shared), batch)}
        trainers["shardwright"] = Trainer(ours, split)
        if not plan:
            trainers["compiled"] = Trainer(
                sw.compile(sw.parallelize(copy.deepcopy(whole), mesh), True), split
            )
        steps: dict[str, Step] = dict(trainers)
        seconds = race(steps, turns=25, warm=3)
        check_agreement({name: trainer.piece_of_weight for name, trainer in trainers.items()})
        for name in (f"{peer} on gloo", peer):
            report(f"{workload}, step", seconds, name)
        if plan:
            peaks = {name: peak_bytes(trainer, trainer.resident()) for name, trainer in trainers.items()}
            report(f"{workload}, peak memory", peaks, peer, "B")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
