"""The time of a bfloat16 Llama's step over its peer's, on one GPU or several. Run it with torchrun."""

import argparse

import torch.distributed as dist
from contenders import LARGE, SMALL, contests
from measure import race, start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="only check that it runs")
    small = parser.parse_args().small
    mesh = start()
    for strategy, contenders in contests(mesh, SMALL if small else LARGE).items():
        steps = {name: make() for name, make in contenders.items()}
        seconds = race(steps, turns=2, warm=1) if small else race(steps, repeats=3, turns=10, warm=5)
        (peer, least), *ours = seconds.items()
        if dist.get_rank() == 0:
            ratios = ", ".join(f"{name} {own / least:.3f}" for name, own in ours)
            print(f"{strategy}, time over {peer} ({least * 1e3:.1f} ms): {ratios}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
