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
    """This process's totals. docs/internals/simulation.md lists the names."""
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
