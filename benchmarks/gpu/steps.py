"""The time and peak memory of a bfloat16 Llama's step, over its peer's. Run it with torchrun."""

import argparse
import gc
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from contenders import LARGE, SHORT, SMALL, Contenders, Trainer
from measure import race, start
from torch.testing._internal.distributed.fake_pg import FakeStore

STEPS = 4
KINDS = {
    "strategies": lambda contenders: contenders.strategies(with_dtensor=True),
    "inductor": Contenders.inductor,
    "offloading": Contenders.offloading,
}


def warmed(make: Callable[[], Trainer]) -> tuple[Trainer, int, list[float]]:
    """A contender, the peak of its memory in a steady step, and its first losses."""
    gc.collect()
    before, step, losses = torch.cuda.memory_allocated(), make(), []
    gc.collect()
    for _ in range(STEPS):
        torch.cuda.reset_peak_memory_stats()
        losses.append(step().item())
    return step, torch.cuda.max_memory_allocated() - before, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="only check that it runs")
    parser.add_argument("--play", type=int, help="play one of so many ranks, whose collectives do nothing")
    parser.add_argument("--kind", choices=KINDS, default="strategies")
    options = parser.parse_args()
    if options.play:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=options.play)
    mesh = start("cuda")
    sizes = [LARGE, SHORT]
    if options.kind == "offloading":
        sizes = [LARGE]
        torch.set_num_threads(os.cpu_count() or 1)  # FSDP2 then runs its optimizer on the CPU.
    for size in [SMALL] if options.small else sizes:
        for strategy, contenders in KINDS[options.kind](Contenders(mesh, size)).items():
            steps, peaks, losses = zip(*map(warmed, contenders.values()), strict=True)
            for name, own in zip(contenders, [] if options.play else losses, strict=False):
                torch.testing.assert_close(own, losses[0], rtol=1e-2, atol=0, msg=f"{name}: ".__add__)
            turns = {"turns": 3} if options.small else {"repeats": 2, "turns": 8, "warm": 4}
            seconds = race(dict(zip(contenders, steps, strict=True)), **turns)
            del steps
            (peer, least), *others = seconds.items()
            ratios = ", ".join(
                f"{name} {own / least:.3f} and {peak / peaks[0]:.3f}"
                for (name, own), peak in zip(others, peaks[1:], strict=True)
            )
            if dist.get_rank() == 0:
                basis = f"{peer} ({least * 1e3:.1f} ms, {peaks[0] / 2**30:.2f} GiB)"
                print(f"{strategy}, {size.batch}, time and memory over {basis}: {ratios}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
