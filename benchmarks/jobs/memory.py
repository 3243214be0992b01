"""This process's memory, as Linux and glibc count it."""

import ctypes
import re
from pathlib import Path


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def resident():
    return _status("VmRSS")


def anonymous():
    """The process's own pages. Resident memory also counts libraries, which the kernel may drop."""
    return _status("RssAnon") + _status("VmSwap")


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated():
    """What malloc has handed out and not got back. Unlike resident memory, it leaves out freed gaps."""
    report = ctypes.CDLL(None).mallinfo2
    report.restype = _MallocInfo
    counts = report().counts
    mapped, in_heaps = counts[4], counts[7]
    return mapped + in_heaps


def peak_rise(work):
    """How far `work` takes the resident memory above where it started, and its result."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    result = work()
    return _status("VmHWM") - before, result
