"""The CPU time of each entry point at a usual size and at ten times that. It needs one process and no GPU.

A ratio near 10 means that time grows as the job does, and one near 100 that it grows with the square.
"""

import argparse
import contextlib
import fnmatch
import gc
import itertools
import time
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw

STYLES = {"*.up.*": "R,S0", "*.down.weight": "R,S1"}
STORED = {"*.up.*": "F0,S0", "*.down.weight": "F0,S1"}
#: By name: the usual size, and a function of the size that prepares the work and returns it.
CASES = {}
#: Widths that no earlier case has used, so that no cache answers.
fresh = itertools.count(5)


def case(name, size):
    return lambda prepare: CASES.setdefault(name, (size, prepare))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 16), nn.Linear(16, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def blocks(layers, width=8, device="cpu"):
    with torch.device(device):
        return nn.Sequential(*(Block(width) for _ in range(layers)))


def parallel(layers, plan=STYLES):
    return sw.parallelize(blocks(layers), sw.virtual_mesh(dp=2, tp=2), plan, inputs="S0,R")


def train(model):
    model(torch.ones(2, 8)).sum().backward()


def on_long_axis(name, placements, work, rows=4, size=400):
    """`work` gets a tensor with `rows` rows for each rank of `dp`, less one."""

    @case(f"ranks: {name}", size)
    def prepare(ranks):
        mesh, shape = sw.virtual_mesh(dp=ranks, tp=2), (rows * ranks - 1, ranks + next(fresh))
        return lambda: work(sw.shard(torch.empty(shape, device="meta"), mesh, placements))


def attend(x):
    heads = x[None, None, :, :8]
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


on_long_axis("shard and gather", "S0,R", sw.full)
on_long_axis("gather from two axes", "S0,S0", sw.full)
on_long_axis("gather of a flipped tensor", "S0,R", lambda x: sw.full(x.flip(0)))
on_long_axis("all-to-all", "S0,R", lambda x: sw.reshard(x, "S1,R"))
on_long_axis("all-to-all within another split", "S0,S0", lambda x: sw.reshard(x, "S1,S0"))
on_long_axis("reduce-scatter", "P,R", lambda x: sw.reshard(x, "S0,R"))
on_long_axis("uneven to even", "S0,R", lambda x: sw.reshard(x[7:], "S0,R"))
on_long_axis("reshape", "S0,S1", lambda x: x.flatten() + 1)
on_long_axis("roll", "S0,S0", lambda x: x.roll(3, 0))
on_long_axis("convolution", "S0,R", lambda x: F.conv1d(x[:, :2].t(), torch.empty(2, 2, 3, device="meta")))
on_long_axis("cumsum and variance", "S0,S0", lambda x: (x.cumsum(0), x.var(0)))
on_long_axis("placements as text", "S0,S0", lambda x: sw.placements(x[1:]), rows=2)
on_long_axis("sw.visualize", "S0,S1", sw.visualize)


@case("ranks: sw.explain", 400)
def _(ranks):
    model = blocks(2, 4 * ranks, "meta")
    sw.parallelize(model, sw.virtual_mesh(dp=ranks, tp=2), STORED, inputs="S0,R")
    return lambda: sw.explain(model, torch.empty(1, 4 * ranks, device="meta"))


@case("ranks: sw.explain of ring attention", 40)
def _(ranks):
    model = blocks(1, device="meta")
    model.forward = lambda x: attend(model[0](x))
    sw.parallelize(model, sw.virtual_mesh(dp=ranks, tp=2), STYLES, inputs="S0,R")
    return lambda: sw.explain(model, torch.empty(4, 8, device="meta"))


@case("ranks: sw.plan", 200)
def _(ranks):
    model, batch = blocks(2, 4096, "meta"), torch.empty(2 * ranks, 4096, device="meta")
    return lambda: sw.plan(model, sw.virtual_mesh(dp=ranks, tp=2), (batch,), hardware="H100")


@case("layers: sw.parallelize", 30)
def _(layers):
    model = blocks(layers)
    return lambda: sw.parallelize(model, sw.virtual_mesh(dp=2, tp=2), STORED, inputs="S0,R")


@case("layers: sw.parallelize, with a key for each", 30)
def _(layers):
    model = blocks(layers)
    plan = {key.replace("*", str(k), 1): style for k in range(layers) for key, style in STYLES.items()}
    return lambda: sw.parallelize(model, sw.virtual_mesh(dp=2, tp=2), plan)


def on_layers(name, work, plan=STYLES, warm=True):
    @case(f"layers: {name}", 30)
    def prepare(layers):
        model = parallel(layers, plan)
        if warm:
            train(model)
        return lambda: work(model)


def logged(model):
    with sw.traffic() as log:
        train(model)
        return [log[k].bytes for k in range(len(log))], repr(log)


on_layers("first call", train, warm=False)
on_layers("step", train)
on_layers("step with F parameters", train, STORED)
on_layers("optimizer step", lambda model: torch.optim.AdamW(model.parameters(), foreach=True).step())
on_layers("clipping", lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0))
on_layers("state_dict", lambda model: model.state_dict())
on_layers("sw.traffic", logged)
on_layers("sw.explain", lambda model: repr(sw.explain(model, torch.ones(2, 8))))
on_layers("sw.visualize", sw.visualize)


