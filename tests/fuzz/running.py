"""Running a program on one device or on a mesh, and noting all that it can show."""

import functools
import itertools
import math
import re

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from fuzz.programs import source_of, value_of

COMPILED_CALLS = 3
serial_numbers = itertools.count()


def spread_over_ranks(pending, whole, mesh, words):
    """Gives every rank a real term of the sum. sw.shard gives all of it to the first."""
    axis = words.index("P")
    ranks, own = mesh.shape[axis], mesh.get_local_rank(axis)
    piece = sw.local(pending)
    if whole.dtype == torch.int64:
        piece.add_(ranks - 1 if own == 0 else -1)
    elif own == 0:
        piece.div_(2)
    elif own == ranks - 1:
        replicated = ",".join("R" if k == axis else word for k, word in enumerate(words))
        piece.copy_(sw.local(sw.shard(whole, mesh, replicated)) / 2)
    else:
        piece.copy_(0 * piece)


def placed(whole, spec, mesh):
    place = spec["place"]
    # Python asks a subclass first, so `x == parameter` takes the parameter's order in memory.
    if mesh is None and place is not None and spec["param"]:
        return torch.nn.Parameter(whole, spec["grad"])
    if mesh is None or place is None:
        return whole.requires_grad_(spec["grad"])
    if spec["param"]:
        holder = torch.nn.Module()
        holder.forward = lambda: None
        holder.w = torch.nn.Parameter(whole, spec["grad"])
        return sw.parallelize(holder, mesh, {"w": place}).w
    sharded = sw.shard(whole, mesh, place)
    if "P" in place.split(",") and spec["dtype"] != "b":
        spread_over_ranks(sharded, whole, mesh, place.split(","))
    return sharded.requires_grad_(spec["grad"])


def scope_for(mesh):
    """The names that a program's text may use."""

    def move(x, place):
        if mesh is not None:
            return sw.shard(x, mesh, place)
        # A size that depends on values may differ from the one that the program was written for.
        for dim, groups in re.findall(r"S(\d)/([\d:]+)", place):
            if x.size(int(dim)) % sum(map(int, groups.split(":"))):
                raise ValueError(f"the groups of {place} do not divide {x.shape}")
        return x.clone()

    def whole(x):
        return x.clone() if mesh is None else sw.full(x).clone()

    return {"torch": torch, "F": F, "MOVE": move, "WHOLE": whole, "checkpoint": checkpoint, "inf": math.inf}


@functools.cache
def cosines(count):
    return torch.cos(torch.arange(count, dtype=torch.float64) * 1.7 + 0.3)


def weights(like):
    return cosines(like.numel()).reshape(like.shape).to(like.dtype, copy=True)


def differentiate(program, inputs, outs):
    """Runs the program's kind of backward pass. Returns the gradients by name."""
    mode, found = program["backward"], {}
    live = [out for out in outs if out.requires_grad and out.grad_fn is not None]
    leaves = {
        s["name"]: x for s, x in zip(program["inputs"], inputs, strict=True) if x.requires_grad and x.is_leaf
    }
    if not (mode and live and leaves):
        return found
    if mode == "hooks":
        live[0].register_hook(lambda g: None if g is None else g * 2)
        live[-1].retain_grad()
        next(iter(leaves.values())).register_hook(lambda g: None if g is None else g.tanh())
    if mode == "cotangents":
        torch.autograd.backward(live, [weights(out) for out in live])
    else:
        loss = sum((out if mode == "sum" else out * weights(out)).sum().real.double() for out in live)
        if mode == "double":
            first = torch.autograd.grad(loss, list(leaves.values()), create_graph=True, allow_unused=True)
            found = {f"first gradient {k}": g for k, g in enumerate(first) if g is not None}
            loss = sum((g * g * weights(g)).sum().real for g in found.values()) + loss
        if mode == "twice":
            loss.backward(retain_graph=True)
        loss.backward()
    if mode == "hooks" and program["compile"] is None:
        found["retained gradient"] = live[-1].grad
    for name, x in leaves.items():
        found[f"{name}.grad"] = torch.zeros(x.shape, dtype=x.dtype) if x.grad is None else x.grad
    return found


def run(program, mesh=None, noise=0.0):
    """Returns an array for each result, input and gradient, and for the generator's next number.

    All are read at the end, so that a write through an alias shows.
    """
    scope = scope_for(mesh)
    # Dynamo remembers a function by its file's name.
    exec(compile(source_of(program), f"<program {next(serial_numbers)}>", "exec"), scope)
    function, compiled = scope["program"], program["compile"] is not None
    if compiled and mesh is not None:
        function = sw.compile(function, **program["compile"])
    seen = {}
    for turn in range(COMPILED_CALLS if compiled else 1):
        inputs = [placed(value_of(spec, program, turn, noise), spec, mesh) for spec in program["inputs"]]
        # torch.manual_seed also formats a stack trace for each kind of accelerator.
        torch.default_generator.manual_seed(turn)
        outs = function(*inputs)
        tensors = dict(zip(program["outs"], outs, strict=True))
        tensors |= {spec["name"]: x for spec, x in zip(program["inputs"], inputs, strict=True)}
        tensors |= differentiate(program, inputs, outs)
        tensors["next random number"] = torch.rand(1)
        for name, tensor in tensors.items():
            if tensor is not None:
                whole = tensor if mesh is None else sw.full(tensor.detach())
                seen[f"{name} (call {turn})" if compiled else name] = whole.numpy(force=True).copy()
    return seen


def attempt(program, mesh=None, noise=0.0):
    """("ok", what `run` returns) or ("raised", the error)."""
    try:
        return "ok", run(program, mesh, noise)
    except Exception as error:
        return "raised", f"{type(error).__name__}: {error}"[:400]
