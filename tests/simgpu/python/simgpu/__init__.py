"""What a program can ask of the simulated GPUs. Importable only under `run`."""

import collections
import contextlib
import ctypes
import os
from pathlib import Path

BUILD = Path(os.environ["SIMGPU_BUILD"])
device = ctypes.CDLL(str(BUILD / "libcuda.so.1"))
device.simgpuCounters.restype = ctypes.c_char_p


class Counts(collections.Counter):
    def total_of(self, prefix):
        return sum(value for name, value in self.items() if name.startswith(prefix))


def counters():
    """This process's totals, by name:

    sync.stream, .event, .device, .free   the host's waits for the GPU
    stream.wait                           a stream's waits for an event
    nccl.all_reduce, nccl.send, ...       NCCL's calls; bytes.nccl.* adds up the larger buffer of each
    nccl.launches, .communicators, .register   groups of calls, communicators made, calls of ncclCommRegister
    overlapped.launches, .bytes           NCCL launches that nothing orders against some matrix product
    kernel.NAME                           operators that reached a kernel, each as one
    copy.h2d, .d2h, .d2d                  calls of cudaMemcpy; bytes.copy.* adds up their sizes
    bytes.copied                          what copies, casts, concatenations and splits write on the device,
                                          and a product with a host scalar into out=, as DDP packs a bucket
    cublaslt.heuristic, .refused, .reduction_mask.N   requests for an algorithm, those that found none, and
                                          those that allowed the reduction schemes N
    graph.launch, graph.allocate          replays, and allocations that became nodes; a replay counts its NCCL
                                          launches, but not its operators
    driver.allocate, context.N            allocations from the driver, and 1 for each device in use
    """
    lines = device.simgpuCounters().decode().splitlines()
    return Counts({name: int(value) for name, value in (line.split("\t") for line in lines)})


@contextlib.contextmanager
def counting():
    """Yields counts that, after the block, hold what it added."""
    before, added = counters(), Counts()
    yield added
    added.update(counters() - before)


def take_faults(everywhere=False):
    """The faults that this process, or any in SIMGPU_FOLDER, has reported. They no longer fail the run."""
    faults = []
    for file in Path(os.environ["SIMGPU_FOLDER"]).glob(f"faults.{'*' if everywhere else os.getpid()}"):
        faults += file.read_text().splitlines()
        file.unlink()
    return faults
