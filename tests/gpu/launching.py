"""Fresh ranks with nothing but a launcher's environment, for the tests of how a job begins."""

import gc
import os
import socket
import traceback
import warnings

import ranks

LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NCCL_HOSTID")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(function, size, variables, seconds=ranks.PROBE_SECONDS, **arguments):
    """Each rank's result, or its error as text. A variable's value is one for all ranks, or a list."""
    context = ranks.forking()
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": size}
    common |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "RANK": list(range(size))} | variables
    pipes, processes = [], []
    try:
        for rank in range(size):
            own = {name: str(v[rank] if isinstance(v, list) else v) for name, v in common.items()}
            ours, theirs = context.Pipe()
            task = (theirs, own, function.__code__.co_filename, function.__name__, arguments)
            processes.append(context.Process(target=run, args=task, daemon=True))
            processes[-1].start()
            pipes.append(ours)
            theirs.close()
        return [pipe.recv() if pipe.poll(seconds) else "it hangs" for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def run(pipe, variables, path, name, arguments):
    gc.freeze()  # A collection would walk, and so copy, all that was preloaded.
    for variable in LAUNCHERS:
        os.environ.pop(variable, None)
    os.environ.update(variables)
    warnings.simplefilter("ignore")
    try:
        result = getattr(ranks.load(path), name)(**arguments)
    except BaseException:
        pipe.send(traceback.format_exc())
        return  # It goes at once, as a program would, and takes the store along if it serves that.
    pipe.send(result)
    pipe.recv()
