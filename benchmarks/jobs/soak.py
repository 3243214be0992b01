"""Trains a tiny Llama for thousands of steps, at a new batch size and length each, and watches the memory.

torchrun --nproc-per-node 2 benchmarks/jobs/soak.py
"""

import argparse
import random

import torch
import torch.distributed as dist
import transformers
from memory import allocated, anonymous, resident

import shardwright as sw

#: Of the anonymous memory, over the second half of the run.
ALLOWED_GROWTH = 0.01


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--plain", action="store_true", help="the peer: the same steps, not parallelized")
    options = parser.parse_args()
    steps = options.steps
    mesh = sw.mesh(device="cpu", tp=-1)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=options.layers))
    if not options.plain:
        sw.parallelize(model, mesh, model.tp_plan)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(0)
    chance, readings = random.Random(0), []
    for step in range(1, steps + 1):
        ids = torch.randint(64, (chance.randint(1, 4), chance.randint(2, 256)))
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % max(steps // 10, 1) == 0:
            readings.append(anonymous())
            if dist.get_rank() == 0:
                print(
                    f"step {step}: {resident() / 1e6:.1f} MB resident, {readings[-1] / 1e6:.1f} anonymous, "
                    f"{allocated() / 1e6:.1f} allocated",
                    flush=True,
                )
    second_half = readings[(len(readings) - 1) // 2 :]
    growth = max(second_half) / second_half[0] - 1
    print(f"rank {dist.get_rank()} grew by {growth:.2%} over the second half")
    dist.destroy_process_group()
    raise SystemExit(growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
