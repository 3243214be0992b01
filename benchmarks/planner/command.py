"""Runs the `shardwright` command and reads what the kernel counted for it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

COMMAND = os.environ.get("SHARDWRIGHT_COMMAND", str(Path(sys.executable).with_name("shardwright")))


@dataclass
class Outcome:
    text: str
    wall_s: float
    cpu_s: float
    peak_mb: float  # never less than this interpreter's own size, which the child inherits

    @property
    def json(self):
        return json.loads(self.text)


def measure(*command, may_fail=False):
    start = time.perf_counter()
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, text=True) as child:
        text = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status and may_fail:
        return None
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return Outcome(text, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def shardwright(verb, document, *options, may_fail=False):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(document, file)
        file.flush()
        return measure(COMMAND, verb, file.name, *options, may_fail=may_fail)


def without(entry, *keys):
    return {key: value for key, value in entry.items() if key not in keys}
