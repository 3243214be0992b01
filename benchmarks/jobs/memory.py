"""This process's resident memory, as Linux counts it."""

import re
from pathlib import Path


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def resident():
    return _status("VmRSS")


def peak_rise(work):
    """How far `work` takes the resident memory above where it started, and its result."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    result = work()
    return _status("VmHWM") - before, result
