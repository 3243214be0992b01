"""Trains one model under each allocator on a GPU, and compares step time and peak memory."""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

ALLOCATORS = {
    "PyTorch default": {},
    "PyTorch expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "PyTorch async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    "shardwright caching": {"SHARDWRIGHT_ALLOCATOR": "caching"},
    "shardwright caching, with waits": {"SHARDWRIGHT_ALLOCATOR": "caching,stream_waits=true"},
    "shardwright async": {"SHARDWRIGHT_ALLOCATOR": "async"},
}


class Size(NamedTuple):
    warm_steps: int
    timed_steps: int
    width: int
    layers: int
    longest: int


FULL, SMALL = Size(10, 40, 1024, 6, 1024), Size(1, 3, 128, 1, 32)


def train(size: Size) -> dict[str, float]:
    """Sequence lengths vary, and batches are made on a second stream."""
    import torch

    import shardwright.allocator  # noqa: F401 (reads SHARDWRIGHT_ALLOCATOR)

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(
        size.width, 16, 4 * size.width, dropout=0, batch_first=True, norm_first=True
    )
    model = torch.nn.TransformerEncoder(layer, size.layers, enable_nested_tensor=False).cuda()
    # SGD with momentum by hand: torch.optim would import the compiler, which doubles a small run's time.
    weights = list(model.parameters())
    momenta = [torch.zeros_like(weight) for weight in weights]
    main, loader = torch.cuda.current_stream(), torch.cuda.Stream()
    lengths = torch.randint(size.longest // 8, size.longest, (size.warm_steps + size.timed_steps,))
    for step, length in enumerate(lengths.tolist()):
        if step == size.warm_steps:
            torch.cuda.synchronize()
            start = time.perf_counter()
        with torch.cuda.stream(loader):
            batch = torch.randn(8, length, size.width, device="cuda")
        main.wait_stream(loader)
        batch.record_stream(main)
        loss = model(batch).square().mean()
        torch._foreach_mul_(momenta, 0.9)
        torch._foreach_add_(momenta, torch.autograd.grad(loss, weights))
        with torch.no_grad():
            torch._foreach_add_(weights, momenta, alpha=-1e-3)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return {"loss": loss.item(), "seconds": seconds, "reserved": torch.cuda.max_memory_reserved()}


def in_own_process(variables: dict[str, str]) -> dict[str, float]:
    """A process has one allocator."""
    clean = {name: value for name, value in os.environ.items() if "ALLOC" not in name}
    command = [sys.executable, *sys.argv, "--one"]
    return dict(json.loads(subprocess.check_output(command, env=clean | variables, timeout=600)))


def compare(at_once: int) -> None:
    with ThreadPoolExecutor(at_once) as pool:
        results = list(pool.map(in_own_process, ALLOCATORS.values()))
    print("| Allocator | Step time ÷ default | Peak reserved ÷ default |\n|---|---|---|")
    default = results[0]
    for name, result in zip(ALLOCATORS, results, strict=True):
        if not math.isclose(result["loss"], default["loss"], rel_tol=1e-3):
            raise SystemExit(f"{name} ended with a loss of {result['loss']}, not {default['loss']}")
        slower, larger = (result[key] / default[key] for key in ("seconds", "reserved"))
        print(f"| {name} | {slower:.3f} | {larger:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, to check that everything runs")
    parser.add_argument("--one", action="store_true", help="train once, under the environment's allocator")
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(train(SMALL if arguments.small else FULL)))
    else:
        compare(at_once=(os.cpu_count() or 1) if arguments.small else 1)


if __name__ == "__main__":
    main()
