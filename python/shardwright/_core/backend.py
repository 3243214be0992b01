"""The process group backend "shardwright": gloo, with shared memory in front of it."""

import datetime

import torch.distributed as dist

from .._compat.torch_private import Store, gloo_group
from .ops import ops

SHARED_MEMORY = "shardwright"


def _create(store: Store, rank: int, ranks: int, timeout: datetime.timedelta) -> dist.ProcessGroup:
    group: dist.ProcessGroup = gloo_group(store, rank, ranks, timeout)
    ops.use_shared_memory(group.boxed())
    return group


dist.Backend.register_backend(SHARED_MEMORY, _create, devices=["cpu"])
