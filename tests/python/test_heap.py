"""Training on the CPU keeps the gradients' room in glibc's heap. Each case needs fresh ranks."""

import ctypes
import os
import platform

import pytest
import ranks
import torch
from torch import nn

import shardwright as sw

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc only")

MIB = 1 << 20


def heap_shrinks_after_freeing(count):
    """Frees that many blocks of 1 MiB at the top of the heap."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    libc.free(libc.malloc(2 * MIB))  # from now on, glibc takes smaller blocks from the heap
    libc.malloc_trim(0)
    start, blocks = libc.sbrk(0), (ctypes.c_void_p * 1024)()
    for used in range(len(blocks)):
        blocks[used] = libc.malloc(MIB)
        if libc.sbrk(0) - start >= count * MIB:
            break
    top = libc.sbrk(0)
    for k in range(used + 1):
        libc.free(blocks[k])
    return libc.sbrk(0) < top


def train_and_free(mesh, layers, plan, setting, shrinks):
    os.environ.update(setting)
    model = sw.parallelize(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers))), mesh, plan)
    model(sw.shard(torch.ones(2, 1024), mesh, "S0")).sum().backward()
    assert heap_shrinks_after_freeing(72) == shrinks
    assert heap_shrinks_after_freeing(96)


@pytest.mark.parametrize(
    ("layers", "plan", "setting", "shrinks"),
    [
        (4, {}, {}, False),
        (8, {"*": "S0"}, {}, False),
        (3, {"*": "S0"}, {}, True),
        (4, {}, {"MALLOC_TOP_PAD_": "131072"}, True),
    ],
)
def test_the_heap_keeps_room_for_large_gradients_unless_the_user_tunes_it(layers, plan, setting, shrinks):
    assert not ranks.job(train_and_free, 2, layers=layers, plan=plan, setting=setting, shrinks=shrinks)
