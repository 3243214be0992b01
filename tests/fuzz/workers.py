"""Forked ranks that run programs, and are replaced when one hangs or dies. This needs Linux."""

import contextlib
import ctypes
import datetime
import itertools
import math
import multiprocessing.connection
import os
import platform
import signal
import struct
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import shardwright as sw
from fuzz.running import attempt

PATIENCE_SECONDS = 90
# A mesh keeps what it has learnt, so fresh ranks take other ways than old ones.
PROGRAMS_PER_START = 1500
COMPILES_PER_RESET = 200
# The number of a system call that Python lacks. Linux heeds its length of a turn from 6.12 on.
SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
TURN_NANOSECONDS = 30_000_000


def take_long_turns():
    """A rank that loses its core while it sends holds a lock, on which gloo's own thread then spins."""
    attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_BATCH, 0, os.nice(0), 0, TURN_NANOSECONDS, 0, 0)
    ctypes.CDLL(None).syscall(SCHED_SETATTR[platform.machine()], 0, attributes, 0)


def serve(pipe, rank, shape, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # PyTorch renews its thread pool at the first use after a fork, and aborts if two threads do so at once.
    torch.set_num_threads(1)
    take_long_turns()
    timeout = datetime.timedelta(seconds=2 * PATIENCE_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, math.prod(shape), rank)
    mesh = sw.mesh(device="cpu", **dict(zip("abcdefgh", shape, strict=False)))
    pipe.send(None)
    for count in itertools.count(1):
        program = pipe.recv()
        pipe.send(attempt(program, mesh))
        if program["compile"] is not None and count % COMPILES_PER_RESET == 0:
            torch._dynamo.reset()


class Workers:
    def __init__(self, shape):
        self.shape, self.pids, self.pipes, self.served = shape, [], [], 0

    def start(self):
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(math.prod(self.shape)):
            ours, theirs = multiprocessing.Pipe()
            if (pid := os.fork()) == 0:
                try:
                    for pipe in [ours, *self.pipes]:
                        pipe.close()
                    serve(theirs, rank, self.shape, f"{self.folder.name}/store")
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            theirs.close()
            self.pids.append(pid)
            self.pipes.append(ours)
        for pipe in self.pipes:
            pipe.recv()

    def close(self):
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)
        for pid, pipe in zip(self.pids, self.pipes, strict=True):
            os.waitpid(pid, 0)
            pipe.close()
        if self.pids:
            self.folder.cleanup()
        self.pids, self.pipes, self.served = [], [], 0

    def asleep(self):
        """Whether all threads sleep for two seconds on end: the ranks are not merely slow."""
        for _ in range(40):
            time.sleep(0.05)
            for pid in self.pids:
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    with contextlib.suppress(OSError):  # The thread has ended.
                        if (thread / "stat").read_text().rsplit(")")[-1].split()[0] in "RD":
                            return False
        return True

    def run(self, program):
        """Each rank's outcome: that of `attempt`, or "died" or "waits" with no details."""
        if not self.pids:
            self.start()
        for pipe in self.pipes:
            pipe.send(program)
        outcomes, deadline = {}, time.monotonic() + PATIENCE_SECONDS
        while waiting := [pipe for pipe in self.pipes if pipe not in outcomes]:
            ready = multiprocessing.connection.wait(waiting, 1.5)
            for pipe in ready:
                try:
                    outcomes[pipe] = pipe.recv()
                except (EOFError, OSError):
                    outcomes[pipe] = ("died", "")
            stuck = not ready and (time.monotonic() > deadline or self.asleep())
            if stuck and not multiprocessing.connection.wait(waiting, 0):
                outcomes |= dict.fromkeys(waiting, ("waits", ""))
        results = [outcomes[pipe] for pipe in self.pipes]
        self.served += 1
        states = {state for state, _ in results}
        in_step = states == {"ok"} or (states == {"raised"} and len(set(results)) == 1)
        if not in_step or self.served > PROGRAMS_PER_START:
            self.close()
        return results
