"""The time of fused_linear over that of F.linear and an activation, on the GPU if there is one."""

import itertools
import statistics
import sys
import time

import torch
import torch.nn.functional as F

import shardwright  # noqa: F401

ACTIVATIONS = {"relu": torch.relu, "gelu_tanh": lambda y: F.gelu(y, approximate="tanh")}
ON_GPU = torch.cuda.is_available()
OPTIONS = {"device": "cuda", "dtype": torch.bfloat16} if ON_GPU else {}
SHAPES = (
    [(512, 1024, 4096), (4096, 4096, 4096), (8192, 4096, 16384)]
    if ON_GPU
    else [(64, 256, 1024), (512, 512, 2048)]
)
TURNS, REPEATS = 12, 5
if "--small" in sys.argv:  # Only checks that it runs.
    SHAPES, TURNS, REPEATS = [(32, 64, 128)], 3, 1


def seconds(layer, operands, seed):
    start = time.perf_counter()
    for _ in range(REPEATS):
        with torch.set_grad_enabled(seed is not None):
            y = layer(*operands)
        if seed is not None:
            torch.autograd.grad(y, operands, seed)
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def ratio(name, operands, seed):
    layers = [
        lambda *tensors: torch.ops.shardwright.fused_linear(*tensors, name),
        lambda *tensors: ACTIVATIONS[name](F.linear(*tensors)),
    ]
    turns = [[seconds(layer, operands, seed) for layer in layers] for _ in range(TURNS + 1)][1:]
    fused, plain = (statistics.quantiles(times, n=4)[0] for times in zip(*turns, strict=True))
    return fused / plain


def main():
    if not ON_GPU:
        torch.set_num_threads(1)
    print(f"{'rows, in, out':22}{'activation':12}inference  training")
    for (rows, width, out), name in itertools.product(SHAPES, ACTIVATIONS):
        shapes = [(rows, width), (out, width), (out,)]
        operands = [torch.randn(shape, **OPTIONS).requires_grad_() for shape in shapes]
        inference, training = (
            ratio(name, operands, seed) for seed in (None, torch.randn(rows, out, **OPTIONS))
        )
        print(f"{f'{rows}, {width}, {out}':22}{name:12}{inference:9.2f}{training:10.2f}")


if __name__ == "__main__":
    main()
