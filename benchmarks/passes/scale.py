"""How long the passes take on the training graph of a Llama, as it grows from 32 to 320 layers.

The graph is recorded for one rank of a virtual mesh with tensor and sequence parallelism. Its tensors are
small, since the passes see only how many operators there are.
"""

import argparse
import time

import torch
import torch.nn.functional as F

import shardwright as sw
from shardwright._compile.compilation import Compilation, passes
from shardwright._compile.function import StraightLine

ops = torch.ops.shardwright
PASSES = [own.name for own in passes()]
WIDTH, HEAD, HIDDEN, TOKENS = 32, 8, 64, 8
LAYER = [
    ((WIDTH,), "R"),
    *[((WIDTH, WIDTH), "S0")] * 3,
    ((WIDTH, WIDTH), "S1"),
    ((WIDTH,), "R"),
    *[((HIDDEN, WIDTH), "S0")] * 2,
    ((WIDTH, HIDDEN), "S1"),
]


def norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def llama(x, cos, sin, *weights):
    def rotate(heads):
        return heads * cos + torch.cat([-heads[..., HEAD // 2 :], heads[..., : HEAD // 2]], -1) * sin

    for first in range(0, len(weights), len(LAYER)):
        norm1, *qkv, out, norm2, gate, up, down = weights[first : first + len(LAYER)]
        h = norm(x, norm1)
        q, k, v = (F.linear(h, w).unflatten(-1, (-1, HEAD)).transpose(1, 2) for w in qkv)
        h = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + F.linear(h.transpose(1, 2).flatten(2), out)
        h = norm(x, norm2)
        x = x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)
    return x.square().mean()


def measure(mesh, layers):
    name = sw.mesh_name(mesh)
    weights = [
        ops.make_parameter(torch.randn(shape) / 8, name, p).requires_grad_() for shape, p in LAYER * layers
    ]
    inputs = [
        sw.shard(torch.randn(2, TOKENS, WIDTH), mesh, "S1"),
        *torch.randn(2, TOKENS, HEAD).clone(),
        *weights,
    ]

    step = torch.classes.shardwright.Step(inputs)
    with torch.no_grad():
        llama(*step.begin(inputs, True))
    whole = step.lay_out(inputs, [], True) + "\n"
    # One mark for the attention and one for the MLP of each layer.
    marks = ["R"] * 3 + ["", "S0", "", "", "", "", "S0", "", ""] * layers
    found = ops.propagate(whole, name, marks)[0]
    assert found[3 : len(marks)] == [p for _, p in LAYER] * layers, found

    compilation = Compilation(True, dict.fromkeys([*PASSES, "propagate"], False))
    start = time.perf_counter()
    rank = StraightLine(llama, compilation).compile(inputs, inputs, None).step.text()
    recording = time.perf_counter() - start
    propagation = min(ops.propagate(whole, name, marks)[1] for _ in range(3))
    seconds = min(ops.run_passes(rank, PASSES)[1] for _ in range(3))
    return rank.count("::"), recording, propagation, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[32, 100, 320])
    mesh = sw.virtual_mesh(tp=2)
    torch.set_num_threads(1)
    print("layers  operators  recording s  propagation s  other passes s  per layer, over row 1")
    first = None
    for layers in parser.parse_args().layers:
        with sw.traffic():
            count, recording, propagation, passes = measure(mesh, layers)
        each = (propagation + passes) / layers
        first = first or each
        print(f"{layers:6}{count:11}{recording:13.3f}{propagation:15.3f}{passes:16.3f}{each / first:8.2f}")


if __name__ == "__main__":
    main()
