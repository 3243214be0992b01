"""Profiles this machine, plans a GPT-2 for a memory limit, and trains it to count.

torchrun --nproc-per-node 2 python_examples/plan_and_train.py --memory 80MB
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import shardwright as sw


def profile(path: Path) -> None:
    """The profiler starts ranks of its own, which must not join this job."""
    if dist.get_rank() == 0 and not path.exists():
        ours = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        command = [str(Path(sys.executable).with_name("shardwright")), "profile", "hardware"]
        subprocess.run(
            [*command, f"--ranks={dist.get_world_size()}", f"--output={path}"], env=environment, check=True
        )
    dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--hardware", type=Path, default=Path("hardware.json"), help="measured if it is missing"
    )
    parser.add_argument("--memory", help="per rank; by default, all there is")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    mesh = sw.mesh(ranks=-1)
    profile(options.hardware)

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=256, n_positions=64, n_embd=256, n_layer=4, n_head=4)
    config.bos_token_id = config.eos_token_id = 0
    model = transformers.GPT2LMHeadModel(config)

    def batch() -> dict[str, torch.Tensor]:
        tokens = ((torch.randint(256, (8, 1)) + torch.arange(64)) % 256).to(mesh.device_type)
        return {"input_ids": tokens, "labels": tokens}

    plan = sw.plan(model, mesh, kwargs=batch(), memory=options.memory, hardware=options.hardware)
    optimizer = torch.optim.AdamW(sw.parallelize(model, mesh, plan).parameters(), 1e-3)
    if dist.get_rank() == 0:
        print(plan)
    for step in range(options.steps):
        loss = sw.step(model, **batch())
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
