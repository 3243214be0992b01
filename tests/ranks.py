"""Pools of rank processes on loopback. A pool lives for many tests, since starting one costs seconds."""

import contextlib
import datetime
import functools
import importlib.util
import math
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

TIMEOUT_SECONDS = 240
GRACE_SECONDS = 3
# Imported once for all ranks of all pools. Any that is not installed is passed over.
PRELOADED = [
    "torch",
    "shardwright",
    "torch.distributed.checkpoint",
    "transformers.models.llama.modeling_llama",
]


class Pool:
    def __init__(self, size, device):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, size, device, f"{self.folder.name}/store")
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, path, name, shape, arguments):
        """Calls a function of that file on every rank. Returns the ranks' errors."""
        for pipe in self.pipes:
            pipe.send((path, name, shape, arguments))
        errors, waiting, deadline = [], list(self.pipes), time.monotonic() + TIMEOUT_SECONDS
        while waiting and (ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    error = pipe.recv()
                except (EOFError, ConnectionError):
                    error = "the process died"
                if error and not any(known.endswith(error) for known in errors):
                    errors.append(f"rank {self.pipes.index(pipe)}: {error}")
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        return errors + [f"rank {self.pipes.index(pipe)} did not finish" for pipe in waiting]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def job(function, size, **arguments):
    """Runs a test file's function on fresh CPU ranks. Returns their errors."""
    with contextlib.closing(Pool(size, "cpu")) as pool:
        return pool.run(function.__code__.co_filename, function.__name__, (size,), arguments)


@functools.cache
def load(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dynamo in torch 2.11 imports the module of a function that it inlines.
    spec.loader.exec_module(module)
    return module


def serve(pipe, rank, size, device, store):
    import torch
    import torch.distributed as dist

    import shardwright as sw

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    backend = "gloo"
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.cudnn.allow_tf32 = False
        # NCCL wants a GPU for each rank; gloo lets ranks share one.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.device_count() >= size else "gloo"
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)

    @functools.cache
    def mesh_of(shape):
        assert math.prod(shape) == size
        return sw.mesh(device=device, **dict(zip(("dp", "tp")[-len(shape) :], shape, strict=True)))

    with contextlib.suppress(EOFError):
        while True:
            path, name, shape, arguments = pipe.recv()
            environment = dict(os.environ)
            try:
                torch.manual_seed(0)
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    getattr(load(path), name)(mesh=mesh_of(shape), **arguments)
                pipe.send(None)
            except BaseException:
                pipe.send(traceback.format_exc())
            os.environ.clear()
            os.environ.update(environment)
