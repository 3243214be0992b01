"""A sharded tensor stands for the whole batch, so a SyncBatchNorm has nothing left to synchronize."""

import functools

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._compat.torch_private import BatchNorm


class _Unsynchronized(nn.SyncBatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        result: Tensor = BatchNorm.forward(self, input)
        return result


@functools.cache
def _without_collectives(kind: type) -> type:
    bases = (_Unsynchronized,) if kind is nn.SyncBatchNorm else (kind, _Unsynchronized)
    return type(kind.__name__, bases, {})


def unsynchronize(model: nn.Module, mesh: DeviceMesh) -> None:
    """A norm whose group reaches beyond the mesh stays as it is."""
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm) and not isinstance(module, _Unsynchronized):
            ranks = dist.get_process_group_ranks(module.process_group) if dist.is_initialized() else []
            if set(ranks) <= set(mesh.mesh.flatten().tolist()):
                kind: type = type(module)
                module.__class__ = _without_collectives(kind)
