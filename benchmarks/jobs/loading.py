"""Peak memory and time of loading a pretrained model fully split, and of saving and resuming it.

torchrun --nproc-per-node 4 benchmarks/jobs/loading.py
"""

import argparse
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from memory import peak_rise

import shardwright as sw

PLAN = {"*.c_attn.weight": "S1/3", "*.c_attn.bias": "S0/3", "*.c_fc.weight": "S1", "*": "S0"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    name = parser.parse_args().model
    transformers.logging.disable_progress_bar()
    mesh = sw.mesh(device="cpu", tp=-1)
    kind, config = transformers.GPT2LMHeadModel, transformers.GPT2Config.from_pretrained(name)
    with torch.device("meta"):
        size = sum(p.nbytes for p in kind(config).parameters())

    def measure(title, work):
        dist.barrier()
        start = time.perf_counter()
        rise, result = peak_rise(work)
        dist.barrier()
        seconds, worst = time.perf_counter() - start, torch.tensor(rise)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            print(f"{title:36}{worst.item() / size:6.2f}{seconds:9.1f}", flush=True)
        return result

    def streamed():
        with torch.device("meta"):
            model = kind(config)
        sw.load_pretrained(sw.parallelize(model, mesh, PLAN), name)
        return model

    if dist.get_rank() == 0:
        print(f"{size / 1e6:.0f} MB on {mesh.size()} ranks: worst rise in peak memory / model size; seconds")
    model = measure("sw.load_pretrained", streamed)
    peer = measure(
        "from_pretrained, then parallelize", lambda: sw.parallelize(kind.from_pretrained(name), mesh, PLAN)
    )
    assert all(
        sw.local(a).equal(sw.local(b)) for a, b in zip(model.parameters(), peer.parameters(), strict=True)
    )

    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        state, ours, theirs = {"model": model.state_dict()}, f"{folders[0]}/sw", f"{folders[0]}/dcp"
        measure("sw.save", lambda: sw.save(state, ours))
        measure("dcp.save", lambda: dcp.save(state, checkpoint_id=theirs))
        measure("sw.load", lambda: sw.load(state, ours))
        measure("dcp.load", lambda: dcp.load(state, checkpoint_id=theirs))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
