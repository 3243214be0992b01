"""Pools of rank processes on loopback. A pool lives for many tests, since starting one costs seconds."""

import contextlib
import datetime
import functools
import gc
import importlib.util
import math
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import sys
import tempfile
import time
import traceback
import unittest.mock
import warnings
from pathlib import Path

SIMULATED = "SIMGPU_BUILD" in os.environ
NCCL, FALLBACK = "cpu:gloo,cuda:nccl", "cpu:gloo,cuda:gloo"
TIMEOUT_SECONDS = 240
PROBE_SECONDS = 60
GRACE_SECONDS = 3


@functools.cache
def forking():
    """Its server imports preloaded.py, which it can only find through the environment."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    with unittest.mock.patch.dict(os.environ, PYTHONPATH=paths):
        multiprocessing.forkserver.ensure_running()
    return context


class Pool:
    def __init__(self, size, device, allocator="native", backend=None):
        backend = backend or ("gloo" if device == "cpu" else cuda_backend(size))
        context = forking()
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            variables = {} if device == "cpu" else placed_on_a_gpu(rank, size)
            arguments = (
                theirs,
                rank,
                size,
                device,
                allocator,
                backend,
                variables,
                f"{self.folder.name}/store",
            )
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, path, name, shape, arguments, seconds=TIMEOUT_SECONDS):
        """Calls a function of that file on every rank, with a mesh of that shape. Returns their errors.

        The warnings that it did not catch are issued here, where pytest's filters and summary see them.
        """
        for pipe in self.pipes:
            pipe.send((path, name, shape, arguments))
        errors, waiting, deadline = [], list(self.pipes), time.monotonic() + seconds
        warned = []
        while waiting and (ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    error, own = pipe.recv()
                    warned += own
                except (EOFError, ConnectionError):
                    error = "the process died"
                if error and not any(known.endswith(error) for known in errors):
                    errors.append(f"rank {self.pipes.index(pipe)}: {error}")
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        errors += [f"rank {self.pipes.index(pipe)} did not finish" for pipe in waiting]
        if not errors:
            for warning in dict.fromkeys(warned):
                warnings.warn_explicit(*warning)
        return errors

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.folder.cleanup()


def job(function, size, *, device="cpu", allocator="native", **arguments):
    """Runs a test file's function on fresh ranks. Returns their errors."""
    with contextlib.closing(Pool(size, device, allocator)) as pool:
        return pool.run(function.__code__.co_filename, function.__name__, (size,), arguments)


def cuda_backend(size):
    import torch

    return NCCL if size <= torch.cuda.device_count() or nccl_shares_gpus() else FALLBACK


def placed_on_a_gpu(rank, size):
    import torch

    gpus = torch.cuda.device_count()
    return {"LOCAL_RANK": str(rank % gpus)} | (as_own_host(rank) if gpus < size else {})


def as_own_host(rank):
    """NCCL refuses two ranks on one GPU only if they are on one host. Apart, they meet over sockets."""
    return {
        "NCCL_HOSTID": f"shardwright-rank-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        # With these, NCCL would join the hosts again wherever the GPU has an NVLink fabric.
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_NVLS_ENABLE": "0",
    }


@functools.cache
def nccl_shares_gpus():
    import torch

    size = torch.cuda.device_count() + 1
    with contextlib.closing(Pool(size, "cuda", backend=NCCL)) as pool:
        errors = pool.run(__file__, sum_and_pass_on.__name__, None, {}, PROBE_SECONDS)
    if errors:
        warnings.warn(f"ranks that share a GPU use gloo, since NCCL failed: {errors[0]}", stacklevel=1)
    return not errors


def sum_and_pass_on(mesh):
    import torch
    import torch.distributed as dist

    rank, size = dist.get_rank(), dist.get_world_size()
    total, arrived = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    dist.all_reduce(total)
    ring = [
        dist.P2POp(dist.isend, total, (rank + 1) % size),
        dist.P2POp(dist.irecv, arrived, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert arrived.tolist() == [size] * 4


@functools.cache
def load(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dynamo in torch 2.11 imports the module of a function that it inlines.
    spec.loader.exec_module(module)
    return module


def join(rank, size, device, allocator, backend, variables, store):
    import torch
    import torch.distributed as dist

    import shardwright as sw

    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if allocator != "native":
        sw.allocator.install(allocator)
    if device == "cuda":
        torch.cuda.set_device(int(variables["LOCAL_RANK"]))
        torch.backends.cudnn.allow_tf32 = False
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)


def portable(warning):
    """The receiver may be unable to import the warning's own class."""
    category = next(kind for kind in warning.category.__mro__ if kind.__module__ == "builtins")
    return str(warning.message), category, warning.filename, warning.lineno


def serve(pipe, rank, size, device, *rest):
    import torch

    import shardwright as sw

    gc.freeze()  # A collection would walk, and so copy, all that was preloaded.
    join(rank, size, device, *rest)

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
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("default")
                    getattr(load(path), name)(mesh=shape and mesh_of(shape), **arguments)
                if device == "cuda":
                    torch.cuda.synchronize()  # or a fault in a collective would show in the next test
                pipe.send((None, list(map(portable, caught))))
            except BaseException:
                pipe.send((traceback.format_exc(), []))
            os.environ.clear()
            os.environ.update(environment)
