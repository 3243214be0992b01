"""Trains one model under each allocator on a GPU, and compares step time and peak memory."""

import json
import math
import os
import subprocess
import sys
import time

ALLOCATORS = {
    "PyTorch default": {},
    "PyTorch expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "PyTorch async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    "shardwright caching": {"SHARDWRIGHT_ALLOCATOR": "caching"},
    "shardwright caching, no waits": {"SHARDWRIGHT_ALLOCATOR": "caching,stream_waits=false"},
    "shardwright async": {"SHARDWRIGHT_ALLOCATOR": "async"},
}
WARM_STEPS, TIMED_STEPS, WIDTH = 10, 40, 1024


def train():
    """Sequence lengths vary, and batches are made on a second stream."""
    import torch

    import shardwright.allocator  # noqa: F401 (reads SHARDWRIGHT_ALLOCATOR)

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(
        WIDTH, 16, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True
    )
    model = torch.nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    main, loader = torch.cuda.current_stream(), torch.cuda.Stream()
    for step, length in enumerate(torch.randint(128, 1024, (WARM_STEPS + TIMED_STEPS,)).tolist()):
        if step == WARM_STEPS:
            torch.cuda.synchronize()
            start = time.perf_counter()
        with torch.cuda.stream(loader):
            batch = torch.randn(8, length, WIDTH, device="cuda")
        main.wait_stream(loader)
        batch.record_stream(main)
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return {"loss": loss.item(), "seconds": seconds, "reserved": torch.cuda.max_memory_reserved()}


def main():
    clean = {name: value for name, value in os.environ.items() if "ALLOC" not in name}
    print("| Allocator | Step time ÷ default | Peak reserved ÷ default |\n|---|---|---|")
    default = None
    for name, variables in ALLOCATORS.items():
        output = subprocess.check_output(
            [sys.executable, __file__, "--one"], env=clean | variables, timeout=600
        )
        result = json.loads(output)
        default = default or result
        if not math.isclose(result["loss"], default["loss"], rel_tol=1e-3):
            raise SystemExit(f"{name} ended with a loss of {result['loss']}, not {default['loss']}")
        slower, larger = (result[key] / default[key] for key in ("seconds", "reserved"))
        print(f"| {name} | {slower:.3f} | {larger:.3f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--one"]:
        print(json.dumps(train()))
    else:
        main()
