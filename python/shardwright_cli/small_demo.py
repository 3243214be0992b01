"""The demo with nothing but torch: a byte-level model, tensor-parallel beside one device."""

import argparse
import copy
import inspect

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from shardwright._core.ops import ops

CONTEXT = 8
PLAN = {"0.weight": "S0", "2.*": "S0", "4.weight": "S1"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    steps = parser.parse_args().steps
    mesh = sw.mesh(tp=-1)
    torch.manual_seed(0)
    layers = [
        nn.Embedding(256, 32),
        nn.Flatten(),
        nn.Linear(32 * CONTEXT, 1024),
        nn.GELU(),
        nn.Linear(1024, 256),
    ]
    reference = nn.Sequential(*layers).to(mesh.device_type)
    model = sw.parallelize(copy.deepcopy(reference), mesh, PLAN)
    optimizers = {m: torch.optim.AdamW(m.parameters()) for m in (model, reference)}
    windows = torch.tensor(list(inspect.getsource(argparse).encode())).unfold(0, CONTEXT + 1, 1)

    lines, worst = ["step      loss  one device  received"], 0.0
    for number in range(steps):
        batch, losses = windows[torch.randint(len(windows), (256,))].to(mesh.device_type), []
        with sw.traffic() as log:
            for candidate, optimizer in optimizers.items():
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(candidate(batch[:, :-1]), batch[:, -1])
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        worst = max(abs(losses[0] - losses[1]), worst)
        lines.append(f"{number:4}  {losses[0]:8.4f}  {losses[1]:10.4f}  {ops.format_bytes(log.bytes)}")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()
    if not worst <= 1e-2:
        raise SystemExit(f"The losses differ by {worst:.3g}.")


if __name__ == "__main__":
    main()