@case("layers: sw.plan", 12)
def _(layers):
    model, batch = blocks(layers, 512, "meta"), torch.empty(64, 512, device="meta")
    return lambda: sw.plan(model, sw.virtual_mesh(dp=2, tp=2), (batch,), hardware="H100")


@case("layers: sw.compile", 3)
def _(layers):
    torch.compiler.reset()
    model = sw.compile(parallel(layers))
    return lambda: train(model)


def on_operands(name, work):
    @case(f"operands: {name}", 100)
    def prepare(count):
        mesh, width = sw.virtual_mesh(tp=2), next(fresh)
        tensors = [sw.shard(torch.ones(2 + k % 3, width), mesh, "S0").requires_grad_() for k in range(count)]
        return lambda: work(tensors)


on_operands("cat", lambda xs: torch.cat(xs).sum().backward())
on_operands("stack", lambda xs: torch.stack([x[:2] for x in xs]).sum().backward())
on_operands("foreach", lambda xs: torch._foreach_norm(torch._foreach_mul(xs, xs)))
on_operands("split", lambda xs: torch.cat(torch.cat(xs).split(2)).sum().backward())
on_operands("unbind", lambda xs: torch.stack(torch.cat(xs).unbind()).sum().backward())


@case("runs in a placement", 400)
def _(runs):
    lengths = [1 + k * k % 7 + (k == 0) * next(fresh) for k in range(runs)]
    text = "S0[" + "+".join(f"{length}@{k % 2}" for k, length in enumerate(lengths)) + "]"

    def work():
        x = sw.shard(torch.ones(sum(lengths), 2), sw.virtual_mesh(tp=2), text)
        return sw.placements(x), sw.full(x.roll(1, 0)), sw.reshard(x.flatten(), "S0")

    return work


@case("distinct shapes", 300)
def _(count):
    mesh, width = sw.virtual_mesh(tp=2), next(fresh)
    return lambda: [sw.shard(torch.empty(k + 1, width, device="meta"), mesh, "S0").t() for k in range(count)]


@case("meshes", 100)
def _(count):
    axes = {f"axis{next(fresh)}": 1000}
    return lambda: [sw.shard(torch.ones(4), sw.virtual_mesh(rank=k, **axes), "R") + 1 for k in range(count)]


@contextlib.contextmanager
def without_collections():
    """A collection reads every object of torch, which would hide the work."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def seconds(prepare, size):
    # Only under a log does a virtual mesh run its collectives.
    with sw.traffic():
        work = prepare(size)
    with sw.traffic(), without_collections():
        start = time.process_time()
        work()
        return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="of the cases to run, such as 'ranks:*'")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| What grows: entry point | Size | ms | At ten times | Ratio |\n|---|---|---|---|---|")
    for name, (usual, prepare) in CASES.items():
        if not any(fnmatch.fnmatch(name, glob) for glob in arguments.globs):
            continue
        size = round(usual * arguments.scale)
        seconds(prepare, 3)
        small, large = seconds(prepare, size), seconds(prepare, 10 * size)
        print(
            f"| {name} | {size} | {1e3 * small:.1f} | {1e3 * large:.1f} | {large / small:.1f} |", flush=True
        )


if __name__ == "__main__":
    main()
